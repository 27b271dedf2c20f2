"""With the disk full at any step of any operation, the process lives, says so, and loses nothing.

Each run has a small tmpfs of its own. Before each operation a ballast takes all the space, or all
the inodes, but for a seeded remainder, so the disk fills at a different step each time.
"""

import asyncio
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest

import logmem
from logmem import admin
from logmem.logs.embedded import journal
from logmem.transfer import export_to
from tests.support.processes import ROOT

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
MOUNT = 'mount -t tmpfs -o size=24m,nr_inodes=256 tmpfs "$0" && exec "$@"'
BLOCK = 4096


def on_a_small_disk(disk, job, *arguments):
    """Run `job(disk, *arguments)` in a process that has a tmpfs at `disk`. Gives its result."""
    mounted = [*UNSHARE, "sh", "-c", MOUNT, disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this system does not allow new mount namespaces")
    command = [sys.executable, "-m", "tests.proofs.test_full_disk", job.__name__, disk]
    done = subprocess.run(
        [*mounted, *command, json.dumps(arguments)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@contextmanager
def filled(disk, *, blocks=0, inodes=None):
    """Leave so many `blocks` free, or so many `inodes`."""
    ballast = disk / "ballast"
    ballast.mkdir()
    if inodes is not None:
        for number in range(os.statvfs(disk).f_favail - inodes):
            (ballast / str(number)).touch()
    else:
        with (ballast / "bytes").open("wb") as file:
            # Another process may take or free some space meanwhile.
            while (spare := shutil.disk_usage(disk).free - blocks * BLOCK) > 0:
                with suppress(OSError):
                    os.posix_fallocate(file.fileno(), file.seek(0, os.SEEK_END), spare)
    try:
        yield
    finally:
        shutil.rmtree(ballast)


class Run:
    """A store, the operations on it, and what it must hold after them."""

    def __init__(self, disk, chance):
        self.disk, self.chance, self.path = disk, chance, disk / "store"
        self.out, self.snapshot = disk / "out", disk / "snapshot"
        self.ids, self.total, self.numbers = set(), 0, count()
        self.mem = None

    async def open(self, **options):
        return await logmem.open(self.path, timeout=60, embedder=embed, **options)

    async def reopen(self):
        await self.mem.close()
        self.mem = None
        self.mem = await self.open()

    async def rebuild(self):
        await self.mem.close()
        self.mem = None
        await (await logmem.open(self.out)).close()
        shutil.rmtree(self.path / "projection")
        self.mem = await self.open()

    async def throwaway(self):
        async with logmem.open() as mem:
            await mem.remember("brief")

    async def remember(self):
        for _ in range(3):
            name = f"m{next(self.numbers)}"
            await self.mem.remember("seat " * self.chance.choice([1, 1000, 8000]), id=name)
            self.ids.add(name)
        await self.mem.count()

    async def increment(self):
        self.total = await self.mem.increment("n")

    async def forget(self):
        name = self.chance.choice(sorted(self.ids))
        await self.mem.forget(name)
        self.ids.remove(name)

    async def search(self):
        assert await self.mem.recall("seat")

    async def first_search(self):
        await self.mem.close()
        self.mem = None
        for index in self.path.glob("projection/[kv]*"):
            shutil.rmtree(index)
        self.mem = await self.open()
        await self.search()

    def operations(self):
        own = (self.reopen, self.rebuild, self.throwaway, self.remember, self.increment)
        return {each.__name__: each for each in (*own, self.search, self.first_search)} | {
            "purge": lambda: admin.purge(self.mem),
            "verify": lambda: admin.verify(self.mem),
            "replay": lambda: admin.replay(self.mem),
            "status": lambda: admin.status(self.mem),
            "snapshot": lambda: admin.snapshot(self.mem, self.out),
            "restore": lambda: admin.restore(self.snapshot, self.out),
            "time travel": lambda: admin.replay_until(self.mem, LATER, self.out),
            "export": lambda: export_to(self.mem, io.StringIO()),
        }

    async def check(self):
        self.mem = self.mem or await self.open()
        assert {item.id for item in await self.mem.recall(limit=None)} == self.ids
        assert await self.mem.fetch_named("n", 0) == self.total
        assert (await admin.verify(self.mem)).differences == []
        shutil.rmtree(self.out, ignore_errors=True)
        assert not list(self.path.glob("projection/.scratch-*"))


LATER = datetime(2100, 1, 1, tzinfo=UTC)


def embed(texts):
    return [[1.0, len(text)] for text in texts]


async def fill_at_every_step(disk, seed, rounds):
    journal.JOURNAL_BYTES, tempfile.tempdir = 16 * BLOCK, str(disk)
    chance, outcomes = random.Random(seed), Counter()
    run = Run(disk, chance)
    run.mem = await run.open()
    await run.remember()
    await admin.snapshot(run.mem, run.snapshot)
    for turn in range(rounds):
        for name, operation in run.operations().items():
            while len(run.ids) > 6:
                await run.forget()
            # A lock file is 64 blocks, and an operation makes up to six of them.
            some_blocks = 64 * chance.choice([0, 0, 1, 1, 2, 3, 5]) + chance.randrange(24)
            room = [{"blocks": 0}, {"inodes": chance.randrange(12)}, {"blocks": some_blocks}]
            print(name, room := room[turn if turn < 2 else chance.choice([1, 2, 2])], flush=True)
            unknown = None
            with filled(disk, **room):
                try:
                    await operation()
                    outcomes["done"] += 1
                except (logmem.Unavailable, logmem.OutcomeUnknown) as error:
                    assert "the disk is full; free some space" in str(error), error
                    outcomes[name] += 1
                    unknown = error if isinstance(error, logmem.OutcomeUnknown) else None
                if run.mem is not None:
                    await run.mem.count(consistency="local")
            if unknown is not None:
                assert name == "increment"
                run.total = await unknown.retry()
            await run.check()
        await admin.purge(run.mem)
    await run.mem.close()
    return outcomes


@pytest.mark.timeout(3600)
def test_a_disk_that_fills_at_any_step_is_named_and_loses_nothing(tmp_path, sized):
    for seed in range(sized(1, 20)):
        outcomes = on_a_small_disk(tmp_path, fill_at_every_step, seed, sized(5, 20))
        assert {"done", "first_search", "purge", "verify", "replay", "snapshot"} <= outcomes.keys()


async def read_on_a_full_disk(disk):
    async with logmem.open(disk / "store", timeout=60) as mem:
        for text in ("first", "second"):
            await mem.remember(text)
        await mem.count()
        with filled(disk):
            await mem.remember("landed " * 50_000)
            with pytest.raises(logmem.Unavailable, match=r'disk is full.*consistency="local"'):
                await mem.count()
            counts = [await mem.count(consistency="local")]
            await mem.close()
            with pytest.raises(logmem.Unavailable, match="disk is full"):
                await logmem.open(disk / "store", timeout=60)
            reopened = await logmem.open(disk / "store", timeout=60, consistency="local")
            counts.append(await reopened.count())
    async with reopened:
        return [*counts, await reopened.count(consistency="fresh")]


def test_what_is_folded_stays_readable_on_a_full_disk_even_after_a_restart(tmp_path):
    assert on_a_small_disk(tmp_path, read_on_a_full_disk) == [2, 2, 3]


async def run_a_daemon_on_a_full_disk(disk):
    async def says(*words):
        while not all(word in line for line in [await daemon.stderr.readline()] for word in words):
            assert not daemon.stderr.at_eof()

    command = ["-m", "logmem", "daemon", "--path", disk / "store", "--listen", "127.0.0.1:0"]
    daemon = None
    try:
        with filled(disk):
            daemon = await asyncio.create_subprocess_exec(
                sys.executable, *command, "--purge-every", "1s", stderr=subprocess.PIPE
            )
            await says(b"open", b"disk is full")
        await says(b'"ready"')
        with filled(disk):
            await says(b"purge", b"disk is full")
        async with logmem.open(disk / "store", timeout=60) as mem:
            await mem.remember("room again")
        daemon.terminate()
        return await daemon.wait()
    finally:
        with suppress(ProcessLookupError):
            daemon.kill()


def test_the_daemon_waits_out_a_full_disk(tmp_path):
    assert on_a_small_disk(tmp_path, run_a_daemon_on_a_full_disk) == 0


if __name__ == "__main__":
    job, disk, arguments = sys.argv[1:]
    print(json.dumps(asyncio.run(globals()[job](Path(disk), *json.loads(arguments)))))
