"""`/mcp`: the same tools as `logmem mcp`, on the scope of each request's token.

It keeps no session, so any server can answer, and a token is checked on every call.
"""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from logmem.client.errors import Forbidden
from logmem.integrations.mcp.serving import server_of
from logmem.integrations.mcp.tools import Tools
from logmem.server.exchange import Exchange
from logmem.server.peers import caller_token
from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES

_EXCHANGE = "logmem.exchange"
_ALL_USERS = {"all_users": "true"}


def check_origin(headers: dict[bytes, bytes], allowed: Collection[str]) -> None:
    """Refuse other sites' pages.

    Comparing with `Host` is not enough, since DNS rebinding fakes it.
    """
    if (given := headers.get(b"origin")) is None:
        return
    origin, host = given.decode("latin-1").lower(), headers.get(b"host", b"").decode("latin-1")
    try:
        is_own = urlsplit(origin).hostname in ("localhost", "127.0.0.1", "::1")
    except ValueError:
        is_own = False
    if origin not in allowed and not (is_own and origin == f"http://{host}"):
        raise Forbidden("pages of that origin may not call this server; see --allow-origin")


class Mcp:
    def __init__(self) -> None:
        self._manager = StreamableHTTPSessionManager(
            server_of(_tools_for),
            json_response=True,
            stateless=True,
            max_request_body_size=MAX_EVENT_BYTES,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._manager.run():
            yield

    async def answer(self, exchange: Exchange) -> int:
        if exchange.query not in ({}, _ALL_USERS):
            raise InvalidInput(
                "/mcp takes only user, agent, conversation and all_users=true in its query"
            )
        msgspec.json.decode(exchange.body)  # The SDK's parser does not survive deep nesting.
        exchange.caller.check_room_for_answer(0)  # Afterwards, a tool may have written.
        unread, status = [{"type": "http.request", "body": exchange.body}], 500

        async def receive() -> Any:
            return unread.pop() if unread else await exchange.receive()

        async def send(message: Any) -> None:
            nonlocal status
            status = message.get("status", status)
            if "status" in message:
                await exchange.send(message)
            else:
                body, more = message.get("body", b""), message.get("more_body", False)
                await exchange.send_body(body, more=more)

        await self._manager.handle_request({**exchange.asgi, _EXCHANGE: exchange}, receive, send)
        return status


def _tools_for(context: Any) -> tuple[Tools, bool]:
    exchange: Exchange = context.request.scope[_EXCHANGE]
    caller_token.set(exchange.caller.token)  # The SDK runs a tool in a task of its own.
    tools = Tools(exchange.sealed, (), all_users=exchange.query == _ALL_USERS)
    return tools, exchange.caller.grant.rights != "read"
