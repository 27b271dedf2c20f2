"""Cutting the middle out of long texts, so that messages that must be sent fit a budget."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from logmem.api.sessions.messages import as_text
from logmem_projections.format.messages import Message

# A call's arguments must stay JSON, reasoning is signed, and media is useless in part.
_HOLDS_TEXT = ("content", "text", "output", "parts", "data")
_SHORTEST = 40


def clipped(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """The longest texts are cut first, and no more than is needed."""
    if fits(messages):
        return messages

    def cut_to(length: int) -> list[Message]:
        return [_within(message, length) for message in messages]

    # Doubling first keeps the cost near that of the result, however long the texts are.
    most = 2 * _SHORTEST
    while fits(cut_to(most)):
        most *= 2
    lengths = range(_SHORTEST, most)
    first_too_long = bisect_left(lengths, True, key=lambda length: not fits(cut_to(length)))
    return cut_to(lengths[max(first_too_long - 1, 0)])


def _within(value: Any, length: int) -> Any:
    if isinstance(value, list):
        return [_within(member, length) for member in value]
    if isinstance(value, str):
        note = f"\n[{len(value) - length:,} characters left out]\n"
        short = value[: length // 2] + note + value[len(value) - (length + 1) // 2 :]
        return short if len(short) < len(value) else value
    if not isinstance(value, dict) or value.get("type") == "reasoning" or "media_type" in value:
        return value
    if value.get("part_kind") == "tool-return":  # Pydantic AI keeps a result as any JSON value.
        text = as_text(value.get("content"))
        return value if (short := _within(text, length)) == text else value | {"content": short}
    if value.get("part_kind") == "thinking" or value.get("thought"):
        return value
    for name in value.keys() & ("functionResponse", "function_response"):
        if isinstance(result := value[name], dict):  # Gemini wants a result to stay an object.
            text = as_text(result.get("response"))
            if (short := _within(text, length)) != text:
                return value | {name: result | {"response": {"output": short}}}
    if value.get("type") in ("json", "text") and "value" in value:  # A result of Vercel's.
        text = as_text(value["value"])
        return (
            value if (short := _within(text, length)) == text else {"type": "text", "value": short}
        )
    return {
        name: _within(member, length)
        if name in _HOLDS_TEXT and not (name == "data" and isinstance(member, str))
        else member
        for name, member in value.items()
    }
