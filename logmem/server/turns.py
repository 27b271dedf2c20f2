"""`Prefer: turns`: each chat message in an answer also comes as logmem's one reader sees it.

So a page can show any provider's messages, and needs to know none of their shapes.
"""

from typing import Any

from msgspec import Struct

from logmem.api.sessions.messages import (
    MESSAGE_KIND,
    is_from_user,
    results_in,
    role_of,
    said_in,
    tool_traffic_in,
)
from logmem_projections.format.messages import common_form, is_chat


class Turn(Struct):
    """`calls` are the tools that it calls, with their arguments, and `results` what tools gave."""

    speaker: str
    name: str | None
    text: str
    calls: list[str]
    results: list[str]


def wants_turns(headers: dict[bytes, bytes]) -> bool:
    return headers.get(b"prefer") == b"turns"


def add_turns(answer: Any) -> None:
    for name in ("items", "sources", "derived"):
        items = answer.get(name) if isinstance(answer, dict) else getattr(answer, name, None)
        for item in items if isinstance(items, list) else ():
            content = item.get("content") if isinstance(item, dict) else None
            if is_chat(content) or (isinstance(content, dict) and item["kind"] == MESSAGE_KIND):
                item["turn"] = turn_of(item["content"])


def turn_of(message: dict[str, Any]) -> Turn:
    role = "tool" if results_in(message) else role_of(message) or "assistant"
    name, (calls, results) = common_form(message).get("name"), tool_traffic_in(message)
    speaker = "user" if is_from_user(message) else str(role)
    return Turn(speaker, name if isinstance(name, str) else None, said_in(message), calls, results)
