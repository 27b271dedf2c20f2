import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from logmem import admin
from logmem.engine.backend import Export
from logmem.server import tokens
from logmem.server.routing import ROUTES
from tests.support import raw
from tests.support.servers import served
from tests.support.sites import ShardedSite, Site

ADD = {"op": "increment", "value": 1}
WRITES = [
    ("POST", "/v1/memories", {"content": "x"}),
    ("POST", "/v1/batches", {"items": [{"content": "a"}, {"content": "b"}]}),
    ("POST", "/v1/memories/m/feedback", {"weight": 2}),
    ("PATCH", "/v1/memories/m", {"content": "revised"}),
    ("POST", "/v1/state/n", ADD),
    ("POST", "/v1/state/list", {"op": "append", "value": "x"}),
    ("PUT", "/v1/state/k", {"a": 1}),
    ("PATCH", "/v1/state/k", {"b": 1}),
    ("POST", "/v1/sessions", {}),
    ("POST", "/v1/sessions/s/messages", {"messages": ["hello"]}),
    ("POST", "/v1/facts/home/retire", {}),
    ("POST", "/v1/tokens", {}),
    ("DELETE", "/v1/state/k", ...),
    ("DELETE", "/v1/memories/m", ...),
    ("POST", "/v1/memories", {"content": "x", "id": "m", "metadata": {"old": True}}),
    ("POST", "/v1/memories", {"content": "Lisbon", "key": "home"}),
    ("DELETE", "/v1/facts/home", ...),
    ("PUT", "/v1/sessions/s/messages", {"messages": ["summary"]}),
    ("PUT", "/v1/sessions/s/messages?agent=a", {"messages": []}),
    ("DELETE", "/v1/sessions/s", ...),
    ("POST", "/v1/forget-where", {"where": {"old": True}}),
    ("POST", "/v1/forget-all", {"kind": "message"}),
    ("POST", "/v1/forget-all", {}),
]


def without_content(answer):
    """A repeat never shows what the first request forgot."""
    return answer | {"items": []} if "items" in answer else answer


async def changes_in(mem):
    return [change.offset async for change in mem.watch(after="start", follow=False)]


async def all_that_is_held(mem):
    exported = [event async for event in mem._backend.stream(Export(mem._scope))]
    return exported, await tokens.within(mem)


async def test_a_repeat_on_another_host_gets_the_first_answer(tmp_path, kafka_url):
    site = Site(tmp_path / "store", kafka_url)
    async with served(site.open()) as one, served(site.elsewhere().open()) as two:
        first = await one.http("admin", user="ana")
        second = two.holding(first.token)
        await first.ok("POST", "/v1/memories", {"content": "x", "id": "m"})
        await first.ok("POST", "/v1/memories", {"content": "Berlin", "key": "home"})
        for number, (method, path, body) in enumerate(WRITES):
            answer = await first.ok(method, path, body, Idempotency_Key=str(number))
            before = await changes_in(one.mem)
            again = await second.ok(method, path, body, Idempotency_Key=str(number))
            assert again == without_content(answer), path
            assert await changes_in(one.mem) == before, path


@pytest.mark.parametrize("seed", range(4))
async def test_no_repeat_undoes_a_forget_a_revocation_or_a_newer_write(tmp_path, request, seed):
    is_sharded = seed == 3
    log = request.getfixturevalue("kafka_url") if is_sharded else None
    site, chance = (
        (ShardedSite if is_sharded else Site)(tmp_path / "store", log),
        random.Random(seed),
    )
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(served(site.open()))
        ana, sent = await server.http("admin", user="ana"), []

        async def send(method, path, body, **headers):
            headers["Idempotency_Key"] = str(len(sent))
            if chance.random() < 0.7:
                reply = await ana(method, path, body, **headers)
            else:  # The write lands, and the server dies before it can answer.
                with raw.doubtful_appends(server.mem, land=True):
                    reply = await ana(method, path, body, **headers)
            sent.append((method, path, body, headers, reply))
            return reply

        for _ in range(60):
            method, path, body = chance.choice(WRITES)
            is_conditional = "/state/k" in path and chance.random() < 0.5
            reply = await send(method, path, body, **{"If_Match": "*"} if is_conditional else {})
            if reply.status == 200 and path == "/v1/tokens":
                await send("DELETE", f"/v1/tokens/{reply.json['id']}", ...)
            if reply.status == 200 and path.endswith("feedback"):
                await send("DELETE", f"{path}/{reply.json['id']}", ...)
            if reply.status == 504:
                await stack.aclose()
                server = await stack.enter_async_context(served(site.open()))
                ana = server.holding(ana.token)
            if chance.random() < 0.05 and not is_sharded:
                await admin.purge(server.mem)
            before = await all_that_is_held(server.mem)
            for method, path, body, headers, first in chance.sample(sent, min(len(sent), 4)):
                again = await ana(method, path, body, **headers)
                assert again.status in (200, 404, 412), (method, path, again.text)
                if first.status != 504 and "/state/" not in path:
                    assert again.json == without_content(first.json), (method, path)
                assert await all_that_is_held(server.mem) == before, (method, path)


