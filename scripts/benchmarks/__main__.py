"""Measure logmem beside its peers, in one run, and say which targets are met."""

import argparse
import asyncio
import gc
import os
import platform
import tempfile
from importlib import import_module
from pathlib import Path

from scripts.benchmarks.measuring import Report

PARTS = (
    *("peers", "release", "mem0", "kafka", "growth", "operations", "neighbours", "facts"),
    *("search", "waiting", "checkpoints", "server", "shards", "backups"),
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--memories", type=int, default=1_000_000, help="the larger store's size")
    parser.add_argument("--data", type=Path, help="a folder of messages and questions, for search")
    parser.add_argument("--chart", type=Path, help="draw the peers' results to this SVG file")
    asked = parser.parse_args()
    if set(asked.parts) - set(PARTS) or (asked.chart and "peers" not in (asked.parts or PARTS)):
        parser.error(f"the parts are {', '.join(PARTS)}, and --chart needs peers")
    if asked.memories <= 0 or asked.memories % 100_000:
        parser.error("--memories must be a multiple of 100000")
    print(f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores")
    print(f"Data goes in {tempfile.gettempdir()}; set TMPDIR to measure another disk")
    report = Report()
    for part in asked.parts or PARTS:
        # What earlier parts left, such as the peers' modules, would stall each full collection
        # for a third of a second, and be charged to this part.
        gc.collect()
        gc.freeze()
        module = import_module(f"scripts.benchmarks.{part}")
        sizes = (
            [asked.memories]
            if part in ("growth", "operations", "neighbours", "search", "shards", "backups")
            else []
        )
        sizes += [asked.data] if part == "search" else []
        if hasattr(module, "main"):
            print()
            module.main(*sizes)
        else:
            with tempfile.TemporaryDirectory() as folder:
                asyncio.run(module.run(report, Path(folder), *sizes))
    print("\nTargets", *report.verdicts, sep="\n  ")
    if asked.chart:
        import_module("scripts.benchmarks.chart").draw(report, asked.chart)


if __name__ == "__main__":
    main()
