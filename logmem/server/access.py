"""Whose request it is, and whether that token has room for another."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from urllib.parse import parse_qsl

from msgspec.structs import replace

from logmem.client.errors import RateLimited, Unauthorized
from logmem.server.tenant import outside_scope
from logmem.server.tokens import LEASE_SECONDS, Grant
from logmem_projections.errors import InvalidInput, Unavailable
from logmem_projections.format.events import Scope
from logmem_projections.format.values import check_name

SCOPE_FIELDS = ("user", "agent", "conversation")

_BURST_SECONDS = 10
_TOKENS_KEPT = 100_000
_QUERIES_KEPT = 64
_SHORT_QUERY = 256


@dataclass(frozen=True)
class Limits:
    """The limits for each token, on each server. `rate` is requests a second, and 0 sets none."""

    rate: float = 2000
    streams: int = 256
    requests: int = 1024
    bytes: int = 64 * 1024 * 1024


class Caller:
    """What this server knows of one token: its grant, and how much of its limits it is using."""

    def __init__(self, token: str, grant: Grant, limits: Limits) -> None:
        self.token = token
        self.grant = grant
        self.trusted_until = 0.0
        self.checking = asyncio.Lock()
        # When a check last failed to reach the log, and why.
        self.unchecked = 0.0, ""
        self.streams = 0
        # The size of the answers that its clients have not read yet.
        self.answer_bytes = 0
        self._limits = limits
        self._requests = 0
        self._bytes = 0
        self._burst = self._allowance = max(limits.rate * _BURST_SECONDS, 1)
        self._refilled = monotonic()
        self._queries: dict[bytes, tuple[Scope, dict[str, str]]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._requests and monotonic() - self._refilled > _BURST_SECONDS

    def enter(self, now: float) -> None:
        limits = self._limits
        if limits.rate:
            self._allowance = min(
                self._allowance + max(now - self._refilled, 0) * limits.rate, self._burst
            )
            self._refilled = now
            if self._allowance < 1:
                raise RateLimited(
                    f"this token is past its {limits.rate:g} requests a second; wait, and retry"
                )
            self._allowance -= 1
        if self._requests - self.streams >= limits.requests:
            raise _too_busy()
        self._requests += 1

    def hold(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._limits.bytes:
            raise _too_busy()

    def leave(self, size: int) -> None:
        self._requests -= 1
        self._bytes -= size

    def check_room_for_answer(self, size: int) -> None:
        """An answer that is past the limit by itself is sent when no other is waiting."""
        if self.answer_bytes and self.answer_bytes + size > self._limits.bytes:
            raise _too_busy()

    def check_room_for_stream(self) -> None:
        if self.streams >= self._limits.streams:
            raise RateLimited(f"this token has {self.streams} streams open already; close one")

    def parsed(self, query: bytes) -> tuple[Scope, dict[str, str]]:
        """The scope that a query string narrows to, and its other parameters."""
        if (known := self._queries.get(query)) is None:
            parameters = _parameters(query)
            names = {field: parameters.pop(field) for field in SCOPE_FIELDS if field in parameters}
            known = self.narrowed(names), parameters
            if len(query) < _SHORT_QUERY:
                if len(self._queries) >= _QUERIES_KEPT:
                    self._queries.clear()
                self._queries[query] = known
        return known

    def narrowed(self, names: dict[str, str]) -> Scope:
        scope = replace(self.grant.scope, **{f: check_name(name, f) for f, name in names.items()})
        if not self.grant.scope.covers(scope):
            raise outside_scope()
        return scope


class Gate:
    def __init__(self, grant_of: Callable[[str], Awaitable[Grant | None]], limits: Limits) -> None:
        self._grant_of = grant_of
        self._limits = limits
        # Callers by their raw `Authorization` header, so that a known one costs a single look-up.
        self.callers: dict[bytes, Caller] = {}
        self._by_token: dict[str, Caller] = {}

    async def admit(self, authorization: bytes) -> Caller:
        scheme, _, token = authorization.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise Unauthorized(
                "send `Authorization: Bearer TOKEN`; `logmem token create` makes one"
            )
        if (caller := self._by_token.get(token)) is not None:
            await self.check(caller)
            return caller
        began = monotonic()
        if (grant := await self._grant_of(token)) is None:
            raise _unknown()
        if len(self._by_token) >= _TOKENS_KEPT:
            self._by_token = {t: c for t, c in self._by_token.items() if not c.is_idle}
            self.callers = {h: c for h, c in self.callers.items() if c.token in self._by_token}
        caller = self._by_token.setdefault(token, Caller(token, grant, self._limits))
        caller.trusted_until = max(caller.trusted_until, began + LEASE_SECONDS)
        self.callers[b"Bearer " + token.encode()] = caller
        return caller

    async def check(self, caller: Caller) -> None:
        """Raise unless the token still stands. Requests that come together share one read."""
        if (arrived := monotonic()) < caller.trusted_until:
            return
        async with caller.checking:
            if arrived < caller.trusted_until:
                return
            # Requests that queued behind a failed check share its error, and not a timeout each.
            if arrived < caller.unchecked[0]:
                raise Unavailable(caller.unchecked[1])
            began = monotonic()
            try:
                if await self._grant_of(caller.token) is None:
                    raise _unknown()
            except Unavailable as error:
                caller.unchecked = monotonic(), str(error)
                raise
            caller.trusted_until = began + LEASE_SECONDS


def _too_busy() -> RateLimited:
    return RateLimited("this token has too much under way; let some requests finish")


def _unknown() -> Unauthorized:
    return Unauthorized("the token is unknown, expired or revoked; `logmem token create` makes one")


def _parameters(query: bytes) -> dict[str, str]:
    try:
        pairs = parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise InvalidInput("the query string is not UTF-8; percent-encode it as such") from None
    if len(parameters := dict(pairs)) < len(pairs):
        raise InvalidInput("a query parameter is given twice; give each once")
    return parameters
