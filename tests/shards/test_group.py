"""Servers of one group, in the test's own event loop. tests/proofs has them as processes."""

import asyncio
import logging
import random
import socket
import uuid
from contextlib import AsyncExitStack, suppress

import msgspec
import pytest
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment

import logmem
from logmem import admin
from logmem.admin.stores import on_each_store
from logmem.logs.kafka.codes import BrokerError
from logmem.logs.kafka.membership import Membership
from logmem.logs.kafka.topic import TROUBLE
from logmem.server import peers, tokens
from logmem.shards import group
from logmem.shards.placement import Member, Placement, placed
from tests.support import raw, topics
from tests.support.servers import grouped, next_event, settled
from tests.support.shards import stored, users_by_shard

USERS = users_by_shard(4)

pytestmark = pytest.mark.usefixtures("brisk_groups")


@pytest.fixture
async def pair(host):
    async with grouped(host("a")) as one, grouped(host("b")) as other:
        await settled(one, other)
        yield one, other


def user_of(server):
    return USERS[min(server.mem._backend.cache.kept)]


async def test_each_server_holds_its_share_and_answers_for_everyone(pair, tmp_path, kafka_url):
    one, other = pair
    token = await one.token()
    for user in USERS:
        await one.holding(token).ok("POST", f"/v1/memories?user={user}", {"content": user})
        await other.holding(token).ok("PUT", f"/v1/state/k?user={user}", {"value": 1})
    for server in pair:
        http = server.holding(token)
        first = await http.ok("POST", "/v1/recall", {"limit": 3})
        second = await http.ok("POST", "/v1/recall", {"limit": 3, "cursor": first["next"]})
        assert [item["content"] for item in first["items"] + second["items"]] == USERS[::-1]
    path = f"/v1/state/k?user={user_of(one)}"
    tag = (await one.holding(token)("GET", path)).headers["ETag"]
    tries = [await other.holding(token)("PUT", path, {"value": 2}, If_Match=tag) for _ in "12"]
    assert [reply.status for reply in tries] == [200, 412]

    async def has_let_go():
        return sorted(stored(tmp_path / "a") + stored(tmp_path / "b")) == [0, 1, 2, 3]

    await raw.eventually(has_let_go)
    assert raw.files_holding(user_of(other), tmp_path / "a") == []
    status = await (await one.http("admin")).ok("GET", "/v1/status")
    assert [each["number"] for each in status["held"]] == stored(tmp_path / "a")

    async with topics.administering(kafka_url) as (client, name):
        (described,) = await client.describe_consumer_groups([name])
    shares = [ConsumerProtocolMemberAssignment.decode(m[4]) for m in described.groups[0][5]]
    assert sorted(len(share.assignment) for share in shares) == [2, 2]


async def test_a_forwarded_call_is_held_to_its_token_and_goes_no_further(pair):
    one, other = pair
    far, token = user_of(other), await one.token(user=user_of(other))
    number = USERS.index(far)
    proof = peers.proof_for(await tokens.shared_secret(one.mem._backend), token)

    def asking(user):
        fields = {"scope": {"namespace": "default", "user": user}, "key": "k"}
        return {"call": "ask", "read": "FetchEntry", "fields": fields}

    async def post(server, user, **headers):
        return await server.holding(token)("POST", f"/v1/shards/{number}", asking(user), **headers)

    assert (await post(other, far, Logmem_Proof=proof)).status == 200
    assert (await post(other, far)).problem == (403, "forbidden")
    assert (await post(other, "someone", Logmem_Proof=proof)).problem == (403, "outside_scope")
    assert (await post(one, far, Logmem_Proof=proof)).problem == (503, "not_ready")
    await tokens.revoke(one.mem, token)
    assert (await post(other, far, Logmem_Proof=proof)).problem == (401, "unauthorized")


