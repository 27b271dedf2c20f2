import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import msgspec
import pytest

import logmem
from logmem.client import protocol
from logmem.server import listener, tokens, untrusted
from logmem.server.access import Limits
from logmem_projections.format.events import Scope, Source
from logmem_projections.query.filters import Filter
from tests.support import raw
from tests.support.servers import served


@asynccontextmanager
async def begun(http, *lines, start="POST /v1/memories"):
    """A request that the test writes itself."""
    reader, writer = await asyncio.open_connection("127.0.0.1", int(http.url.rpartition(":")[2]))
    head = [f"{start} HTTP/1.1", "Host: a", f"Authorization: Bearer {http.token}", *lines]
    writer.write("\r\n".join(head).encode())
    try:
        yield reader, writer
    finally:
        writer.close()


async def test_a_large_body_is_refused_before_it_is_sent(ana):
    async with begun(ana, "Content-Length: 9000000", "", "") as (reader, _):
        assert b" 413 " in await reader.readline()
    async with begun(ana, "Transfer-Encoding: chunked", "", "") as (reader, writer):
        writer.write((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9)
        assert b" 413 " in await reader.readline()
    await ana.ok("POST", "/v1/memories", {"content": "x" * 7_000_000})


async def test_a_request_that_never_ends_is_cut_off(ana, monkeypatch):
    async with begun(ana, "X-Long: " + "a" * 70_000) as (reader, _):
        assert b" 431 " in await reader.readline()
    monkeypatch.setattr(listener, "REQUEST_SECONDS", 0.05)
    for rest in (["X-Slow: a"], ["Content-Length: 9", "", "{"]):
        async with begun(ana, *rest) as (reader, _):
            assert await reader.read() == b""


async def test_a_token_revoked_before_the_body_arrives_writes_nothing(server, ana):
    body = b'{"content": "late"}'
    async with begun(ana, f"Content-Length: {len(body)}", "Expect: 100-continue", "", "") as pair:
        reader, writer = pair
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        await tokens.revoke(server.mem, ana.token)
        writer.write(body)
        assert b" 401 " in await reader.readline()
    assert await server.mem.count() == 0


async def test_answers_that_are_not_read_are_bounded_and_then_dropped(tmp_path, monkeypatch):
    async def statuses_of_three(stack):
        asking = [begun(ana, "", "", start="GET /v1/state") for _ in range(3)]
        readers = [(await stack.enter_async_context(each))[0] for each in asking]
        return sorted([int((await reader.readline()).split()[1]) for reader in readers])

    async def has_room():
        return (await ana("GET", "/v1/state")).status == 200

    async with served(logmem.open(tmp_path), limits=Limits(bytes=30 * 2**20)) as server:
        ana, bo = await server.http(user="ana"), await server.http(user="bo")
        for key in "abcd":
            await server.mem.scope(user="ana").set_named(key, "x" * 6 * 2**20)
        async with AsyncExitStack() as stack:
            assert await statuses_of_three(stack) == [200, 429, 429]
            await bo.ok("GET", "/v1/state")
        await raw.eventually(has_room)
        monkeypatch.setattr(listener, "ANSWER_SECONDS", 0.05)
        async with begun(ana, "", "", start="GET /v1/state") as (reader, _):
            assert b" 200 " in await reader.readline()
            await asyncio.sleep(0.2)  # The server fills the socket, and starts its timer.
            monkeypatch.setattr(listener, "ANSWER_SECONDS", 60)
            await raw.eventually(has_room, 30)


async def test_head_answers_as_get_does_with_no_body(ana):
    await ana.ok("PUT", "/v1/state/k", 1)
    for path in ("/v1/state/k", "/v1/state/none", "/v1/me", "/healthz"):
        head, got = await ana("HEAD", path), await ana("GET", path)
        assert (head.status, head.text) == (got.status, ""), path
        for name in ("Content-Length", "ETag"):
            assert head.headers.get(name) == got.headers.get(name)
    assert (await ana("HEAD", "/v1/watch")).headers["Content-Type"] == "text/event-stream"


@pytest.mark.parametrize("tag", ['"0"', '"00"', 'W/"0"', '"0", "0"'])
async def test_no_entity_tag_matches_an_absent_key(ana, tag):
    assert (await ana("PUT", "/v1/state/k", 1, If_Match=tag)).status == 412
    assert (await ana("GET", "/v1/state/k")).status == 404


@pytest.mark.parametrize("depth", [101, 100_000])
async def test_deep_nesting_is_refused_everywhere(server, ana, depth):
    deep, ends = '{"a":' * depth + "1" + "}" * depth, await raw.ends(server.mem)
    for method, path, body in [
        ("POST", "/v1/memories", '{"content": %s}'),
        ("POST", "/v1/recall", '{"where": %s}'),
        ("PUT", "/v1/state/k", "%s"),
        ("PATCH", "/v1/state/k", "%s"),
        ("POST", "/v1/sessions/s/messages", '{"messages": [{"role": "user", "content": %s}]}'),
    ]:
        reply = await ana(method, path, data=(body % deep).encode())
        assert reply.problem == (400, "invalid_input") and "100" in reply.json["detail"], path
    for path in ("/mcp", protocol.PATH):
        assert 400 <= (await ana("POST", path, data=deep.encode())).status < 500
    assert await raw.ends(server.mem) == ends


async def test_one_tokens_rate_costs_another_nothing(tmp_path):
    async with served(logmem.open(tmp_path), limits=Limits(rate=0.001)) as server:
        ana, bo = await server.http(user="ana"), await server.http(user="bo")
        await ana.ok("GET", "/v1/me")
        reply = await ana("GET", "/v1/me")
        assert (reply.problem, reply.headers["Retry-After"]) == ((429, "rate_limited"), "1")
        await bo.ok("GET", "/v1/me")


async def test_streams_and_requests_under_way_are_counted_and_given_back(tmp_path):
    async def status_is(status, path):
        async with ana.open("GET", path) as response:
            return response.status == status

    async with served(logmem.open(tmp_path), limits=Limits(streams=1, requests=1)) as server:
        ana = await server.http(user="ana")
        async with ana.open("GET", "/v1/watch"):
            assert await status_is(429, "/v1/watch") and await status_is(200, "/v1/me")
        await raw.eventually(lambda: status_is(200, "/v1/watch"))
        async with begun(ana, "Content-Length: 9", "", "{"):
            await raw.eventually(lambda: status_is(429, "/v1/me"))
        await raw.eventually(lambda: status_is(200, "/v1/me"))


async def test_a_quota_holds_over_http(tmp_path):
    async with served(logmem.open(tmp_path, quota=logmem.Quota(memories=1))) as server:
        ana = await server.http(user="ana")
        await ana.ok("POST", "/v1/memories", {"content": 1})
        assert (await ana("POST", "/v1/memories", {"content": 2})).problem == (
            413,
            "quota_exceeded",
        )


def test_every_field_that_a_client_can_send_has_a_check():
    kinds = [*protocol.READS.values(), *untrusted._EVENTS, Filter, Scope, Source]
    for kind in kinds:
        for field in msgspec.structs.fields(kind):
            assert field.name in untrusted.RULES or plain_types(field.type) <= {
                *untrusted._BY_TYPE,
                type(None),
            }, (kind, field.name)


def plain_types(annotation):
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, members))
    if origin in (Annotated, Union, UnionType):
        return set().union(*map(plain_types, members[:1] if origin is Annotated else members))
    return {annotation}
