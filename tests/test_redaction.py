"""The keys here are random letters in each service's shape."""

import random
import string

import pytest

from logmem.redaction import Secrets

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


@pytest.mark.parametrize(
    "text",
    [
        "",
        "My password manager is great, and the key is under the mat.",
        f"commit {letters(40, '0123456789abcdef')}, order 3f2504e0-4f89-11d3-9a0c-0305e82c3301",
        "half \ud83d",
    ],
)
def test_ordinary_text_is_left_alone(redact, text):
    assert redact(text) == text
