import json
import re
from itertools import chain, count

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import logmem
from logmem.agents import PromptContext, count_tokens
from logmem.api.sessions import replacing
from tests.agents.shapes import SHAPES, assistant, ids_in, user

each_shape = pytest.mark.parametrize("shape", SHAPES)


@pytest.fixture
def session(embedded):
    return embedded.scope(user="ana").session("c1")


async def test_the_oldest_go_first_and_the_budget_is_used_to_the_token(session):
    messages = [user(f"message number {number}") for number in range(700)]
    await session.add_messages(messages)
    for kept in (2, 64, 65, 700):
        size = count_tokens(messages[-kept:])
        assert await session.window(max_tokens=size) == messages[-kept:]
        assert await session.window(max_tokens=size - 1) == messages[1 - kept :]
    assert await session.window() == await session.window(2048) != messages
    assert await session.window(max_tokens=1) == messages[-1:]
    assert await session.window(max_tokens=0) == []


@pytest.mark.parametrize("budget", [-1, None, 1.5, "9", True])
async def test_a_bad_budget_is_refused(session, budget):
    with pytest.raises(logmem.InvalidInput, match="max_tokens"):
        await session.window(max_tokens=budget)


@each_shape
async def test_trimming_never_keeps_a_result_without_its_call(session, shape):
    made, results = shape(["a", "b"])
    await session.add_messages([user("weather?"), *made, *results])
    assert await session.window(max_tokens=1) == [user("weather?"), *made, *results]
    await session.add_message(assistant("Sunny"))
    whole = [user("weather?"), *made, *results, assistant("Sunny")]
    assert await session.window(count_tokens(whole)) == whole
    assert await session.window(count_tokens(whole) - 1) == [whole[0], whole[-1]]
    assert await session.window(1) == [assistant("Sunny")]


@each_shape
@pytest.mark.parametrize("next_message", [user("hello?"), assistant("Sorry")])
async def test_a_call_that_a_crash_left_is_dropped_once_the_talk_moves_on(
    session, shape, next_message
):
    made, _ = shape(["a"])
    await session.add_messages([user("weather?"), *made])
    assert await session.window() == [user("weather?"), *made]
    await session.add_message(next_message)
    assert await session.window() == [user("weather?"), next_message]
    assert await session.count() == 3


@each_shape
async def test_half_answered_and_late_calls_leave_a_sendable_window(session, shape):
    made, (first, second) = shape(["a", "b"])
    await session.add_messages([user("weather?"), *made, first])
    assert await session.window() == await session.messages()
    await session.add_messages([user("hello?"), second])
    window = await session.window()
    called, answered = ids_in(window)
    assert called == answered and "b" not in called and window[-1] == user("hello?")


@each_shape
async def test_a_reused_call_id_pairs_with_its_own_result(session, shape):
    made, results = shape(["call_0"])
    await session.add_messages([user("one"), *made, *results, *made, user("two"), *made, *results])
    assert await session.window() == [user("one"), *made, *results, user("two"), *made, *results]


@each_shape
async def test_a_step_longer_than_one_read_stays_whole(session, shape):
    made, results = shape([f"c{number}" for number in range(150)])
    await session.add_messages([user("go"), *made, *results])
    assert await session.window(max_tokens=10) == [user("go"), *made, *results]


async def test_reasoning_stays_or_goes_with_its_call(session):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": []}
    made, results = SHAPES[1](["a"])
    await session.add_messages([user("go"), reasoning, *made, *results])
    assert await session.window(max_tokens=1) == [user("go"), reasoning, *made, *results]
    for abandoned in ([reasoning, *made], [reasoning]):
        await session.replace([*abandoned, user("hello?")])
        assert await session.window() == [user("hello?")]


