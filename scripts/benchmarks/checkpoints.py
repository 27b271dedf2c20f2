"""How a LangGraph thread's storage grows, beside LangGraph's own SQLite saver.

One graph runs on each saver. A figure is the growth in the disk blocks of the closed store:
SQLite's database with its write-ahead log merged in, and logmem's embedded log and projection.
Nothing is pruned or compacted. Text is random words that follow Zipf's law, as in prose.
"""

import random
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langsmith import tracing_context

import logmem.sync
from logmem.integrations.langgraph import LogmemSaver

TURNS = [10, 50, 500]

_LETTERS = random.Random(0)
_WORDS = [
    "".join(_LETTERS.choices("etaoinshrdlucmfwypvbgk", k=_LETTERS.randint(2, 9)))
    for _ in range(10_000)
]
_ODDS = [1 / rank for rank in range(1, len(_WORDS) + 1)]


class State(MessagesState):
    value: object


class Sizes(NamedTuple):
    sqlite: int
    log: int
    projection: int


# From the dice and a number of words, the update that the user or the node makes.
Workload = Callable[[random.Random, int], dict]


def prose(dice: random.Random, words: int) -> str:
    return " ".join(dice.choices(_WORDS, _ODDS, k=words))


WORKLOADS: dict[str, Workload] = {
    "chat": lambda dice, words: {"messages": prose(dice, words)},
    "text, replaced": lambda dice, words: {"value": prose(dice, 10 * words)},
    "one number": lambda dice, words: {"value": dice.randrange(1000)},
}


def run(saver, workload: Workload, turns: range) -> None:
    """A turn is 20 words from the user and 80 from the node, and makes three checkpoints."""
    dice = random.Random(turns.start)
    builder = StateGraph(State).add_node("reply", lambda _: workload(dice, 80))
    graph = builder.add_edge(START, "reply").compile(checkpointer=saver)
    with tracing_context(enabled=False):
        for _ in turns:
            graph.invoke(workload(dice, 20), {"configurable": {"thread_id": "thread"}})


def on_disk(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())


def measure(workload: Workload, stops: list[int], folder: Path) -> dict[int, Sizes]:
    theirs, ours = folder / "sqlite", folder / "logmem"
    theirs.mkdir()

    def after(turns: range) -> Sizes:
        with closing(sqlite3.connect(theirs / "db", check_same_thread=False)) as connection:
            saver = SqliteSaver(connection)
            saver.setup()
            run(saver, workload, turns)
        with logmem.sync.open(ours) as mem:
            run(LogmemSaver(mem), workload, turns)
        return Sizes(*map(on_disk, (theirs, ours / "log", ours / "projection")))

    empty = after(range(0))
    return {
        stop: Sizes(*map(int.__sub__, after(range(start, stop)), empty))
        for start, stop in zip([0, *stops], stops, strict=False)
    }


def main() -> None:
    print("| State | Turns | SQLite, KiB | Log, KiB | Projection, KiB | Both over SQLite |")
    print("|---|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            for turns, sizes in measure(workload, TURNS, Path(folder)).items():
                kib = " | ".join(f"{size // 1024:,}" for size in sizes)
                ratio = (sizes.log + sizes.projection) / max(sizes.sqlite, 1)
                print(f"| {name} | {turns} | {kib} | {ratio:.2f} |", flush=True)
