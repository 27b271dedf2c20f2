"""A handle that stays open erases what is forgotten, and says so when it cannot."""

import asyncio
import shutil
from unittest.mock import Mock

import pytest

import logmem
from logmem import admin
from logmem.engine import erasure
from logmem.shards import auto_purge
from tests.admin.test_purge import Copies
from tests.support import raw, topics
from tests.support.sites import ShardedSite, Site

DAY = 86400


@pytest.fixture
def purges(monkeypatch):
    """The engines that have purged their logs."""
    done, real = [], erasure.purge

    async def counted(age, job):
        result = await real(age, job)
        done.append(job.engine)
        return result

    monkeypatch.setattr(auto_purge, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(erasure, "purge", counted)
    return done


async def some_rounds(monkeypatch):
    """Wait until each handle has had many chances to start a purge."""
    asked, real = [], auto_purge.AutoPurge._is_due
    with monkeypatch.context() as patch:
        patch.setattr(
            auto_purge.AutoPurge, "_is_due", lambda *a, **k: asked.append(1) or real(*a, **k)
        )
        while len(asked) < 10:
            await asyncio.sleep(0.01)


async def is_clean(mem, folder):
    async def check():
        status = await admin.status(mem)
        is_noted = status.unerased_seconds is None or status.cleaner_pending
        return is_noted and not raw.files_holding("zzmark", folder)

    return await raw.eventually(check)


async def test_it_purges_when_due_and_not_when_nothing_is_dead(site, clock, purges, monkeypatch):
    async with site.open() as mem:
        gone = await mem.remember("zzmark")
        await mem.set_named("k", 1)
        await mem.set_named("k", 2)
        clock.advance(2 * DAY)
        await some_rounds(monkeypatch)
        assert (purges, (await admin.status(mem)).unerased_seconds) == ([], None)
        await mem.forget(gone)
        clock.advance(DAY - 600)
        await some_rounds(monkeypatch)
        status = await admin.status(mem)
        assert (purges, status.purge_waits) == ([], None)
        assert DAY - 600 <= status.unerased_seconds < DAY
        clock.advance(601)
        await is_clean(mem, site.path)
        clock.advance(2 * DAY)
        await some_rounds(monkeypatch)
        assert len(purges) == 1


@pytest.mark.parametrize("kind", [Site, ShardedSite])
async def test_one_host_purges_a_topic_and_the_others_erase_their_folders(
    kind, tmp_path, kafka_url, clock, purges
):
    sites = [kind(tmp_path / name, kafka_url) for name in "abc"]
    async with sites[0].open() as one, sites[1].open() as two, sites[2].open() as three:
        hosts = [one, two, three]
        await one.forget(await one.remember("zzmark"))
        assert [await each.count() for each in hosts] == [0, 0, 0]
        clock.advance(DAY + 1)
        for site, host in zip(sites, hosts, strict=True):
            await is_clean(host, site.path)
        assert len(purges) == 1


async def test_the_age_counts_the_broker_until_its_cleaner_has_run(tmp_path, kafka_url, clock):
    await topics.create_eager(kafka_url)
    async with Site(tmp_path / "store", kafka_url).open(purge_after=None) as mem:
        await mem.forget(await mem.remember("zzmark"))
        clock.advance(4 * DAY)
        with pytest.MonkeyPatch.context() as patch:
            # The nulls are held back, so that the cleaner has nothing to do yet.
            patch.setattr(
                mem._backend.log, "remove", lambda records, _: asyncio.sleep(0, [*records])
            )
            assert (await admin.purge(mem)).on_broker == 1
        status = await admin.status(mem)
        assert status.cleaner_pending and status.unerased_seconds > 4 * DAY
        [found] = [each for each in await admin.doctor(mem) if each.check == "erasure"]
        assert found.severity == "warning" and "4 days" in found.message
        await admin.purge(mem)

        async def gone():
            return (await admin.status(mem)).unerased_seconds is None

        await raw.eventually(gone, 120)


@pytest.mark.parametrize("why", ["copies", "too little room", "starts no purge"])
async def test_status_says_why_a_purge_waits(tmp_path, clock, purges, monkeypatch, why):
    async with logmem.open(tmp_path, projections=[Copies] * (why == "copies")) as mem:
        await mem.forget(await mem.remember("zzmark"))
    if why == "too little room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=1000))
    how = [{"purge_after": None}, {"fold": False}, {"on_divergence": "salvage"}]
    for options in how if why == "starts no purge" else [{}]:
        async with logmem.open(tmp_path, **options) as mem:
            await mem.count(consistency="local")
            clock.advance(2 * DAY)
            await asyncio.sleep(0.2)
            assert purges == [] and why in (await admin.status(mem)).purge_waits
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=2**40))
    async with logmem.open(tmp_path, projections=[Copies]) as mem:
        clock.advance(61)
        await is_clean(mem, tmp_path)


async def test_a_purge_that_dies_before_the_log_is_rewritten_is_still_due(tmp_path, monkeypatch):
    async with logmem.open(tmp_path) as mem:
        await mem.forget(await mem.remember("zzmark"))
        monkeypatch.setattr(
            mem._backend.log, "remove", Mock(side_effect=logmem.Unavailable("died"))
        )
        with pytest.raises(logmem.Unavailable):
            await admin.purge(mem)
        assert (await admin.status(mem)).unerased_seconds is not None


@pytest.mark.parametrize("how", ["revise", "forget_named", "forget_all", "repeat", "reborn"])
@pytest.mark.usefixtures("unswept")
async def test_every_kind_of_dead_record_counts(embedded, clock, how):
    ana = embedded.scope(user="ana")
    await ana.remember("x", id="m")
    await ana.set_named("k", 1)
    await ana.set_named("brief", 1, ttl=5)
    clock.advance(6)
    await {
        "revise": lambda: ana.revise("m", "y"),
        "forget_named": lambda: ana.forget_named("k"),
        "forget_all": ana.forget_all,
        "repeat": lambda: ana.remember("y", id="m"),
        "reborn": lambda: ana.set_named("brief", 2),
    }[how]()
    await ana.count()
    assert (await admin.status(embedded)).unerased_seconds is not None
    assert (await admin.purge(embedded)).removed
    assert (await admin.status(embedded)).unerased_seconds is None


async def test_a_quiet_topic_is_written_to_until_it_is_cleaned(
    tmp_path, kafka_url, purges, monkeypatch
):
    # As with the usual lag of a day, the purge itself does not wait to close the segment.
    monkeypatch.setattr("logmem.logs.kafka.log._WORTH_WAITING_SECONDS", 0)
    await topics.create(kafka_url, topics.EAGER_CLEANING | {"max.compaction.lag.ms": "3000"}, 1)
    async with Site(tmp_path / "store", kafka_url).open(purge_after=0.3) as mem:
        await mem.forget(await mem.remember("zzmark"))

        async def gone():
            return purges and (await admin.status(mem)).unerased_seconds is None

        await raw.eventually(gone, 120)
        assert len(purges) == 1
