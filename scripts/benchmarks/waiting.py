"""Where people wait: for a process to start, and for the first search by meaning."""

import asyncio
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import logmem
from logmem.embedders import Local
from logmem.evaluation import datasets
from scripts.benchmarks.measuring import REPEATS, Report, Result
from scripts.benchmarks.release import ROOT, tree_of

LAST_RELEASE = "6116d01"
STARTS = 15
MESSAGES = 2500
PAUSE_SECONDS = 30


async def run(report: Report, folder: Path) -> None:
    released, texts = tree_of(LAST_RELEASE, folder), _texts()
    _starting(report, folder, released)
    _embedding(report, released, texts)
    await _first_search(report, folder, texts)


def _starting(report: Report, folder: Path, released: Path) -> None:
    programs = {"logmem": "import logmem", "its three needs": "import asyncio, lmdb, msgspec"}
    ours, bare = _processes(report, "Importing", {n: (ROOT, "-c", p) for n, p in programs.items()})
    report.within("import logmem, times asyncio, lmdb and msgspec", ours.cost / bare.cost, 2)

    trees = {"now": ROOT, "the last release": released}
    for name, tree in trees.items():
        _time(tree, "-m", "logmem", "remember", "Prefers window seats", "--path", folder / name)
    for words in (["recall"], ["recall", "seat"]):
        title = f"logmem {' '.join(words)}"
        commands = {n: (t, "-m", "logmem", *words, "--path", folder / n) for n, t in trees.items()}
        now, before = _processes(report, title, commands)
        report.within(f"{title}, times the last release", now.cost / before.cost, 0.5)


def _processes(report: Report, title: str, commands: dict[str, tuple]) -> list[Result]:
    results = {name: Result("ms") for name in commands}
    for turn in range(STARTS + 1):
        for name, command in commands.items():
            took = _time(*command)
            results[name].runs += [took] if turn else []  # The first turn compiles the modules.
    return [*report.table(f"{title}, as a whole process", results).values()]


def _time(tree: Path, *words: object) -> float:
    # An installed package has its bytecode, so neither tree may compile its modules at each start.
    path = {"PYTHONPATH": str(tree / "projections"), "PYTHONDONTWRITEBYTECODE": ""}
    began = perf_counter()
    subprocess.check_output([sys.executable, *map(str, words)], cwd=tree, env=os.environ | path)
    return (perf_counter() - began) * 1e3


def _texts() -> list[str]:
    """Each is three of the sample's lines, which is about the length of a turn of chat."""
    lines = [each.content["content"] for each in datasets.read(datasets.SAMPLE).memories]
    rng = random.Random(0)
    return [" ".join(rng.sample(lines, 3)) for _ in range(MESSAGES)]


def _embedding(report: Report, released: Path, texts: list[str]) -> None:
    older = runpy.run_path(str(released / "logmem/embedders.py"))["Local"]
    models = {"now": Local(), "the last release": older()}
    results = {name: Result("/s") for name in models}
    for _ in range(REPEATS):
        for name, model in models.items():
            began = perf_counter()
            for start in range(0, 256, 32):
                model(texts[start : start + 32])
            results[name].runs.append(256 / (perf_counter() - began))
    now, before = report.table("Texts embedded", results).values()
    report.faster("Local(), times the last release", now, before, 2)


async def _first_search(report: Report, folder: Path, texts: list[str]) -> None:
    async with logmem.open(folder / "chats", embedder=Local()) as mem:
        ana, times = mem.scope(user="ana"), []
        for start in range(0, len(texts), 50):
            await ana.session(f"c{start}").add_messages(texts[start : start + 50])
        await asyncio.sleep(PAUSE_SECONDS)
        for _ in range(21):
            began = perf_counter()
            found = await ana.recall("Which foods must I avoid?", explain=True)
            times.append((perf_counter() - began) * 1e3)
            assert "meaning" in found[0].explanation
    first, later = times[0], median(times[1:])
    print(f"\nA search of {MESSAGES:,} messages: the first {first:.1f} ms, later {later:.1f} ms")
    report.within("the first search by meaning, times a later one", first / later, 20)
