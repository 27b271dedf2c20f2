import asyncio

import pytest

import logmem
from logmem import admin
from logmem.engine.backend import Export
from logmem.server import access, tokens
from logmem.server.routing import ROUTES
from logmem_projections.format.events import RESERVED, Scope
from tests.support import raw
from tests.support.servers import next_event, served
from tests.support.sites import Site


def path_of(route):
    return route.path.replace(":path", "").format(
        field="user", id="a", key="a", name="a", feedback_id="a"
    )


async def test_every_route_needs_a_token_that_stands(server):
    real = await server.token()
    forged = real[:-1] + ("0" if real[-1] != "0" else "1")
    calls = [(r.method, path_of(r)) for r in ROUTES] + [("POST", "/mcp"), ("POST", "/v1/connect")]
    for token in (None, "", "nonsense", forged):
        for method, path in calls:
            reply = await server.holding(token)(method, path)
            assert reply.problem == (401, "unauthorized")
            assert reply.headers["WWW-Authenticate"] == "Bearer"


async def test_a_read_only_token_changes_nothing_by_any_route(server):
    reader = await server.http("read", user="ana")
    await server.mem.scope(user="ana").remember("x", id="a")
    ends = await raw.ends(server.mem)
    for route in ROUTES:
        if route.name != "watch":
            reply = await reader(route.method, path_of(route), {}, Idempotency_Key="k")
            assert route.needs == "read" or reply.problem == (403, "forbidden")
    assert (await reader("POST", "/v1/recall", {"receipt": "r"})).status == 403
    async with logmem.connect(server.url, token=reader.token) as mem:
        assert await mem.count() == 1
        for write in (mem.remember("y"), mem.forget("a"), mem.recall(receipt="r")):
            with pytest.raises(logmem.ScopeError, match="read-only"):
                await write
    assert await raw.ends(server.mem) == ends


async def test_a_query_narrows_the_scope_and_never_widens_it(server, ana):
    await ana.ok("POST", "/v1/memories?user=ana&agent=a", {"content": "x"})
    assert [(i.user, i.agent) for i in await server.mem.recall()] == [("ana", "a")]
    assert (await ana("POST", "/v1/recall?user=bo")).problem == (403, "outside_scope")
    assert (await ana("POST", "/v1/recall", {"shared": [{"user": "bo"}]})).status == 403


async def test_an_admin_manages_only_its_own_scopes_tokens(server, ana):
    boss, other = await server.http("admin", ttl=100, user="ana"), await server.token(user="bo")
    assert (await ana("POST", "/v1/tokens")).problem == (403, "forbidden")
    assert (await boss("POST", "/v1/tokens", {"user": "bo"})).status == 403
    made = await boss.ok("POST", "/v1/tokens", {"agent": "a", "rights": "read", "ttl": 1e6})
    assert made["expires"] <= (await boss.ok("GET", "/v1/me"))["expires"]
    listed = await boss("GET", "/v1/tokens")
    assert [t["user"] for t in listed.json["tokens"]] == ["ana"] * 3
    assert made["token"] not in listed.text and "hash" not in listed.text
    assert (await boss("DELETE", f"/v1/tokens/{other.split('_')[1]}")).status == 404
    assert (await boss("GET", "/v1/status")).status == 403
    child = server.holding(made["token"])
    assert (await child.ok("GET", "/v1/me"))["agent"] == "a"
    await boss.ok("DELETE", f"/v1/tokens/{made['id']}")
    assert (await child("GET", "/v1/me")).status == 401


async def test_a_token_expires(server, clock, monkeypatch):
    monkeypatch.setattr(access, "LEASE_SECONDS", 0)
    http = await server.http(ttl=1000)
    async with http.open("GET", "/v1/watch") as stream:
        clock.advance(1001)
        assert (await next_event(stream))["data"]["code"] == "unauthorized"
    assert (await http("GET", "/v1/me")).status == 401


async def test_revoking_on_one_host_ends_streams_on_another(tmp_path, kafka_url):
    site = Site(tmp_path / "store", kafka_url)
    async with served(site.open()) as server, site.elsewhere().open() as elsewhere:
        token, _ = await tokens.create(elsewhere.scope(user="ana"))
        http = server.holding(token)
        async with (
            http.open("GET", "/v1/watch") as stream,
            logmem.connect(server.url, token=token) as mem,
        ):
            changes = mem.watch()
            await mem.remember("before")
            assert (await anext(changes)).id == (await next_event(stream))["data"]["id"]
            assert await tokens.revoke(elsewhere, token)
            assert (await http("GET", "/v1/me")).status == 401
            await elsewhere.scope(user="ana").remember("after")
            assert (await next_event(stream))["event"] == "error"
            assert await next_event(stream) is None
            with pytest.raises(logmem.ScopeError, match="revoked"):
                await anext(changes)


async def test_requests_share_a_check_that_cannot_reach_the_log():
    attempts = []

    async def grant_of(token):
        attempts.append(token)
        await asyncio.sleep(0.01)
        raise logmem.Unavailable("the broker is down")

    gate, caller = access.Gate(grant_of, access.Limits()), access.Caller("t", None, access.Limits())
    for turn in (1, 2):
        errors = await asyncio.gather(*map(gate.check, [caller] * 5), return_exceptions=True)
        assert [str(error) for error in errors] == ["the broker is down"] * 5
        assert len(attempts) == turn


async def test_only_a_hash_is_stored_and_no_scope_reaches_it(server, tmp_path):
    boss = await server.http("admin")
    made = await boss.ok("POST", "/v1/tokens", {"name": "zzname"}, Idempotency_Key="k")
    for token in (boss.token, made["token"]):
        assert raw.files_holding(token.rpartition("_")[2], tmp_path) == []
    assert raw.files_holding("zzname", tmp_path)
    async with logmem.connect(server.url, token=boss.token) as remote:
        for mem in (server.mem, remote):
            assert [change async for change in mem.watch(after="start", follow=False)] == []
            assert [event async for event in mem._backend.stream(Export(mem._scope))] == []
            assert await mem.list_named() == await mem.usage() == []
        # An export lists a scope's tokens, so a client may ask for those, and for no others.
        assert [grant.name for grant in await tokens.within(remote)] == [None, "zzname"]
        assert await tokens.within(remote.scope(user="ana")) == []
        await remote.forget_all(everything=True)
    await admin.purge(server.mem)
    assert len((await boss.ok("GET", "/v1/tokens"))["tokens"]) == 2
    with pytest.raises(logmem.InvalidInput, match="logmem's own"):
        await tokens.create(logmem.Memory(server.mem._backend, Scope(RESERVED)))
