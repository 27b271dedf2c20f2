"""Routes that are made from the declaration of a call: see `api/declarations.py`."""

import re
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Annotated, Any, Literal, get_origin

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict

import logmem
from logmem.api import arguments
from logmem.api.declarations import REQUIRED, Argument, arguments_of, summary_of
from logmem.api.scoped import Shared, backend_of
from logmem.server import conditions, shapes
from logmem.server.exchange import Exchange
from logmem.server.routing import Method, route
from logmem.server.shapes import Given, Names, shown
from logmem.server.tokens import Rights
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.events import Name, Time
from logmem_projections.format.values import MAX_WEIGHT

_DEFAULT_PAGE = 100


class ExceptKinds(Given):
    kinds: list[Name] = msgspec.field(name="$nin")


class WithContent(Given):
    """`content` is any JSON value. For bytes, give `content_base64` in its place."""

    content: Any = UNSET
    content_base64: bytes | None = None


# How JSON spells each type of argument. A query string has only those of the first table.
_IN_A_QUERY: dict[Any, Any] = {
    bool: bool,
    int: Annotated[int, Meta(ge=0, le=10**8)],
    float: float,
    str: Annotated[str, Meta(max_length=1024 * 1024)],
    datetime: Time,
    arguments.Name: Name,
    arguments.MemoryId: Name,
    arguments.Zone: Name,
    arguments.Limit: shapes.Limit,
    arguments.Duration: shapes.Seconds,
    arguments.Score: Annotated[float, Meta(ge=0, le=1)],
    arguments.Weight: Annotated[float, Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)],
}
_IN_A_BODY: dict[Any, Any] = _IN_A_QUERY | {
    arguments.Kinds: Name | list[Name] | ExceptKinds,
    arguments.Metadata: dict[str, Any],
    arguments.Where: dict[str, Any],
    arguments.Vector: Annotated[list[float], Meta(min_length=1, max_length=65536)],
    arguments.Sources: Annotated[list[Name], Meta(max_length=1000)],
    arguments.Messages: Annotated[list[dict[str, Any] | str], Meta(max_length=10_000)],
    arguments.Replace: bool,
    Shared: Annotated[tuple[Names, ...], Meta(max_length=32)],
}


def struct_for(
    call: Callable[..., Any],
    name: str,
    *,
    without: Collection[str] = (),
    base: type[Struct] = Given,
    in_query: bool = False,
) -> Any:
    """The call's arguments as a request's body or query, beside the fields of `base`."""
    fields, declared = [], arguments_of(call)
    for argument in declared:
        spelt = (_IN_A_QUERY if in_query else _IN_A_BODY).get(argument.type)
        if get_origin(argument.type) is Literal and argument.name != "consistency":
            spelt = argument.type
        if spelt is not None and argument.name not in without:
            fields.append(_field(argument, spelt))
    has_content = any(argument.type == arguments.Content for argument in declared)
    return msgspec.defstruct(
        name,
        fields,
        bases=(WithContent if has_content else base,),
        kw_only=True,
        namespace={"__doc__": WithContent.__doc__ if has_content else None},
    )


def arguments_in(fields: Struct, exchange: Exchange, mem: logmem.Memory) -> dict[str, Any]:
    """What `struct_for`'s type holds, as the call takes it."""
    given = {name: value for name, value in asdict(fields).items() if value is not UNSET}
    if isinstance(fields, WithContent):
        binary = given.pop("content_base64")
        if binary is not None and given.get("content") is None:
            given["content"] = binary
        elif binary is not None or "content" not in given:
            raise InvalidInput("give either content or content_base64")
    if isinstance(kind := given.get("kind"), ExceptKinds):
        given["kind"] = {"$nin": kind.kinds}
    if shared := given.get("shared"):
        scopes = [exchange.caller.narrowed(names.given()) for names in shared]
        given["shared"] = [logmem.Memory(backend_of(mem), scope) for scope in scopes]
    if "items" in given:
        given["items"] = [
            logmem.NewMemory(**arguments_in(n, exchange, mem)) for n in given["items"]
        ]
    return given


def expose(
    method: Method,
    path: str,
    call: Callable[..., Any],
    answer: Any,
    *,
    body: Any = None,
    name: str | None = None,
    needs: Rights | None = None,
    missing: str | None = None,
    gives: Callable[[Any, dict[str, Any]], Any] | None = None,
) -> None:
    """Add a route that makes one call of a `Memory`, or of the `Session` that `{id}` names.

    The call's arguments come from the path, and from the query or the body, whose type or
    its name is `body`. An `answer` with one field holds the result, or what `gives` makes of the
    result and the arguments. With `missing`, a result of None or False is a 404 that says so.
    """
    declared = {argument.name: argument for argument in arguments_of(call)}
    parts = {
        part: _IN_A_QUERY.get(declared[part].type, declared[part].type)
        if part in declared
        else Name
        for part in re.findall(r"{(\w+)", path)
    }
    name = name or call.__name__
    taken = body
    if not isinstance(body, type):
        taken = struct_for(call, body or f"{name}_query", without=parts, in_query=body is None)
    writes = method != "GET" and needs != "read"
    is_wrapped = len(answer.__struct_fields__) == 1
    # These show versions or may revoke tokens, so they need the handle that is held to the token.
    is_guarded = call.__qualname__.startswith("NamedState") or "revoke" in declared
    is_conditional = path.startswith(("/v1/memories/{id}", "/v1/facts/{key}"))
    is_of_session = call.__qualname__.startswith("Session.")

    async def answered(exchange: Exchange, **given: Any) -> Any:
        fields = given.pop("query" if body is None else "body")

        async def called() -> Any:
            mem = exchange.sealed if is_guarded else exchange.mem
            options = given | arguments_in(fields, exchange, mem)
            target = mem.session(options.pop("id")) if is_of_session else mem
            if is_conditional and (tag := exchange.headers.get(b"if-match")):
                options = await conditions.matched(mem, tag, options)
            return await getattr(target, call.__name__)(**options)

        result = await (exchange.once(called) if writes else called())
        if missing is not None and (result is None or result is False):
            raise NotFound(missing)
        if gives is not None:
            result = gives(result, given | asdict(fields))
        return answer(shown(result)) if is_wrapped else shown(result)

    answered.__name__, answered.__doc__ = name, summary_of(call)
    types = {**parts, "query" if body is None else "body": taken, "return": answer}
    route(method, path, needs, types=types, tagged=is_conditional)(answered)


def _field(argument: Argument, spelt: Any) -> tuple[str, Any, Any]:
    default = argument.default
    if argument.type == arguments.Limit:  # Every page over HTTP has a limit.
        default = default or _DEFAULT_PAGE
    elif argument.is_nullable:
        spelt = spelt | None
    if default is REQUIRED:
        default = msgspec.NODEFAULT
    elif not isinstance(default, bool | int | float | str | tuple | None):
        spelt, default = spelt | UnsetType, UNSET
    about = f"{argument.help} In seconds." if argument.type == arguments.Duration else argument.help
    return argument.name, Annotated[spelt, Meta(description=about)] if about else spelt, default


NewMemory = struct_for(logmem.Memory.remember, "NewMemory")
_IN_A_BODY[arguments.Contents] = Annotated[list[NewMemory], Meta(max_length=10_000)]  # type: ignore[valid-type]
