"""The fold of facts against the model, under any interleaving of partitions."""

from datetime import timedelta

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Forgotten,
    Record,
    Remembered,
    Retired,
    Revised,
    Scope,
    Source,
)
from logmem_projections.format.routing import partitions_for
from logmem_projections.query import comparison, facts, recall
from logmem_projections.query.filters import Filter
from logmem_projections.storage.scans import Budget
from tests.projections.test_fold import PARTITIONS, START, folded, shuffled
from tests.support.model import RETIRED, Model, withdrawn

ANA = Scope("n", "ana")
SCOPES = [ANA, ANA, *(Scope("n", "ana", None, name) for name in "abc")]
NOW = START + timedelta(seconds=5)
CAUSES = ["forgotten", "expired", "replaced"]


def next_event(random, number, written):
    def moment():
        return START + timedelta(seconds=random.randint(-4, 7))

    scope, kind, name = random.choice(SCOPES), random.choice([None, "k"]), str(number)
    near = [replace(s, revision=random.randint(0, 2)) for s, _ in written if scope.covers(s.scope)]
    gap = random.random() < 0.7
    sources = random.sample(near, min(len(near), random.choice([0, 0, 1, 2])))
    what = random.choices(["remember", "retire", "revise", "forget", "clear"], [12, 1, 2, 3, 1])[0]
    if what == "retire":
        return Retired(3, START, scope, name, "home", kind, moment(), sources)
    if what == "clear":
        return Cleared(3, START, scope, kind, random.choice(CAUSES), gap, intent=name)
    if what == "remember" or not written:
        key, expires = random.choice([None, "home", "home"]), random.choice([None, None, moment()])
        content = random.choice("xyz")
        return Remembered(
            3, START, scope, name, content, None, kind, None, moment(), expires,
            key=key, sources=sources,
        )  # fmt: skip
    old, event = random.choice(written)
    if what == "forget" or isinstance(event, Retired):
        cause = random.choice(CAUSES)
        return Forgotten(3, START, old.scope, old.id, old.kind, old.offset, cause, gap, intent=name)
    return Revised(
        3, START, old.scope, old.id, old.offset, random.randint(1, 2), name, event.at,
        random.choice("xyz"), None, old.kind, None, event.expires,
        key=event.key, sources=event.sources, withdraws=gap,
    )  # fmt: skip


def not_the_last_to_speak(states, as_of):
    """The user's scopes whose version of the key is not hers, since another said more lately."""
    said = [
        (memory.at, scope.conversation or "")
        for scope in SCOPES
        for model, dead in states
        for run in model.versions(scope, "home", NOW, dead)
        for _, memory in run
        if (memory.at <= as_of if as_of else not memory.scheduled or memory.at <= NOW)
    ]
    return [scope for scope in SCOPES if said and (scope.conversation or "") != max(said)[1]]


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_versions_and_withdrawals_equal_the_model_under_any_interleaving(random):
    partitions, models = [[] for _ in range(PARTITIONS)], [Model() for _ in range(PARTITIONS)]
    written = []
    for number in range(random.randint(10, 60)):
        event = next_event(random, number, written)
        for p in partitions_for(event, PARTITIONS):
            models[p].apply(event, offset := len(partitions[p]))
            partitions[p].append(Record(offset, codec.encode(event)))
        if isinstance(event, Remembered | Retired):
            written.append((Source(event.scope, event.id, p, offset, event.kind), event))
    whole = folded(Batch(p, 0, len(records), records) for p, records in enumerate(partitions))
    pieces = folded(shuffled(partitions, random))
    gone = withdrawn(models, [len(records) for records in partitions])
    states = [
        (model, {at: gap for (q, at), gap in gone.items() if q == p})
        for p, model in enumerate(models)
    ]

    with whole.read() as one, pieces.read() as txn:
        assert list(comparison.data_rows(one)) == list(comparison.data_rows(txn))
        reading = {"now": lambda: NOW, "budget": Budget(10**6)}
        for scope in SCOPES[1:]:
            for as_of in (None, START):
                wanted = Filter(as_of=as_of)
                items = recall.Recent(scope, wanted, None).run(txn, **reading)
                expected = [r[:2] for m, dead in states for r in m.recall(scope, NOW, dead, as_of)]
                if scope == ANA:
                    passed_over = not_the_last_to_speak(states, as_of)
                    ids = {e.id for _, e in written if e.key and e.scope in passed_over}
                    expected = [each for each in expected if each[0] not in ids]
                assert sorted((item.id, item.content) for item in items) == sorted(expected)
                keyed = recall.Recent(scope, replace(wanted, keyed=True), None).run(txn, **reading)
                assert keyed == [item for item in items if item.key]
                assert recall.Count(scope, wanted).run(txn, **reading) == len(expected)
            runs = [run for m, dead in states for run in m.versions(scope, "home", NOW, dead)]
            runs = [said for run in runs if (said := [each for each in run if not each[1].is_gap])]
            assert [item.id for item in facts.Versions(scope, "home").run(txn, **reading)] == [
                run[0][0] for run in runs if run[0][1].content is not RETIRED
            ]
    whole.close()
    pieces.close()