async def test_mcp_streams_and_repeats_reach_a_shard_on_the_other_server(pair):
    one, other = pair
    token = await one.token(user=user_of(other))
    http = one.holding(token)
    async with http.open("GET", "/v1/watch") as stream:
        call = {"name": "remember", "arguments": {"content": "by a tool"}}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        reply = await http.ok("POST", "/mcp", request, Accept="application/json, text/event-stream")
        assert not reply["result"]["isError"]
        assert (await next_event(stream))["data"]["data"]["content"] == "by a tool"
    repeats = [
        await server.holding(token).ok("POST", "/v1/memories", {"content": 1}, Idempotency_Key="k")
        for server in pair
    ]
    assert repeats[0] == repeats[1] and await http.ok("POST", "/v1/count", {}) == {"count": 2}


async def test_a_newcomer_starts_from_a_snapshot_and_takes_over_when_caught_up(
    host, tmp_path, caplog, monkeypatch
):
    caplog.set_level(logging.INFO, "logmem.admin")
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(grouped(host("a")))
        mem = await stack.enter_async_context(logmem.connect(old.url, token=await old.token()))
        for user in USERS:
            await mem.scope(user=user).remember_many(range(100))
        await admin.snapshot(old.mem, tmp_path / "snapshot")
        changes = mem.watch()
        await mem.scope(user=USERS[0]).remember("after the snapshot")

        may_catch_up, real = asyncio.Event(), type(old.mem._backend.cache)._caught_up

        async def slowly(*arguments):
            await may_catch_up.wait()
            return await real(*arguments)

        monkeypatch.setattr(type(old.mem._backend.cache), "_caught_up", slowly)
        coming = asyncio.create_task(
            stack.enter_async_context(grouped(host("b"), snapshot=tmp_path / "snapshot"))
        )

        async def has_joined():
            return len(old.sharded.group.placement.staying) == 2

        await raw.eventually(has_joined)
        assert old.sharded.group.placement.answering == [[old.url]] * 4
        assert await mem.count() == 401
        may_catch_up.set()
        new = await coming
        await settled(old, new)
        assert caplog.text.count("starts from the snapshot") == 2
        assert new.mem.stats().folded < 50
        for user in USERS:
            await mem.scope(user=user).remember("after the move")
        seen = [(await anext(changes)).data["content"] for _ in range(5)]
        assert sorted(seen) == ["after the move"] * 4 + ["after the snapshot"]
        await changes.aclose()

        await new.sharded.group.hand_over()
        assert old.mem._backend.cache.engines().keys() == {0, 1, 2, 3}


