"""Export then import loses nothing, and the export is safe to open."""

import csv
import io
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import logmem
from logmem.transfer import export_to, import_file
from logmem.transfer.columns import SCOPE_FIELDS
from logmem.transfer.escapes import guard_cell, unguard_cell

AWKWARD = [
    *("=1+1", "+SUM(A1)", "-2", "@cmd", "\t=1", " =1", "'quoted", "'=1", '\'"a"', "", " "),
    *("a;=b", 'say "hi"', "two\nlines", "cr\r\nlf", "\x1b[2J", "\x00", "null", "7", "会议 🎉"),
]
VALUES = [*AWKWARD, None, True, -7, 1.0, 2**70, [], {}, {"role": ["=x"]}, b"", b"\xf8\x00\xff"]
EARLIER = datetime(1969, 7, 20, 20, 17, 40, 123456, UTC)


async def fill(mem):
    chat = mem.scope(user="=ana ", agent="bot", conversation="c\n1")
    for number, value in enumerate(VALUES):
        await chat.remember(value, at=EARLIER.replace(year=1969 - number), metadata={"=n": number})
        await chat.set_named(f"-key {number}", value)
    for text in filter(None, AWKWARD):
        await mem.scope(user=text).remember("x", id=text, kind=text, at=EARLIER, ttl=3600)
        await mem.scope(user=text).improve(text, weight=-0.5, note=text)
    await mem.set_named("patched", {"a": 1}, ttl=3600)
    await mem.update_named("patched", {"b": 2})
    await mem.forget(await mem.remember("a secret"))


async def answers(mem):
    chat = mem.scope(user="=ana ", agent="bot", conversation="c\n1")
    fields = ("id", "content", "kind", "metadata", "at", "feedback", "expires", *SCOPE_FIELDS)
    found = []
    for scope in (mem, chat):
        items, entries = await scope.recall(limit=None), await scope.list_named()
        found.append([[getattr(item, name) for name in fields] for item in items])
        found.append([(entry.key, entry.value, entry.at, entry.expires) for entry in entries])
    return repr(found)  # tells True from 1, and 1.0 from 1


async def exported(mem, format="jsonl"):
    out = io.StringIO(newline="")
    await export_to(mem, out, format)
    return out.getvalue()


@pytest.mark.parametrize("format", ["jsonl", "csv"])
async def test_a_store_moves_to_either_log_without_loss(embedded, mem, format):
    await fill(embedded)
    text = await exported(embedded, format)
    assert "a secret" not in text
    for added in (await embedded.count(), 0):
        assert (await import_file(mem, io.BytesIO(text.encode()))).added == added
        assert await answers(mem) == await answers(embedded)
    assert sorted((await exported(mem, format)).split("\n")) == sorted(text.split("\n"))


async def test_no_cell_is_a_formula_or_holds_an_escape_code(embedded):
    await fill(embedded)
    text = await exported(embedded, "csv")
    cells = [cell for row in csv.reader(io.StringIO(text, newline="")) for cell in row]
    assert "'=1+1" in cells
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []
    assert not set("".join(cells)) & set("\x1b\x00\r")


@settings(derandomize=True, deadline=None)
@given(st.text() | st.text("'\"=\\a\r "))
def test_a_guarded_cell_comes_back_as_it_was(text):
    assert unguard_cell(guard_cell(text)) == text


async def test_a_second_import_undoes_no_later_change(mem):
    await mem.remember("old", id="a")
    await mem.set_named("key", "old")
    data = (await exported(mem)).encode()
    await mem.forget("a")
    await mem.set_named("key", "new")
    await import_file(mem, io.BytesIO(data))
    assert (await mem.count(), await mem.fetch_named("key")) == (0, "new")


async def test_a_scope_exports_and_imports_only_its_own(embedded):
    await import_file(embedded, io.BytesIO(b"user,content\nana,hers\nbo,his\n"))
    assert "his" not in await exported(embedded.scope(user="ana"))
    with pytest.raises(logmem.InvalidInput, match="line 3"):
        await import_file(embedded.scope(user="ana"), io.BytesIO(b"user,text\nana,a\nbo,b\n"))
    assert await embedded.count() == 2


async def test_a_row_past_a_topics_own_limit_stops_the_import_before_it_writes(embedded):
    embedded._backend.log.batch_limit = 4096
    rows = b"content\n" + b"small\n" * 2500 + b"x" * 4000
    with pytest.raises(logmem.InvalidInput, match="line 2502 takes"):
        await import_file(embedded, io.BytesIO(rows))
    assert embedded.stats().appended == 0


