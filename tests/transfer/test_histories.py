"""ChatGPT's and Claude's exports, and folders of notes."""

import io
import json
import os
import tracemalloc
import zipfile
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import logmem
from logmem.transfer import import_file
from logmem.transfer.reading import ReadOptions, check_file
from tests.transfer.test_reading import EVERYONE, assert_read_or_refused, json_values, read


def node(parent, role, *parts, **more):
    content = {"content_type": "text", "parts": list(parts)}
    message = {"author": {"role": role}, "create_time": 1714557601.5, "content": content}
    return {"parent": parent, "message": message | more}


def chatgpt(name="c-1", **more):
    mapping = {
        "root": {"parent": None, "message": None},
        "rules": node("root", "system", ""),
        "ask": node("rules", "user", {"content_type": "image_asset_pointer"}, "Where is this?"),
        "draft": node("ask", "assistant", "A discarded draft"),
        "call": node("ask", "assistant", "search()", recipient="web"),
        "result": node("call", "tool", "a page"),
        "reply": node("result", "assistant", "Porto \ud83d", create_time=None),
        **more,
    }
    return {"id": name, "title": "Trip", "current_node": [*mapping][-1], "mapping": mapping}


def claude_message(name, parent, sender, text, **more):
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": text}]
    place = {"uuid": name, "parent_message_uuid": parent, "created_at": "2025-04-01T10:00:01Z"}
    return place | {"sender": sender, "text": f"hm {text}", "content": content} | more


CLAUDE = {
    "uuid": "c-2",
    "name": "Garden",
    "chat_messages": [
        claude_message("a", "0", "human", "When?", attachments=[{"extracted_content": "garlic"}]),
        claude_message("b", "a", "assistant", "A discarded draft"),
        claude_message("c", "a", "assistant", "In autumn."),
    ],
}


def as_file(*conversations):
    return io.BytesIO(json.dumps(conversations).encode())


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in files.items():
            archive.writestr(name, json.dumps(value))
    return out.getvalue()


async def said(mem, name):
    return [(each["role"], each["content"]) for each in await mem.session(name).messages()]


async def test_the_branch_last_seen_becomes_a_session_and_a_later_export_adds_the_rest(mem):
    ana = mem.scope(user="ana")
    reading = await import_file(ana, as_file(chatgpt()))
    assert await said(ana, "c-1") == [("user", "Where is this?"), ("assistant", "Porto ?")]
    items = await ana.recall()
    assert {item.at for item in items} == {datetime(2024, 5, 1, 10, 0, 1, 500_000, UTC)}
    assert items[0].metadata == {"source": "chatgpt", "title": "Trip"}
    assert sorted(reading.skipped.values()) == [1, 1, 1, 2]

    await ana.forget("ask")
    appended = mem.stats().appended
    reading = await import_file(ana, as_file(chatgpt(more=node("reply", "user", "Thanks"))))
    assert (reading.added, mem.stats().appended - appended) == (1, 1)
    assert [text for _, text in await said(ana, "c-1")] == ["Porto ?", "Thanks"]


async def test_claudes_export_with_parents_and_without(embedded):
    old = [{"uuid": "m", "sender": "human", "text": "Hi"}, {"sender": "assistant", "text": "Yes"}]
    reading = await import_file(embedded, as_file(CLAUDE, {"uuid": "old", "chat_messages": old}))
    assert await said(embedded, "c-2") == [("user", "When?\n\ngarlic"), ("assistant", "In autumn.")]
    assert await said(embedded, "old") == [("user", "Hi"), ("assistant", "Yes")]
    assert reading.skipped["messages that were edited or regenerated"] == 1


@pytest.mark.parametrize(
    "files",
    [
        {"conversations.json": [chatgpt("a"), chatgpt("b")], "user.json": {"content": "no"}},
        {"x/conversations-000.json": [chatgpt("a")], "x/conversations-001.json": [chatgpt("b")]},
    ],
)
def test_the_zip_reads_like_its_conversations(files):
    assert [event.scope.conversation for event in read(zipped(files))] == [*"aabb"]


async def test_the_folder_that_it_unpacks_to_does_too(embedded, tmp_path):
    files = {f"conversations-00{n}.json": [chatgpt(str(n))] for n in range(2)}
    zipfile.ZipFile(io.BytesIO(zipped(files | {"readme.txt": ""}))).extractall(tmp_path)
    assert (await import_file(embedded, tmp_path)).added == 4


def test_a_zip_that_is_cut_short_damaged_or_something_else_is_refused():
    whole = zipped({"conversations.json": [chatgpt()]})
    for data in (whole[:-30], whole[:90] + b"\xff" + whole[91:], zipped({"xl/workbook.xml": ""})):
        with pytest.raises(logmem.InvalidInput, match=r"damaged|not JSON|not valid"):
            read(data)


