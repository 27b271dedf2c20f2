"""A real cluster of three brokers that fail in turn, with every call recorded and checked."""

import asyncio
import logging
import ssl
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import logmem
from logmem import admin
from logmem_projections.format.routing import key_partition
from scripts.local_kafka import SASL_USER, Cluster
from tests.support import topics
from tests.support.brokers import require_local_kafka
from tests.support.histories import History

TIMEOUT = 4
# Only for telling a deadline from a hang, on a machine that also runs three brokers.
SLACK = 6


def leader_of_the_counter(cluster, mem):
    _, port = mem._backend.log.topic.leader_of(key_partition(mem._scope, "n", 8))
    return cluster.client_ports.index(port) + 1


@pytest.mark.timeout(800)
async def test_a_failing_cluster_loses_no_acknowledged_write(own_cluster, tmp_path):
    history, off_loop = History(), asyncio.to_thread
    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(own_cluster(brokers=3))
        url = f"kafka://{cluster.servers}/memory"
        await (await logmem.open(log=url, timeout=60)).close()
        assert (await topics.settings_of(url))["min.insync.replicas"] == "2"
        assert len(list(cluster.data_dir.glob("*/memory-0"))) == 3
        *hosts, leaver = [
            await stack.enter_async_context(logmem.open(tmp_path / name, log=url, timeout=TIMEOUT))
            for name in "abcd"
        ]
        load = asyncio.gather(*(history.keep_calling(mem) for mem in hosts for _ in range(2)))
        stack.callback(load.cancel)
        await history.progress()

        leader = leader_of_the_counter(cluster, hosts[0])
        await off_loop(cluster.kill, leader)
        await history.progress()
        await off_loop(cluster.start, leader)
        for broker in cluster.brokers:
            await off_loop(cluster.restart, broker)
            await history.progress()
        leader = leader_of_the_counter(cluster, hosts[0])
        cluster.pause(leader)
        await history.progress()
        cluster.resume(leader)
        await history.progress()

        seen = await leaver.fetch_named("n")
        for broker in cluster.brokers:
            await off_loop(cluster.kill, broker)
        assert await leaver.fetch_named("n", consistency="local") >= seen
        async with logmem.open(tmp_path / "d", log=url, consistency="local") as reopened:
            assert await reopened.fetch_named("n") >= seen
        for call in (leaver.fetch_named("n"), leaver.remember("never")):
            assert type((await history.record("while down", call)).error) is logmem.Unavailable
        writing = asyncio.create_task(history.record("while down", leaver.remember("never")))
        await asyncio.sleep(0)
        await history.record("close", leaver.close())
        assert type((await writing).error) is logmem.Unavailable

        await off_loop(cluster.start)
        await history.progress()
        history.stopping = True
        await load
        errors = Counter(type(call.error).__name__ for call in history.calls if call.error)
        await history.settle_doubts()
        newcomer = await stack.enter_async_context(logmem.open(log=url, timeout=60))
        for mem in (*hosts, newcomer):
            contents = [item.content for item in await mem.recall(limit=None)]
            history.check(await mem.fetch_named("n"), contents)
        assert (await admin.verify(hosts[0])).differing == 0
    print(f"\n{len(history.calls)} calls, {dict(errors)}, the longest {history.longest:.1f} s")
    assert history.longest < TIMEOUT + SLACK


@pytest.mark.timeout(400)
async def test_a_broker_that_is_killed_under_load_loses_no_acknowledged_write(tmp_path):
    require_local_kafka()
    history = History()
    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(Cluster.create(tmp_path / "kafka"))
        url = f"kafka://{cluster.servers}/memory"
        await (await logmem.open(log=url, partitions=2, timeout=60)).close()
        hosts = [
            await stack.enter_async_context(logmem.open(tmp_path / name, log=url, timeout=TIMEOUT))
            for name in "ab"
        ]
        load = asyncio.gather(*(history.keep_calling(mem) for mem in hosts))
        stack.callback(load.cancel)
        await history.progress(20)
        await asyncio.to_thread(cluster.kill, 1)
        assert (await history.record("while down", hosts[0].fetch_named("n"))).error
        await asyncio.to_thread(cluster.start, 1)
        await history.progress(20)
        history.stopping = True
        await load
        await history.settle_doubts()
        for mem in (*hosts, await stack.enter_async_context(logmem.open(log=url, timeout=60))):
            contents = [item.content for item in await mem.recall(limit=None)]
            history.check(await mem.fetch_named("n"), contents)


async def test_sasl_over_tls_and_a_wrong_password(tmp_path, caplog):
    require_local_kafka()
    with (
        Cluster.create(tmp_path / "kafka", sasl_tls=True) as cluster,
        caplog.at_level(logging.DEBUG),
    ):
        settings = {
            "log": f"kafka://{cluster.servers}/memory",
            "timeout": 60,
            "security_protocol": "SASL_SSL",
            "ssl_context": ssl.create_default_context(cafile=cluster.certificate),
            "sasl_plain_username": SASL_USER,
            "sasl_plain_password": cluster.password,
        }
        async with logmem.open(**settings) as mem:
            assert await mem.increment("n") == 1
            shown = [repr(mem), repr(mem._backend.options), repr(await admin.status(mem))]
        for wrong in ({"sasl_plain_password": "hunter2"}, {"ssl_context": None}):
            with pytest.raises(logmem.Unavailable, match="authentication") as refusal:
                await logmem.open(**settings | wrong)
            shown.append(str(refusal.value))
    for password in (cluster.password, "hunter2"):
        assert password not in "".join(shown) + caplog.text
