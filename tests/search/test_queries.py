"""What people type: other spellings, other languages, relative dates, and "I" and "you"."""

import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from random import Random
from textwrap import wrap
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

import logmem
from logmem_projections.search.passages import MAX_CHARACTERS, passages_of
from logmem_projections.search.relative_dates import spans_in
from tests.search.support import contents

HASH = "9fceb02d0ae598e95dc970b74767f19372d61af8"
FILLER = "The travel budget is reviewed each quarter. "


@pytest.mark.parametrize(
    ("written", "typed"),
    [
        ("e-mail", "email"),
        ("email", "e-mail"),
        ("1,000", "1000"),
        ("1000", "1,000"),
        ("12,500.75", "12500.75"),
        ("useWebSocket.ts", "websocket"),
        ("web_socket", "websocket"),
        ("70s", "1970s"),
        ("1970s", "70s"),
        ("COVID-19", "covid19"),
        (HASH, HASH[:7]),
        (HASH + HASH[:24], HASH[:12]),
        ("1234567" + HASH[7:], "1234567"),
        (HASH[:7], HASH),
        ("Kubernetes", "kuberentes"),
        ("receive", "recieve"),
        ("Müller", "Mueller"),
        ("Mueller", "Müller"),
    ],
)
async def test_another_spelling_is_found_below_the_exact_one(embedded, written, typed):
    await embedded.remember_many([f"about {written}", "Something else", "order 12345678"])
    assert await contents(embedded, typed) == [f"about {written}"]
    await embedded.remember(f"a few more words about {typed}", at=datetime(2020, 1, 1, tzinfo=UTC))
    expected = [f"a few more words about {typed}"]
    # A short word that somebody used is taken as meant.
    expected += [] if typed == "recieve" else [f"about {written}"]
    assert await contents(embedded, typed) == expected


@pytest.mark.parametrize(
    ("written", "typed"), [("1.5", "15"), ("house", "horse"), ("cello", "hello")]
)
async def test_a_different_word_is_not_another_spelling(embedded, written, typed):
    await embedded.remember(written)
    assert await embedded.recall(typed) == []


@pytest.mark.parametrize("wrap", [str, lambda text: {"role": "tool", "content": text}, json.dumps])
async def test_the_escapes_of_json_in_a_string_are_undone(embedded, wrap):
    await embedded.remember(wrap(json.dumps({"city": "Zürich", "note": "🍕 \ud83d 北京"})))
    for query in ("Zürich", "zurich", "🍕", "北京", "city"):
        assert await embedded.recall(query), query


async def test_a_line_break_in_json_ends_a_word_but_a_path_is_left_alone(embedded):
    await embedded.remember_many([json.dumps({"log": "one\nfailed"}), r"C:\new\table"])
    assert len(await embedded.recall("failed")) == len(await embedded.recall("table")) == 1


async def test_languages_give_their_stems_and_stop_words(tmp_path):
    bills, weather, war = "Die Rechnungen liegen in den alten Häusern", "Die Luft ist kalt", "A war"
    async with logmem.open(tmp_path) as english:
        await english.remember_many([bills, weather, war, "She was running"])
        assert await english.recall("Haus") == []
        async with logmem.open(tmp_path, languages=["de", "en"]) as mem:
            for query in ("Rechnung", "Haus", "wo ist die Rechnung", "wo war die Rechnung"):
                assert await contents(mem, query) == [bills]
            assert await contents(mem, "when did the war end") == [war]
            assert await contents(mem, "runs") == ["She was running"]


@pytest.mark.parametrize("languages", [[], ["klingon"], ["xx"], "de", [None]])
async def test_an_unknown_language_is_refused_on_opening(languages):
    with pytest.raises(logmem.InvalidInput, match="languages"):
        await logmem.open(languages=languages)


