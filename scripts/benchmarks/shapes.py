"""Shapes of data that invite quadratic work, each at one size and at ten times that size.

They are part of `scripts/bench operations`. Their cost lies in the rows, so one log is enough.
facts.py has the recall of a much repeated key, and the purge of a chain.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median
from time import perf_counter

import logmem
from logmem import NewMemory, Retention
from logmem.agents import Consolidator, PromptContext
from logmem.api.scoped import backend_of
from scripts.benchmarks.measuring import REPEATS, VALUE, Report, latencies

FLAT, LINEAR = 2, 12
USUAL, CHAIN = 1_000, 100
YEAR = timedelta(days=365)

# It is given the whole namespace, the handle of the user who has the data, and the call's number.
Call = Callable[[logmem.Memory, logmem.Memory, int], Awaitable[object]]


async def _decides_nothing(prompt: object) -> str:
    """A scripted model, so that only logmem's own work is timed."""
    return '{"decisions": []}'


def prompt_for(own: logmem.Memory, session: str | None = None) -> Awaitable[object]:
    return PromptContext(own, search_memory=True).text("topic7", session=session)


def _consolidated(own: logmem.Memory) -> Awaitable[object]:
    return Consolidator(own, _decides_nothing).run(dry_run=True)


async def _repeats(own: logmem.Memory, size: int) -> None:
    await own.remember_many([NewMemory(f"topic7 {VALUE}", key="k7")] * size)


async def _keys(own: logmem.Memory, size: int) -> None:
    await own.remember_many(NewMemory(f"topic{n} {VALUE}", key=f"k{n}") for n in range(size))


async def _conversations(own: logmem.Memory, size: int) -> None:
    for first in range(0, size, 100):
        chats = {n: own.session(f"c{n}") for n in range(first, first + 100)}
        await asyncio.gather(*(chat.add_message(f"topic{n} {VALUE}") for n, chat in chats.items()))


async def _written(own: logmem.Memory, content: str, key: str) -> None:
    """The read waits for the fold, and then has to find the new memory's version."""
    await own.get(await own.remember(content, key=key))


# How each shape is made, and what each call on it needs. Writes come last.
SHAPES: dict[str, tuple[Callable[..., Awaitable[None]], dict[str, tuple[int, Call]]]] = {
    "repeats of one fact": (
        _repeats,
        {
            "recall, a word of it": (LINEAR, lambda _, own, n: own.recall("topic7")),
            "count": (FLAT, lambda _, own, n: own.count()),
            "PromptContext.profile": (FLAT, lambda _, own, n: PromptContext(own).profile(200)),
            "versions": (FLAT, lambda _, own, n: own.versions("k7")),
            "forget_fact, dry run": (LINEAR, lambda _, own, n: own.forget_fact("k7", dry_run=True)),
            "one more repeat": (FLAT, lambda _, own, n: _written(own, f"topic7 {VALUE}", "k7")),
        },
    ),
    "keys": (
        _keys,
        {
            "recall, a rare word": (FLAT, lambda _, own, n: own.recall("topic7")),
            "count": (LINEAR, lambda _, own, n: own.count()),
            "PromptContext.text, search_memory": (FLAT, lambda _, own, n: prompt_for(own)),
            "forget_fact, dry run": (FLAT, lambda _, own, n: own.forget_fact("k7", dry_run=True)),
            "a new version": (FLAT, lambda _, own, n: _written(own, f"value {n}", "k8")),
        },
    ),
    "short conversations": (
        _conversations,
        {
            "recall": (FLAT, lambda _, own, n: own.recall()),
            "recall, a rare word": (FLAT, lambda _, own, n: own.recall("topic7")),
            "PromptContext.text, search_memory": (FLAT, lambda _, own, n: prompt_for(own, "c1")),
            "Consolidator.run, dry run": (LINEAR, lambda _, own, n: _consolidated(own)),
            "set_retention of idle sessions, dry run": (
                LINEAR,
                lambda mem, _, n: mem.set_retention(Retention(idle_sessions=YEAR), dry_run=True),
            ),
        },
    ),
}


