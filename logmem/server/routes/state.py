"""Named state. An entry's version is its ETag, and `If-Match` is compare-and-set."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from logmem.api.memory import Memory
from logmem.client.errors import PreconditionFailed, UnsupportedType
from logmem.server.declared import expose
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import (
    Change,
    Entry,
    Forgotten,
    Given,
    Seconds,
    listing,
    shown,
)
from logmem_projections.errors import Conflict, InvalidInput, NotFound
from logmem_projections.format.events import Name

_T = TypeVar("_T")

JSON, BYTES, MERGE_PATCH = (
    "application/json",
    "application/octet-stream",
    "application/merge-patch+json",
)
_NO_VERSION = 2**62
_TRIES = 8
_MISSING = "this exact scope has no such key; check the key and the scope"
_ENTRY = {"return": Entry}


class Expiring(Given):
    ttl: Seconds | None = None


class Edit(Given):
    """`path` is keys and indexes into the value. For `increment`, `value` is the amount."""

    op: Literal["set", "increment", "append"]
    value: Any
    path: Annotated[tuple[str | int, ...], Meta(max_length=100)] = ()
    ttl: Seconds | None = None


class Edited(Struct):
    """The new number, the list's new length, or for `set` the entry's new version.

    The first two are null in the answer to a repeat, if the key has been forgotten since.
    """

    result: int | float | None


Entries = listing("Entries", "entries", Entry)

expose("GET", "/v1/state", Memory.list_named, Entries)
expose("POST", "/v1/find-state", Memory.find_named, Entries, body="Finding", needs="read")
expose("GET", "/v1/history/{key:path}", Memory.history, listing("Changes", "changes", Change))
expose(
    "GET",
    "/v1/state/{key:path}",
    Memory.fetch_entry,
    Entry,
    missing=_MISSING,
)


@route("PUT", "/v1/state/{key:path}", media_types=(JSON, BYTES), conditional=True, types=_ENTRY)
async def set_named(exchange: Exchange, key: Name, query: Expiring) -> Any:
    """Replace the value and its ttl. `If-None-Match: *` writes only if the key is absent."""
    body = exchange.body
    value = body if _media_type(exchange) == BYTES else msgspec.json.decode(body)
    return shown(
        await _if_matched(
            exchange, key, lambda mem, v: mem.set_named(key, value, if_version=v, ttl=query.ttl)
        )
    )


@route("PATCH", "/v1/state/{key:path}", media_types=(MERGE_PATCH,), conditional=True, types=_ENTRY)
async def update_named(exchange: Exchange, key: Name, query: Expiring) -> Any:
    """Apply an RFC 7386 merge patch. Gives the entry as it stood right after it."""
    if _media_type(exchange) not in (MERGE_PATCH, JSON):
        raise UnsupportedType(f"send the patch with `Content-Type: {MERGE_PATCH}`")
    patch = msgspec.json.decode(exchange.body)
    return shown(
        await _if_matched(
            exchange, key, lambda mem, v: mem.update_named(key, patch, if_version=v, ttl=query.ttl)
        )
    )


@route("DELETE", "/v1/state/{key:path}", conditional=True)
async def forget_named(exchange: Exchange, key: Name) -> Forgotten:
    """Remove the key."""
    if not await _if_matched(exchange, key, lambda mem, v: mem.forget_named(key, if_version=v)):
        raise NotFound(_MISSING)
    return Forgotten(True)


@route("POST", "/v1/state/{key:path}", conditional=True)
async def edit_named(exchange: Exchange, key: Name, body: Edit) -> Edited:
    """Change one place inside the value. `increment` and `append` never conflict."""
    path, value, ttl = body.path, body.value, body.ttl
    if body.op == "set":
        entry = await _if_matched(
            exchange, key, lambda mem, v: mem.set_at(key, path, value, if_version=v, ttl=ttl)
        )
        return Edited(entry.version)
    if b"if-match" in exchange.headers or b"if-none-match" in exchange.headers:
        raise InvalidInput(f"{body.op} takes no condition; use the op set")
    change = Memory.increment if body.op == "increment" else Memory.append_at
    return Edited(await exchange.once(lambda: change(exchange.sealed, key, path, value, ttl=ttl)))


def versions_in(header: bytes) -> list[int]:
    """A tag that this server did not make stands for a version that no key has."""
    tags = (tag.strip().removeprefix(b"W/").strip(b'"') for tag in header.split(b","))
    return [(tag.isdigit() and len(tag) < 19 and int(tag)) or _NO_VERSION for tag in tags]


async def _if_matched(
    exchange: Exchange, key: str, write: Callable[[Memory, int | None], Awaitable[_T]]
) -> _T:
    wanted, unwanted = exchange.headers.get(b"if-match"), exchange.headers.get(b"if-none-match")
    if unwanted is not None and (unwanted != b"*" or wanted is not None):
        raise InvalidInput("a write takes `If-Match`, or else `If-None-Match: *`")
    if wanted is None and unwanted is None:
        return await exchange.once(lambda: write(exchange.sealed, None))
    versions = [0] if wanted is None else versions_in(wanted)
    # `*` and a list leave the version open, so it is read, and may be stale by the write.
    is_open = wanted == b"*" or len(versions) > 1

    async def conditionally() -> _T:
        mem, attempt = exchange.sealed, exchange.attempt
        failure = Conflict("the key is absent; fetch it and try again")
        # A request with an `Idempotency-Key` has one write, and its repeats learn that outcome.
        for _ in range(_TRIES if is_open and attempt is None else 1):
            version = versions[0]
            if is_open and not (attempt and attempt.is_repeat):
                if entry := await mem.fetch_entry(key):
                    matches = wanted == b"*" or entry.version in versions
                    version = entry.version if matches else version
                elif wanted == b"*":
                    break
            try:
                return await write(mem, version)
            except Conflict as conflict:
                failure = conflict
                if version == versions[0]:
                    break
        raise PreconditionFailed(*failure.args)

    return await exchange.once(conditionally)


def _media_type(exchange: Exchange) -> str:
    given = exchange.headers.get(b"content-type", JSON.encode())
    return given.decode("latin-1").partition(";")[0].strip().lower()
