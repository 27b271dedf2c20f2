"""The ASGI application. Every request to the store takes the one path through `_Path`."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as Location
from starlette.types import Receive, Send

from logmem.client import protocol
from logmem.client.errors import Forbidden, NotReady, WrongMethod
from logmem.daemon.endpoints import Pages
from logmem.server import calls, forwarded, inspector, openapi, peers, problems, routes  # noqa: F401
from logmem.server.exchange import Exchange, Serving, respond, too_large
from logmem.server.mcp import Mcp, check_origin
from logmem.server.routes.state import versions_in
from logmem.server.routing import ROUTES, Route
from logmem.server.shapes import Entry
from logmem.server.tenant import check_may_write
from logmem.server.traffic import Traffic
from logmem.server.turns import add_turns, wants_turns
from logmem_projections.errors import NotFound
from logmem_projections.format.codec import encode_json
from logmem_projections.format.values import MAX_EVENT_BYTES

_JSON = b"application/json"


class _Handler(NamedTuple):
    name: str
    answer: Callable[[Exchange], Awaitable[int]]
    body_limit: int = MAX_EVENT_BYTES


class App:
    def __init__(
        self,
        pages: Pages,
        origins: Collection[str] = (),
        redeem: Callable[[str], str | None] | None = None,
    ) -> None:
        # None while the store is not open.
        self.serving: Serving | None = None
        self.origins = origins
        self.traffic = Traffic()
        self.mcp = Mcp()
        paths: dict[str, dict[str, _Handler]] = {}
        for route in sorted(ROUTES, key=lambda route: route.name not in _BUSIEST):
            paths.setdefault(route.path, {})[route.method] = _Handler(
                route.name, partial(_rest, route)
            )
        own = {
            protocol.PATH: {"POST": _Handler("connect", calls.answer, protocol.MAX_CALL_BYTES)},
            "/mcp": {"POST": _Handler("mcp", self.mcp.answer)},
            peers.PATH: {"POST": _Handler("forwarded", forwarded.answer, forwarded.MAX_BYTES)},
        }
        locations = [Location(path, _Path(self, methods)) for path, methods in paths.items()]
        locations[len(_BUSIEST) : len(_BUSIEST)] = [
            Location(p, _Path(self, m)) for p, m in own.items()
        ]
        locations += [Location(path, partial(_page, page)) for path, page in pages.items()]
        locations += [Location("/openapi.json", _document), *inspector.routes(redeem)]
        locations.append(Location("/{rest:path}", _Path(self, {})))
        cors = Middleware(
            CORSMiddleware,
            allow_origins=[*origins],
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["ETag", "Retry-After"],
        )
        self._starlette = Starlette(routes=locations, middleware=[cors] if origins else [])

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        # The path is routed undecoded, so that an encoded slash stays within its id or key.
        scope["path"] = scope["raw_path"].decode("latin-1")
        await self._starlette(scope, receive, send)


# Starlette tries paths in order, so the busiest routes are put first.
_BUSIEST = ("recall", "remember", "fetch_entry")


class _Path:
    def __init__(self, app: App, methods: dict[str, _Handler]) -> None:
        self._app = app
        self._methods = methods

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        app, began = self._app, monotonic()
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        handler, exchange = self._methods.get(method), None
        name = handler.name if handler else "none"
        app.traffic.under_way += 1
        try:
            headers = dict(scope["headers"])
            if name == "mcp":
                check_origin(headers, app.origins)
            if handler is None:
                raise self._no_route()
            if (serving := app.serving) is None:
                raise NotReady("the server is starting or stopping; try again in a moment")
            caller = serving.gate.callers.get(authorization := headers.get(b"authorization", b""))
            if name == "forwarded":
                caller = await forwarded.admit(serving, headers)
            elif caller is None or began >= caller.trusted_until:
                caller = await serving.gate.admit(authorization)
            if serving.grouped is not None:
                peers.caller_token.set(caller.token)
            admitted = Exchange(serving, caller, scope, headers, receive, send)
            caller.enter(began)
            exchange = admitted
            if method != "GET":
                if int(headers.get(b"content-length", 0)) > handler.body_limit:
                    raise too_large()
                await exchange.read_body(handler.body_limit)
                # The token may have been revoked while the body was on its way.
                if monotonic() >= caller.trusted_until:
                    await serving.gate.check(caller)
            status = await handler.answer(exchange)
        except Exception as error:
            problem = problems.problem_of(error, name)
            extra = problems.headers_for(problem)
            if problem.status == 405:
                extra.append((b"allow", ", ".join(self._methods).encode()))
            status = await respond(
                send, problem.status, problems.MEDIA_TYPE, encode_json(problem), extra
            )
        finally:
            app.traffic.under_way -= 1
            if exchange is not None:
                exchange.caller.leave(exchange.held)
        app.traffic.count(name, status, monotonic() - began)

    def _no_route(self) -> Exception:
        if self._methods:
            return WrongMethod(f"this path takes {', '.join(self._methods)}")
        return NotFound(
            "there is no such route; /openapi.json lists them, and /ui is the inspector"
        )


async def _rest(route: Route, exchange: Exchange) -> int:
    if route.needs != "read":
        grant = exchange.caller.grant
        if route.needs == "admin" and grant.rights != "admin":
            raise Forbidden("this needs a token that was created with --admin")
        check_may_write(grant)
    answer = await route.call(exchange)
    if type(answer) is int:  # A route that has streamed its answer returns the status.
        return answer
    if wants_turns(exchange.headers):
        add_turns(answer)
    wrote = route.needs != "read" and route.method != "GET"
    if route.answer is not Entry:
        return await exchange.respond(_JSON, encode_json(answer), wrote=wrote)
    tag = [(b"etag", b'"%d"' % answer["version"])]
    known = exchange.headers.get(b"if-none-match")
    if (
        known
        and route.method == "GET"
        and (known == b"*" or answer["version"] in versions_in(known))
    ):
        await exchange.send({"type": "http.response.start", "status": 304, "headers": tag})
        await exchange.send({"type": "http.response.body"})
        return 304
    return await exchange.respond(_JSON, encode_json(answer), tag, wrote=wrote)


async def _page(page: Callable[[], tuple[int, str]], request: Request) -> Response:
    status, text = page()
    return Response(text, status, media_type="text/plain; version=0.0.4")


async def _document(request: Request) -> Response:
    return Response(openapi.document(), media_type="application/json")
