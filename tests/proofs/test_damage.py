"""Damage to files. What can happen to a topic is in tests/logs/test_kafka.py."""

import os
import random
import shutil

import pytest

import logmem
from logmem import admin
from logmem_projections.fold.memories import key_of
from logmem_projections.rows import keys
from logmem_projections.storage import integrity
from tests.support.samples import answers, fill
from tests.support.sites import Site


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def overwrite_the_middle(file):
    with file.open("r+b") as opened:
        opened.seek(8192)
        opened.write(random.Random(0).randbytes(file.stat().st_size - 8192))


def change_one_word(file):
    file.write_bytes(file.read_bytes().replace(b"clean start", b"clean stars"))


DAMAGE = {
    "truncated": truncate,
    "emptied": lambda file: os.truncate(file, 0),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "overwritten": overwrite_the_middle,
    "one word changed": change_one_word,
    "deleted": lambda file: file.unlink(),
    "generation deleted": lambda file: shutil.rmtree(file.parent),
    "pointer overwritten": lambda file: (file.parents[1] / "current").write_bytes(b"\xff/.."),
}


async def filled(site):
    async with site.open() as mem:
        await fill(mem)
        return await answers(mem)


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_projection_is_rebuilt(site, damage, caplog):
    before = await filled(site)
    (file,) = site.path.glob("projection/core.4/*/data.mdb")
    DAMAGE[damage](file)
    async with site.open() as mem:
        assert await answers(mem) == before
    assert "will be rebuilt" in caplog.text


async def test_a_row_that_goes_bad_while_in_use_has_the_projection_rebuilt(mem):
    await mem.set_named("k", "value")
    key = keys.named_key(keys.tokens(mem._scope).named, "k")
    for call in (lambda: mem.fetch_named("k"), lambda: mem.update_named("k", "value")):
        await mem.count()
        mem._backend.follower.database.write(lambda txn: txn.put(key, b"\xc1"), 5)
        assert await call()
        assert await mem.fetch_named("k") == "value"


async def test_a_bad_row_that_a_search_meets_has_the_core_rebuilt(mem, caplog):
    await mem.remember("window seat")
    (item,) = await mem.recall("seat")
    mem._backend.follower.database.write(lambda txn: txn.put(key_of(item), b"\xc1"), 5)
    assert await mem.recall("seat")
    assert "core.4 will be rebuilt" in caplog.text and "keywords" not in caplog.text


async def test_a_projection_in_use_when_the_machine_stopped_is_not_trusted(site, caplog):
    before = await filled(site)
    for state in site.path.glob("**/state"):
        state.write_text(integrity.open_state() + "-of-an-earlier-boot")
    async with site.open() as mem:
        assert await answers(mem) == before
    assert "when the machine stopped" in caplog.text


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("with_projection", [True, False])
async def test_a_damaged_log_is_corrupt_and_never_shortened(tmp_path, damage, with_projection):
    site = Site(tmp_path, None)
    await filled(site)
    (file,) = site.path.glob("log/*/data.mdb")
    DAMAGE[damage](file)
    left = file.exists() and file.read_bytes()
    if not with_projection:
        shutil.rmtree(site.path / "projection")
    for _ in range(2):
        with pytest.raises(logmem.Corrupt, match="restore it from a snapshot"):
            async with site.open() as mem:
                await admin.verify(mem)
    assert (file.exists() and file.read_bytes()) == left


async def test_a_missing_or_older_log_is_never_taken_for_the_real_one(tmp_path):
    site = Site(tmp_path / "store", None)
    await filled(site)
    shutil.copytree(site.path / "log", tmp_path / "older")
    await filled(site)
    shutil.rmtree(site.path / "log")
    with pytest.raises(logmem.Corrupt, match="missing"):
        await site.open()
    shutil.copytree(tmp_path / "older", site.path / "log")
    with pytest.raises(logmem.LogMismatch, match="older copy"):
        await site.open()
