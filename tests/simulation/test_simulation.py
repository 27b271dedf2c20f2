import pytest

from logmem.api import forgetting
from logmem.engine.appender import Appender
from logmem.engine.reader import Reader
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.fold import (
    assertions,
    effects,
    erasure,
    feedback,
    gaps,
    memories,
    named,
    outcomes,
    sources,
    tombstones,
    versions,
)
from logmem_projections.fold.projector import Projector
from logmem_projections.rows.types import scope_of
from tests.simulation.client import Violation
from tests.simulation.world import simulate

SEEDS_EACH = 20


@pytest.mark.parametrize("first", range(0, 240, SEEDS_EACH))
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
    target = Reader._target

    async def wrongly(self, query, consistency, deadline):
        def rightly(reader, *rest):
            return target(reader, query, *rest)

        return await change(rightly, self, consistency, deadline)

    return Reader, "_target", wrongly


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


def only_adding(txn, place, assertion, judge=versions._could_move_boundary):
    return txn.get(assertion.memory) is not None and judge(txn, place, assertion)


def in_log_order(item):
    return versions.prefix_for(scope_of(item), item.key) + bytes(8) + item.offset.to_bytes(8)


def keeping_old_text(txn, event, held_at=effects._held_at):
    item = memories.by_exact_id(txn, event.scope, event.id)[1]
    return item.offset if item and type(event).__name__ == "Remembered" else held_at(txn, event)


def without_a_gap(ended, cause, *stamp, gap, make=forgetting.tombstone_for):
    return make(ended, cause, *stamp, gap=False)


PLANTED = {
    "forgetting revives a version": (forgetting, "tombstone_for", without_a_gap),
    "a forgotten version leaves no gap": (gaps, "leave", lambda *_: None),
    "purge loses a gap": (gaps, "events_for", lambda *_: ()),
    "a revision withdraws nothing": (sources, "outdate", lambda *_: None),
    "a late version becomes current": (versions, "place_of", in_log_order),
    "a forgotten version hides the one before": (versions, "_could_move_boundary", only_adding),
    "a revision is lost": (assertions, "_applies", lambda *_: False),
    "purge keeps a revised text": (effects, "_held_at", keeping_old_text),
    "purge loses a revised memory's feedback": (feedback, "adopt", lambda *_: None),
    "forgetting withdraws nothing": (sources, "forget", lambda *_: None),
    "a source folded first withdraws nothing": (sources, "is_forgotten", lambda *_: False),
    "expiry withdraws": (tombstones, "WITHDRAWING", ("forgotten", "withdrawn", "expired")),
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
