"""The keys here are random letters in each service's shape."""

import io
import random
import re
import string

import pytest

import logmem
from logmem.agents import Consolidator, Tasks
from logmem.integrations.langgraph import LogmemSaver
from logmem.redaction import Secrets
from logmem.transfer import export_to, import_file
from tests.agents.models import moves
from tests.integrations import graphs
from tests.support.raw import files_holding

DICE = random.Random(1)


def letters(count, among=string.ascii_letters + string.digits):
    return "".join(DICE.choices(among, k=count))


KEYS = {
    "openai": f"sk-proj-{letters(74)}T3BlbkFJ{letters(74)}",
    "anthropic": f"sk-ant-api03-{letters(93)}AA",
    "github": f"ghp_{letters(36)}",
    "stripe": f"sk_live_{letters(24)}",
    "google": f"AIza{letters(35)}",
    "slack": f"xoxb-{letters(12, string.digits)}-{letters(13, string.digits)}-{letters(24)}",
}


@pytest.fixture(scope="module")
def redact():
    return Secrets()


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
@pytest.mark.parametrize(
    "around", ["{}", "Zoë's key is {}.", "use ({}), then", 'KEY="{}"\n', "密钥是{}。", "**{}**?"]
)
def test_a_key_goes_and_the_words_around_it_stay(redact, key, around):
    before, after = around.split("{}")
    cleaned = redact(around.format(key))
    assert cleaned.startswith(f"{before}[REDACTED:") and cleaned.endswith(f"]{after}")
    assert key[-12:] not in cleaned and redact(cleaned) == cleaned


def test_each_part_of_a_credential_goes_each_time(redact):
    password, secret = letters(14), letters(40)
    aws = "AKIA" + letters(16, string.ascii_uppercase + "234567")
    text = f"postgres://admin:{password}@db.internal/app {aws} aws_secret_access_key={secret}"
    cleaned = redact(f"{text}\n{text} {KEYS['github']} {KEYS['github']}")
    assert not any(each in cleaned for each in (password, secret, aws, KEYS["github"]))


@pytest.mark.parametrize("secret", [letters(32), "hunter2", "p@ss/w0rd+&x!", "swordfish"])
@pytest.mark.parametrize(
    "around",
    [
        "Authorization: Bearer {}",
        "curl -H 'proxy-authorization: Basic {}' localhost",
        '{{"Authorization": "Bearer {}", "n": 1}}',
        "DB_PASSWORD={}\nDB_HOST=db",
        "I set API_KEY={}, and it failed.",
        "export PGPASSWORD='{}'",
        'client_secret = "{}"',
        '{{"apiKey":"{}","n":1}}',
        r'"{{\"password\": \"{}\"}}"',
        "db:\n  password: {}\n  port: 5432",
        '{{"token":{{"access_token":"{}"}}}}',
        "X-Api-Key: {}\r\n",
        "mysql --password={} app",
        "/callback?access_token={}&state=1",
        "Server=db;Password={};Database=app",
    ],
)
def test_a_labelled_secret_goes_and_its_label_stays(redact, secret, around):
    cleaned = redact(around.format(secret))
    assert re.sub(r"\[REDACTED:[\w.-]+\]", "@", cleaned) == around.format("@")
    assert redact(cleaned) == cleaned


def test_a_quoted_secret_goes_whole(redact):
    assert redact(r'PASSPHRASE="two \" words" ok') == 'PASSPHRASE="[REDACTED:labelled-secret]" ok'


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I forgot my password: what should I do?",
        "Password: must be at least 12 characters.",
        "Here is the secret: practice",
        'Her secret: "sleep more"',
        "The Authorization: Bearer header carries the token.",
        "Set API_KEY= to your key, or DB_PASSWORD=$DB_PASSWORD, or TOKEN=<yours>.",
        "max_tokens=4096, password_length=12, PWD=/home/ana",
        'if password == other: api_key = os.environ["KEY"]',
        "My password manager is great, and the key is under the mat.",
        f"commit {letters(40, '0123456789abcdef')}, order 3f2504e0-4f89-11d3-9a0c-0305e82c3301",
        "half \ud83d",
    ],
)
def test_ordinary_text_is_left_alone(redact, text):
    assert redact(text) == text


async def test_no_layer_logs_a_key(redact, tmp_path):
    key = KEYS["github"]
    async with logmem.open(tmp_path, redactor=redact) as mem:
        tasks = Tasks(mem)
        await mem.session("c").add_messages([key])
        await tasks.distil(await tasks.complete(await tasks.create(key, metadata={"a": key}), key))
        await tasks.fail(await tasks.create("job"), ValueError(key))
        await import_file(mem, io.BytesIO(f"content,other\n{key},{key}\n".encode()))
        assert files_holding("REDACTED", tmp_path) and not files_holding(key, tmp_path)


async def test_a_greedy_redactor_breaks_no_layer_and_no_retry():
    def greedy(text):
        return re.sub(r"\d", "[0]", text)

    async with logmem.open(redactor=greedy) as mem, logmem.open(redactor=greedy) as copy:
        ana = mem.scope(user="ana")
        for _ in range(2):
            await ana.session("c").add_message(
                {"role": "user", "content": "I live in 7", "id": "a"}
            )
            await Tasks(ana).create("call 555", id="t1")
        await Tasks(ana).claim("w1")
        assert [m["content"] for m in await ana.session("c").messages()] == ["I live in [0]"]
        assert (await Consolidator(mem, moves).run()).added == 1
        await graphs.booking(ana).ainvoke({"messages": "Book 1"}, graphs.thread("t"))
        await export_to(mem, out := io.StringIO())
        await import_file(copy, io.BytesIO(out.getvalue().encode()))
        for each in (mem, copy):
            assert (await Tasks(each.scope(user="ana")).get("t1")).attempts == 1
            saved = await LogmemSaver(each.scope(user="ana")).aget_tuple(graphs.thread("t"))
            assert saved.pending_writes
            assert (await Consolidator(each, moves).run()).messages == 0
