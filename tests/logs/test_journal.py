"""The embedded log's journal: power cuts, deaths and damage, made at the file layer."""

import os
import random
import shutil
import subprocess
from unittest.mock import patch

import pytest

import logmem
from logmem import admin
from logmem.logs.embedded import journal, segments
from logmem.logs.embedded.log import EmbeddedLog
from logmem_projections.storage import integrity, system
from logmem_projections.storage.database import SUCCESSOR
from tests.support import raw
from tests.support.processes import ROOT

SECTOR = 512


@pytest.fixture(autouse=True)
def small_journal(monkeypatch):
    monkeypatch.setattr(journal, "JOURNAL_BYTES", 16 * SECTOR)


class Opened:
    """A log's files, with no engine around them."""

    def __init__(self, folder):
        self.files = EmbeddedLog.open(folder, partitions=2, timeout=5)._files

    def __enter__(self):
        return self.files

    def __exit__(self, *_):
        self.files.close(5)


def everything_in(files):
    found = [[], []]
    while batches := files.read({partition: len(found[partition]) for partition in (0, 1)}):
        for batch in batches:
            assert [record.offset for record in batch.records] == [*range(batch.start, batch.end)]
            found[batch.partition] += [record.value for record in batch.records]
    return found


def plus(records, batches):
    return [each + batches.get(partition, []) for partition, each in enumerate(records)]


def copied(folder, to):
    """By another process, since closing a lock file here would drop this one's locks."""
    subprocess.run(["cp", "-r", folder, to], check=True)
    return to


class Disk:
    """Keeps what has been synced. Of the rest, a cut keeps any sectors, whole or garbled."""

    def __init__(self, folder, chance):
        self.folder, self.chance = folder, chance
        self.synced = bytes(journal.JOURNAL_BYTES)
        self.tails = [bytes(16)]
        self.before_sync = lambda: None
        self._sync = system.flush

    def sync(self, file, data_only=False):
        """Only the journal's commits are `data_only`."""
        if not data_only:
            self._sync(file)
            return
        self.before_sync()
        self.synced = os.pread(file, journal.JOURNAL_BYTES, 0)

    def cut(self, to):
        copied(self.folder, to)
        (to / "state").write_text(integrity.open_state() + "-of-an-earlier-boot")
        if (to / "journal").exists():
            written, left = (to / "journal").read_bytes(), bytearray(self.synced)
            odds = self.chance.choice([0, 0.5, 0.9, 1])
            for start in range(0, len(left), SECTOR):
                if self.chance.random() < odds:
                    left[start : start + SECTOR] = written[start : start + SECTOR]
                elif self.chance.random() < 0.3:
                    for at in range(start, start + SECTOR):
                        if left[at] != written[at]:
                            left[at] = self.chance.randrange(256)
            (to / "journal").write_bytes(left)
            self.tails.append((to / "journal.tail").read_bytes())
            (to / "journal.tail").write_bytes(self.chance.choice(self.tails))
        return to


def power_cuts(folder, seed):
    """Cuts the power before each sync of the journal, and after each acknowledgement."""
    chance, acknowledged, batches = random.Random(seed), [[], []], {}
    disk, cuts = Disk(folder / "log", chance), []

    def cut():
        cuts.append((disk.cut(folder / f"cut-{len(cuts)}"), acknowledged, batches))

    disk.before_sync = cut
    with patch.object(system, "flush", disk.sync), Opened(folder / "log") as files:
        for _ in range(25):
            size = chance.choice([10, 300, 1500, 1500, 9000])
            batches = {
                partition: [chance.randbytes(chance.randint(1, size)) for _ in range(2)]
                for partition in chance.sample([0, 1], chance.randint(1, 2))
            }
            assert files.append(batches, 5) == {each: len(acknowledged[each]) for each in batches}
            acknowledged, batches = plus(acknowledged, batches), {}
            cut()
            if chance.random() < 0.1:
                files.empty_journal(5)
    for path, before, under_way in cuts:
        with Opened(path) as files:
            assert (found := everything_in(files)) in (before, plus(before, under_way))
            files.append({0: [b"after"]}, 5)
            assert everything_in(files) == plus(found, {0: [b"after"]})
    shutil.rmtree(folder)
    return len(cuts)


def test_a_power_cut_loses_no_acknowledged_write(tmp_path, sized):
    cuts = sum(power_cuts(tmp_path / str(seed), seed) for seed in range(sized(4, 200)))
    assert cuts > 30 * sized(4, 200)


def test_the_power_cuts_catch_a_commit_that_is_not_synced(tmp_path):
    def unsynced(self, data, position):
        journal._write(self._file, data, position)

    with (
        patch.object(journal.Journal, "_write_durably", unsynced),
        pytest.raises((AssertionError, logmem.Corrupt)),
    ):
        power_cuts(tmp_path / "store", 0)