async def test_a_relative_date_picks_that_day_or_week(clock):
    # A Thursday, so that yesterday is not in last week.
    now = datetime(2031, 3, 6, 15, tzinfo=UTC)
    clock.advance((now - datetime.now(UTC)).total_seconds())
    async with logmem.open(languages=["de", "en"]) as mem:
        for days in (40, 7, 1, 0):
            await mem.remember(f"We decided on plan {days}", id=str(days), at=now - timedelta(days))
        await mem.remember("Yesterday we decided, as last week", id="old", at=now - timedelta(400))
        for query, first in [
            ("what did we decide yesterday?", "1"),
            ("what did we decide last week?", "7"),
            ("what happened yesterday?", "1"),
            ("what did we decide 2 months ago", "40"),
            ("was war gestern?", "1"),
            ("was war vor 7 Tagen?", "7"),
        ]:
            assert (await mem.recall(query))[0].id == first, query


async def test_a_day_is_the_askers_day(clock):
    now = datetime(2031, 3, 6, 3, tzinfo=UTC)
    clock.advance((now - datetime.now(UTC)).total_seconds())
    async with logmem.open() as mem:
        await mem.remember("Cooked soup", at=now - timedelta(hours=6))
        await mem.remember("Cooked curry", at=now - timedelta(hours=30))
        for zone, dish in [("UTC", "Cooked soup"), ("America/Los_Angeles", "Cooked curry")]:
            assert (await contents(mem, "cooked yesterday", timezone=zone))[0] == dish
        for zone in ("Mars/Olympus", "", "../etc", "Europe"):
            with pytest.raises(logmem.InvalidInput, match="timezone"):
                await mem.recall("soup", timezone=zone)


async def test_today_as_a_setting_does_not_bury_the_match(embedded):
    await embedded.remember("Likes to cook risotto", at=datetime(2020, 1, 1, tzinfo=UTC))
    await embedded.remember("Paid the rent")
    assert (await contents(embedded, "what should I cook today?"))[0] == "Likes to cook risotto"


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("the day before yesterday", ("03-30", "03-31")),
        ("three days ago", ("03-29", "03-30")),
        ("last week", ("03-24", "03-31")),
        ("this month", ("04-01", "05-01")),
        ("last month", ("03-01", "04-01")),
        ("last weekend", ("03-29", "03-31")),
        ("last Tuesday", ("03-25", "03-26")),
        ("in the last 3 days", ("03-29", "04-02")),
        ("the last week of the course", None),
        ("my last name", None),
    ],
)
def test_relative_dates_are_read_in_local_time(text, days):
    now = datetime(2025, 4, 1, 0, 0, 1, tzinfo=ZoneInfo("Europe/Lisbon"))
    spans, _ = spans_in(text, now, ("en",))
    found = [tuple(f"{end:%m-%d %H}" for end in span) for span in spans]
    assert found == ([tuple(f"{day} 00" for day in days)] if days else [])


