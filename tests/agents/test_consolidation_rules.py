"""What a model is shown, and what becomes of its decisions."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem.agents import Consolidator, OpenAICompatible, PromptContext, count_tokens
from tests.agents.models import decisions, moves, shown_in, stand_in_server
from tests.agents.shapes import assistant, user
from tests.agents.test_consolidation import facts

MARCH = datetime(2025, 3, 15, 3, tzinfo=UTC)


class Scripted:
    """Gives each reply in turn, and then no decisions."""

    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        reply = self.replies.pop(0) if self.replies else []
        return reply if isinstance(reply, str) else decisions(*reply)

    def texts(self, field="messages"):
        return [[row["text"] for row in shown_in(p).get(field, [])] for p in self.prompts]


@pytest.fixture
def ana(embedded):
    return embedded.scope(user="ana")


async def say(scope, chat, message, minutes=0):
    message = user(message) if isinstance(message, str) else message
    at = MARCH + timedelta(minutes=minutes)
    return await scope.scope(conversation=chat).remember(message, kind="message", at=at)


async def test_a_users_chats_are_read_as_one_timeline_and_a_late_import_too(mem):
    ana, model = mem.scope(user="ana"), Scripted()
    await say(ana, "a", "Good morning", 0)
    await say(ana, "a", "I sold it again", 2)
    await say(ana, "b", "I bought a Fiat", 1)
    await Consolidator(mem, model, timezone="America/Los_Angeles").run()
    await say(ana, "a", "From long ago", -9999)
    await Consolidator(mem, model).run()
    assert model.texts() == [
        ["Good morning", "I bought a Fiat", "I sold it again"],
        ["From long ago"],
    ]
    rows = shown_in(model.prompts[0])["messages"]
    assert [row["chat"] for row in rows] == [1, 2, 1] and rows[0]["date"] == "2025-03-14 Friday"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ([("add", "car", "Volvo", [1])], {"car": "Fiat", "car_2": "Volvo"}),
        (
            [("add", "pet", "Dog", [1]), ("add", "Pet", "Cat", [1])],
            {"car": "Fiat", "pet": "Dog", "pet_2": "Cat"},
        ),
        ([("add", "car", "Volvo", [2]), ("retire", "car", "", [1])], {"car": "Volvo"}),
        ([("add", "car", "Volvo", [2]), ("retire", "car", "", [2])], {"car": "Volvo"}),
        ([("add", "car", "Volvo", [1]), ("retire", "car", "", [2])], {"car_2": "Volvo"}),
        ([("retire", "pet", "", [2]), ("add", "pet", "Dog", [1])], {"car": "Fiat"}),
        ([("add", "pet", "Dog"), ("retire", "pet", "")], {"car": "Fiat"}),
        ([("supersede", "car", "Volvo", [3])], {"car": "Fiat"}),
        ([("retire", "car", "")], {}),
    ],
)
async def test_decisions_apply_in_order_and_an_add_never_overwrites(ana, reply, expected):
    await ana.remember("Fiat", key="car", kind="fact")
    await ana.session("c").add_messages(["one", "two", assistant("You drive a Volvo")])
    await Consolidator(ana, Scripted(reply)).run()
    assert dict(await facts(ana)) == expected


async def test_a_decision_with_no_sources_cites_the_users_best_match_or_last(ana):
    said = await ana.session("c").add_messages(["I keep bees", "Nice day", assistant("Bees!")])
    await Consolidator(ana, Scripted([("add", "a", "Keeps bees"), ("add", "b", "Other")])).run()
    assert {f.key: f.sources for f in await ana.recall(keyed=True)} == {
        "a": said[:1],
        "b": said[1:2],
    }


@pytest.mark.parametrize("again", [("repeat", "tea", "", [1]), ("add", "tea", "likes tea.", [1])])
async def test_a_fact_said_twice_stays_while_either_message_does(ana, again):
    consolidator = Consolidator(ana, Scripted([("add", "tea", "Likes tea", [1])], [again]))
    for chat in "ab":
        await ana.session(chat).add_message("I like tea")
        done = await consolidator.run()
    assert (done.added, done.repeated) == (0, 1)
    await ana.session("a").delete()
    assert await facts(ana) == [("tea", "Likes tea")]
    await ana.session("b").delete()
    assert await facts(ana) == []


async def test_an_appointment_ends_by_a_retirement_that_moves_with_it(ana, clock):
    today = datetime.now(UTC).date()
    replies = [
        [("supersede", "dentist", f"In {n}", [1], str(today + timedelta(n)))] for n in (3, 9)
    ]
    consolidator = Consolidator(ana, Scripted(*replies))
    for text in ("Dentist in three days", "It has moved"):
        await ana.session("c").add_message(text)
        await consolidator.run()
    clock.advance(6 * 86400)
    assert await facts(ana) == [("dentist", "In 9")]
    clock.advance(6 * 86400)
    assert await facts(ana) == []
    assert [(v.content, v.expires) for v in await ana.versions("dentist")] == [
        ("In 3", None),
        ("In 9", None),
    ]


async def test_chat_in_any_shape_is_read_and_other_kinds_when_asked(mem):
    ana, model = mem.scope(user="ana"), Scripted()
    await say(ana, "c", {"role": "user", "parts": [{"text": "Gemini"}]})
    await say(
        ana, "c", {"role": "user", "name": "Bo", "parts": [{"type": "text", "text": "Vercel"}]}
    )
    await ana.remember(user("No kind"))
    await ana.remember("A note", kind="note")
    await ana.remember("From mem0")
    assert (await Consolidator(mem, model).run()).passed_over == 2
    for _ in range(2):
        await Consolidator(mem, model, kinds=["message", "note", None]).run()
    assert model.texts() == [["Gemini", "Vercel", "No kind"], ["A note", "From mem0"]]
    assert shown_in(model.prompts[0])["messages"][1]["name"] == "Bo"


async def test_a_revised_message_is_read_again_once(mem):
    ana, model = mem.scope(user="ana"), Scripted()
    first, second = await ana.session("c").add_messages(["Lisbon", "Typo"])
    await ana.revise(second, user("Mended"))
    await Consolidator(mem, model).run()
    await ana.revise(first, user("Porto"))
    for _ in range(2):
        await mem.forget_named("consolidation/position")
        await Consolidator(mem, model).run()
    assert model.texts() == [["Lisbon", "Mended"], ["Porto"]]


async def test_logmems_own_blocks_and_data_urls_are_not_sent(ana):
    secret = await ana.remember("Has a secret garden", key="garden")
    prompt = await PromptContext(ana, profile_tokens=200).text("Hello")
    await ana.forget(secret)
    await ana.session("c").add_messages([prompt, "See data:image/png;base64,iVBORw0KGgo= please"])
    await Consolidator(ana, model := Scripted()).run()
    assert "garden" in prompt and "garden" not in str(model.prompts)
    assert model.texts()[0][1] == "See [a file] please"


async def test_each_prompt_fits_and_shows_every_key_and_each_message_once(ana):
    for number in range(150):
        await ana.remember(f"A fact about thing {number} " * 4, key=f"thing_{number}")
    said = [f"Message {number} of the user " * 5 for number in range(100)]
    for text in said:
        await ana.session("c").add_messages([text, assistant("A long answer. " * 200)])
    await ana.session("c").add_message("A huge paste. " * 9000)
    done = await Consolidator(ana, model := Scripted(), max_tokens=2500).run()
    assert [text for texts in model.texts() for text in texts if "Message" in text] == said
    assert done.calls == len(model.prompts) and done.messages == 201
    for prompt in model.prompts:
        shown = shown_in(prompt)
        assert count_tokens(prompt) <= 2500 and prompt[0] == model.prompts[0][0]
        assert len(shown["facts"]) + len(shown["keys"]) == 150
    assert all(model.texts("earlier")[1:-1])


async def test_a_dry_run_writes_nothing_and_a_budget_of_calls_holds(embedded, ana):
    await ana.session("c").add_messages([f"I live in {city}" for city in ("A", "B", "C")])
    consolidator, appended = Consolidator(embedded, moves, batch=1), embedded.stats().appended
    done = await consolidator.run(dry_run=True)
    assert [(d.action, d.text[-1]) for d in done.decisions] == [
        ("add", "A"),
        ("supersede", "B"),
        ("supersede", "C"),
    ]
    assert embedded.stats().appended == appended
    done = await consolidator.run(max_calls=2)
    assert (done.calls, done.messages, done.waiting, done.error) == (2, 2, 1, None) and done.tokens
    assert (await consolidator.run()).calls == 1 and await facts(ana) == [("home", "Lives in C")]


async def test_steering_reaches_the_model_and_bad_options_are_refused(ana):
    await ana.session("c").add_message("Hallo")
    await Consolidator(ana, model := Scripted(), instructions="Only travel.", language="de").run()
    assert model.prompts[0][0]["content"].endswith("language: de.\nOnly travel.")
    for options in (
        {"kinds": "note"},
        {"max_tokens": 100},
        {"timezone": "Mars"},
        {"instructions": 1},
    ):
        with pytest.raises(logmem.InvalidInput, match=next(iter(options))):
            Consolidator(ana, model, **options)


ROW = '{"action": "add", "key": "home", "text": "Porto", "sources": [1]}'


@pytest.mark.parametrize(
    ("reply", "is_taken"),
    [
        (f"[{ROW}]", True),
        (ROW, True),
        (f"[{ROW}]".replace("[1]", '["1"]').replace("add", "ADD"), True),
        (
            f'Given {{the}} form {{"decisions": [...]}}, I say {{"decisions": [{ROW}]}}. {{Done}}',
            True,
        ),
        (f'{{"decisions": []}}</think>{{"decisions": [{ROW}]}}', True),
        (f'<think>Perhaps {{"decisions": [{ROW}]}}', False),
        (f'{{"decisions": [{ROW}]}} or {{"decisions": []}}', False),
        (f'{{"decisions": [{ROW}, {{"action": "ret', False),
        (f'{{"decisions": [{ROW}]}} No: {{"decisions": [{{"action": "ret', False),
    ],
    ids=range(9),
)
async def test_a_reply_is_taken_if_it_reads_in_only_one_way(ana, reply, is_taken):
    await ana.session("c").add_message("I live in Porto")
    await Consolidator(ana, Scripted(reply)).run()
    assert await facts(ana) == [("home", "Porto")] * is_taken


async def test_one_bad_message_among_many_is_found_by_halving(ana):
    async def model(prompt):
        return "no" if "poison" in str(shown_in(prompt)["messages"]) else await moves(prompt)

    await ana.session("c").add_messages(
        ["hi"] * 40 + ["poison"] + ["hi"] * 40 + ["I live in Porto"]
    )
    done = await Consolidator(ana, model).run()
    assert (
        done.calls < 20 and done.messages >= 78 and await facts(ana) == [("home", "Lives in Porto")]
    )


def with_choice(**fields):
    return lambda _, answer: (200, {"choices": [answer["choices"][0] | fields]})


@pytest.mark.parametrize(
    "mishap",
    [
        with_choice(finish_reason="length"),
        with_choice(message={"role": "assistant", "content": None, "refusal": "No"}),
        lambda *_: (200, {"choices": []}),
        lambda *_: (400, {"error": {"code": "content_filter"}}),
    ],
    ids=range(4),
)
async def test_a_reply_that_is_cut_or_empty_is_not_applied_and_the_chat_goes_on(ana, mishap):
    await ana.session("c").add_messages(["I live in Berlin", "Hello"])
    with stand_in_server([mishap]) as (url, _):
        done = await Consolidator(ana, OpenAICompatible("m", url=url), batch=1).run()
    assert (done.messages, done.waiting, await facts(ana)) == (1, 1, []) and done.error


async def test_an_option_that_the_server_refuses_stops_the_run_and_defers_nothing(ana):
    await ana.session("c").add_messages([f"I live in {number}" for number in range(10)])
    refusal = (
        400,
        {"error": {"message": "Unsupported value: 'temperature'", "param": "temperature"}},
    )
    with stand_in_server([lambda *_: refusal]) as (url, _):
        model = OpenAICompatible("m", url=url, temperature=0)
        done = await Consolidator(ana, model).run()
        assert done.calls == 1 and "400 about temperature" in done.error
        assert (await Consolidator(ana, model).run()).calls == 1


@pytest.mark.parametrize("server", ["cuts in silence", "refuses", "has a frugal tokenizer"])
async def test_a_small_context_shrinks_the_batch_and_loses_no_message(ana, server):
    said, read = [f"Message {number}, with some more words in it" for number in range(600)], []

    def answer(body, whole):
        size = count_tokens(body["messages"])
        if server == "refuses" and size > 4096:
            return 400, {"error": {"code": 400, "type": "exceed_context_size_error"}}
        if size <= 4096 or "frugal" in server:
            read.extend(
                row["text"] for row in json.loads(body["messages"][-1]["content"])["messages"]
            )
        counted = size * 6 // 10 if "frugal" in server else min(size, 4096)
        return 200, whole | {"usage": {"prompt_tokens": counted, "completion_tokens": 9}}

    await ana.session("c").add_messages(said)
    with stand_in_server([answer] * 50) as (url, _):
        done = await Consolidator(ana, OpenAICompatible("m", url=url)).run()
    assert [*dict.fromkeys(read)] == said and done.calls <= 9 and done.error is None


async def test_a_plan_and_a_cursor_of_the_last_release_are_honoured(ana):
    await ana.session("c").add_messages(["I live in Berlin", "Bye"])
    first, last = await ana.scope(conversation="c").recall(oldest_first=True)
    plan = {
        "conversation": "c",
        "cursor": {"log": "", "offset": last.offset, "id": last.id, "deferred": [], "at": None},
        "cursor_version": 0,
        "messages": [logmem.jsonable(list(first.to_dict().values()))],
        "steps": [
            {"id": "s", "key": "home", "text": "Berlin", "at": first.at.isoformat(), "sources": [0]}
        ],
    }
    await ana.remember(json.dumps(plan).encode(), id="consolidation-0", kind="consolidation")
    assert (await Consolidator(ana, Scripted()).run()).calls == 0
    assert await facts(ana) == [("home", "Berlin")]
