import pytest

from logmem.engine.appender import Appender
from logmem.engine.reader import Reader
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.fold import effects, erasure, memories, named, outcomes
from logmem_projections.fold.projector import Projector
from tests.simulation.client import Violation
from tests.simulation.world import simulate

SEEDS_EACH = 25


@pytest.mark.parametrize("first", range(0, 300, SEEDS_EACH))
def test_no_promise_is_broken(first):
    for seed in range(first, first + SEEDS_EACH):
        print("seed", seed)
        assert simulate(seed).counts["reads checked"] > 0


def test_a_seed_always_gives_the_same_run():
    assert simulate(7).topic.events == simulate(7).topic.events != simulate(8).topic.events


def misreporting(instead):
    report = Appender._report

    def wrongly(self, batches, results):
        doubts = [p for p, result in results.items() if isinstance(result, OutcomeUnknown)]
        report(self, batches, results | dict.fromkeys(doubts, instead))

    return Appender, "_report", wrongly


def with_target(change):
    target = Reader.target

    async def wrongly(self, consistency, deadline):
        return await change(target, self, consistency, deadline)

    return Reader, "target", wrongly


async def never_fresh(target, engine, consistency, deadline):
    return await target(engine, "local", deadline)


async def without_own_writes(target, engine, consistency, deadline):
    return engine._seen if consistency == "local" else await target(engine, consistency, deadline)


def unconditionally(txn, event, *position, change=named.change):
    event.if_version = None
    return change(txn, event, *position)


def skipping_one(self, txn, batch, cursor, fold=Projector._fold_batch):
    fold(self, txn, batch, cursor + (cursor > batch.start))


def dead_tombstones(txn, event, *where, judge=effects.is_forgotten):
    return type(event).__name__ == "Forgotten" or judge(txn, event, *where)


PLANTED = {
    "a doubt is acknowledged": misreporting(0),
    "a doubt is reported as not written": misreporting(Unavailable("no")),
    "a fresh read does not ask the log": with_target(never_fresh),
    "a local read misses its own writes": with_target(without_own_writes),
    "a retry is applied twice": (outcomes, "is_repeat", lambda *_: False),
    "a retry outlives a purge": (outcomes, "is_too_late", lambda *_: False),
    "compare-and-set does not compare": (named, "change", unconditionally),
    "an overlapping batch skips an event": (Projector, "_fold_batch", skipping_one),
    "a late forget crosses a clear": (memories, "cleared_since", lambda *_: False),
    "purge removes tombstones": (effects, "is_forgotten", dead_tombstones),
    "purge removes nothing": (effects, "is_forgotten", lambda *_: False),
    "purge trusts keys with no anchor": (erasure, "_is_unanchored", lambda *_: False),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_the_checker_catches_a_planted_bug(bug, monkeypatch):
    monkeypatch.setattr(*PLANTED[bug])
    with pytest.raises(Violation):
        for seed in range(300):
            simulate(seed)