async def run(report: Report, folder: Path, memories: int) -> None:
    for shape, (load, calls) in SHAPES.items():
        print(f"\n{USUAL:,} {shape}, and ten times as many")
        async with AsyncExitStack() as stack:
            handles = {}
            for size in (USUAL, 10 * USUAL):
                mem = await stack.enter_async_context(
                    logmem.open(folder / f"{shape}-{size}", timeout=120)
                )
                handles[str(size)] = mem, mem.scope(user="ana")
                await load(mem.scope(user="ana"), size)
            for what, (target, call) in calls.items():
                sized = {size: lambda n, h=h, f=call: f(*h, n) for size, h in handles.items()}
                usual, large = (await latencies(sized, 0.03, settling=False)).values()
                what += f" ({usual.figure:,.0f} µs, {large.figure:,.0f} µs)"
                report.within(f"ten times the {shape}: {what}", large.cost / usual.cost, target)
    await _compare(report, "links in a chain of sources", _chain, folder, CHAIN)
    await _compare(report, "memories under a policy", _retention, folder, memories // 10)


async def _compare(
    report: Report,
    shape: str,
    measure: Callable[[logmem.Memory, int], Awaitable[dict[str, tuple[int, float]]]],
    folder: Path,
    usual: int,
) -> None:
    """For calls that use their data up. `measure` gives each one's target and its seconds."""
    print(f"\n{usual:,} {shape}, and ten times as many")
    measured = []
    for size in (usual, 10 * usual):
        async with logmem.open(folder / f"{shape}-{size}", timeout=600) as mem:
            measured.append(await measure(mem, size))
    for what, (target, small) in measured[0].items():
        large = measured[1][what][1]
        what += f" ({small * 1e3:,.1f} ms, {large * 1e3:,.1f} ms)"
        report.within(f"ten times the {shape}: {what}", large / small, target)


async def _seconds(*steps: Callable[[], Awaitable[object]]) -> float:
    began = perf_counter()
    for step in steps:
        await step()
    return perf_counter() - began


async def _chain(mem: logmem.Memory, length: int) -> dict[str, tuple[int, float]]:
    linking, forgetting, sweep = [], [], backend_of(mem).local.sweeper.sweep
    for _ in range(REPEATS):
        root = last = await mem.remember(VALUE)
        began = perf_counter()
        for _ in range(length):
            last = await mem.remember(VALUE, sources=[last])
        linking.append((perf_counter() - began) / length)
        forgetting.append(await _seconds(lambda r=root: mem.forget(r), sweep))
        assert await mem.count() == 0
    return {
        "remember, one more link": (FLAT, median(linking)),
        "forget the first, until all have tombstones": (LINEAR, median(forgetting)),
    }


async def _retention(mem: logmem.Memory, size: int) -> dict[str, tuple[int, float]]:
    """A tenth of the memories are past the policy's age. Each user has a thousand."""
    long_ago = datetime.now(UTC) - 2 * YEAR
    notes = [NewMemory(VALUE, at=None if n % 10 else long_ago) for n in range(1000)]
    for user in range(size // len(notes)):
        await mem.scope(user=f"u{user}").remember_many(notes, kind="note")
    assert await mem.count() == size
    policy, sweep = Retention(kinds={"note": YEAR}), backend_of(mem).local.sweeper.sweep
    dry_runs = [
        await _seconds(lambda: mem.set_retention(policy, dry_run=True)) for _ in range(REPEATS)
    ]
    ending = await _seconds(lambda: mem.set_retention(policy), sweep, mem.recall)
    assert await mem.count() == size - size // 10
    return {
        "set_retention, dry run": (LINEAR, median(dry_runs)),
        "set_retention, until it is applied": (LINEAR, ending),
        "a sweep that finds nothing": (FLAT, median([await _seconds(sweep) for _ in range(100)])),
    }
