"""Timing, and reporting against targets. Contenders take turns, so that noise hits them alike."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from statistics import median, quantiles
from time import perf_counter

Operation = Callable[[int], Awaitable[object]]

REPEATS = 5
TASKS = 64
VALUE = "The quick brown fox asks for a window seat. ".ljust(200, "x")


@dataclass
class Result:
    """`runs` has one figure for each repeat: a median in µs, or a rate a second."""

    unit: str
    runs: list[float] = field(default_factory=list)
    calls: list[float] = field(default_factory=list)

    @property
    def figure(self) -> float:
        return median(self.runs)

    @property
    def cost(self) -> float:
        return 1 / self.figure if self.unit == "/s" else self.figure


Results = dict[str, Result]


async def latencies(
    operations: dict[str, Operation], seconds: float = 0.3, *, settling: bool = True
) -> Results:
    """One call at a time. The first turn warms up, and is dropped."""
    results = {name: Result("µs") for name in operations}
    counters = dict.fromkeys(operations, 0)
    for repeat in range(REPEATS + 1):
        for name, operation in operations.items():
            if settling:
                await _quiet()
            times, end = [], perf_counter() + seconds
            while (began := perf_counter()) < end:
                await operation(counters[name])
                times.append((perf_counter() - began) * 1e6)
                counters[name] += 1
            if repeat:
                results[name].runs.append(median(times))
                results[name].calls += times
    return results


async def rates(
    operations: dict[str, Operation], settle: dict[str, Operation], seconds: float = 1.0
) -> Results:
    """From TASKS tasks at once. An operation is given its task's number, and `settle` is timed."""
    results = {name: Result("/s") for name in operations}
    for repeat in range(REPEATS + 1):
        for name, operation in operations.items():
            await _quiet()
            times: list[float] = []
            began = perf_counter()
            await asyncio.gather(
                *(_loop(operation, n, began + seconds, times) for n in range(TASKS))
            )
            if name in settle:
                await settle[name](0)
            if repeat:
                results[name].runs.append(len(times) / (perf_counter() - began))
                results[name].calls += times
    return results


async def _loop(operation: Operation, task: int, end: float, times: list[float]) -> None:
    while (began := perf_counter()) < end:
        await operation(task)
        times.append((perf_counter() - began) * 1e6)


async def _quiet() -> None:
    """So that one contender's background work is not charged to the next."""
    gc.collect()
    await asyncio.sleep(0.05)


@dataclass
class Report:
    tables: dict[str, Results] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)

    def table(self, title: str, results: Results) -> Results:
        self.tables[title] = results
        print(f"\n{title}\n  {'':<34}{'median':>14}{'p99 of a call':>16}   spread of repeats")
        for name, result in results.items():
            p99 = f"{quantiles(result.calls, n=100)[-1]:,.1f} µs" if len(result.calls) > 1 else ""
            spread = f"{min(result.runs):,.1f} to {max(result.runs):,.1f}"
            print(
                f"  {name:<34}{result.figure:>11,.1f} {result.unit:<2}{p99:>16}   {spread}",
                flush=True,
            )
        return results

    def faster(self, what: str, ours: Result, theirs: Result, target: float) -> None:
        self._verdict(
            what, theirs.cost / ours.cost, f"{target:g} or more", theirs.cost / ours.cost >= target
        )

    def within(self, what: str, ratio: float, target: float) -> None:
        self._verdict(what, ratio, f"{target:g} or less", ratio <= target)

    def _verdict(self, what: str, ratio: float, target: str, met: bool) -> None:
        self.verdicts.append(f"{'met' if met else 'MISSED':<8}{ratio:>8.2f}  {target:<14}{what}")
        print(f"  -> {self.verdicts[-1]}", flush=True)