async def test_each_shard_is_purged_and_consolidated_by_one_server(pair):
    async def model(messages):
        return (
            '{"decisions": [{"action": "add", "key": "pet", "text": "Has a dog", "sources": [1]}]}'
        )

    one, _ = pair
    async with logmem.connect(one.url, token=await one.token()) as mem:
        for user in USERS:
            await mem.scope(user=user).session("s").add_messages(["I have a dog"])
            await mem.scope(user=user).forget(await mem.scope(user=user).remember("gone"))
        for expected in (4, 0):
            done = [await server.sharded.consolidate("default", model, {}) for server in pair]
            assert [each.added for each in done] == [expected // 2] * 2
        assert await mem.count(keyed=True) == 4
    for expected in (5, 0):
        purges = []
        for server in pair:
            await server.sharded.purge(3600, None, purges.append)
        assert len(purges) == expected


async def test_a_job_on_another_servers_shard_keeps_it_until_the_job_ends(pair):
    one, other = pair
    cache, number = one.mem._backend.cache, min(other.mem._backend.cache.kept)

    async def outlast_the_linger(_number, engine, _progress):
        await asyncio.sleep(group.LINGER_SECONDS * 10)
        return engine.lifecycle.is_closed

    async def has_let_go():
        return number not in await cache.stored()

    assert await on_each_store(one.mem, number, outlast_the_linger) == {number: False}
    await raw.eventually(has_let_go)


async def test_a_group_is_of_one_log(host, kafka_url):
    async with grouped(host("a"), group=f"{kafka_url[-32:]}"):
        with pytest.raises(logmem.LogMismatch, match="follow another log"):
            async with grouped(host("b", log=f"{kafka_url}-2"), group=kafka_url[-32:]):
                pass


async def test_a_shard_that_lost_records_stays_on_its_server(host, kafka_url, tmp_path, caplog):
    async with grouped(host("a")) as one:
        for user in USERS:
            await one.mem.scope(user=user).remember_many([1, 2, 3])
            assert await one.mem.scope(user=user).count() == 3
        for number in range(4):
            await topics.put_back_with_two_records(f"{kafka_url}-shard-{number}")

        async def has_kept_two():
            return caplog.text.count("is not dropped") == 2

        async with grouped(host("b")):
            await raw.eventually(has_kept_two)
            assert stored(tmp_path / "a") == [0, 1, 2, 3]


async def test_a_server_that_cannot_be_reached_is_named(pair, caplog):
    one, other = pair
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        wrong = f"http://127.0.0.1:{unused.getsockname()[1]}"
        one.sharded.group.placement.answering = [[wrong]] * 4
        reply = await (await one.http(user=user_of(other)))("POST", "/v1/count", {})
    assert reply.problem == (503, "not_ready")
    assert f"{wrong} does not answer" in caplog.text and "--advertise" in caplog.text


@pytest.mark.parametrize(("servers", "copies"), [(16, 2), (28, 1), (64, 3)])
async def test_a_group_of_many_servers_forms_with_the_most_shards(kafka_url, servers, copies):
    names = [f"{'a-long-name-' * 10}shard-{number}" for number in range(256)]
    urls = [
        f"http://logmem-{uuid.uuid4().hex[:16]}.logmem-headless.agent-platform.svc.cluster.local:8421"
        for _ in range(servers)
    ]
    everything, name, seen = frozenset(range(256)), uuid.uuid4().hex, {}

    def assign(notes):
        members = [msgspec.json.decode(note, type=Member) for note in notes]
        placement = placed(members, 256)
        pairs = [*zip(names, placement.answering, strict=True)]
        own = [[topic for topic, first in pairs if first[0] == each.url] for each in members]
        return own, msgspec.json.encode(placement)

    async def take_part(cluster, url):
        membership = Membership(cluster, name, "test", 8, 30)
        note = msgspec.json.encode(Member(url, copies, stored=everything))
        while True:
            with suppress(*TROUBLE):
                if shared := await membership.join(note, assign):
                    seen[url] = msgspec.json.decode(shared, type=Placement).staying
                    while await membership.beat():
                        await asyncio.sleep(0.2)
            await asyncio.sleep(0.05)

    async def has_formed():
        return all(seen.get(url) == sorted(urls) for url in urls)

    async with logmem.open(log=kafka_url) as mem, asyncio.TaskGroup() as tasks:
        cluster = mem._backend.log.client.cluster
        members = [tasks.create_task(take_part(cluster, url)) for url in urls]
        await raw.eventually(has_formed)
        for member in members:
            member.cancel()


async def test_a_group_that_kafka_cannot_store_is_reported(host, monkeypatch, caplog):
    real = group.Group._assign

    def too_large(self, notes):
        return real(self, notes)[0], random.Random(1).randbytes(2**21)

    async def has_warned():
        return "the group cannot form" in caplog.text and "max.message.bytes" in caplog.text

    async with grouped(host("a")):
        monkeypatch.setattr(group.Group, "_assign", too_large)
        with pytest.raises(logmem.Unavailable, match="record is too large"):
            async with grouped(host("b")):
                pass
        await raw.eventually(has_warned)


async def test_a_coordinator_that_stays_away_is_a_warning(host, monkeypatch, caplog):
    async def away(_membership):
        raise BrokerError(15)

    async def has_warned():
        return any(r.levelname == "WARNING" and "cannot form" in r.message for r in caplog.records)

    async with grouped(host("a")) as one:
        await settled(one)
        one.sharded.group._session_seconds = 0
        monkeypatch.setattr(Membership, "beat", away)
        monkeypatch.setattr(Membership, "join", lambda self, *_: away(self))
        await raw.eventually(has_warned)
