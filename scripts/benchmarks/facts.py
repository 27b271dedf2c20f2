"""Recall of current facts, with and without old versions behind them, and purges of chains."""

import asyncio
from pathlib import Path

import logmem
from logmem import admin
from scripts.benchmarks.measuring import VALUE, Report, latencies

KEYS, OLD_VERSIONS = 100, 100


async def run(report: Report, folder: Path) -> None:
    async with logmem.open(folder / "facts") as mem:
        users = {
            f"{old} old versions": (mem.scope(user=str(old)), old) for old in (0, OLD_VERSIONS)
        }
        for user, old in users.values():
            for version in range(old + 1):
                said = (f"topic{key} is now value{version}. {VALUE}" for key in range(KEYS))
                await asyncio.gather(*(user.remember(s, key=s.split()[0]) for s in said))
            assert await user.count() == KEYS
        for title, call in {
            "The last 10 facts": lambda user, _: user.recall(),
            "Every current fact": lambda user, _: user.recall(keyed=True, limit=None),
            "A search among facts": lambda user, n: user.recall(f"topic{n % KEYS}"),
        }.items():
            calls = {name: lambda n, u=user, f=call: f(u, n) for name, (user, _) in users.items()}
            none, many = report.table(title, await latencies(calls)).values()
            report.within(f"{title}, with {OLD_VERSIONS} old versions", many.cost / none.cost, 2)
        await _said_often(report, mem)
    await _chains(report, folder)


async def _said_often(report: Report, mem: logmem.Memory) -> None:
    for title, ttl in (("repeats", None), ("versions with a ttl", 10**6)):
        users = {
            f"{count:,} {title}": (mem.scope(user=f"{count} {title}"), count)
            for count in (10, 10_000)
        }
        for user, count in users.values():
            said = (logmem.NewMemory(f"{VALUE} {ttl and n}", key="k") for n in range(count))
            await user.remember_many(said, ttl=ttl)
        calls = {name: lambda _, u=user: u.recall() for name, (user, _) in users.items()}
        few, many = report.table(f"Recall of a key's {title}", await latencies(calls)).values()
        report.within(f"Recall of a key with 10,000 {title}", many.cost / few.cost, 2)


async def _chains(report: Report, folder: Path) -> None:
    seconds = []
    for length in (80, 800):
        async with logmem.open(folder / f"chain-{length}") as mem:
            root = last = await mem.remember(VALUE)
            for _ in range(length):
                last = await mem.remember(VALUE, sources=[last])
            await mem.forget(root)
            seconds.append((await admin.purge(mem)).seconds)
        print(f"Purging a chain of {length} sources: {seconds[-1]:.2f} s")
    report.within("Purging a chain ten times as long", seconds[1] / seconds[0], 12)
