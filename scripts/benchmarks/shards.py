"""A sharded log beside one with no shards, and a group of servers beside a lone one."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from time import perf_counter

import aiohttp

import logmem
from logmem import admin
from logmem.server import tokens
from logmem_projections.storage.files import size_of
from scripts.benchmarks.measuring import VALUE, Report, Result, latencies
from scripts.benchmarks.server import free_port
from scripts.local_kafka import Cluster

SHARDS = 16
USERS = 2000
AT_ONCE = 50
COLD_STARTS = 3
IDLE_SECONDS = 30
_WORKER = """
import sys, logmem.sync
with logmem.sync.open(sys.argv[1], log=sys.argv[2], timeout=60) as mem:
    mem.recall("fox")
    print(flush=True)
    sys.stdin.read()
"""


@dataclass
class Host:
    process: subprocess.Popen[bytes]
    folder: Path
    url: str

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def threads(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/task"))

    def descriptors(self) -> list[str]:
        found = []
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                found.append(os.readlink(path))
        return found

    async def lags(self, token: str) -> list[int | None]:
        """Of the shards that it holds, or of its one store. None of them while it starts."""
        headers = {"Authorization": f"Bearer {token}"}
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{self.url}/v1/status", headers=headers) as answer:
                if answer.ok:
                    status = await answer.json()
                    return [e["lag"] for e in status["held" if status["shards"] else "projections"]]
        return []


@contextmanager
def started(folder: Path, *words: object, url: str = "") -> Iterator[Host]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *map(str, words)], **pipes) as process:
        try:
            yield Host(process, folder, url)
        finally:
            process.kill()


def server(stack: ExitStack, folder: Path, log: str, *words: object) -> Host:
    port = free_port()
    serve = ["-m", "logmem", "serve", "--path", folder, "--log", log, "--listen", port, "--rate", 0]
    return stack.enter_context(started(folder, *serve, *words, url=f"http://127.0.0.1:{port}"))


async def settled(hosts: list[Host], token: str, copies: int) -> None:
    """Until they hold so many copies in all, evenly, with no lag."""
    async with asyncio.timeout(900):
        while True:
            lags = [await host.lags(token) for host in hosts]
            sizes = [*map(len, lags)]
            if [*chain(*lags)] == [0] * copies and max(sizes) - min(sizes) <= 1:
                return
            await asyncio.sleep(1)


async def created(log: str, shards: int | None) -> str:
    async with logmem.open(log=log, shards=shards, timeout=60) as mem:
        return (await tokens.create(mem, rights="admin"))[0]


async def load(folder: Path, logs: list[str], memories: int) -> None:
    """Users take turns, on every log at once. The writers fold nothing."""
    async with AsyncExitStack() as stack:
        writers = [
            await stack.enter_async_context(
                logmem.open(folder / log.rpartition("/")[2], log=log, fold=False, timeout=60)
            )
            for log in logs
        ]
        for _ in range(memories // USERS // AT_ONCE):
            for first in range(0, USERS, 100):
                pairs = product(range(first, first + 100), writers)
                chats = (mem.scope(user=f"u{n}", conversation=f"c{n}") for n, mem in pairs)
                await asyncio.gather(*(chat.remember_many([VALUE] * AT_ONCE) for chat in chats))


async def run(report: Report, folder: Path, memories: int) -> None:
    with Cluster.create(folder / "kafka") as cluster:
        plain, sharded, small = (f"kafka://{cluster.servers}/{n}" for n in ("a", "b", "c"))
        await _shares(report, folder, plain, sharded, memories)
        logged = sum(each.stat().st_size for each in folder.glob("kafka/**/b-shard-*/*.log"))
        print(f"  A memory takes {logged / memories:.0f} bytes on the broker")
        await _cold_starts(report, folder, plain, sharded)
        await _fresh_reads(report, folder, plain, sharded)
        await _kill(report, folder, small)
        await _idle(report, folder, f"kafka://{cluster.servers}/idle")
        done = await admin.reshard(
            folder / "lone", log=plain, to_log=f"{plain}-resharded", shards=SHARDS, timeout=60
        )
        print(f"\nResharded and verified {done.memories / done.seconds:,.0f} memories a second")


async def _shares(report: Report, folder: Path, plain: str, sharded: str, memories: int) -> None:
    """All four run at once, so that each has the same crowded cores."""
    token, group_token = await created(plain, None), await created(sharded, SHARDS)
    with ExitStack() as stack:
        group = {name: server(stack, folder / name, sharded, "--group", "shares") for name in "123"}
        hosts = {"lone": server(stack, folder / "lone", plain), **group}

        async def caught_up() -> dict[str, float]:
            await settled([hosts["lone"]], token, 1)
            await settled([*group.values()], group_token, SHARDS)
            return {name: host.cpu_seconds() for name, host in hosts.items()}

        before = await caught_up()
        await load(folder / "writers", [plain, sharded], memories)
        after = await caught_up()
        costs = {n: (size_of(hosts[n].folder) / 1e6, after[n] - before[n]) for n in hosts}
    print(f"\n{memories:,} memories of {USERS:,} users, folded as they are written")
    for name, (size, seconds) in costs.items():
        print(f"  host {name:<6}{size:>10,.0f} MB{seconds:>10.1f} s of CPU")
    lone = costs.pop("lone")
    for place, what in enumerate(("disk", "fold CPU")):
        most = max(each[place] for each in costs.values())
        report.within(
            f"{what} on the busiest of 3 hosts, of a lone one's", most / lone[place], 0.45
        )


async def _cold_starts(report: Report, folder: Path, plain: str, sharded: str) -> None:
    results = {"no shards": Result("ms"), f"{SHARDS} shards": Result("ms")}
    for turn in range(COLD_STARTS):
        for result, log in zip(results.values(), (plain, sharded), strict=True):
            began = perf_counter()
            async with logmem.open(folder / "cold", log=log, timeout=600) as mem:
                assert len(await mem.scope(user=f"u{turn}").recall()) == 10
                result.runs.append((perf_counter() - began) * 1e3)
            shutil.rmtree(folder / "cold")
    whole, one = report.table("From an empty folder to one user's last 10", results).values()
    report.within("cold start for one user, of that with no shards", one.cost / whole.cost, 0.125)


async def _fresh_reads(report: Report, folder: Path, plain: str, sharded: str) -> None:
    async with (
        logmem.open(folder / "lone", log=plain, timeout=600) as whole,
        logmem.open(folder / "1", log=sharded, timeout=600) as split,
    ):
        await split.count(kind="none")  # Every shard is open, as on a busy worker.
        for consistency in ("fresh", "local"):

            def last_ten(mem: logmem.Memory, consistency: str = consistency):
                users = [mem.scope(user=f"u{n}") for n in range(100)]
                return lambda n: users[n % len(users)].recall(consistency=consistency)

            reads = {"no shards": last_ten(whole), f"{SHARDS} shards": last_ten(split)}
            if consistency == "fresh":
                reads["every user's, no shards"] = lambda _: whole.recall()
                reads[f"every user's, {SHARDS} shards"] = lambda _: split.recall()
            none, some, *_ = report.table(
                f"Last 10, {consistency}", await latencies(reads)
            ).values()
            if consistency == "fresh":
                report.within("a user's fresh read, times no shards", some.cost / none.cost, 1.3)


async def _kill(report: Report, folder: Path, log: str) -> None:
    token, times, failures = await created(log, SHARDS), [], []
    counts = dict.fromkeys(range(24), 0)

    async def keep_calling(mem: logmem.Memory, number: int) -> None:
        user = mem.scope(user=f"u{number}")
        while not stopping.is_set():
            for call in (user.increment, user.fetch_named):
                began = perf_counter()
                try:
                    found = await call("n")
                    counts[number] += call == user.increment
                    assert failures or found == counts[number]
                except logmem.LogmemError as error:
                    failures.append(error)
                times.append(perf_counter() - began)
            await asyncio.sleep(0.05)

    stopping = asyncio.Event()
    with ExitStack() as stack:
        words = ["--group", "kill", "--copies", 2]
        hosts = [server(stack, folder / f"kill-{n}", log, *words) for n in range(3)]
        await settled(hosts, token, 2 * SHARDS)
        async with AsyncExitStack() as handles:
            enter = handles.enter_async_context
            clients = [await enter(logmem.connect(host.url, token=token)) for host in hosts]
            reads = {
                f"through server {number}": lambda _, mem=mem: mem.scope(user="u0").count()
                for number, mem in enumerate(clients, 1)
            }
            report.table("One user's count over HTTP; one server forwards", await latencies(reads))
            calling = asyncio.gather(*(keep_calling(clients[n % 3], n) for n in counts))
            await asyncio.sleep(5)
            times.clear()
            hosts[0].process.kill()
            await asyncio.sleep(25)  # Past its session, and the rebalance that follows.
            stopping.set()
            await calling
            await settled(hosts[1:], token, 2 * SHARDS)
    print(f"\n{len(times):,} requests after a kill, of which the slowest took {max(times):.2f} s")
    report.within("requests that fail while a server is killed", len(failures), 0)


async def _idle(report: Report, folder: Path, url: str) -> None:
    hosts: dict[tuple[str, int], Host] = {}
    with ExitStack() as stack:
        for shards in (4, 64):
            token = await created(log := f"{url}-{shards}", shards)
            await load(folder / "writers", [log], USERS * AT_ONCE)
            path = folder / f"idle-worker-{shards}"
            worker = hosts["worker", shards] = stack.enter_context(
                started(path, "-c", _WORKER, path, log)
            )
            assert await asyncio.to_thread(worker.process.stdout.readline)
            host = server(stack, folder / f"idle-server-{shards}", log, "--group", f"idle-{shards}")
            await settled([host], token, shards)
            async with logmem.connect(host.url, token=token, timeout=60) as mem:
                await mem.recall("fox")
            hosts["server", shards] = host
        await asyncio.sleep(10)
        before = {name: host.cpu_seconds() for name, host in hosts.items()}
        await asyncio.sleep(IDLE_SECONDS)
        costs = {
            name: {
                "CPU": (host.cpu_seconds() - before[name]) / IDLE_SECONDS * 1000,
                "threads": host.threads(),
                "connections": sum(each.startswith("socket") for each in host.descriptors()),
                "descriptors": len(host.descriptors()),
            }
            for name, host in hosts.items()
        }
    print("\nIdle, with every shard open and searched. CPU is in ms a second")
    for (kind, shards), found in costs.items():
        print(f"  {kind}, {shards:>2} shards: ", *(f"{n} {cost:.4g} " for n, cost in found.items()))
    for kind in ("worker", "server"):
        for what in ("CPU", "threads", "connections"):
            ratio = costs[kind, 64][what] / costs[kind, 4][what]
            report.within(f"an idle {kind}'s {what} at 64 shards, times at 4", ratio, 3)
