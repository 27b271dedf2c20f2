"""A handle that outlives its folder's place must harm neither that store nor the next one there."""

import shutil
import subprocess
import sys

import pytest

import logmem
from logmem import admin


async def contents(path):
    async with logmem.open(path) as mem:
        assert (await admin.verify(mem)).differing == 0
        return [item.content for item in await mem.recall()]


async def replace_store(path, away):
    path.rename(away)
    async with logmem.open(path) as mem:
        await mem.remember("new")


@pytest.mark.parametrize("operation", [admin.purge, admin.replay])
async def test_maintenance_leaves_the_store_that_took_its_place_alone(tmp_path, operation):
    path, away = tmp_path / "store", tmp_path / "away"
    async with logmem.open(path) as mem:
        await mem.remember("old")
        await replace_store(path, away)
        with pytest.raises(logmem.Unavailable, match="moved or deleted"):
            await operation(mem)
    assert (await contents(path), await contents(away)) == (["new"], ["old"])


async def test_a_handle_does_not_follow_a_switch_into_another_store(tmp_path):
    path, away = tmp_path / "store", tmp_path / "away"
    async with logmem.open(path) as mem:
        await mem.remember("old")
        await replace_store(path, away)
        subprocess.run([sys.executable, "-m", "logmem", "purge", "--path", away], check=True)
        for call in (mem.remember("stray"), mem.recall()):
            with pytest.raises(logmem.Unavailable, match="moved or deleted"):
                await call
    assert (await contents(path), await contents(away)) == (["new"], ["old"])


async def test_a_store_reopened_at_its_new_place_builds_nothing_at_the_old(tmp_path):
    path, away = tmp_path / "store", tmp_path / "away"
    async with logmem.open(path):
        path.rename(away)
        async with logmem.open(away) as mem:
            await mem.remember("kept")
            with pytest.raises(logmem.Unavailable, match="moved or deleted"):
                await admin.replay(mem)
    assert not path.exists()
    assert await contents(away) == ["kept"]


async def test_a_deleted_log_acknowledges_no_write(tmp_path):
    async with logmem.open(tmp_path / "store") as mem:
        shutil.rmtree(tmp_path / "store")
        with pytest.raises(logmem.Unavailable, match="moved or deleted"):
            await mem.remember("lost")