async def test_a_transcript_comes_back_in_its_order(mem):
    turns = [{"role": role, "content": "ok"} for role in ("user", "assistant") * 3]
    await import_file(mem, io.BytesIO(json.dumps({"id": "c", "messages": turns}).encode()))
    for scope in (mem, mem.scope(conversation="c")):
        assert [item.content for item in await scope.recall(oldest_first=True)] == turns


async def test_a_memory_of_the_largest_size_comes_back(embedded, mem):
    with pytest.raises(logmem.InvalidInput, match="the event is") as refused:
        await embedded.remember("x" * (2**23 - 10), id="big")
    over = int(str(refused.value).split()[3].replace(",", "")) - 2**23
    content = "x" * (2**23 - 10 - over)
    await embedded.remember(content, id="big")
    await import_file(mem, io.BytesIO((await exported(embedded)).encode()))
    assert len((await mem.get("big")).content) == len(content)


async def test_a_value_that_grew_to_the_limit_comes_back_under_the_longest_names(embedded, mem):
    name = "\x01" * 1024
    names = dict.fromkeys(("user", "agent", "conversation"), name)
    halves = ["x" * (2**22 - 3), "y" * (2**22 - 4)]
    for half in halves:
        await embedded.scope(**names).append_at(name, [], half)
    with pytest.raises(logmem.InvalidInput, match="past the limit"):
        await embedded.scope(**names).set_at(name, [1], halves[1] + "y")
    data = (await exported(embedded)).encode()
    with pytest.raises(logmem.InvalidInput, match="line 1: the row's data is 8,388,609 bytes"):
        await import_file(mem, io.BytesIO(data.replace(b"yy", b"yyy", 1)))
    await import_file(mem, io.BytesIO(data))
    assert [*map(len, await mem.scope(**names).fetch_named(name))] == [*map(len, halves)]


async def test_what_is_no_file_is_refused(embedded):
    closed = io.StringIO()
    closed.close()
    for file in (None, b"content\nx\n", "a\0b", closed):
        with pytest.raises(logmem.InvalidInput):
            await import_file(embedded, file)
    for out in ("out.jsonl", io.BytesIO(), closed):
        with pytest.raises(logmem.InvalidInput, match="open text file"):
            await export_to(embedded, out)


async def test_anything_that_can_be_read_is_imported(embedded):
    class Body:
        read = io.BytesIO(b"content\nx\n").read

    assert (await import_file(embedded, Body())).added == 1


@pytest.mark.parametrize("format", ["jsonl", "csv"])
async def test_facts_move_with_their_versions_sources_and_givers(embedded, mem, format):
    ana = embedded.scope(user="ana")
    await ana.remember("Lives in Berlin", key="=home", at=EARLIER)
    for name in "abcd":
        said = await ana.session(name).add_message(f"I moved to {name}", id=f"said {name}")
        await ana.improve(await ana.remember(name, key="=home", sources=[said]), by="w1")
    await ana.session("c").replace(["summary"])
    await ana.retire("=home", sources=[await ana.session("e").add_message("I left")])
    text = await exported(embedded, format)
    for _ in range(2):
        assert (await import_file(mem, io.BytesIO(text.encode()))).retirements == 1
    assert sorted((await exported(mem, format)).split("\n")) == sorted(text.split("\n"))
    copy, current = mem.scope(user="ana"), []
    for name in "edcba":
        await copy.session(name).delete()
        assert await copy.recall(keyed=True) == []
        current.append((await copy.versions("=home"))[-1].content)
    assert current == ["d", "c", "b", "a", "Lives in Berlin"]


async def test_a_source_cannot_lie_in_another_users_scope(embedded):
    row = {
        "logmem_row": "memory",
        "user": "ana",
        "content": "x",
        "sources": [{"id": "a", "user": "bo"}],
    }
    with pytest.raises(logmem.InvalidInput, match="outside the row's scope"):
        await import_file(embedded, io.BytesIO(json.dumps(row).encode()))


async def test_a_column_makes_keys_only_when_it_is_mapped(embedded):
    rows = b"key,content,at\nhome,Lisbon,2025-06-01\nhome,Berlin,2025-01-01\n"
    await import_file(embedded.scope(user="plain"), io.BytesIO(rows))
    await import_file(embedded.scope(user="ana"), io.BytesIO(rows), columns={"key": "key"})
    assert await embedded.scope(user="plain").count(where={"key": "home"}) == 2
    assert [item.content for item in await embedded.scope(user="ana").recall()] == ["Lisbon"]