async def test_every_route_that_writes_honours_the_key(server):
    ana = await server.http("admin", user="ana")
    bodies = {(method, path.partition("?")[0]): body for method, path, body in WRITES}
    bodies["POST", "/v1/consolidate"] = {}
    names = {"id": "m", "key:path": "k", "key": "home", "feedback_id": "f"}
    for route in ROUTES:
        if route.method != "GET" and route.needs != "read":
            path = route.path.replace("sessions/{id}", "sessions/s")
            for name, value in names.items():
                path = path.replace(f"{{{name}}}", value)
            body = bodies.get((route.method, path), ADD if route.method == "POST" else ...)
            body = {} if path == "/v1/retention" else body
            reply = await ana(route.method, path, body, Idempotency_Key="k" * 256)
            assert "Idempotency-Key" in reply.json["detail"], route.name


async def test_a_token_stays_revoked(server):
    ana = await server.http("admin", user="ana")
    made = await ana.ok("POST", "/v1/tokens", {}, Idempotency_Key="k")
    await ana.ok("DELETE", f"/v1/tokens/{made['id']}")
    assert await ana.ok("POST", "/v1/tokens", {}, Idempotency_Key="k") == made
    assert (await server.holding(made["token"])("GET", "/v1/me")).status == 401


async def test_a_key_that_has_lapsed_makes_a_new_request(tmp_path, clock):
    async with served(Site(tmp_path / "store", None).open()) as server:
        ana = await server.http(user="ana")
        for day in (1, 2, 3):
            for _ in range(2):
                await ana.ok("POST", "/v1/memories", {"content": "x"}, Idempotency_Key="k")
                assert await ana.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {
                    "result": day
                }
            assert await server.mem.count() == day
            clock.advance(24 * 3600 + 1)


async def test_repeats_that_race_apply_once(server, ana):
    for method, path, body in WRITES[0], WRITES[4]:
        answers = await asyncio.gather(
            *(ana.ok(method, path, body, Idempotency_Key="k") for _ in range(16))
        )
        assert answers == answers[:1] * 16
    assert len(await changes_in(server.mem)) == 2


async def test_a_key_is_for_one_request_of_one_tenant(server, ana):
    bo = await server.http(user="bo")
    await ana.ok("PUT", "/v1/state/n", 41)
    assert await ana.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 42}
    assert await bo.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 1}
    reply = await ana("POST", "/v1/state/n", {**ADD, "value": 2}, Idempotency_Key="k")
    assert reply.problem == (422, "idempotency_key_reused")
    assert (await ana("POST", "/v1/state/n", ADD, Idempotency_Key="k" * 256)).status == 400


async def test_a_write_in_doubt_is_settled_by_its_key(server, ana):
    with raw.doubtful_appends(server.mem, land=True):
        reply = await ana("POST", "/v1/state/n", ADD, Idempotency_Key="k")
    assert reply.problem == (504, "outcome_unknown")
    assert await ana.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 1}


async def test_a_repeat_neither_restores_nor_shows_what_was_forgotten(ana):
    await ana.ok("PUT", "/v1/state/k", "secret", Idempotency_Key="k")
    await ana.ok("DELETE", "/v1/state/k")
    assert (await ana.ok("PUT", "/v1/state/k", "secret", Idempotency_Key="k"))["value"] is None
    assert (await ana("GET", "/v1/state/k")).status == 404