def test_each_commit_syncs_once_and_a_closed_log_has_no_journal(tmp_path):
    with Opened(tmp_path / "log") as files, Opened(tmp_path / "log") as reader:
        for _ in range(2):
            files.append({0: [b"first"]}, 5)
        commits = files.database.live.env.info()["last_txnid"]
        with patch.object(system, "flush", wraps=system.flush) as sync:
            for _ in range(10):
                files.append({0: [b"a"], 1: [b"b"]}, 5)
        assert (sync.call_count, files.database.live.env.info()["last_txnid"]) == (10, commits)
        assert reader.ends() == (12, 10) and reader.ends() is reader.ends()
    assert not list(tmp_path.glob("log/journal*"))
    with Opened(tmp_path / "log") as files:
        assert everything_in(files) == [[b"first"] * 2 + [b"a"] * 10, [b"b"] * 10]


def flip(marker):
    return lambda folder: (folder / "journal").write_bytes(
        (folder / "journal").read_bytes().replace(marker, marker.upper())
    )


def flip_and_lose_the_tail(folder):
    flip(b"record 3")(folder)
    (folder / "journal.tail").write_bytes(bytes(16))


@pytest.mark.parametrize(
    "damage",
    [
        flip(b"record 3"),
        flip(b"record 5"),
        flip_and_lose_the_tail,
        lambda folder: os.truncate(folder / "journal", SECTOR),
        lambda folder: (folder / "journal").write_bytes(bytes(journal.JOURNAL_BYTES)),
        lambda folder: (folder / "journal").unlink(),
    ],
    ids=["middle", "last", "middle, tail lost", "truncated", "zeroed", "deleted"],
)
def test_a_damaged_journal_is_reported_and_left_as_it_is(tmp_path, damage):
    with Opened(tmp_path / "log") as files:
        for number in range(6):
            files.append({0: [b"record %d" % number]}, 5)
        damage(copy := copied(tmp_path / "log", tmp_path / "copy"))
    left = [path.read_bytes() for path in copy.glob("journal")]
    for _ in range(2):
        with pytest.raises(logmem.Corrupt, match="journal"):
            Opened(copy)
    assert [path.read_bytes() for path in copy.glob("journal")] == left


async def test_a_write_whose_sync_failed_is_in_doubt_and_is_then_adopted_once(tmp_path):
    async with logmem.open(tmp_path) as mem, logmem.open(tmp_path) as other:
        for _ in range(3):
            await mem.increment("n")
        with (
            patch.object(system, "flush", side_effect=OSError(28, "No space left on device")),
            pytest.raises(logmem.OutcomeUnknown) as doubt,
        ):
            await mem.increment("n")
        assert await other.increment("n") == 5
        assert await doubt.value.retry() == 4
        assert await mem.fetch_named("n") == 5


async def test_a_purge_leaves_no_byte_in_the_journal_and_a_snapshot_needs_none(tmp_path):
    async with logmem.open(tmp_path / "store") as mem:
        for number in range(40):
            await mem.forget(await mem.remember(f"zzmark {number}"))
        await mem.remember("kept")
        assert tmp_path / "store/log/journal" in raw.files_holding("zzmark", tmp_path)
        await admin.purge(mem)
        assert raw.files_holding("zzmark", tmp_path) == []
        await mem.remember("since")
        await admin.snapshot(mem, tmp_path / "snapshot")
    await admin.restore(tmp_path / "snapshot", tmp_path / "restored")
    shutil.rmtree(tmp_path / "restored/projection")
    async with logmem.open(tmp_path / "restored") as mem:
        assert [item.content for item in await mem.recall()] == ["since", "kept"]


def test_a_new_generation_is_read_though_its_transaction_has_the_same_number(tmp_path):
    with Opened(tmp_path / "log") as files:
        files.append({0: [b"old"]}, 5)
        database, number = files.database, files.database.live.env.info()["last_txnid"]
        assert files.ends() == (1, 0)
        draft = database.draft("purge")
        draft.fill(database.rows())
        while draft.env.info()["last_txnid"] < number:
            draft.write(lambda txn: segments.append(txn, {1: [b"new"]}))
        draft.close()
        # As another process switches: this one learns of it only by reading.
        database.live.write(lambda txn: txn.put(SUCCESSOR, draft.path.name.encode()))
        assert files.ends()[1] > 0


def test_a_log_of_format_1_has_a_journal_too(tmp_path):
    shutil.copytree(ROOT / "tests/format-1/store", tmp_path / "store")
    with Opened(tmp_path / "store/log") as files:
        before = files.ends()[0]
        for _ in range(4):
            files.append({0: [b"new"]}, 5)
        assert files.header.v == 1 and b"new" in (tmp_path / "store/log/journal").read_bytes()
        killed = copied(tmp_path / "store/log", tmp_path / "killed")
    with Opened(killed) as files:
        assert files.ends()[0] == before + 4