async def test_odd_fields_never_break_a_window_or_a_prompt(embedded, session):
    odd = [None, 5, "text", [None, 5, [], {}, {"type": [], "id": {}, "function": 3}], {"type": {}}]
    fields = ("content", "tool_calls", "function_call", "turn_id", "type", "output")
    await session.add_messages(
        [assistant("x") | {field: value} for field in fields for value in odd]
    )
    await session.add_message("last")
    assert (await session.window())[-1] == user("last")
    context = PromptContext(embedded, search_memory=True)
    assert (await context.text("x text", session=session)).endswith("user: last\nuser: x text")


@st.composite
def histories(draw):
    """With what crashes and races leave: lost calls, lost results, and messages out of place."""
    shape, ids = draw(st.sampled_from(SHAPES)), (f"c{number}" for number in count())
    messages = []
    for step, size in draw(
        st.lists(st.tuples(st.sampled_from("uatt"), st.integers(1, 3)), max_size=9)
    ):
        text = "word " * size**2
        if step == "t":
            made, results = shape([next(ids) for _ in range(size)], text)
            messages += made + draw(st.permutations(results))
        else:
            messages.append((user if step == "u" else assistant)(text))
    damage = draw(
        st.lists(st.tuples(st.integers(0, 40), st.none() | st.integers(0, 40)), max_size=3)
    )
    for source, target in damage:
        if messages:
            moved = messages.pop(source % len(messages))
            if target is not None:
                messages.insert(target % (len(messages) + 1), moved)
    return [message | {"n": number} for number, message in enumerate(messages)], bool(damage)


@settings(max_examples=120)
@given(histories())
async def test_no_window_at_any_budget_holds_a_result_without_its_call(session, history):
    messages, damaged = history
    await session.replace(messages)
    whole = await session.window(10**6)
    assert damaged or whole == messages
    assert whole == [message for message in messages if message in whole]
    smallest, answered_anywhere = await session.window(1), set(ids_in(whole)[1])
    assert bool(smallest) == bool(whole)
    questions = [m for m in whole if m.get("role") == "user" and isinstance(m["content"], str)]
    # A window can change only where the budget meets the size of a suffix.
    sizes = [count_tokens(whole[start:]) for start in range(len(whole))]
    for budget in {size + step for size in sizes for step in (-1, 0)}:
        window = await session.window(budget)
        called, answered = ids_in(window)
        assert set(called) & answered_anywhere == set(answered)
        rest = window[1:] if window and window[0] in questions else window
        assert rest == whole[len(whole) - len(rest) :]
        if window and window != whole and questions:
            fits = count_tokens([questions[-1], whole[-1]]) <= budget
            assert questions[-1] in window or not fits
            assert window[0] in questions or not fits
        assert count_tokens(window) <= budget or window == smallest
    await session.add_message("moving on")
    called, answered = ids_in(await session.window(10**6))
    assert sorted(called) == sorted(answered)


async def test_the_cost_follows_the_window_and_not_the_session(session, monkeypatch):
    read, real = [], replacing.last_items

    async def counted(*arguments, **options):
        read.extend(items := await real(*arguments, **options))
        return items

    monkeypatch.setattr(replacing, "last_items", counted)
    costs = []
    for added in (200, 5000):
        await session.add_messages(["the same few words"] * added)
        read.clear()
        await session.window(max_tokens=200)
        await PromptContext(session.memory).messages("next", session=session)
        costs.append(len(read))
    assert 0 < costs[0] == costs[1] < 200


@pytest.mark.parametrize(
    ("text", "least", "most"),
    [
        ("The quick brown fox jumps over the lazy dog.", 9, 13),
        ("明天的会议改到下午三点", 11, 16),
        ("会議は明日の午後に変更されました", 16, 22),
        ("회의가 내일 오후로 변경되었습니다", 15, 22),
        ("if (x[i]!=y[j]) {n+=f(a,b);}", 15, 25),
        ("9f86d081884c7d659a2feaa0c55ad015", 16, 25),
    ],
)
def test_the_estimate_gives_cjk_and_code_their_due(text, least, most):
    assert least <= count_tokens(text) <= most


