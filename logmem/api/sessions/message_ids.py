"""Which id a message is stored under.

It keeps its own "id" field, so that a retry adds nothing, unless another memory has that id: some
SDKs give every message the same one. An id of None has one generated.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from logmem.api.calls import verbatim
from logmem.api.handle import Handle
from logmem.api.memory_writes import NewMemory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.messages import MESSAGE_KIND, Message, checked_message
from logmem.engine.options import Consistency
from logmem_projections.errors import InvalidInput, ScopeError
from logmem_projections.format.values import check_name
from logmem_projections.query.lookups import GetExact
from logmem_projections.rows.types import Item


def batch_of(chat: Handle, messages: Iterable[Any]) -> list[NewMemory]:
    """Redacted, so that each can be compared with what is stored."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidInput(
            f"messages must be a list, not {type(messages).__name__}; use add_message for one"
        )
    batch: list[NewMemory] = []
    taken: set[str | None] = set()
    for index, given in enumerate(messages):
        try:
            message = checked_message(given)
        except InvalidInput as error:
            raise InvalidInput(f"item {index}: {error}") from None
        own = own_id(message)
        batch.append(NewMemory(as_stored(chat, message), None if own in taken else own))
        taken.add(own)
    return batch


def as_stored(chat: Handle, message: Message) -> Any:
    redacted = backend_of(chat).redact(message)
    return message if redacted is message else verbatim(redacted)  # Or it is redacted twice.


def own_id(message: Message) -> str | None:
    try:
        return check_name(message["id"], "id") if "id" in message else None
    except InvalidInput:
        return None


async def yield_before_adding(chat: Handle, batch: list[NewMemory], *, to_gone: bool) -> None:
    """Give up the ids that other memories have, and with `to_gone` those of forgotten ones."""
    holders = await _holders(chat, batch, "fresh")
    for new in batch:
        if new.id in holders:
            holder = holders[new.id]
            if to_gone if holder is None else _differs(holder, new):
                new.id = None
        elif new.id and await _is_used_below(chat, new):
            new.id = None


async def yield_before_replacing(chat: Handle, batch: list[NewMemory]) -> None:
    """Replacing frees the ids of the messages that it removes, and no others."""
    holders = await _holders(chat, batch, "fresh")
    for new in batch:
        if new.id in holders and not _is_message(holders[new.id]):
            new.id = None


async def add_displaced(
    chat: Handle, batch: list[NewMemory], spares: Mapping[str, str], ids: list[str]
) -> list[str]:
    """Store under its spare each message whose id another worker took just before the write."""
    holders = await _holders(chat, batch, "local")
    lost = {
        name: replace(new, id=spares[name])
        for name, new in zip(ids, batch, strict=True)
        if (holder := holders.get(name)) and _differs(holder, new)
    }
    if lost:
        await chat.remember_many(lost.values(), kind=MESSAGE_KIND)
    return [spares[name] if name in lost else name for name in ids]


async def _is_used_below(chat: Handle, new: NewMemory) -> bool:
    """Whether a narrower scope's memory would make the message's id ambiguous."""
    try:
        holder = await chat.get(str(new.id), consistency="local")
    except ScopeError:
        return True
    return holder is not None and _differs(holder, new)


async def _holders(
    chat: Handle, batch: list[NewMemory], consistency: Consistency
) -> dict[str, Item | None]:
    """The batch's ids that this exact scope has used, with their memories, or None if gone."""
    names = [new.id for new in batch if new.id]
    read = GetExact(scope_of_handle(chat), names)
    return await backend_of(chat).read(read, consistency) if names else {}


def _is_message(item: Item | None) -> bool:
    return item is not None and item.kind == MESSAGE_KIND


def _differs(holder: Item, new: NewMemory) -> bool:
    return not _is_message(holder) or bool(holder.content != new.content)
