"""What changes when a store grows tenfold, and what replay costs."""

import asyncio
import multiprocessing
import random
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from statistics import quantiles
from time import perf_counter
from typing import Any

import lmdb
import msgspec

import logmem
from logmem import admin
from logmem_projections.storage.files import size_of
from scripts.benchmarks.contenders import DOCUMENT
from scripts.benchmarks.measuring import VALUE, Report, Result, latencies

# For each user: this many conversations, of this many turns, written a few at a time.
CHATS, TURNS, AT_ONCE = 10, 100, 10
REPLAYS = 3


def _chat(mem: logmem.Memory, number: int) -> logmem.Memory:
    return mem.scope(user=f"u{number // CHATS}", conversation=f"c{number}")


async def _build(path: Path, memories: int) -> None:
    """A hundred conversations are under way at any time, so their events interleave."""
    async with logmem.open(path, timeout=120) as mem:
        for first in range(0, memories // TURNS, 100):
            chats = [_chat(mem, number) for number in range(first, first + 100)]
            await asyncio.gather(*(chat.set_named("profile", DOCUMENT) for chat in chats))
            for _ in range(TURNS // AT_ONCE):
                await asyncio.gather(*(chat.remember_many([VALUE] * AT_ONCE) for chat in chats))
            await mem.recall()


async def run(report: Report, folder: Path, memories: int) -> None:
    sizes = {f"{size:,} memories": size for size in (memories // 10, memories)}
    paths = {name: folder / str(size) for name, size in sizes.items()}
    for name, size in sizes.items():
        await _build(paths[name], size)
    large = list(paths.values())[1]
    log, projection = (size_of(large / part) / memories for part in ("log", "projection"))
    print(f"\nBytes on disk for a memory of 200: {log:.0f} in the log, {projection:.0f} projected")
    report.within("bytes for a memory, log and projection", log + projection, 900)

    def compare(title: str, results: dict[str, Result]) -> None:
        small, big, *_ = report.table(title, results).values()
        report.within(f"{title}, at ten times the size", big.cost / small.cost, 1.5)

    async def reopen(path: Path) -> None:
        async with logmem.open(path) as mem:
            await mem.recall()

    compare("Reopen", await latencies({n: lambda _, p=p: reopen(p) for n, p in paths.items()}))
    await _replay(report, paths, sizes, folder)
    await _catch_up(report, paths)
    await _readers(large, memories)

    stores = {name: await logmem.open(path) for name, path in paths.items()}
    chats = {
        name: [_chat(mem, random.randrange(sizes[name] // TURNS)) for _ in range(10_000)]
        for name, mem in stores.items()
    }
    for title, call in {
        "Fetch a named value at random": lambda chat: chat.fetch_named("profile"),
        "Recall the last 10 at random": lambda chat: chat.recall(limit=10),
        "Write at random": lambda chat: chat.remember(VALUE),
    }.items():
        calls = {name: lambda n, c=c, f=call: f(c[n % len(c)]) for name, c in chats.items()}
        compare(title, await latencies(calls))
    await _awkward_scopes(report, next(iter(stores.values())))
    for name, mem in stores.items():
        await _purge_one(name, mem, paths[name])
        await mem.close()


async def _purge_one(name: str, mem: logmem.Memory, path: Path) -> None:
    await mem.forget(await mem.remember(VALUE))
    before = peak = size_of(path)
    began, purging = perf_counter(), asyncio.ensure_future(admin.purge(mem))
    while not (await asyncio.wait([purging], timeout=0.1))[0]:
        peak = max(peak, size_of(path))
    assert purging.result().removed
    took = f"{perf_counter() - began:.1f} s, and {peak / before:.1f} times the folder on disk"
    print(f"\nA purge among {name}: {took}")


async def _replay(report: Report, paths: dict, sizes: dict[str, int], folder: Path) -> None:
    results = {name: Result("/s") for name in (*paths, "floor: decode and three puts")}
    small, large, floor = results.values()
    for _ in range(REPLAYS):
        for name, path in paths.items():
            async with logmem.open(path) as mem:
                replayed = await admin.replay(mem)
            results[name].runs.append(replayed.events / replayed.seconds)
        floor.runs.append(_bare_replay(folder / "bare", max(sizes.values())))
    report.table("Replay, in events", results)
    report.faster("replay, times the floor", large, floor, 0.6)
    report.within(
        "replay's cost for each event, at ten times the size", large.cost / small.cost, 1.5
    )


class _Event(msgspec.Struct):
    id: str
    user: str
    conversation: str
    time: datetime
    content: str


def _bare_replay(path: Path, events: int) -> float:
    """The events are already in memory, and the rows are synced once, at the end."""
    decode, spent = msgspec.json.Decoder(_Event).decode, 0.0
    with lmdb.open(str(path), map_size=2**36, sync=False) as env:
        for first in range(0, events, 2500):
            chunk = []
            for n in range(first, first + 2500):
                chat = n // (100 * TURNS) * 100 + n // AT_ONCE % 100
                event = _Event(
                    f"{n:028x}", f"u{chat // CHATS}", f"c{chat}", datetime.now(UTC), VALUE
                )
                chunk.append(msgspec.json.encode(event))
            began = perf_counter()
            with env.begin(write=True) as txn:
                for offset, raw in enumerate(chunk, first):
                    event, place = decode(raw), offset.to_bytes(8)
                    key = b"m" + event.conversation.encode() + place
                    txn.put(key, raw)
                    txn.put(b"u" + event.user.encode() + place, key)
                    txn.put(b"i" + event.id.encode(), key)
            spent += perf_counter() - began
        began = perf_counter()
        env.sync(True)
    spent += perf_counter() - began
    shutil.rmtree(path)
    return events / spent


async def _in_processes(count: int, job: Any, *arguments: Any) -> list[Any]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        loop = asyncio.get_running_loop()
        return await asyncio.gather(
            *(loop.run_in_executor(pool, _run_job, job, *arguments) for _ in range(count))
        )


def _run_job(job: Any, *arguments: Any) -> Any:
    return asyncio.run(job(*arguments))


async def _catch_up(report: Report, paths: dict[str, Path]) -> None:
    print("\nCatching up from an empty projection, in a new process")
    heaps = []
    for name, path in paths.items():
        shutil.rmtree(path / "projection")
        ((stall, longest, heap),) = await _in_processes(1, _watch_catching_up, path)
        heaps.append(heap)
        stalls = f"stalls p99 {stall * 1e3:.1f} ms, longest {longest * 1e3:.1f} ms"
        print(f"  {name}: {stalls}; heap {heap / 1024:.0f} MiB")
    report.within("p99 stall, times the switch interval", stall / sys.getswitchinterval(), 4)
    report.within("peak heap, at ten times the size", heaps[1] / heaps[0], 1.5)


async def _watch_catching_up(path: Path) -> tuple[float, float, int]:
    opening = asyncio.ensure_future(logmem.open(path))
    stalls, heap = [], 0
    while not opening.done():
        began = perf_counter()
        await asyncio.sleep(0.001)
        stalls.append(perf_counter() - began - 0.001)
        if len(stalls) % 10 == 0:
            status = Path("/proc/self/status").read_text()
            heap = max(heap, int(status.split("RssAnon:")[1].split()[0]))
    await opening.result().close()
    return quantiles(stalls, n=100)[-1], max(stalls), heap


async def _readers(path: Path, memories: int) -> None:
    one, two = [sum(await _in_processes(n, _read_for_a_while, path, memories)) for n in (1, 2)]
    print(f"\nThe last 10, a second: {one:,.0f} in one process, {two:,.0f} in two")


async def _read_for_a_while(path: Path, memories: int) -> float:
    async with logmem.open(path) as mem:
        chats = [_chat(mem, random.randrange(memories // TURNS)) for _ in range(1000)]
        reads, began = 0, perf_counter()
        while perf_counter() - began < 4:
            for chat in chats:
                await chat.recall(limit=10)
            reads += len(chats)
        return reads / (perf_counter() - began)


async def _awkward_scopes(report: Report, mem: logmem.Memory) -> None:
    """In each, the memories that are wanted lie behind thousands that are not."""
    ordinary, forgotten, expired, rare = (mem.scope(user=name) for name in "abcd")
    for scope in (ordinary, forgotten, expired, rare):
        await scope.remember_many([VALUE] * 100, kind="rare" if scope is rare else None)
    await asyncio.gather(*map(forgotten.forget, await forgotten.remember_many([VALUE] * 9900)))
    for scope in (ordinary, rare):
        await scope.remember_many([VALUE] * 9900)
    await expired.remember_many([VALUE] * 9900, ttl=0.5)
    await asyncio.sleep(0.5)
    began = perf_counter()
    await expired.recall()
    print(
        f"\nThe first recall after 9,900 memories expire: {(perf_counter() - began) * 1e3:.1f} ms"
    )
    results = await latencies(
        {
            "99% expired": lambda _: expired.recall(limit=10),
            "99% forgotten": lambda _: forgotten.recall(limit=10),
            "a rare kind": lambda _: rare.recall(limit=10, kind="rare"),
            "ordinary": lambda _: ordinary.recall(limit=10),
        }
    )
    *awkward, usual = report.table("The last 10 in a scope of 10,000", results)
    for name in awkward:
        report.within(
            f"{name}, times the ordinary case", results[name].cost / results[usual].cost, 3
        )