async def test_i_is_the_user_and_you_the_assistant(embedded):
    advice = FILLER * 40 + "For the database I recommend Postgres, since it has JSON columns."
    for turn in range(30):
        chat = embedded.scope(conversation=str(turn // 10))
        await chat.remember({"role": "user", "content": f"Tell me about topic {turn}"})
        await chat.remember({"role": "assistant", "content": advice if turn == 5 else FILLER * 40})
    await embedded.remember({"role": "user", "content": "My database at work is Oracle"})
    for query, role in [
        ("which database do I have?", "user"),
        ("which database did you recommend to me?", "assistant"),
        ("what did the assistant recommend for the database?", "assistant"),
    ]:
        assert (await embedded.recall(query))[0].content["role"] == role, query


async def test_chosen_metadata_fields_are_searched(tmp_path):
    metadata = {"files": ["src/payments.py"], "trip": {"city": "Porto"}, "secret": "swordfish"}
    async with logmem.open(tmp_path) as plain:
        await plain.remember("Fixed the bug", metadata=metadata)
        async with logmem.open(tmp_path, search_metadata=["files", "trip.city", "absent"]) as mem:
            assert await mem.recall("payments") and await mem.recall("porto")
            assert await mem.recall("swordfish") == await plain.recall("payments") == []


@pytest.mark.parametrize(
    ("said", "query"),
    [("Her beagle had puppies.", "puppy beagles"), ("Près du café.", "cafe"), ("会议改期", "会议")],
)
async def test_a_long_text_comes_with_the_passage_that_matched(embedded, said, query):
    await embedded.remember_many([f"{FILLER * 300}{said} {FILLER * 300}", said])
    short, long = await embedded.recall(query)
    assert short.passage is None
    assert said in long.passage and long.passage in long.content and len(long.passage) < 1000


@given(st.lists(st.sampled_from(["word ", "x" * 700, ". ", "\n\n", "。", " " * 900]), max_size=60))
def test_passages_hold_the_whole_text(pieces):
    passages = passages_of(text := "".join(pieces))
    assert "".join("".join(passages).split()) == "".join(text.split())
    assert all(0 < len(passage) <= MAX_CHARACTERS for passage in passages)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("25mg", "25 mg"),
        ("2.5kg", "2.5 kg"),
        ("90km/h", "90 km/h"),
        ("10000", "10 000"),
        ("5550199", "555 0199"),
    ],
)
async def test_spaces_in_numbers_do_not_matter(embedded, one, other):
    for written, typed in ((one, other), (other, one)):
        scope = embedded.scope(user=written)
        await scope.remember_many([f"It is {written} in all", "It is 7 mg, 7 kg or 7 km/h"])
        best = (await scope.recall(typed))[0]
        assert written in best.content and best.score > 0.4


@pytest.mark.parametrize(
    ("query", "days"),
    [
        ("我们昨天决定了什么", [1]),
        ("昨日の決定", [1]),
        ("三天前", [3]),
        ("上周", [4, 7]),
        ("先週の予定", [4, 7]),
        ("上周四", [7]),
        ("3月5日", [1]),
        ("since Monday", [0, 1, 3]),
        ("since yesterday", [0, 1]),
        ("since 2031-03-02", [0, 1, 3, 4]),
        ("since 3 March", [0, 1, 3]),
        ("上周以来", [0, 1, 3, 4, 7]),
    ],
)
async def test_dates_are_read_with_no_languages_and_since_reaches_to_now(clock, query, days):
    now = datetime(2031, 3, 6, 15, tzinfo=UTC)
    clock.advance((now - datetime.now(UTC)).total_seconds())
    async with logmem.open() as mem:
        for ago in (40, 7, 4, 3, 1, 0):
            await mem.remember("A note", id=str(ago), at=now - timedelta(ago))
        found = await mem.recall(query)
        assert [int(item.id) for item in found if item.score == found[0].score] == days


PICTURE = b64encode(Random(0).randbytes(30_000)).decode()


@pytest.mark.parametrize(
    "parts",
    [
        {"content": [{"type": "image", "source": {"type": "base64", "data": PICTURE}}, "A heron"]},
        {
            "parts": [
                {"inlineData": {"mimeType": "image/png", "data": PICTURE}},
                {"text": "A heron"},
            ]
        },
        {"content": f"![photo](data:image/png;base64,{PICTURE}) A heron"},
        {"content": f"data:image/png;base64,{PICTURE} A heron"},
        {"content": "\n".join(wrap(PICTURE, 76)) + "\n\nA heron"},
        {"content": json.dumps({"b64_json": PICTURE, "caption": "A heron"})},
    ],
)
async def test_base64_is_not_words(embedded, parts):
    await embedded.remember({"role": "user", **parts})
    [index] = [each.index for each in await _searched(embedded, "heron")]
    assert sum(len(segment.terms) for segment in index.segments) < 20


async def _searched(mem, query):
    assert await mem.recall(query)
    return mem._backend.indexes.searcher._indexes._in_use.values()