@given(st.data())
def test_any_value_anywhere_in_a_conversation_is_read_or_refused(data):
    place = whole = json.loads(json.dumps(data.draw(st.sampled_from([chatgpt(), CLAUDE]))))
    while True:
        step = data.draw(
            st.sampled_from([*place] if isinstance(place, dict) else range(len(place)))
        )
        if not (
            place[step] and isinstance(place[step], dict | list) and data.draw(st.integers(0, 3))
        ):
            break
        place = place[step]
    place[step] = data.draw(json_values | st.sampled_from(["ask", "reply", "c"]))
    assert_read_or_refused(json.dumps([whole]).encode())


def test_a_large_export_is_streamed_out_of_its_zip():
    chats = [chatgpt(str(n), long=node("reply", "user", "x" * 40_000)) for n in range(400)]
    data = io.BytesIO(zipped({"conversations.json": chats}))
    tracemalloc.start()
    try:
        with check_file(data, EVERYONE, ReadOptions()) as checked:
            assert sum(1 for _ in checked) == 1200
        assert tracemalloc.get_traced_memory()[1] < 400 * 40_000 / 4
    finally:
        tracemalloc.stop()


TEAM = """---
tags: ops
---
# Notes

Deploys go out on Tuesday.

```sh
# not a heading
```

## Database
### Ports
Use port 5433.
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "notes/work/.git").mkdir(parents=True)
    (tmp_path / "notes/work/.git/HEAD.txt").write_text("hidden")
    (tmp_path / "notes/work/team.md").write_text(TEAM)
    (tmp_path / "notes/likes.txt").write_text("Likes tea\n# and cats")
    return tmp_path / "notes"


async def notes_in(mem):
    items = await mem.recall(kind="note", limit=None)
    return sorted(
        (item.metadata["path"], item.metadata["headings"], item.content) for item in items
    )


async def test_notes_follow_their_folder_through_edits_undoing_and_deleting(mem, folder):
    await import_file(mem.scope(user="bo"), folder)
    ana, team = mem.scope(user="ana"), folder / "work/team.md"
    await import_file(ana, folder)
    first = await notes_in(ana)
    assert first == [
        ("likes.txt", [], "Likes tea\n# and cats"),
        ("work/team.md", ["Notes"], TEAM.partition("\n\n## D")[0]),
        ("work/team.md", ["Notes", "Database", "Ports"], "## Database\n### Ports\nUse port 5433."),
    ]
    for port in ("6000", "5433", "6000", "5433"):
        team.write_text(TEAM.replace("5433", port))
        reading = await import_file(ana, folder)
        assert (reading.added, reading.removed) == (1, 1)
        assert [item.content[-5:-1] for item in await ana.recall("port")] == [port]
    appended = mem.stats().appended
    await import_file(ana, folder)
    await import_file(ana, team.parent.parent / "likes.txt", format="notes")
    assert (await notes_in(ana), mem.stats().appended) == (first, appended)
    team.unlink()
    assert (await import_file(ana, folder)).removed == 2
    assert (await import_file(mem, folder)).removed == 0
    assert await notes_in(mem.scope(user="bo")) == first


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_notes_saved_on_windows_are_the_same_notes(embedded, folder, encoding):
    await import_file(embedded, folder)
    (folder / "work/team.md").write_bytes(TEAM.replace("\n", "\r\n").encode(encoding))
    reading = await import_file(embedded, folder)
    assert (reading.memories, reading.added, reading.removed) == (3, 0, 0)


async def test_what_cannot_be_read_is_reported_and_keeps_its_notes(embedded, folder):
    await import_file(embedded, folder)
    before = await notes_in(embedded)
    (folder / "likes.txt").write_bytes("Café".encode("cp1252"))
    (folder / "photo.png").write_bytes(b"")
    (folder / "empty.md").write_text(" \n")
    (folder / "link.md").symlink_to(folder / "work/team.md")
    os.mkfifo(folder / "pipe.txt")
    reading = await import_file(embedded, folder)
    assert sum(reading.skipped.values()) == 5 and "'likes.txt' is left out" in reading.notes[0]
    assert await notes_in(embedded) == before


async def test_a_long_note_is_cut_between_paragraphs_and_loses_nothing(embedded, tmp_path):
    paragraphs = [f"{number:03} " + "word " * 100 + "." for number in range(40)]
    (tmp_path / "long.md").write_text("\n\n".join(paragraphs))
    await import_file(embedded, tmp_path / "long.md")
    parts = [text for *_, text in await notes_in(embedded)]
    assert "\n\n".join(parts) == "\n\n".join(paragraphs) and max(map(len, parts)) <= 4000