@pytest.mark.parametrize(
    ("text", "by_cl100k_base"),
    [
        ("Η αυριανή συνάντηση μεταφέρθηκε στις τρεις το απόγευμα", 48),
        ("تم تأجيل اجتماع الغد إلى الساعة الثالثة بعد الظهر", 34),
        ("הפגישה של מחר נדחתה לשלוש אחר הצהריים", 35),
        ("Վաղվա հանդիպումը տեղափոխվել է ժամը երեքին", 77),
        ("ხვალინდელი შეხვედრა სამ საათზე გადაიდო", 72),
        ("நாளைய கூட்டம் மதியம் மூன்று மணிக்கு மாற்றப்பட்டது", 67),
        ("🎉🙂🍕🚀🧠🦊", 17),
        ("👨‍👩‍👧‍👦🇵🇹👍🏽❤️✅", 35),
    ],
)
def test_the_estimate_is_near_a_real_count_for_other_scripts_and_emoji(text, by_cl100k_base):
    assert 0.9 <= count_tokens(text) / by_cl100k_base <= 1.25


@each_shape
def test_tool_traffic_counts(shape):
    assert count_tokens(shape(["a"], "word " * 500)[1]) > 500


def test_arguments_count_with_their_keys_and_a_picture_not_by_its_bytes():
    arguments = {f"key{number}": None for number in range(100)}
    call = assistant([{"type": "tool_use", "id": "a", "name": "f", "input": arguments}])
    assert count_tokens(call) > count_tokens(json.dumps(arguments))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab1" * 10**5}}
    assert count_tokens(user([picture])) == 1004


async def test_a_counter_is_a_function_or_a_tokenizer(session):
    class LikeTiktoken:
        def encode(self, text):
            raise ValueError("a special token")

        def encode_ordinary(self, text):
            return text.split()

    words = tokenizers.Tokenizer.from_str(
        json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "pre_tokenizer": {"type": "WhitespaceSplit"},
                "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"},
            }
        )
    )
    await session.add_messages(["a,b,c d,e,f"] * 5)
    for counter in (str.split, lambda text: len(text.split()), LikeTiktoken(), words):
        assert len(await session.window(18, counter=counter)) == 3
    words.truncation = tokenizers.Truncation(max_length=1)
    for bad in ("gpt-4o", 5, lambda text: None, lambda text: -1, words):
        with pytest.raises(logmem.InvalidInput, match=r"counter|tokenizer"):
            await session.window(counter=bad)


async def test_a_cut_window_begins_with_the_user(session):
    summary = {"role": "system", "content": "Earlier: a trip"}
    await session.add_messages([user("word " * 900), summary, assistant("Yes"), user("Thanks")])
    assert await session.window(100) == [summary, user("Thanks")]


@each_shape
async def test_the_question_is_found_behind_many_steps(session, shape):
    steps = [[*chain(*shape([f"c{number}"]))] for number in range(100)]
    await session.add_messages([user("go"), *chain(*steps)])
    wanted = [user("go"), *steps[-2], *steps[-1]]
    assert await session.window(count_tokens(wanted)) == wanted


@each_shape
async def test_clipping_cuts_a_long_result_to_the_budget_and_says_so(session, shape):
    made, results = shape(["a"], "first " + "word " * 6000 + "last")
    await session.add_messages([user("go"), *made, *results])
    context = PromptContext(session.memory, max_tokens=500, clip=True)
    for cut in (await session.window(500, clip=True), await context.messages(session=session)):
        assert cut[:2] == [user("go"), *made] and 490 < count_tokens(cut) <= 500
        assert re.search(r"first word.*characters left out.*word last", str(cut[2]))
    assert 490 < count_tokens(await context.text(session=session)) <= 500
    assert (await session.messages())[-1] == results[0]
