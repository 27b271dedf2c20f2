"""Server processes of one group on three real brokers, failing in turn under a checked load."""

import asyncio
import itertools
import math
import signal
import socket
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import pytest

import logmem
from logmem import admin
from logmem.server import tokens
from tests.support import raw, topics
from tests.support.histories import History
from tests.support.servers import Http, Process
from tests.support.shards import stored, users_by_shard

SHARDS = 6
SESSION = 6
USERS = users_by_shard(SHARDS)


class Servers:
    def __init__(self, folder, url, session, token):
        self.running = {}
        self._folder, self._url, self._session, self._token = folder, url, session, token
        self._ports = {}

    async def start(self, name):
        if name not in self._ports:
            with socket.create_server(("127.0.0.1", 0)) as free:
                self._ports[name] = free.getsockname()[1]
        words = ["--log", self._url, "--group", "memory", "--copies", 2, "--rate", 0]
        words += ["--session-timeout", f"{SESSION}s", "--listen", self._ports[name]]
        self.running[name] = Process(self._folder / name, *words)
        return await self.running[name].ready()

    async def held(self, name):
        status = await Http(self._session, self.running[name].url, self._token)("GET", "/v1/status")
        return {each["number"] for each in status.json["held"]} if status.status == 200 else set()

    async def settled(self, names):
        """Each shard is on just two of them, and their shares are even."""

        async def shares():
            held = {name: await self.held(name) for name in names}
            copies, sizes = Counter(itertools.chain(*held.values())), [*map(len, held.values())]
            return [*copies.values()] == [2] * SHARDS and max(sizes) - min(sizes) <= 1 and held

        return await raw.eventually(shares, 120)

    def kill_all(self):
        for each in self.running.values():
            each.kill()


async def coordinator_of(cluster, url):
    async with topics.administering(url) as (client, group):
        return await client.find_coordinator(group)


@pytest.mark.timeout(1200)
async def test_a_group_that_fails_loses_and_repeats_no_write(own_cluster, tmp_path):
    histories = {user: History() for user in USERS}

    async def progress():
        await asyncio.gather(*(history.progress(10) for history in histories.values()))

    def failures():
        calls = (call for history in histories.values() for call in history.calls)
        return Counter(type(call.error).__name__ for call in calls if call.error)

    async with AsyncExitStack() as stack:
        cluster = stack.enter_context(own_cluster(brokers=3))
        url = f"kafka://{cluster.servers}/memory"
        async with logmem.open(log=url, shards=SHARDS, timeout=60) as mem:
            token, _ = await tokens.create(mem, rights="admin")
        servers = Servers(
            tmp_path, url, await stack.enter_async_context(aiohttp.ClientSession()), token
        )
        stack.callback(servers.kill_all)
        await asyncio.gather(*map(servers.start, "abc"))
        before = await servers.settled("abc")
        clients = [
            await stack.enter_async_context(logmem.connect(each.url, token=token))
            for each in servers.running.values()
        ]
        # Each user has two clients, which begin on different servers.
        load = asyncio.gather(
            *(
                histories[user].keep_calling(clients[(number + other) % 3].scope(user=user), 0.1)
                for number, user in enumerate(USERS)
                for other in range(2)
            )
        )
        stack.callback(load.cancel)
        await progress()

        servers.running["a"].kill()
        await progress()
        await servers.settled("bc")
        await servers.start("a")
        assert (await servers.settled("abc"))["a"] == before["a"]
        assert not failures()

        servers.running["b"].process.send_signal(signal.SIGSTOP)
        await progress()
        await servers.settled("ac")  # So its session has run out.
        servers.running["b"].process.send_signal(signal.SIGCONT)
        before = await servers.settled("abc")
        await progress()

        await servers.start("d")
        after = await servers.settled("abcd")
        assert all(after[name] <= before[name] for name in "abc")
        await progress()

        for name in "abcd":
            await servers.running[name].stop()
            await servers.start(name)
            await progress()
        before = await servers.settled("abcd")
        print(f"\nBefore the coordinator is killed, these calls failed: {dict(failures())}")

        await asyncio.to_thread(cluster.kill, await coordinator_of(cluster, url))
        await progress()
        await servers.running.pop("d").stop()  # The group must still be able to rebalance.
        held = await servers.settled("abc")
        await progress()

        for history in histories.values():
            history.stopping = True
        await load
        errors = failures()
        newcomer = await stack.enter_async_context(logmem.open(log=url, timeout=60))
        for user, history in histories.items():
            await history.settle_doubts()
            for mem in (*clients, newcomer):
                contents = [item.content for item in await mem.scope(user=user).recall(limit=None)]
                history.check(await mem.scope(user=user).fetch_named("n"), contents)
        for name in "abc":
            assert set(stored(tmp_path / name)) == held[name]
            async with logmem.open(tmp_path / name, log=url, timeout=60) as mem:
                for shard in held[name]:
                    assert (await admin.verify(mem, shard=shard)).differing == 0
    calls = [call for history in histories.values() for call in history.calls]
    longest = max(history.longest for history in histories.values())
    print(f"{len(calls)} calls, {dict(errors)}, the longest {longest:.1f} s")
    assert sum(call.ended < math.inf for call in calls) > 0.9 * len(calls)
