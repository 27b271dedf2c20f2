"""Other products' files, as they are delivered."""

import io
import json
import zipfile

import pytest

import logmem
from logmem.transfer import import_file

SESSION = "0a6afc57-2f31-4cb4-8ff0-01247f50c64c"


def chatgpt(name, text):
    message = {"author": {"role": "assistant"}, "content": {"parts": [text]}, "create_time": 1.7e9}
    return {"id": name, "title": "T", "create_time": 1.7e9, "mapping": {"m": {"message": message}}}


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return out.getvalue()


def lines(*values):
    return "\n".join(map(json.dumps, values)).encode()


def page(numbers, **paging):
    return paging | {"results": [{"id": f"m{n}", "memory": f"Fact {n}"} for n in numbers]}


async def imported(mem, content):
    return await import_file(mem, io.BytesIO(content))


async def said(mem):
    return [item.content["content"] for item in await mem.recall(oldest_first=True)]


async def test_mem0s_pages_are_read_whole_and_a_missing_one_is_pointed_out(embedded):
    first = page(range(30), count=50, next="page=2", previous=None)
    second = page(range(30, 50), count=50, next=None, previous="page=1")
    assert "only 30 of 50" in str((await imported(embedded, lines(first))).notes)
    for both in (lines(first, second), lines([first, second])):
        assert (await imported(embedded, both)).notes == []
    assert [item.metadata for item in await embedded.recall(limit=None)] == [{}] * 50
    assert "top_k" in str((await imported(embedded, lines(page(range(20))))).notes)


async def test_a_conversation_with_no_mapping_is_skipped_and_markers_are_removed(embedded):
    text = 'Visit \ue200entity\ue202["city","Porto",0]\ue201 in May. \ue200cite\ue202turn0\ue201'
    broken = {"id": "b", "title": "T", "create_time": 1}
    reading = await imported(
        embedded, lines([broken, chatgpt("a", text), broken | {"mapping": None}])
    )
    assert reading.skipped == {"conversations with no messages": 2}
    assert await said(embedded) == ["Visit Porto in May."]


async def test_the_privacy_portals_zip_of_zips_imports_packed_or_not(embedded, tmp_path):
    inner = zipped({"conversations-000.json": [chatgpt("a", "Hello")]})
    whole = zipped(
        {"User Online Activity/Conversations_1-chatgpt-0001.zip": inner, "report.html": b""}
    )
    zipfile.ZipFile(io.BytesIO(whole)).extractall(tmp_path)
    assert (await imported(embedded, whole)).added == 1
    assert (await import_file(embedded.scope(user="ana"), tmp_path)).added == 1


async def test_claudes_manifest_needs_its_zips(embedded, tmp_path):
    manifest = tmp_path / "manifest-1.json"
    manifest.write_text(
        json.dumps({"data_files": [{"export_url": "https://example.com"}]}, indent=1)
    )
    for place, cause in ((manifest, "download the zips"), (tmp_path, "only what is skipped")):
        with pytest.raises(logmem.InvalidInput, match=cause):
            await import_file(embedded, place)
    chat = {"uuid": "c", "chat_messages": [{"uuid": "m", "sender": "human", "text": "Hello"}]}
    (tmp_path / "conversations-000.zip").write_bytes(zipped({"conversations.json": [chat]}))
    (tmp_path / "projects-000.zip").write_bytes(zipped({"projects/p.json": {}}))
    assert (await import_file(embedded, tmp_path)).added == 1


async def test_a_claude_code_transcript_becomes_a_session(embedded, tmp_path):
    def turn(number, role, content, **more):
        place = {"uuid": f"u{number}", "parentUuid": None, "sessionId": SESSION}
        message = {"role": role, "content": content}
        return (
            {"type": role, "message": message, "timestamp": "2026-01-20T11:57:17Z"} | place | more
        )

    (tmp_path / f"{SESSION}.jsonl").write_bytes(
        lines(
            {"type": "summary", "summary": "Ports", "leafUuid": "u1"},
            turn(1, "user", "Which port?<system-reminder>Be brief</system-reminder>"),
            turn(2, "assistant", [{"type": "tool_use", "id": "t", "name": "Read", "input": {}}]),
            turn(3, "user", [{"type": "tool_result", "tool_use_id": "t", "content": "5433"}]),
            turn(4, "user", "Look for it", isSidechain=True),
            {"type": "a-later-kind-of-line"},
            turn(5, "assistant", [{"type": "text", "text": "Port 5433."}]),
        )
    )
    reading = await import_file(embedded, tmp_path)
    assert await said(embedded.scope(conversation=SESSION)) == ["Which port?", "Port 5433."]
    assert sum(reading.skipped.values()) == 5


async def test_the_mcp_memory_servers_graph_becomes_memories(embedded):
    graph = lines(
        {"type": "entity", "name": "Ana", "entityType": "person", "observations": ["Likes tea"]},
        {"type": "entity", "name": "Acme", "entityType": "company", "observations": []},
        {"type": "relation", "from": "Ana", "to": "Acme", "relationType": "works_at"},
    )
    assert [(await imported(embedded, graph)).added for _ in range(2)] == [3, 0]
    contents = {item.content for item in await embedded.recall()}
    assert contents == {"Ana: Likes tea", "Acme: company", "Ana works at Acme"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"content": "x", "priority": NaN}\n{"content": "y"}', "(?i)nan"),
        (b'# My notes\n{"content": "x"}\n{"content": "y"}', "line 1: .*comment"),
        (b'{"content": "x"}\n// Later\n{"content": "y"}', "line 2: .*comment"),
        (b"id,content\n1,x\n# Later\n2,y", "line 3: .*comment"),
    ],
)
async def test_a_bad_row_is_refused_for_its_true_cause(embedded, content, cause):
    with pytest.raises(logmem.InvalidInput, match=cause):
        await imported(embedded, content)
