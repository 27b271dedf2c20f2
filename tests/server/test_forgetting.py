"""Forgetting a fact, erasing a user and setting retention, over HTTP and through `connect`."""

import io
from datetime import timedelta

import pytest

import logmem
from logmem import admin
from logmem.server import tokens
from logmem.transfer import import_file
from tests.contract.test_facts import JANUARY
from tests.contract.test_forgetting import exported, move
from tests.support import raw
from tests.support.servers import served
from tests.support.sites import ShardedSite, Site


async def test_a_fact_is_forgotten_with_its_messages(server, ana, tmp_path):
    await move(server.mem.scope(user="ana"))
    going = await ana.ok("DELETE", "/v1/facts/home?dry_run=true", Idempotency_Key="dry")
    assert (going["count"], await server.mem.count()) == (3, 2)
    assert await ana.ok("DELETE", "/v1/facts/home", Idempotency_Key="k") == going
    await admin.purge(server.mem)
    assert raw.files_holding("Lisbon", tmp_path / "store") == []


@pytest.mark.parametrize("kind", [Site, ShardedSite], ids=["embedded", "sharded"])
async def test_only_an_admins_revoke_ends_a_users_tokens(kind, tmp_path, request):
    log = request.getfixturevalue("kafka_url") if kind is ShardedSite else None
    async with served(kind(tmp_path / "store", log).open()) as server:
        ana, bo, root = (
            await server.http(user="ana"),
            await server.http(user="bo"),
            await server.http("admin"),
        )
        await ana.ok("POST", "/v1/forget-all", {})
        assert (await ana("POST", "/v1/forget-all", {"revoke": True})).status == 403
        async with logmem.connect(server.url, token=ana.token) as own:
            with pytest.raises(logmem.LogmemError, match="--admin"):
                await own.forget_all(revoke=True)
        await ana.ok("GET", "/v1/me")
        erase = "POST", "/v1/forget-all?user=ana", {"revoke": True}
        await root.ok(*erase, Idempotency_Key="k")
        assert (await ana("GET", "/v1/me")).status == 401
        newer = await server.http(user="ana")
        await root.ok(*erase, Idempotency_Key="k")
        await newer.ok("GET", "/v1/me")
        await bo.ok("GET", "/v1/me")
        async with logmem.connect(server.url, token=root.token) as mem:
            await mem.scope(user="bo").forget_all(revoke=True)
        assert (await bo("GET", "/v1/me")).status == 401


async def test_a_policy_needs_the_namespaces_admin_and_a_confirmation(server, ana):
    root, policy = await server.http("admin"), {"kinds": {"message": 86400}}
    await server.mem.session("c1").add_message("old", at=JANUARY)
    for other in (await server.http(), await server.http("admin", user="ana")):
        assert (await other("GET", "/v1/retention")).status == 403
        assert (await other("PUT", "/v1/retention", {})).status == 403
        async with logmem.connect(server.url, token=other.token) as mem:
            with pytest.raises(logmem.LogmemError, match=r"--admin|namespace"):
                await mem.set_retention(logmem.Retention())
    assert "confirm" in (await root("PUT", "/v1/retention", policy)).json["detail"]
    dry = await root.ok("PUT", "/v1/retention", policy | {"dry_run": True})
    assert (dry["ends"]["kinds"], await server.mem.retention()) == (
        {"message": 1},
        logmem.Retention(),
    )
    put = "PUT", "/v1/retention", policy | {"confirm": True}
    assert await root.ok(*put, Idempotency_Key="k") == dry
    assert (await server.mem.retention()).kinds == {"message": timedelta(days=1)}
    await root.ok("PUT", "/v1/retention", {"receipts": 60})
    assert await root.ok(*put, Idempotency_Key="k") == dry
    assert (await root.ok("GET", "/v1/retention"))["kinds"] == {}
    assert (await root("PUT", "/v1/retention", {"receipts": 0})).status == 400


async def test_an_export_has_receipts_and_tokens_and_an_import_makes_neither(server, embedded):
    ana = server.mem.scope(user="ana")
    token, grant = await tokens.create(ana, name="laptop")
    await server.token(user="bo")
    await ana.remember("tea", id="m")
    await ana.recall("zzquery tea", receipt="request")
    text = await exported(ana)
    assert (text.count('"token"'), grant.id in text, "zzquery" in text) == (1, True, True)
    assert token not in text and tokens._hash(token) not in text
    await import_file(embedded, io.BytesIO(text.encode()))
    assert (await embedded.count(), await tokens.within(embedded)) == (1, [])
