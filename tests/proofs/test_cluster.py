"""A real cluster of three brokers that fail in turn, with every call recorded and checked."""

import asyncio
import bisect
import itertools
import logging
import math
import ssl
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import pytest

import logmem
from logmem import admin
from logmem_projections.format.routing import key_partition
from scripts.local_kafka import SASL_USER, Cluster
from tests.support import raw, topics
from tests.support.brokers import require_local_kafka

TIMEOUT = 4
# Only for telling a deadline from a hang, on a machine that also runs three brokers.
SLACK = 6


@dataclass
class Call:
    what: str
    began: float
    ended: float = math.inf
    result: Any = None
    error: Exception | None = None


class History:
    def __init__(self):
        self.calls = []
        self.longest = 0
        self.stopping = False
        self._numbers = itertools.count()
        self._now = asyncio.get_running_loop().time

    async def keep_calling(self, mem):
        while not self.stopping:
            name = str(next(self._numbers))
            await self.record(f"remember {name}", mem.scope(conversation=name).remember(name))
            await self.record("increment", mem.increment("n"))
            await self.record("read", mem.fetch_named("n", 0))
            await asyncio.sleep(0.01)

    async def record(self, what, running):
        self.calls.append(call := Call(what, self._now()))
        try:
            call.result, call.ended = await running, self._now()
        except (logmem.Unavailable, logmem.OutcomeUnknown) as error:
            call.error = error
        self.longest = max(self.longest, self._now() - call.began)
        return call

    async def progress(self):
        """Wait for a good run of calls that began after now."""
        first = len(self.calls)

        async def flowing():
            return sum(c.ended < math.inf for c in self.calls[first:] if c.what == "increment") > 50

        await raw.eventually(flowing, 120)

    async def settle_doubts(self):
        for call in self.calls:
            if isinstance(call.error, logmem.OutcomeUnknown):
                call.result, call.ended = await call.error.retry(), self._now()

    def check(self, total, contents):
        done = [call for call in self.calls if call.ended < math.inf]
        remembered = [call.what.split()[1] for call in done if call.what.startswith("remember")]
        assert sorted(contents) == sorted(remembered)
        increments = sorted((c for c in done if c.what == "increment"), key=lambda c: c.result)
        assert [call.result for call in increments] == list(range(1, total + 1))
        # Linearizable: each call sees at least what any call that ended before it saw.
        counted = sorted(
            (c for c in done if c.what in ("increment", "read")), key=lambda c: c.ended
        )
        ends = [call.ended for call in counted]
        floors = [0, *itertools.accumulate((call.result for call in counted), max)]
        for call in counted:
            floor = floors[bisect.bisect_left(ends, call.began)]
            assert call.result >= floor + (call.what == "increment")
            assert call.result == 0 or increments[call.result - 1].began <= call.ended


def leader_of_the_counter(cluster, mem):
    _, port = mem._backend.log.topic.leader_of(key_partition(mem._scope, "n", 8))
    return cluster.client_ports.index(port) + 1


@pytest.mark.timeout(800)
async def test_a_failing_cluster_loses_no_acknowledged_write(tmp_path):
    require_local_kafka()
    history, off_loop = History(), asyncio.to_thread
    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(Cluster.create(tmp_path / "kafka", brokers=3))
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
