import pytest

import logmem
from logmem import admin
from tests.support.raw import doubtful_appends


class Tally:
    name, version = "tally", 1

    def fold(self, view, change):
        view.put(change.type, view.get(change.type, 0) + 1)
        if change.key:
            view.put(f"last:{change.key}", change.value)


class Doubled(Tally):
    version = 2

    def fold(self, view, change):
        view.put(change.type, view.get(change.type, 0) + 2)


class Fragile(Tally):
    name = "fragile"

    def fold(self, view, change):
        super().fold(view, change)
        if change.data.get("content") == "SECRET poison":
            raise ValueError(change.data["content"])


async def test_each_event_that_took_effect_is_applied_once(site):
    async with site.open(projections=[Tally]) as mem, site.open(projections=[Tally()]) as other:
        for handle in (mem, other):
            await handle.remember("x", id="same")
        with doubtful_appends(mem, land=True), pytest.raises(logmem.OutcomeUnknown) as doubt:
            await mem.increment("n", [], 5)
        await doubt.value.retry()
        with pytest.raises(logmem.Conflict):
            await mem.set_named("n", 0, if_version=0)
        expected = [("edited", 1), ("last:n", 5), ("remembered", 1)]
        assert await other.projection("tally").items() == expected
        await admin.replay(mem)
        assert await mem.projection("tally").items() == expected
        assert await mem.projection("tally").items("last:") == [("last:n", 5)]


async def test_a_new_version_is_rebuilt_from_the_log(site):
    for projection, expected in ((Tally, 1), (Tally, 2), (Doubled, 6)):
        async with site.open(projections=[projection]) as mem:
            await mem.remember("x")
            assert await mem.projection("tally").get("remembered") == expected


@pytest.mark.local
async def test_one_that_raises_halts_only_itself(site):
    async with site.open(projections=[Tally, Fragile]) as mem:
        await mem.remember_many(["fine", "SECRET poison", "after"])
        poison = (await mem.recall())[1]
        with pytest.raises(logmem.Halted, match="ValueError"):
            await mem.projection("fragile").get("remembered")
        await admin.purge(mem)
        assert await mem.projection("tally").get("remembered") == await mem.count() == 3
    async with site.open() as mem:
        halted = {each.name: each.halted for each in (await admin.status(mem)).projections}
    assert (halted["core"], halted["tally"]) == (None, None)
    assert f"partition {poison.partition}, offset {poison.offset}" in halted["fragile"]
    assert "SECRET" not in halted["fragile"]

    mended = type("Mended", (Tally,), {"name": "fragile"})
    async with site.open(projections=[mended]) as mem:
        assert await mem.projection("fragile").get("remembered") == 3
        assert not any(each.halted for each in (await admin.status(mem)).projections)


async def test_rows_belong_to_a_namespace_and_no_scope_can_read_them(site):
    async with site.open(namespace="a") as a, site.open(namespace="b", projections=[Tally]) as b:
        await a.remember("x")
        assert await b.projection("tally").items() == []
        with pytest.raises(logmem.ScopeError):
            b.scope(user="ana").projection("tally")
        with pytest.raises(logmem.NotFound):
            a.projection("tally")


async def test_a_damaged_projection_is_rebuilt_on_opening(tmp_path):
    async with logmem.open(tmp_path, projections=[Tally]) as mem:
        await mem.remember("one")
        assert await mem.projection("tally").get("remembered") == 1
        mem._backend.followers["tally"].database.write(lambda txn: txn.put(b"\x00l", b"\xc1"), 1)
    async with logmem.open(tmp_path, projections=[Tally]) as mem:
        assert await mem.projection("tally").get("remembered") == 1
