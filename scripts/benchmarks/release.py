"""This tree beside the first release, taken from git. Each runs in a process of its own."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import logmem
from scripts.benchmarks import measuring
from scripts.benchmarks.contenders import Logmem
from scripts.benchmarks.measuring import Report, Result, latencies, rates

RELEASE = "ffb764a"
ROOT = Path(__file__).parents[2]
TURNS = 9


def tree_of(commit: str, folder: Path) -> Path:
    (tree := folder / commit).mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "logmem", "projections"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


async def run(report: Report, folder: Path) -> None:
    old = tree_of(RELEASE, folder)
    (old / "scripts").symlink_to(ROOT / "scripts")
    tables: dict[str, dict[str, Result]] = {}
    for turn in range(TURNS):
        for name, tree in {"now": ROOT, "the release": old}.items():
            command = [sys.executable, "-m", __name__, folder / f"{name}-{turn}", tree]
            path = {"PYTHONPATH": str(tree / "projections")}
            printed = subprocess.check_output(command, cwd=tree, env=os.environ | path)
            for title, (unit, runs) in json.loads(printed).items():
                tables.setdefault(title, {}).setdefault(name, Result(unit)).runs += runs
    for title, results in tables.items():
        report.faster(f"{title}, times the release", *report.table(title, results).values(), 1)


async def _measure(path: str, tree: str) -> None:
    assert Path(logmem.__file__).is_relative_to(tree)
    measuring.REPEATS = 1
    async with logmem.open(path) as mem:
        ours = Logmem(mem)
        await ours.load()
        calls = {"fetch": ours.fetch, "the last 10": ours.last_ten, "one write": ours.write}
        results = await latencies(calls, 0.2)
        writers = {"64 writers": ours.write, "hot key": ours.patch}
        results |= await rates(writers, {"64 writers": ours.fetch}, 0.5)
    print(json.dumps({title: (result.unit, result.runs) for title, result in results.items()}))


if __name__ == "__main__":
    asyncio.run(_measure(*sys.argv[1:]))
