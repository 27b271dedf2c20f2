"""Reading a model's reply. It is accepted if it can be read in only one way, and else not at all.

An error quotes nothing of the reply, which may hold the user's words.
"""

import json
import re
from itertools import islice
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from logmem_projections.errors import LogmemError

Action = Literal["add", "supersede", "retire", "repeat"]

_LONGEST_REPLY = 200_000
_MOST_DECISIONS = 500
_MOST_PLACES_TRIED = 1000
_THOUGHT_BEGINS = re.compile(r"<think(?:ing)?>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT_ENDS = re.compile(r"</think(?:ing)?>|\[/THINK\]|<\|channel\|>final")
_JSON_BEGINS = re.compile(r'\{\s*"|\[\s*\{')
_FENCE = re.compile(r"^```\w*|```$")


class BadReply(LogmemError):
    """The model could not deal with these messages, though it may with others."""


class TooLong(BadReply):
    """The prompt or the reply did not fit the model's context, so a shorter prompt may do."""


class Reply(str):
    """A reply's text, with the tokens that the server says it read and wrote."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Decision(Struct):
    action: Action
    key: Annotated[str, Meta(max_length=100)]
    text: Annotated[str, Meta(max_length=1000)] | None = None
    sources: list[int] = []
    until: str | None = None


def _object_of(fields: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": [*fields], "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


# The same, in the subset of JSON Schema that servers can hold a model to.
_FIELDS = {
    "action": {"type": "string", "enum": [*get_args(Action)]},
    "key": {"type": "string"},
    "text": {"type": "string"},
    "sources": {"type": "array", "items": {"type": "integer"}},
    "until": {"type": "string"},
}
REPLY_SCHEMA = _object_of({"decisions": {"type": "array", "items": _object_of(_FIELDS)}})


def decisions_in(reply: object, messages: int) -> list[Decision]:
    if not isinstance(reply, str) or len(reply) > _LONGEST_REPLY:
        raise BadReply("the model must return its reply as a text of ordinary length")
    rows = _whole(reply)
    if rows is None:
        answer = _THOUGHT_ENDS.split(reply)[-1]
        if _THOUGHT_BEGINS.search(answer):
            raise BadReply("the reply ends while the model is still thinking")
        rows = _among_prose(answer) if (rows := _whole(answer)) is None else rows
    if len(rows) > _MOST_DECISIONS:
        raise BadReply(f"the reply has more than {_MOST_DECISIONS} decisions")
    return [_checked(row, messages) for row in rows]


def _whole(text: str) -> list[Any] | None:
    """The decisions, if the text is nothing but JSON. Only then may a decision stand alone."""
    try:
        value = json.loads(_FENCE.sub("", text.strip()))
    except (ValueError, RecursionError):
        return None
    return [value] if isinstance(value, dict) and "action" in value else _listed(value)


def _among_prose(text: str) -> list[Any]:
    found: list[list[Any]] = []
    end, is_cut = 0, False
    for start in islice(_JSON_BEGINS.finditer(text), _MOST_PLACES_TRIED):
        if start.start() < end:
            continue
        try:
            value, end = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            is_cut = is_cut or bool(found and '"action"' in text[start.start() :])
            continue
        if (rows := _listed(value)) is not None and rows not in found:
            found.append(rows)
    if len(found) != 1 or is_cut:
        many = "the reply holds more than one answer"
        raise BadReply(many if found else "the reply is not the JSON that was asked for")
    return found[0]


def _listed(value: Any) -> list[Any] | None:
    rows = value.get("decisions") if isinstance(value, dict) else value
    return rows if isinstance(rows, list) else None


def _checked(row: Any, messages: int) -> Decision:
    try:
        cited = row.get("sources") or []
        tidied = {"action": row["action"].strip().lower(), "key": row["key"].strip()}
        tidied["sources"] = cited if isinstance(cited, list) else [cited]
        decision = msgspec.convert(row | tidied, Decision, strict=False)
        (decision.text or "").encode()
    except (AttributeError, KeyError, UnicodeError, msgspec.ValidationError):
        raise BadReply("the reply is not the JSON that was asked for") from None
    decision.text = (decision.text or "").strip()
    if not decision.key or not decision.key.isprintable():
        raise BadReply("a decision has no usable key")
    if decision.action in ("add", "supersede") and not decision.text:
        raise BadReply("a decision has no text")
    if not all(1 <= number <= messages for number in decision.sources):
        raise BadReply("a decision cites a message that it was not shown")
    return decision
