"""`Idempotency-Key`: a repeat gets the first answer, and changes nothing.

The key is hashed with the scope and the route, so no two tenants share one. The write's ids and
intents are derived from that hash, so repeats that race, or that follow a crash, apply once. Its
answer is then kept for a day, as a reserved key of the scope.
"""

from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from logmem.api.handle import Handle
from logmem.client.errors import KeyReused
from logmem.runtime.timing import Clock
from logmem.server.exchange import Exchange
from logmem.server.routing import Route
from logmem.server.seals import Seals
from logmem.server.shapes import Entry, entry_of
from logmem_projections.errors import (
    Conflict,
    InvalidInput,
    OutcomeUnknown,
    QuotaExceeded,
    Unavailable,
)
from logmem_projections.format.conversion import Verbatim, redacted
from logmem_projections.format.events import RESERVED
from logmem_projections.rows import types

KEPT_SECONDS = 24 * 60 * 60
MAX_KEY_BYTES = 255

_PREFIX = RESERVED + "answer/"
_PART_OF_THE_REQUEST = (b"if-match", b"if-none-match")


class _Derived(Clock):
    def __init__(self, clock: Clock, seals: Seals, request: str) -> None:
        self.now, self.nonce = clock.now, clock.nonce  # type: ignore[method-assign]
        self._clock = clock
        self._ids = (seals.digest(request, number) for number in count())

    def stamp(self) -> tuple[datetime, str]:
        return self._clock.stamp()[0], next(self._ids)


async def once(route: Route, exchange: Exchange, key: bytes) -> Any:
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise InvalidInput(f"an Idempotency-Key has 1 to {MAX_KEY_BYTES} bytes; use a UUID")
    store, seals = exchange.serving.store, exchange.serving.seals
    name = seals.digest(exchange.scope, route.method, exchange.asgi["path"], key)
    conditions = [*map(exchange.headers.get, _PART_OF_THE_REQUEST)]
    request = seals.digest(name, sorted(exchange.query.items()), conditions, _hash(exchange.body))
    exchange.clock = _Derived(store.clock, seals, request)
    if route.notes.get("secret"):
        return await route.call(exchange)
    answers = Handle(store, exchange.scope)
    if (kept := await answers.fetch_named(_PREFIX + name)) is None:
        answer = await route.call(exchange)
        # A copy of an entry's value would outlive `forget_named`.
        bare = (
            replace(answer, value=None, value_base64=msgspec.UNSET)
            if route.answer is Entry
            else answer
        )
        record = redacted({"request": request, "answer": msgspec.to_builtins(bare)}, Verbatim)
        # The write has landed, so its answer must not become an error.
        with suppress(Conflict, QuotaExceeded, Unavailable, OutcomeUnknown):
            await answers.set_named(_PREFIX + name, record, if_version=0, ttl=KEPT_SECONDS)
        return answer
    if kept["request"] != request:
        raise KeyReused("this Idempotency-Key came with another request; use a new one for each")
    answer = msgspec.convert(kept["answer"], route.answer)
    return await _with_value(exchange, answer) if route.answer is Entry else answer


async def _with_value(exchange: Exchange, entry: Entry) -> Entry:
    """Its value at that version, or null if that has been forgotten."""
    mem = exchange.sealed
    current = await mem.fetch_entry(entry.key)
    if current and current.version == entry.version:
        value = current.value
    else:
        changes = await mem.history(entry.key)
        value = next((each.value for each in changes if each.version == entry.version), None)
    return entry_of(types.Entry(entry.key, value, entry.version, entry.at, entry.expires))


def _hash(body: bytes) -> bytes:
    return sha256(body).digest()
