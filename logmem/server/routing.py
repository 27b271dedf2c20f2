"""Declaring a route. Its function's annotations say what it takes and gives, once.

They drive the decoding of each request, and the OpenAPI document. A parameter named `body` is the
JSON body, `query` is the query string, and the others are parts of the path. Most routes make one
call of a handle and nothing else, and `declared.py` writes those functions.
"""

import inspect
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, get_type_hints
from urllib.parse import unquote

import msgspec

from logmem.server.exchange import Exchange
from logmem.server.tokens import Rights
from logmem_projections.errors import InvalidInput

_F = TypeVar("_F", bound=Callable[..., Awaitable[Any]])
Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]

ROUTES: list["Route"] = []


class Route:
    def __init__(
        self,
        method: Method,
        path: str,
        function: Callable[..., Awaitable[Any]],
        needs: Rights,
        notes: dict[str, Any],
    ) -> None:
        hints = get_type_hints(function, include_extras=True) | notes.get("types", {})
        self.method, self.path, self.function, self.needs = method, path, function, needs
        self.notes = notes
        self.name = function.__name__.removesuffix("_")
        self.about = inspect.getdoc(function) or ""
        self.body, self.query = hints.get("body"), hints.get("query")
        self.answer = hints["return"]
        self.parts = {name: hints[name] for name in re.findall(r"{(\w+)", path)}
        self._decode = self.body and msgspec.json.Decoder(self.body).decode

    def call(self, exchange: Exchange) -> Awaitable[Any]:
        given: dict[str, Any] = {}
        for name, kind in self.parts.items():
            part = exchange.asgi["path_params"][name]
            given[name] = msgspec.convert(unquote(part, errors="strict"), kind)
        if self.query is not None:
            given["query"] = msgspec.convert(exchange.query, self.query, strict=False)
        elif exchange.query:
            # A misspelt `user` must not leave the scope wider than was meant.
            raise InvalidInput(
                f"this route has no query parameter {min(exchange.query)!r:.60}; "
                "it takes user, agent and conversation"
            )
        if self._decode:
            given["body"] = self._decode(exchange.body or b"{}")
        return self.function(exchange, **given)


def route(
    method: Method, path: str, needs: Rights | None = None, **notes: Any
) -> Callable[[_F], _F]:
    """All but `GET` need the right to write, unless they say otherwise.

    `notes` are what annotations cannot tell `openapi`. Of these, `types` replaces annotations with
    types that are made at run time.
    """

    def declared(function: _F) -> _F:
        rights = needs or ("read" if method == "GET" else "write")
        ROUTES.append(Route(method, path, function, rights, notes))
        return function

    return declared
