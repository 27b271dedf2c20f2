"""What a small tenant feels while a large one does each heavy thing in turn, on both logs.

A bystander's turn is a write, a fetch and a search. One is due every 20 ms, whether or not the
last has ended, and is timed from when it was due, so a stall counts for every turn that it delays.
"""

import asyncio
import json
import multiprocessing
import os
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from time import monotonic

import logmem
from logmem import admin
from logmem.api.scoped import backend_of
from logmem.shards.auto_purge import AutoPurge
from logmem.shards.shard_set import shards_of
from logmem.transfer import export_to, import_file
from logmem_projections.query.last_purge import unerased_in
from scripts.benchmarks.logs import each_log
from scripts.benchmarks.measuring import Report

EVERY = 0.02
TURNS_EACH = 500
ALONE_SECONDS = 8
# Beside two bystanders, the first search of a million memories takes some minutes.
TIMEOUT = 900

_WORDS = [f"word{number}" for number in range(20_000)]

# When each turn was due, and how long after that it ended.
Turns = list[tuple[float, float]]


async def run(report: Report, folder: Path, memories: int) -> None:
    file = folder / "large.jsonl"
    _write_rows(file, memories)
    for name, log in each_log(folder):
        path, stop = folder / name, folder / f"{name}.stop"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            async with logmem.open(path, log=log, timeout=TIMEOUT) as mem:
                elsewhere = asyncio.wrap_future(pool.submit(_stand_by_elsewhere, path, log, stop))
                here = asyncio.ensure_future(_stand_by(mem, "here", stop))
                try:
                    spans = await _each_in_turn(mem, file, memories)
                finally:
                    stop.touch()
                    bystanders = {"same process": await here, "another process": await elsewhere}
        for where, turns in bystanders.items():
            _judge(report, f"{name}, {where}", turns, spans)


def _write_rows(file: Path, memories: int) -> None:
    rng = random.Random(0)
    with file.open("w") as out:
        for number in range(memories):
            content = " ".join(rng.choices(_WORDS, k=15))
            print(json.dumps({"conversation": f"c{number // 100}", "content": content}), file=out)


async def _each_in_turn(mem: logmem.Memory, file: Path, size: int) -> dict[str, tuple[float, ...]]:
    large = mem.scope(user="large")

    async def imported() -> None:
        assert (await import_file(large, file)).added == size

    async def searched() -> None:
        assert await large.recall(_WORDS[0])

    async def exported() -> None:
        with Path(os.devnull).open("w") as out:
            assert await export_to(large, out) == size

    async def verified() -> None:
        assert (await admin.verify(mem)).differences == []

    async def forgotten() -> None:
        await large.forget_all()
        assert await large.recall() == []
        # The call returns at once, and the heavy part is the sweep that follows.
        await backend_of(mem).local.follower.sweep_clears()

    async def purged_unasked() -> None:
        engine = backend_of(mem).local
        await large.forget((await large.recall(limit=1))[0])
        # It starts as the handle's own would, but with no day to wait.
        purging = AutoPurge(shards_of(engine), timedelta(milliseconds=1))
        while unerased_in(engine.follower.database).notes:
            await asyncio.sleep(0.5)
        await purging.close()

    jobs: dict[str, Callable[[], Awaitable[object]]] = {
        "warming up": lambda: asyncio.sleep(5),
        "alone": lambda: asyncio.sleep(ALONE_SECONDS),
        "import": imported,
        "first search": searched,
        "export": exported,
        "verify": verified,
        "replay": lambda: admin.replay(mem),
        "backup": lambda: admin.backup(mem, file.with_name(f"backup-{monotonic()}")),
        "automatic purge": purged_unasked,
        "forget_all": forgotten,
        "purge": lambda: admin.purge(mem),
    }
    spans = {}
    for name, job in jobs.items():
        began = monotonic()
        await job()
        spans[name] = began, monotonic()
    del spans["warming up"]
    return spans


def _stand_by_elsewhere(path: Path, log: str | None, stop: Path) -> Turns:
    async def opened() -> Turns:
        async with logmem.open(path, log=log, timeout=TIMEOUT) as mem:
            return await _stand_by(mem, "elsewhere", stop)

    return asyncio.run(opened())


async def _stand_by(mem: logmem.Memory, name: str, stop: Path) -> Turns:
    turns: Turns = []

    async def turn(number: int, due: float) -> None:
        # A new name now and then keeps the tenant small.
        small = mem.scope(user=f"{name}-{number // TURNS_EACH}")
        await small.remember(f"Asked for a window seat on flight {number}")
        await small.fetch_named("profile")
        assert await small.recall("window seat", limit=5)
        turns.append((due, monotonic() - due))

    began = monotonic()
    async with asyncio.TaskGroup() as group:
        for number in count():
            due = began + number * EVERY
            await asyncio.sleep(due - monotonic())
            if stop.exists():
                break
            group.create_task(turn(number, due))
    return turns


def _judge(report: Report, who: str, turns: Turns, spans: dict[str, tuple[float, ...]]) -> None:
    print(
        f"\nThe bystander: {who}\n  {'':<16}{'took, s':>9}{'median':>9}{'p99':>9}{'slowest':>9} ms"
    )
    figures = {}
    for job, (began, ended) in spans.items():
        times = [took * 1e3 for due, took in turns if began <= due <= ended + 2 * EVERY]
        figures[job] = median(times), quantiles(times, n=100, method="inclusive")[-1], max(times)
        print(f"  {job:<16}{ended - began:>9.1f}" + "".join(f"{ms:>9.1f}" for ms in figures[job]))
    usual, usual_p99, _ = figures.pop("alone")
    for job, (_, p99, slowest) in figures.items():
        report.within(f"{who}, {job}: p99, times that alone", p99 / usual_p99, 5)
        if "purge" not in job:  # Its final switch may take longer, and is in the table.
            report.within(f"{who}, {job}: slowest, times the median alone", slowest / usual, 50)
