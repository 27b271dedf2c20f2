"""The OpenAPI document, made from the routes' own annotations."""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec

from logmem.client.errors import ERRORS, Problem
from logmem.server import problems
from logmem.server.access import SCOPE_FIELDS
from logmem.server.idempotency import MAX_KEY_BYTES
from logmem.server.routing import ROUTES, Route
from logmem.server.shapes import Change, Entry
from logmem_projections.format.events import Name

_REFERENCE = "#/components/schemas/{name}"
_ABOUT = (
    "Memory for AI agents. A token is bound to a scope, and the query parameters `user`, `agent` "
    "and `conversation` narrow it. Errors are RFC 9457 problems, each with a stable `code`."
)


@cache
def document() -> bytes:
    kinds: list[Any] = [Problem, Change, Name]
    for route in ROUTES:
        kinds += filter(None, (route.body, route.query, route.answer, *route.parts.values()))
    found, components = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    schemas = dict(zip(kinds, found, strict=True))
    components["Problem"]["properties"]["code"]["enum"] = [code for code, _ in ERRORS.values()]
    paths: dict[str, dict[str, Any]] = {}
    for route in ROUTES:
        methods = paths.setdefault(route.path.replace(":path", ""), {})
        methods[route.method.lower()] = _operation(route, schemas, components)
    for query in {route.query for route in ROUTES if route.query}:
        del components[query.__name__]
    for component in components.values():
        for field in component["properties"].values():
            # Generators take a field with a default for one that is always there.
            if (default := field.pop("default", None)) not in (None, [], (), ""):
                spelt = msgspec.json.encode(default).decode()
                field["description"] = f"{field.get('description', '')} Default: {spelt}.".strip()
    whole = {
        "openapi": "3.1.0",
        "info": {"title": "logmem", "version": version("logmem"), "description": _ABOUT},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    return msgspec.json.encode(_with_open_objects(whole))


def _with_open_objects(value: Any) -> Any:
    """Generators take an object with no listed fields for one that must be empty."""
    if isinstance(value, list):
        return [*map(_with_open_objects, value)]
    if not isinstance(value, dict):
        return value
    is_free = value.get("type") == "object" and "properties" not in value
    members = {name: _with_open_objects(member) for name, member in value.items()}
    return {"additionalProperties": True, **members} if is_free else members


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": schemas[kind]}
        for name, kind in route.parts.items()
    ]
    queried = components[route.query.__name__] if route.query else {"properties": {}}
    for name, schema in (
        queried["properties"] | dict.fromkeys(SCOPE_FIELDS, schemas[Name])
    ).items():
        about = {"description": schema["description"]} if "description" in schema else {}
        plain = schema.get("anyOf", [schema])[0]
        parameters.append({"name": name, "in": "query", "schema": plain, **about})
    headers: dict[str, dict[str, Any]] = {}
    if route.needs != "read" and route.method != "GET":
        headers["Idempotency-Key"] = {"minLength": 1, "maxLength": MAX_KEY_BYTES}
    if route.notes.get("conditional"):
        headers |= {"If-Match": {}, "If-None-Match": {"enum": ["*"]}}
    if route.notes.get("tagged"):
        headers["If-Match"] = {}
    answer: dict[str, Any] = {"content": {"application/json": {"schema": schemas[route.answer]}}}
    responses = {"200": answer}
    if route.notes.get("events"):
        headers["Last-Event-ID"] = {}
        answer["content"] = {"text/event-stream": {"x-data": schemas[Change], "schema": {}}}
    if route.notes.get("lines"):
        answer["content"] = {"application/x-ndjson": {"schema": {}}}
    if route.answer is Entry:
        answer["headers"] = {"ETag": {"required": True, "schema": {"type": "string"}}}
        if route.method == "GET":
            headers["If-None-Match"] = {}
            responses["304"] = {"description": "It is still at that version."}
    answer["description"] = "Done."
    problem = {problems.MEDIA_TYPE.decode(): {"schema": schemas[Problem]}}
    responses["default"] = {"description": "A problem.", "content": problem}
    for name, limits in headers.items():
        parameters.append({"name": name, "in": "header", "schema": {"type": "string", **limits}})
    operation = {
        "operationId": route.name,
        "description": f"{route.about} {queried.get('description', '')}".strip(),
        "parameters": parameters,
        "responses": responses,
    }
    if route.body:
        body = {"application/json": {"schema": schemas[route.body]}}
        required = bool(components[route.body.__name__]["required"])
        operation["requestBody"] = {"required": required, "content": body}
    elif media_types := route.notes.get("media_types"):
        body = {kind: {"schema": {}} for kind in media_types}
        operation["requestBody"] = {"required": True, "content": body}
    return operation
