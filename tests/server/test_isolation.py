"""No tenant can tell that another exists.

Ana makes the same random requests of two servers. She is alone on one. On the other, Bo uses the
same names, ids and keys all the while, and she also sends what he was given. Her answers must
agree, and his must agree with those from a third server, where he is alone.
"""

import json
import random
import re
from contextlib import AsyncExitStack
from itertools import pairwise

import pytest
from msgspec.structs import replace

import logmem
from logmem.api.scoped import backend_of
from logmem.client import protocol
from logmem.engine.backend import Export, Write
from logmem.server.routing import ROUTES
from logmem_projections.format.events import Forgotten, Revised, Scope
from tests.support import raw
from tests.support.servers import next_event, served

NAMES = ["a", "b"]
PATHS = {route.name: (route.method, route.path.replace(":path", "")) for route in ROUTES}
PATHS["mcp"] = "POST", "/mcp"
# What differs between any two servers: times, ids, versions, scores' recency and sealed texts.
VARYING = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+|[\w:-]{28,}|\b[0-9a-f]{12,}\b|\b\d{9,}\b")
FRACTION = re.compile(r"\d\.\d{3,}")


def body_for(name, rng, secret):
    def pick():
        return rng.choice(NAMES)

    text, where = f"{secret} {rng.choice(['pear', 'plum'])}", {"n": rng.randrange(2)}
    memory = {"content": text, "metadata": where, "id": rng.choice([*NAMES, None])}
    memory |= rng.choice([{}, {}, {"key": pick()}, {"sources": [pick()]}])
    search = {"query": rng.choice([None, "pear", "plum"]), "limit": rng.choice([1, 10])}
    shared = {"shared": rng.choice([[], [], [{}], [{"user": "nobody"}]])}
    tool, arguments = rng.choice(
        [
            ("remember", {"content": text}),
            ("recall", {"query": "pear"}),
            ("get", {"id": pick()}),
            ("forget", {"id": pick()}),
            ("list_named", {}),
        ]
    )
    call = {"method": "tools/call", "params": {"name": tool, "arguments": arguments}}
    return {
        "remember": memory,
        "remember_many": {"items": [memory, {"content": text}]},
        "recall": {**search, **shared, "explain": bool(search["query"]), "receipt": pick()},
        "prompt": {"input": "pear", "search_memory": True, "receipt": pick(), **shared},
        "revise": {"content": text},
        "improve": {"note": text, **shared},
        "forget_where": {"where": where},
        "find_named": {"where": where},
        "set_named": {"text": text, **where},
        "update_named": {pick(): text},
        "edit_named": {"op": "increment", "path": ["n"], "value": 1},
        "add_messages": {"messages": [text]},
        "replace_messages": {"messages": [text]},
        "create_session": {"id": pick()},
        "create_token": {"name": secret},
        "mcp": {"jsonrpc": "2.0", "id": 1, **call},
    }.get(name, ...)


def request_for(name, rng, secret):
    method, path = PATHS[name]
    parts = {part: rng.choice(NAMES) for part in ("id", "key", "name", "feedback_id")}
    path = path.format(**parts, field=rng.choice(["user", "agent", "conversation"]))
    query = rng.choice(["", "", "", "", "agent=a", "conversation=a", "user=nobody"])
    if name == "watch":
        query += "&after=start&follow=false"
    if name in ("related", "get_receipt"):
        query += "&wide=true"
    headers = {"Idempotency-Key": str(rng.randrange(5))} if rng.random() < 0.3 else {}
    return method, f"{path}?{query}", body_for(name, rng, secret), headers


def script(seed, secret):
    rng = random.Random(f"{seed} {secret}")
    names = [*PATHS] * 3 + ["remember", "set_named", "add_messages", "recall", "mcp"] * 12
    rng.shuffle(names)
    return [request_for(name, rng, secret) for name in names]


async def seen(http, request):
    method, path, body, headers = request
    reply = await http(method, path, body, Accept="application/json", **headers)
    assert reply.status < 500, reply.text
    text = VARYING.sub("*", FRACTION.sub(lambda found: found[0][:4], reply.text))
    return reply.status, sorted(reply.headers), text


@pytest.mark.parametrize("seed", range(3))
async def test_no_route_shows_that_another_tenant_exists(seed, tmp_path, sized, unswept):
    async with AsyncExitStack() as stack:
        both, hers, his = [
            await stack.enter_async_context(served(logmem.open(tmp_path / name, partitions=1)))
            for name in ("both", "hers", "his")
        ]
        for turn in range(sized(1, 20)):
            tenants = [
                [await server.http("admin", user=f"{user}{turn}") for server in (both, own)]
                for user, own in (("zzana", hers), ("zzbo", his))
            ]
            scripts = script((seed, turn), "zzhers"), script((seed, turn), "zzhis")
            succeeded = set()
            for number, step in enumerate(zip(*scripts, strict=True)):
                # A watch shows a sweep's tombstones, so all three sweep at the same steps.
                if number % 10 == 0:
                    for server in (both, hers, his):
                        await backend_of(server.mem).sweeper.sweep()
                for (among, alone), request in zip(tenants, step, strict=True):
                    answer = await seen(among, request)
                    assert answer == await seen(alone, request), request
                    succeeded |= (
                        {(request[0], request[1].split("?")[0])} if answer[0] == 200 else set()
                    )
            assert len(succeeded) > len(PATHS)
        for path in ("/metrics", "/healthz", "/readyz", "/openapi.json"):
            assert "zz" not in (await both.holding(None)("GET", path)).text


