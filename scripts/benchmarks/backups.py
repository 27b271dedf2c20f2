"""What a second backup costs beside the first, and what a restore costs, on both logs."""

import asyncio
from pathlib import Path

import logmem
from logmem import admin
from logmem_projections.storage.files import size_of
from scripts.benchmarks.logs import each_log
from scripts.benchmarks.measuring import VALUE, Report

TURNS, CHATS_AT_ONCE = 100, 10


async def _write(mem: logmem.Memory, first: int, memories: int) -> None:
    chats = range(first // TURNS, (first + memories) // TURNS)
    for start in range(0, len(chats), CHATS_AT_ONCE):
        scopes = (
            mem.scope(user=f"u{n // 10}", conversation=f"c{n}")
            for n in chats[start : start + CHATS_AT_ONCE]
        )
        await asyncio.gather(*(chat.remember_many([VALUE] * TURNS) for chat in scopes))
        await mem.recall()


async def run(report: Report, folder: Path, memories: int) -> None:
    for name, log in each_log(folder):
        backup = folder / f"{name}.backup"
        async with logmem.open(folder / name, log=log, timeout=120) as mem:
            await _write(mem, 0, memories)
            first = await admin.backup(mem, backup)
            await _write(mem, memories, memories // 100)
            second = await admin.backup(mem, backup)
            await mem.scope(user="u0").forget_all()
            third = await admin.backup(mem, backup)
        done = await admin.restore(
            backup, folder / f"{name}.new", log=log and f"{log}-new", timeout=120
        )
        assert done is not None and (second.afresh, third.afresh) == (False, True)
        print(
            f"\nBackups of {memories:,} memories, {name}: {size_of(backup) / 2**20:,.0f} MiB\n"
            f"  the first {first.seconds:.2f} s; after 1% more {second.seconds:.2f} s; "
            f"after an erasure {third.seconds:.2f} s; a restore {done.seconds:.2f} s"
        )
        report.within(f"{name}: a second backup, of the first", second.seconds / first.seconds, 0.1)
