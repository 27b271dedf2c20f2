"""The fold equals a plain model, whatever the batch sizes and however partitions interleave."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Created,
    Edited,
    Forgotten,
    Improved,
    Patched,
    Record,
    Remembered,
    Scope,
    Set,
    Unset,
)
from logmem_projections.format.routing import owner
from logmem_projections.query import comparison, entries, recall
from logmem_projections.query.filters import EVERYTHING, Filter
from logmem_projections.rows import keys
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, rows_under
from tests.support.model import Model, lives, within

PARTITIONS = 3
START = datetime(2024, 1, 1, tzinfo=UTC)
NOW = START + timedelta(seconds=5)
LONG = "a" * 400
SCOPES = [
    Scope("n"),
    Scope("n", "a"),
    Scope("n", LONG),
    Scope("n", None, "a"),
    Scope("n", None, None, "c"),
    Scope("n", "a", None, "c"),
    Scope("n", "a", "a", "d"),
    Scope("other", "a"),
]

times = st.integers(0, 9).map(lambda seconds: START + timedelta(seconds=seconds))
fields = st.sampled_from("xy")
json = st.recursive(
    st.none() | st.integers(0, 3) | st.just(2**70) | st.just("text"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(fields, inner),
    max_leaves=4,
)
common = {"v": st.just(1), "time": times, "scope": st.sampled_from(SCOPES)}
kinds, ids = st.sampled_from([None, "k"]), st.sampled_from(["1", "2", LONG])
offsets, expiries = st.none() | st.integers(0, 6), st.none() | times
intent = {**common, "intent": st.integers(0, 200).map(str)}
keyed = {**intent, "key": st.sampled_from(["k", LONG]), "if_version": offsets}
changed = {**keyed, "expires": expiries}
remembered = st.builds(Remembered, **common, id=ids, content=json, kind=kinds, expires=expiries)
events = st.one_of(
    remembered,
    st.builds(Remembered, **common, id=ids, binary=st.binary(max_size=2), at=times),
    st.builds(Improved, **common, id=ids, feedback_id=ids, weight=st.floats(-9, 9), target=offsets),
    st.builds(Forgotten, **intent, id=ids, kind=kinds, target=offsets),
    st.builds(Cleared, **intent, kind=kinds),
    st.builds(Set, **changed, value=json, binary=st.sampled_from([None, None, b""])),
    st.builds(Patched, **changed, patch=json),
    st.builds(
        Edited,
        **changed,
        op=st.sampled_from(["set", "increment", "append"]),
        path=st.lists(fields, max_size=2),
        operand=st.integers(0, 3),
    ),
    st.builds(Unset, **keyed),
)


def logged(history):
    partitions, models = [[] for _ in range(PARTITIONS)], [Model() for _ in range(PARTITIONS)]
    for event in history:
        home = owner(event, PARTITIONS)
        for p in range(PARTITIONS) if home is None else [home]:
            models[p].apply(event, len(partitions[p]))
            partitions[p].append(Record(len(partitions[p]), codec.encode(event)))
    return partitions, models


def folded(batches):
    rows = Generation.scratch(Path(tempfile.gettempdir()))
    projection = Projector(rows, CoreFold(), Created(1, START, "log", PARTITIONS), "test")
    for batch in batches:
        projection.apply([batch], 0)
    return rows


def shuffled(partitions, random):
    """Cut at random, interleaved at random, and overlapping as a rival folder's batches would."""
    cursors = [0] * PARTITIONS
    while behind := [p for p in range(PARTITIONS) if cursors[p] < len(partitions[p])]:
        p = random.choice(behind)
        start = random.randint(0, cursors[p])
        cursors[p] = random.randint(cursors[p] + 1, len(partitions[p]))
        yield Batch(p, start, cursors[p], partitions[p][start : cursors[p]])