async def test_what_one_tenant_was_given_opens_nothing_for_another(server, ana):
    bo = await server.http("admin", user="bo")
    memory = (await bo.ok("POST", "/v1/memories", {"content": "zzhis"}))["id"]
    cursor = (await bo.ok("POST", "/v1/recall", {"limit": 1}))["next"]
    tag = (await bo("PUT", "/v1/state/k", "zzhis")).headers["ETag"]
    async with bo.open("GET", "/v1/watch?after=start") as stream:
        position = (await next_event(stream))["id"]
    for name, (method, path) in PATHS.items():
        if "{id}" in path:
            body = body_for(name, random.Random(0), "hers")
            real, absent = [
                await ana(method, path.format(id=id, feedback_id=id), body)
                for id in (memory, "0" * len(memory))
            ]
            assert real.status == absent.status
            assert VARYING.sub("*", real.text) == VARYING.sub("*", absent.text)
    replies = [
        await ana("POST", "/v1/recall", {"cursor": cursor, "oldest_first": True}),
        await ana("POST", "/v1/memories", {"content": "x", "sources": [memory]}),
        await ana("PUT", "/v1/state/k", 1, If_Match=tag),
        await ana("GET", "/v1/watch?follow=false", Last_Event_ID=position),
    ]
    assert [reply.status for reply in replies] == [400, 404, 412, 200]
    assert not any("zzhis" in reply.text for reply in replies)
    assert (await bo.ok("GET", f"/v1/memories/{memory}"))["content"] == "zzhis"


async def test_versions_and_positions_do_not_count_others_writes(tmp_path):
    async with (
        served(logmem.open(tmp_path, partitions=1)) as server,
        logmem.connect(server.url, token=await server.token(user="ana")) as ana,
    ):
        for others in [0] * 20 + [2000]:
            await server.mem.scope(user="bo").remember_many(range(others))
            await ana.remember((await ana.set_named("k", 1)).version)
        changes = [change async for change in ana.watch("start", follow=False)]
        items = await ana.recall(limit=None)
    for numbers in (
        [i.content for i in items],
        [i.offset for i in items],
        [c.offset for c in changes],
    ):
        numbers.sort()
        assert min(b - a for a, b in pairwise(numbers)) > 10_000
    assert len({len(change.position) for change in changes}) == 1


async def test_usage_does_not_show_the_logs_size(tmp_path):
    async def used(mem):
        await mem.improve(await mem.remember("plain", id="a"), note="good")
        await mem.revise(await mem.remember("keyed", id="b", key="k"), "other")
        await mem.recall(receipt="r")
        await mem.set_named("k", 1)
        await mem.increment("k")
        return (await mem.usage())[0].bytes

    async with logmem.open(tmp_path, partitions=1) as mem:
        first = await used(ana := mem.scope(user="ana"))
        await mem.scope(user="bo").remember_many(range(300))
        assert await used(mem.scope(user="ann")) == first
        await ana.increment("k")
        assert (await ana.usage())[0].bytes == first
        await mem.scope(user="ann").forget_all()
        assert [each.user for each in await mem.usage()] == ["bo", "ana"]


async def test_a_changed_client_cannot_leave_its_scope(server):
    bo = server.mem.scope(user="bo")
    await bo.remember("zzhis", id="m")
    await bo.set_named("k", "zzhis")
    his = await bo.get("m")
    async with logmem.connect(server.url, token=await server.token(user="ana")) as ana:
        await ana.remember("hers", id="m")
        ends, remote = await raw.ends(server.mem), backend_of(ana)
        for scope in (Scope("default", "bo"), Scope("default"), Scope("other", "ana")):
            forged = logmem.Memory(remote, scope)
            for call in (
                *(forged.recall(), forged.recall("zzhis"), forged.count(), forged.get("m")),
                *(forged.fetch_named("k"), forged.list_named(), forged.history("k")),
                *(forged.remember("x"), forged.forget("m"), forged.increment("k")),
                *(forged.usage(), forged.list_scopes("user"), forged.list_sessions()),
                *(anext(forged.watch("start")), anext(remote.stream(Export(scope)))),
                forged.forget_all(everything=True),
            ):
                with pytest.raises(logmem.ScopeError):
                    await call
            # The scope in the URL is hers, and the one in the call is not.
            spelt = {"namespace": scope.namespace, "user": scope.user}
            for name, read in protocol.READS.items():
                call = {"call": "ask", "read": name, "fields": {"scope": spelt}}
                reply = await server.holding(remote.endpoint.token)("POST", protocol.PATH, call)
                assert reply.status in (400, 403), (read, reply.text)
                assert json.loads(reply.text)["code"] in ("invalid_input", "outside_scope")
        with pytest.raises(logmem.ScopeError):
            await ana.recall(shared=[logmem.Memory(remote, Scope("default", "bo"))])
        assert await raw.ends(server.mem) == ends

        now, own = remote.now(), Scope("default", "ana")
        revision = Revised(2, now, own, "m", his.offset, 1, "r", now, "taken")
        await remote.write(
            Write([revision, Forgotten(2, now, own, "x", intent="i", target=his.offset)])
        )
        found = await ana.recall(before=replace(his, user="ana"))
        assert [item.content for item in found] in ([], ["hers"])
    assert await bo.get("m") == his
