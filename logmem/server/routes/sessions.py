"""Sessions, and their messages."""

from typing import Annotated, Any

from msgspec import Meta, Struct

import logmem
from logmem.server.declared import expose
from logmem.server.exchange import Exchange
from logmem.server.routing import route
from logmem.server.shapes import Forgotten, Given, Ids, Limit
from logmem_projections.format.events import Name


class Session(Struct):
    id: str
    user: str | None
    agent: str | None


class Sessions(Struct):
    sessions: list[Session]


class NewSession(Given):
    id: Name | None = None


class Newest(Given):
    limit: Limit = 100


class Window(Given):
    """With `max_tokens`, the newest that fit, and `clip` cuts long ones. Else the last `limit`."""

    limit: Annotated[int, Meta(ge=0, le=100_000)] = 1000
    max_tokens: Annotated[int, Meta(ge=0, le=10**8)] | None = None
    clip: bool = False


class Messages(Given):
    """Each is an object in its provider's own shape, or a text that the user said."""

    messages: Annotated[list[dict[str, Any] | str], Meta(max_length=10_000)]


@route("GET", "/v1/sessions")
async def list_sessions(exchange: Exchange, query: Newest) -> Sessions:
    """The sessions in the scope and below, the most recently written first."""
    return Sessions([*map(_shown, await exchange.mem.list_sessions(limit=query.limit))])


@route("POST", "/v1/sessions")
async def create_session(exchange: Exchange, body: NewSession) -> Session:
    """A new, empty session. If one has this `id` already, it is left as it is."""
    id = body.id or exchange.scope.conversation or exchange.new_id()

    async def create() -> None:
        await exchange.mem.create_session(id)

    await exchange.once(create)
    return _shown(exchange.mem.session(id))


@route("GET", "/v1/sessions/{id}")
async def get_session(exchange: Exchange, id: Name) -> Session:
    """The session, if it exists."""
    return _shown(await exchange.mem.get_session(id))


@route("GET", "/v1/sessions/{id}/messages")
async def list_messages(exchange: Exchange, id: Name, query: Window) -> Messages:
    """The newest messages, oldest first and exactly as they were given."""
    session = exchange.mem.session(id)
    if query.max_tokens is None:
        return Messages(messages=[*await session.messages(query.limit)])
    return Messages(messages=[*await session.window(query.max_tokens, clip=query.clip)])


expose(
    "DELETE",
    "/v1/sessions/{id}",
    logmem.Session.delete,
    Forgotten,
    name="delete_session",
    missing="this scope has no such session; check the id and the scope",
)
expose("POST", "/v1/sessions/{id}/messages", logmem.Session.add_messages, Ids, body="NewMessages")
expose(
    "PUT",
    "/v1/sessions/{id}/messages",
    logmem.Session.replace,
    Ids,
    body="Replacement",
    name="replace_messages",
    # The answer to a repeat has the ids of all that was written, such as a placeholder's.
    gives=lambda ids, given: ids[: len(given["messages"])],
)


def _shown(session: logmem.Session) -> Session:
    return Session(session.id, session.user, session.agent)
