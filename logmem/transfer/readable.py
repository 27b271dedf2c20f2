"""LangGraph's checkpoints as plain JSON, beside the bytes that import needs."""

from typing import Any

from msgspec import MsgspecError, msgpack

from logmem.agents import checkpoints
from logmem.api.memory import Memory
from logmem.transfer.escapes import json_text
from logmem_projections.format.events import Set
from logmem_projections.format.values import MAX_EVENT_BYTES


async def readable_cell(memory: Memory, event: Set) -> dict[str, Any]:
    if not event.key.startswith("langgraph."):
        return {}
    names = {field: getattr(event.scope, field) for field in ("user", "agent", "conversation")}
    owner = memory.scope(**{field: name for field, name in names.items() if name is not None})
    place, values = await checkpoints.behind(owner, event.key, event.binary or event.value)
    shown = [{"channel": name, "value": _plain(*value)} for name, value in values if value[1]]
    if len(json_text(shown)) > MAX_EVENT_BYTES // 2:  # The row must still fit through import.
        return {"readable": "(too large to show here; the rows of the thread's writes show it)"}
    whole = {"thread": place.thread, "state": shown} if place else {"writes": shown}
    return {"readable": whole} if shown else {}


def _plain(format: str, data: bytes) -> Any:
    """No class is loaded and nothing is unpickled, so stored data runs no code."""
    try:
        if format == "msgpack":
            value = msgpack.decode(data, ext_hook=_fields_of)
            json_text(value)
            return value
    except (MsgspecError, TypeError, ValueError, RecursionError):
        pass
    return f"({len(data):,} bytes of {format})"


def _fields_of(code: int, data: memoryview) -> Any:
    """LangGraph writes an object as its module, its class and its fields."""
    match value := msgpack.decode(data, ext_hook=_fields_of):
        case [str(), str(), dict(fields), *_]:
            return {name: field for name, field in fields.items() if field not in (None, {}, [])}
        case [str(), str(), argument, *_]:
            return argument
    return value
