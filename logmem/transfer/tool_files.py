"""The files that other tools keep: Claude Code's transcripts, and the MCP memory server's graph.

Each has one JSON object on a line. Neither format is documented, so no field's type is trusted.
"""

import re
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from logmem.api.sessions.messages import MESSAGE_KIND, said_in
from logmem.transfer.columns import MARKER

CLAUDE_CODE = "A transcript from Claude Code"
MEMORY_GRAPH = "The MCP memory server's graph"

# The lines that may come before a transcript's first message.
_BOOKKEEPING = ("summary", "file-history-snapshot", "queue-operation", "permission-mode")
_NOT_SAID = ("isMeta", "isCompactSummary", "isApiErrorMessage")
# What Claude Code puts into a user's turn by itself.
_INSERTED = re.compile(
    r"<(system-reminder|command-[a-z]+|local-command-[a-z]+|bash-[a-z]+|ide_[a-z_]+)>.*?</\1>",
    re.DOTALL,
)


def tool_of(value: object) -> str | None:
    if not isinstance(value, dict) or MARKER in value:
        return None
    kind, fields = value.get("type"), value.keys()
    if kind in ("entity", "relation") and fields & {"observations", "relationType"}:
        return MEMORY_GRAPH
    is_bookkeeping = kind in _BOOKKEEPING and fields & {"leafUuid", "snapshot", "sessionId"}
    is_turn = fields >= {"sessionId", "uuid", "type"} and fields & {"parentUuid", "message"}
    return CLAUDE_CODE if is_bookkeeping or is_turn else None


def rows_of(tool: str, line: dict[str, Any], skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    return _graph_rows(line, skipped) if tool == MEMORY_GRAPH else _transcript_rows(line, skipped)


def _transcript_rows(line: dict[str, Any], skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    role, message = line.get("type"), line.get("message")
    if (
        role not in ("user", "assistant")
        or not isinstance(message, dict)
        or any(map(line.get, _NOT_SAID))
    ):
        skipped["lines that are Claude Code's own records"] += 1
    elif line.get("isSidechain"):
        skipped["messages of subagents"] += 1
    elif not (text := _INSERTED.sub("", said_in(message)).strip()):
        skipped["tool calls, tool results, commands and reasoning"] += 1
    else:
        about = {"source": "claude-code", "project": line.get("cwd")}
        yield {
            MARKER: "memory",
            "id": line.get("uuid"),
            "conversation": line.get("sessionId"),
            "kind": MESSAGE_KIND,
            "content": {"role": role, "content": text.encode(errors="replace").decode()},
            "metadata": {name: value for name, value in about.items() if isinstance(value, str)},
            "at": line.get("timestamp"),
        }


def _graph_rows(line: dict[str, Any], skipped: Counter[str]) -> Iterator[dict[str, Any]]:
    """Each observation and each relation becomes a sentence that makes sense alone."""
    if line.get("type") == "relation":
        parts = line.get("from"), line.get("relationType"), line.get("to")
        about = dict(zip(("entity", "relation", "to"), parts, strict=True))
        texts = [f"{parts[0]} {str(parts[1]).replace('_', ' ')} {parts[2]}"]
    else:
        about = {"entity": line.get("name"), "entity_type": line.get("entityType") or "entity"}
        seen = line.get("observations") or [about["entity_type"]]
        texts = [
            f"{about['entity']}: {each}" for each in (seen if isinstance(seen, list) else [seen])
        ]
    if not all(isinstance(value, str) for value in about.values()):
        skipped["entities and relations that lack a name"] += 1
        return
    for text in texts:
        id = blake2b(text.encode(errors="replace"), digest_size=14).hexdigest()
        metadata = {"source": "mcp-memory", **about}
        yield {MARKER: "memory", "id": id, "kind": "note", "content": text, "metadata": metadata}
