"""One flipped bit anywhere in the embedded log is noticed, or harmless.

The flips keep each file's size and time, as a failing disk does. They run in a process of their
own, since the fault that they look for may be a crash.
"""

import os
import random
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import logmem
from logmem import admin
from logmem.logs.embedded import journal
from logmem.logs.embedded.log import EmbeddedLog
from logmem_projections.storage import integrity, system
from tests.logs.test_journal import everything_in, plus
from tests.support.processes import race
from tests.support.sites import Site

PAGE = os.sysconf("SC_PAGESIZE")
META_BYTES = 152
# Of the transaction number in a meta page, which decides between the two.
TRANSACTION = range(144 * 8, META_BYTES * 8)
ROW_COUNT = 120 * 8
# Of the flags of the free list and of the rows, which LMDB asserts on.
FLAGS = [*range(44 * 8, 45 * 8), *range(92 * 8, 93 * 8)]


@contextmanager
def opened(folder):
    files = EmbeddedLog.open(folder, partitions=2, timeout=5)._files
    try:
        yield files
    finally:
        files.close(5)


def written(folder, ending, chance):
    """A log with a branch page, an overflow page, free pages and stale ones. Gives its records."""
    records, live = [[], []], folder.with_name("live")
    for sizes in ([900], [900], [900, 900], [PAGE], [900], [20], [20, 30, 40, 50]):
        with opened(live) as files:
            for size in sizes:
                batches = {chance.randrange(2): [chance.randbytes(size)]}
                files.append(batches, 5)
                records = plus(records, batches)
            if ending != "closed":
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run(["cp", "-Rp", live, folder], check=True)
    if ending == "closed":
        live.rename(folder)
    elif ending == "power cut":
        (folder / "state").write_text(integrity.open_state() + "-of-an-earlier-boot")
    return records


def bits_to_flip(saved, chance, sample):
    """Every bit, or a sample that favours meta pages, the heads of pages and small files."""
    everything, steering, always = [], [], []
    for file, (content, _) in saved.items():
        if file.name == "lock.mdb":  # The first process to open it resets all of it.
            content = content[:256]
        bits = [(file, bit) for bit in range(8 * len(content))]
        everything += bits
        if file.name == "data.mdb":
            for start in range(0, 8 * len(content), 8 * PAGE):
                steering += bits[start : start + 8 * (META_BYTES if start < 16 * PAGE else 32)]
            for meta in (0, PAGE):
                always += [bits[8 * meta + bit] for bit in (*TRANSACTION[:10], *FLAGS)]
        else:
            steering += bits[: 8 * 48]
    if sample is None:
        return everything
    return always + chance.sample(steering, sample) + chance.sample(everything, sample // 2)


def put_back(folder, saved, flipped, bit):
    for file in folder.rglob("*"):
        if file.is_file() and file not in saved:
            file.unlink()
    for file, (content, time) in saved.items():
        changed = bytearray(content)
        if file == flipped:
            changed[bit // 8] ^= 1 << bit % 8
        file.write_bytes(changed)
        os.utime(file, ns=(time, time))


def outcome(folder, records):
    try:
        with opened(folder) as files:
            if everything_in(files) != records:
                return "lost in silence"
            files.append({0: [b"after"], 1: [b"after"]}, 5)
        with opened(folder) as files:
            whole = everything_in(files) == plus(records, {0: [b"after"], 1: [b"after"]})
        return "harmless" if whole else "lost by the next write"
    except logmem.Corrupt:
        return "noticed"
    except Exception as error:
        return repr(error)


async def flip_bits(_, __, where, ending, sample):
    folder, chance = Path(where, "log"), random.Random(ending)
    journal.JOURNAL_BYTES = 512
    system.flush = lambda *_, **__: None  # No power is cut here, and syncs would take all the time.
    records = written(folder, ending, chance)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    saved = {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}
    assert (ending == "closed") != any(file.name == "journal" for file in files)
    outcomes = {}
    for file, bit in bits_to_flip(saved, chance, sample):
        put_back(folder, saved, file, bit)
        Path(where, "flipping").write_text(place := f"{file.name}, byte {bit // 8}, bit {bit % 8}")
        outcomes.setdefault(outcome(folder, records), []).append(place)
    return outcomes


@pytest.mark.timeout(14400)
@pytest.mark.parametrize("ending", ["closed", "killed", "power cut"])
async def test_one_flipped_bit_is_noticed_or_harmless(tmp_path, sized, ending):
    job, site = "tests.proofs.test_flipped_bits:flip_bits", Site(tmp_path / "store", None)
    try:
        (outcomes,) = await race(site, job, 1, str(tmp_path), ending, sized(100, None))
    finally:
        print("the last flip:", (tmp_path / "flipping").read_text())
    assert outcomes.pop("noticed") and outcomes.pop("harmless")
    assert outcomes == {}


@pytest.mark.parametrize("bit", [1, 8])
async def test_a_flip_that_makes_an_older_commit_look_the_newest_is_corrupt(tmp_path, bit):
    for number in range(5):
        async with logmem.open(tmp_path) as mem:
            await mem.remember(f"memory {number}")
    shutil.rmtree(tmp_path / "projection")
    (file,) = tmp_path.glob("log/*/data.mdb")
    content = bytearray(file.read_bytes())
    older = min((0, PAGE), key=lambda meta: content[meta + TRANSACTION.start // 8])
    content[older + TRANSACTION[bit] // 8] ^= 1 << bit % 8
    file.write_bytes(content)
    with pytest.raises(logmem.Corrupt, match="before its last acknowledged write"):
        await logmem.open(tmp_path)


async def test_verify_walks_a_log_that_is_too_large_to_walk_on_opening(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "QUICK_WALK_PAGES", 0)
    async with logmem.open(tmp_path) as mem:
        await mem.remember("kept")
    (file,) = tmp_path.glob("log/*/data.mdb")
    content, time = file.read_bytes(), file.stat().st_mtime_ns
    for meta in (0, PAGE):
        put_back(file.parent, {file: (content, time)}, file, 8 * meta + ROW_COUNT)
        content = file.read_bytes()
    async with logmem.open(tmp_path) as mem:
        with pytest.raises(logmem.Corrupt, match="restore it from a snapshot"):
            await admin.verify(mem)
