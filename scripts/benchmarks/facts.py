"""Recall of current facts, with and without old versions behind them."""

import asyncio
from pathlib import Path

import logmem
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