@settings(max_examples=150)
@given(st.lists(events, min_size=15, max_size=50), st.randoms(use_true_random=False))
def test_the_fold_equals_the_model_under_any_batching(history, random):
    partitions, models = logged(history)
    whole = folded(Batch(p, 0, len(records), records) for p, records in enumerate(partitions))
    pieces = folded(shuffled(partitions, random))

    with whole.read() as one, pieces.read() as txn:
        assert list(comparison.data_rows(one)) == list(comparison.data_rows(txn))
        reading = {"now": lambda: NOW, "budget": Budget(10**6)}
        for scope in SCOPES:
            expected = sorted(
                (None if scope.conversation else m.at, p, m.offset, name, m.content, m.feedback)
                for p, model in enumerate(models)
                for (exact, name), m in model.memories.items()
                if within(exact, scope) and lives(m, NOW)
            )
            items = recall.Recent(scope, EVERYTHING, None, True).run(txn, **reading)
            assert [(item.id, item.content, item.feedback) for item in items] == [
                (name, content, sum(feedback.values())) for *_, name, content, feedback in expected
            ]
            for limit in (1, 3, 100):
                newest = recall.Recent(scope, EVERYTHING, limit).run(txn, **reading)
                assert newest == items[::-1][:limit]
            assert recall.Count(scope, EVERYTHING).run(txn, **reading) == len(expected)
            listed = entries.ListEntries(scope).run(txn, **reading)
            assert {entry.key: (entry.value, entry.version) for entry in listed} == {
                key: found
                for model in models
                for key in ("k", LONG)
                if (found := model.fetch(scope, key, NOW))
            }
    whole.close()
    pieces.close()


# Times on and beside the edges of seconds, since a namespace finds its users second by second.
edges = st.builds(
    lambda seconds, micros: START + timedelta(seconds=seconds, microseconds=micros),
    st.integers(0, 2),
    st.sampled_from([0, 1, 999_999]),
)
chats = st.builds(
    Scope,
    st.just("n"),
    st.sampled_from([None, "a", "bb", LONG]),
    st.sampled_from([None, None, "g"]),
    st.sampled_from([None, "c"]),
)
in_chats = {**common, "scope": chats, "id": st.sampled_from("1234"), "kind": kinds}
said = st.builds(Remembered, **in_chats, content=st.just("text"), at=edges)
unsaid = st.builds(Forgotten, **in_chats, intent=intent["intent"])


@settings(max_examples=100)
@given(
    st.lists(st.one_of(said, said, said, unsaid), min_size=20, max_size=60),
    st.none() | edges,
    st.none() | edges,
    kinds,
    st.randoms(use_true_random=False),
)
def test_a_namespace_pages_through_its_users_memories_in_order(history, since, until, kind, random):
    partitions, models = logged(history)
    rows = folded(shuffled(partitions, random))
    alive = [(p, scope, m) for p, of in enumerate(models) for (scope, _), m in of.memories.items()]
    expected = sorted(
        (m.at, p, m.offset)
        for p, _, m in alive
        if (since or m.at) <= m.at and not (until and m.at >= until) and kind in (None, m.kind)
    )
    wanted = {"since": since, "until": until, "kinds": kind and (kind,)}
    with rows.read() as txn:
        for forwards, side in ((True, "after"), (False, "before")):
            found = []
            while page := recall.Recent(
                Scope("n"), Filter(**wanted, **{side: found[-1] if found else None}), 3, forwards
            ).run(txn, lambda: NOW, Budget(10**6)):
                found += page
            places = [(item.at, item.partition, item.offset) for item in found]
            assert places == (expected if forwards else expected[::-1])
        # No row outlives the memories that it stands for, since it names their user.
        seconds = {
            (scope.user, m.kind, m.at.second)
            for _, scope, m in alive
            if scope.user and not scope.agent
        }
        assert len(list(rows_under(txn, keys.ACTIVITY))) == len(seconds)
    rows.close()


def test_forgetting_revives_nothing_for_a_host_whose_clock_is_behind():
    """The reader has yet to see Rome begin, but a host that is ahead has already replaced it."""
    ana, soon, later = Scope("n", "ana"), NOW + timedelta(seconds=1), NOW + timedelta(seconds=2)
    partitions, _ = logged(
        [
            Remembered(v=2, time=START, scope=ana, id="1", content="Oslo", key="home"),
            Remembered(v=2, time=START, scope=ana, id="2", content="Rome", key="home", at=soon),
            Remembered(v=2, time=later, scope=ana, id="3", content="Oslo", key="home"),
            Forgotten(v=3, time=later, scope=ana, id="3", target=2, gap=True, intent="i"),
        ]
    )
    rows = folded(Batch(p, 0, len(records), records) for p, records in enumerate(partitions))
    with rows.read() as txn:
        assert recall.Recent(ana, EVERYTHING, None).run(txn, lambda: NOW, Budget(100)) == []
    rows.close()
