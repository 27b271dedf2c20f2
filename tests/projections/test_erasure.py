"""A replica may meet any subset of the records that a purge removes, and must end the same."""

from itertools import combinations

import pytest
from msgspec.structs import replace

from logmem_projections.fold import erasure
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Created,
    Edited,
    Horizon,
    Purging,
    Record,
    Remembered,
    Restated,
    Revised,
    Scope,
    Set,
    Unset,
)
from logmem_projections.query import comparison
from logmem_projections.storage.generation import Generation
from tests.projections.test_fold import START

ANA = Scope("n", "ana")
PURGING = Purging(1, START)
FIRST, SECOND = (Set(1, START, ANA, "k", n, intent=f"set {n}") for n in (1, 2))
ADD = Edited(1, START, ANA, "k", "increment", [], 1, intent="add")
UNSET = Unset(2, START, ANA, "k", intent="unset")

# Each has the log, how much of it the purge judged, and the offsets that it may remove.
HISTORIES = {
    "a first attempt that lands after its own late retry": (
        [PURGING, replace(ADD, retry_since=0), ADD, PURGING],
        4,
        [1],
    ),
    "a retry that lands between a purge and its restatement": (
        [
            *(FIRST, SECOND, Unset(1, START, ANA, "k", 2, intent="unset"), PURGING),
            *(replace(SECOND, retry_since=0), Restated(1, START, ANA, "k", 4, intent="r"), ADD),
        ],
        4,
        [0, 1],
    ),
    "the same, at a later purge that has not yet restated the key": (
        [
            *(FIRST, SECOND, Unset(1, START, ANA, "k", 2, intent="unset"), PURGING),
            *(replace(SECOND, retry_since=0), Restated(1, START, ANA, "k", 4, intent="r"), ADD),
            PURGING,
        ],
        8,
        [],
    ),
    "a repeat that lands in the key's next life": (
        [
            *(ADD, Unset(1, START, ANA, "k", intent="unset"), FIRST, ADD, PURGING),
            Restated(1, START, ANA, "k", 5, 3, 2, 1, intent="r"),
        ],
        5,
        [0, 3],
    ),
    "a trim that only another purge's void restatement made void": (
        [
            *(FIRST, SECOND, Restated(1, START, ANA, "k", 1, 1, 0, 1, intent="void")),
            *(Restated(1, START, ANA, "k", 2, 2, 2, 2, intent="trim"), PURGING),
        ],
        5,
        [],
    ),
    "the same, once the key is restated": (
        [
            *(FIRST, SECOND, Restated(1, START, ANA, "k", 1, 1, 0, 1, intent="void")),
            *(Restated(1, START, ANA, "k", 2, 2, 2, 2, intent="trim"), PURGING),
            Restated(1, START, ANA, "k", 5, 2, 0, 2, intent="r"),
        ],
        5,
        [2, 3],
    ),
    "a lapsed unset whose repeat landed in the key's next life": (
        [UNSET, FIRST, replace(UNSET, retry_since=0), PURGING, PURGING, Horizon(2, START, 3, 2)],
        6,
        [2],
    ),
    "a write that lands after the purge's mark, and is retried later": (
        [PURGING, ADD, Unset(1, START, ANA, "k", intent="unset"), replace(ADD, retry_since=1)],
        3,
        [],
    ),
    "an id repeated with another kind": (
        [
            *(Remembered(1, START, ANA, "id", kind=kind) for kind in "ab"),
            *(Cleared(1, START, ANA, "a", intent="clear"), PURGING),
        ],
        4,
        [1],
    ),
    "the same, of a memory that had been revised": (
        [
            Remembered(1, START, ANA, "id", kind="a"),
            *(Revised(2, START, ANA, "id", 0, n, f"revision {n}", START, kind="a") for n in (1, 2)),
            Remembered(1, START, ANA, "id", kind="b"),
            *(Cleared(1, START, ANA, "a", intent="clear"), PURGING),
        ],
        6,
        [0, 1, 3],
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_any_part_of_a_purge_folds_to_the_same_rows(tmp_path, name):
    events, judged, expected = HISTORIES[name]
    records = [Record(offset, codec.encode(event)) for offset, event in enumerate(events)]

    def folded(fold, without=()):
        rows = Generation.scratch(tmp_path)
        kept = [record for record in records if record.offset not in without]
        projection = Projector(rows, fold, Created(1, START, "log", 1), "test")
        projection.note_beginning((len(records),), 0)
        projection.apply([Batch(0, 0, len(records), kept)], 0)
        return rows

    plan = erasure.Plan(Generation.scratch(tmp_path), Created(1, START, "log", 1), "test")
    plan.projector.apply([Batch(0, 0, len(records), records)], 0)
    plan.mark_dead(Batch(0, 0, judged, records[:judged]))
    restated = [event for event in events[judged:] if isinstance(event, Restated)]
    plan.note_anchors([erasure.Restatement(0, event, b"") for event in restated])
    assert [record.offset for _, record, safe, _ in plan.dead_records(False) if safe] == expected
    with folded(CoreFold()).read() as whole:
        for size in range(1, len(expected) + 1):
            for gone in combinations(expected, size):
                with folded(CoreFold(), gone).read() as part:
                    assert list(comparison.differences(part, whole)) == []
