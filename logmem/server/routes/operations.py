"""Watching, listing scopes, usage, projections, tokens and the store's state."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import astuple

import logmem
from logmem import admin
from logmem.client.errors import Forbidden
from logmem.engine.backend import Position, Watch
from logmem.server import tokens
from logmem.server.declared import expose
from logmem.server.exchange import Exchange, Framing
from logmem.server.routing import route
from logmem.server.shapes import Forgotten, Given, Names, Seconds, listing, schema_of, shown
from logmem.transfer.escapes import json_text
from logmem_projections.errors import NotFound
from logmem_projections.format.events import Name

_EVENTS = Framing(
    b"text/event-stream",
    b": heartbeat\n\n",
    b"",
    lambda problem: f"event: error\ndata: {json_text(problem)}\n\n".encode(),
)


class Watching(Given):
    """`after` is "start", or a change's position. Without `follow` the stream stops at the end."""

    after: Annotated[str, Meta(min_length=1)] | None = None
    follow: bool = True


class Prefixed(Given):
    prefix: Annotated[str, Meta(max_length=1024)] = ""


class Rows(Struct):
    rows: dict[str, Any]


class Token(Struct):
    """What a token allows."""

    id: str
    rights: tokens.Rights
    namespace: str
    user: str | None
    agent: str | None
    conversation: str | None
    name: str | None
    created: datetime
    expires: datetime | None


class Tokens(Struct):
    tokens: list[Token]


class NewToken(Names):
    """It expires no later than the token that made it."""

    rights: tokens.Rights = "write"
    ttl: Seconds | None = None
    name: Name | None = None


class MadeToken(Token):
    """`token` cannot be shown again."""

    token: str


class Projection(Struct):
    """`lag` is the offsets still to fold, or null if the log did not answer."""

    name: str
    lag: int | None
    set_aside: int
    halted: bool


class Shard(Struct):
    """A shard that this server holds."""

    number: int
    lag: int | None
    set_aside: int
    halted: bool
    size_bytes: int


class Status(Struct):
    """`shards` is how many the log has, or null if it has none.

    `last_backup` is of those made through this server's folder. `unconsolidated` counts the
    conversations that the last run left, or is null if the server has no model.
    """

    log_up: bool
    format: int
    frozen_at: datetime | None
    size_bytes: int
    projections: list[Projection]
    shards: int | None
    held: list[Shard]
    unerased_seconds: float | None
    last_backup: datetime | None
    unembedded: int | None
    unconsolidated: int | None


@route("GET", "/v1/watch", events=True)
async def watch(exchange: Exchange, query: Watching) -> int:
    """The scope's changes as server-sent events, each with its position as `id`."""
    tenant, resumed = exchange.tenant, exchange.headers.get(b"last-event-id", b"")
    after = resumed.decode("latin-1") or query.after
    start = after or await tenant.read(Position(exchange.scope))
    changes = tenant.stream(Watch(exchange.scope, start, query.follow))

    async def events() -> AsyncGenerator[bytes, None]:
        # An id alone is no event, but a client that reconnects before the first goes on from it.
        yield b": watching\n\n" if after else f": watching\nid: {start}\n\n".encode()
        async with aclosing(changes):
            async for change in changes:
                yield f"id: {change.position}\ndata: {json_text(shown(change))}\n\n".encode()

    return await exchange.stream(_EVENTS, events())


Usage = schema_of(logmem.Usage, "`bytes` covers memories, vectors, feedback and named values.")

expose("GET", "/v1/scopes/{field}", logmem.Memory.list_scopes, listing("ScopeNames", "names", str))
expose("GET", "/v1/usage", logmem.Memory.usage, listing("Usages", "users", Usage))


@route("GET", "/v1/projections/{name}")
async def read_projection(exchange: Exchange, name: Name, query: Prefixed) -> Rows:
    """The rows of one of the server's `--projection`s. It needs a whole namespace's token."""
    return Rows(dict(await exchange.mem.projection(name).items(query.prefix)))


@route("GET", "/v1/me")
async def me(exchange: Exchange) -> Token:
    """The token that this request came with."""
    return Token(*_fields(exchange.caller.grant))


@route("GET", "/v1/tokens", "admin")
async def list_tokens(exchange: Exchange) -> Tokens:
    """The tokens of the scope and those below it, oldest first."""
    return Tokens([Token(*_fields(each)) for each in await tokens.within(_unsealed(exchange))])


@route("POST", "/v1/tokens", "admin")
async def create_token(exchange: Exchange, body: NewToken) -> MadeToken:
    """A token for the scope, or a narrower one."""
    is_repeatable = b"idempotency-key" in exchange.headers
    token, grant = await exchange.once(
        lambda: tokens.create(
            _unsealed(exchange).scope(**body.given()),
            rights=body.rights,
            ttl=body.ttl,
            not_after=exchange.caller.grant.expires,
            name=body.name,
            derive_from=exchange.caller.token if is_repeatable else None,
        ),
        tokens.SCOPE,
    )
    return MadeToken(*_fields(grant), token)  # type: ignore[call-arg]


@route("DELETE", "/v1/tokens/{id}", "admin")
async def revoke_token(exchange: Exchange, id: Name) -> Forgotten:
    """End a token and its streams, on every server."""
    if not await exchange.once(lambda: tokens.revoke(_unsealed(exchange), id), tokens.SCOPE):
        raise NotFound("this scope has no such token; list them for their ids")
    if b"idempotency-key" in exchange.headers and exchange.attempt is None:
        await asyncio.sleep(tokens.LEASE_SECONDS)  # The first attempt may still be waiting for it.
    return Forgotten(True)


@route("GET", "/v1/status", here=True)
async def status(exchange: Exchange) -> Status:
    """This server's lag and health. It needs a whole namespace's admin token."""
    grant = exchange.caller.grant
    if (
        not (grant.rights == "admin" and grant.scope.is_whole_namespace())
        and grant.id != tokens.LOCAL
    ):
        raise Forbidden("this shows the whole store; use an --admin token with no user")
    found = await admin.status(logmem.Memory(exchange.serving.store, tokens.SCOPE))
    projections = [
        Projection(p.name, None if p.lag is None else sum(p.lag), p.set_aside, bool(p.halted))
        for p in found.projections
    ]
    held = [
        Shard(
            each.shard or 0,
            None if core.lag is None else sum(core.lag),
            core.set_aside,
            bool(core.halted),
            each.size_bytes,
        )
        for each in found.held
        for core in each.projections[:1]
    ]
    return Status(
        found.ends is not None,
        found.format,
        found.frozen_at,
        found.size_bytes,
        projections,
        found.shards,
        held,
        found.unerased_seconds,
        found.last_backup,
        found.unembedded,
        exchange.serving.unconsolidated() if exchange.serving.consolidator_for else None,
    )


def _unsealed(exchange: Exchange) -> logmem.Memory:
    """A handle that is not held to the caller's scope, since tokens are stored outside it."""
    return logmem.Memory(exchange.store, exchange.scope)


def _fields(grant: tokens.Grant) -> tuple[Any, ...]:
    return grant.id, grant.rights, *astuple(grant.scope), grant.name, grant.created, grant.expires
