"""A backup holds all that is alive, nothing that is not, and is whole or refused."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import admin
from logmem.admin import backup_files, copying
from logmem.server import tokens
from tests.contract.test_facts import said, timeline
from tests.contract.test_forgetting import BERLIN_UNTIL_JUNE, exported, move
from tests.support import raw, topics
from tests.support.processes import begin, started
from tests.support.samples import fill
from tests.support.sites import ShardedSite, Site

POLICY = logmem.Retention(kinds={"scratch": timedelta(days=1)})


@pytest.fixture(params=["embedded", "kafka", "sharded"])
def any_log(request, tmp_path):
    log = None if request.param == "embedded" else request.getfixturevalue("kafka_url")
    return (ShardedSite if request.param == "sharded" else Site)(tmp_path / "store", log)


async def rows_of(mem):
    return sorted((await exported(mem)).splitlines())


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_a_lost_log_comes_back_with_everything(any_log, tmp_path):
    site, backup = any_log, tmp_path / "backup"
    async with site.open() as mem, site.open(namespace="other") as other:
        ana = mem.scope(user="dee")
        await fill(mem)
        await other.remember("elsewhere")
        await mem.set_retention(POLICY)
        await ana.forget((await move(ana))[1])
        await ana.remember(
            "end",
            sources=[
                link := await ana.remember("link", sources=[root := await ana.remember("root")])
            ],
        )
        await ana.forget(link, keep_derived=True)
        await ana.revise(await ana.remember("wrong"), "right")
        token, _ = await tokens.create(ana)
        assert (await admin.backup(mem, backup)).afresh
        await ana.recall("right", receipt="request")
        entry = await ana.set_named("k", "newer")
        position = [change async for change in ana.watch("start", follow=False)][-1].position
        again = await admin.backup(mem, backup)
        assert (again.records, again.afresh) == (2, False)
        expected, files = await rows_of(mem), contents_of(backup)
    for name in ([site.log] if site.log else []) + [
        f"{site.log}-shard-{n}" for n in range(site.shards)
    ]:
        await topics.delete(name)
    shutil.rmtree(site.path)
    for number, log in enumerate([None, f"{site.log}-new"] if site.log else [None]):
        path = tmp_path / f"new-{number}"
        assert (await admin.restore(backup, path, log=log)).left_out
        async with (
            logmem.open(path, log=log) as mem,
            logmem.open(path, log=log, namespace="other") as other,
        ):
            ana = mem.scope(user="dee")
            assert await rows_of(mem) == expected
            assert (await said(other), await mem.retention()) == (["elsewhere"], POLICY)
            assert (await admin.status(mem)).shards == ((site.shards or None) if log else None)
            assert await tokens.grant_of(mem._backend, token)
            assert await timeline(ana) == BERLIN_UNTIL_JUNE
            with pytest.raises(logmem.Conflict):
                await ana.set_named("k", 0, if_version=entry.version)
            with pytest.raises(logmem.LogMismatch):
                await anext(ana.watch(position))
            await ana.forget(root)
            assert "end" not in await said(ana)
    assert contents_of(backup) == files


@pytest.mark.parametrize("purged", [False, True])
async def test_the_next_run_erases_and_until_never_undoes_that(any_log, tmp_path, purged):
    backup = tmp_path / "backup"
    async with any_log.open() as mem:
        ana, bo = mem.scope(user="ana"), mem.scope(user="bo")
        _, lisbon = await move(ana)
        await bo.remember("zzmark")
        await bo.set_named("k", "zzmark")
        token, _ = await tokens.create(bo)
        await ana.set_named("k", "then")
        wrong = await ana.remember("zzmark")
        await admin.backup(mem, backup)
        then = datetime.now(UTC)
        await ana.remember_many(["the bad import"] * 3)
        await ana.set_named("k", "now")
        await ana.revise(wrong, "corrected")
        await ana.forget(lisbon)
        await bo.forget_all(revoke=True)
        for _ in range(3 * purged):
            await admin.purge(mem)
        assert raw.files_holding("zzmark", backup)
        await admin.backup(mem, backup)
        assert raw.files_holding("zzmark", backup) == []
    done = await admin.restore(backup, tmp_path / "new", until=then)
    assert (done.memories, done.keys) == (3, 1) and (purged or done.left_out == 4)
    async with logmem.open(tmp_path / "new") as mem:
        assert (await said(mem))[0] == "corrected" and await mem.list_scopes("user") == ["ana"]
        assert await timeline(mem.scope(user="ana")) == BERLIN_UNTIL_JUNE
        assert await mem.scope(user="ana").fetch_named("k") == "then"
        assert await tokens.grant_of(mem._backend, token) is None


async def test_a_damaged_backup_is_refused_by_the_files_name(embedded, tmp_path):
    backup = tmp_path / "backup"
    for _ in range(2):
        await embedded.remember("x")
        await admin.backup(embedded, backup)
    files = [path for path in backup.iterdir() if path.name != backup_files.LOCK]
    assert len(files) == 3
    for path in files:
        whole = path.read_bytes()
        middle = len(whole) // 2
        for broken in (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], None):
            path.unlink() if broken is None else path.write_bytes(broken)
            with pytest.raises(logmem.Corrupt, match=path.name):
                await admin.restore(backup, tmp_path / "new")
            assert not (tmp_path / "new").exists()
            if broken is not None:
                with pytest.raises(logmem.Corrupt, match=path.name):
                    await admin.backup(embedded, backup)
        path.write_bytes(whole)
    assert (await admin.verify_snapshot(backup)).restorable


async def test_another_log_or_one_that_lost_records_changes_nothing(embedded, tmp_path):
    store, backup = tmp_path / "store", tmp_path / "backup"
    async with logmem.open(store) as mem:
        await mem.remember("early")
        await admin.snapshot(mem, tmp_path / "snapshot")
    shutil.copytree(store, tmp_path / "older")
    async with logmem.open(store) as mem:
        await mem.remember("only in the backup")
        await admin.backup(mem, backup)
        with pytest.raises(logmem.InvalidInput, match="no backup"):
            await admin.backup(mem, tmp_path / "snapshot")
    files = contents_of(backup)
    await admin.restore(tmp_path / "snapshot", tmp_path / "restored")
    async with (
        logmem.open(tmp_path / "older") as older,
        logmem.open(tmp_path / "restored") as restored,
    ):
        await older.remember_many(["it grows past the backup"] * 5)
        for mem, why in ((embedded, "another log"), (older, "has lost"), (restored, "restored")):
            with pytest.raises(logmem.LogMismatch, match=why):
                await admin.backup(mem, backup)
    assert contents_of(backup) == files


async def back_up_until_killed(mem, backup):
    while True:
        await mem.forget(await mem.remember("brief"))
        await admin.backup(mem, backup)
        print("done", flush=True)


async def test_a_killed_backup_leaves_the_last_one_usable(tmp_path):
    site, backup = Site(tmp_path / "store", None), tmp_path / "backup"
    async with site.open() as mem:
        await mem.remember_many(range(2000))
    async with started(site, f"{__name__}:back_up_until_killed", str(backup)) as process:
        await begin(process)
        await process.stdout.readline()
        while len(list(backup.glob("*.records"))) < 2:  # The next run has begun its file.
            await asyncio.sleep(0)
    assert (await admin.restore(backup, tmp_path / "new")).memories == 2000
    async with site.open() as mem:
        await mem.forget(await mem.remember("brief"))
        await admin.backup(mem, backup)
    assert len(list(backup.glob("*.records"))) == 1


async def test_a_restore_takes_only_a_new_topic_and_resumes(tmp_path, kafka_url, monkeypatch):
    backup, new = tmp_path / "backup", f"{kafka_url}-new"
    async with Site(tmp_path / "store", kafka_url).open() as mem:
        await mem.remember("x")
        await admin.backup(mem, backup)
    with pytest.raises(logmem.LogMismatch, match="new name"):
        await admin.restore(backup, tmp_path / "new", log=kafka_url)
    with monkeypatch.context() as patch:
        patch.setattr(copying, "_digests", None)
        with pytest.raises(TypeError):
            await admin.restore(backup, tmp_path / "new", log=new)
    with pytest.raises(logmem.LogMismatch, match="unfinished"):
        await logmem.open(log=new)
    assert (await admin.restore(backup, tmp_path / "new", log=new)).memories == 1


async def test_restoring_a_snapshot_says_what_it_cannot_know(embedded, tmp_path, caplog):
    await admin.snapshot(embedded, tmp_path / "snapshot")
    with pytest.raises(logmem.InvalidInput, match="until needs one"):
        await admin.restore(tmp_path / "snapshot", tmp_path / "new", until=datetime.now(UTC))
    await admin.restore(tmp_path / "snapshot", tmp_path / "new")
    assert "forgotten or revoked since is back" in caplog.text
