"""Fuzzing: whatever bytes a record holds, it is folded or set aside, and nothing else happens."""

import json
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from hypothesis import given, settings
from hypothesis import strategies as st

from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.fold import effects
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector, events_in
from logmem_projections.format import codec
from logmem_projections.format.events import Batch, Created, Record, Remembered, Scope, Scoped
from logmem_projections.format.routing import key_partition, memory_partition
from logmem_projections.format.values import check_json
from logmem_projections.storage.generation import Generation
from tests.projections.test_fold import START

SAMPLES = [
    json.loads(line)["event"]
    for line in (Path(__file__).parents[1] / "format-1/events.jsonl").read_text().splitlines()
]
AWKWARD = [
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9999-12-31T23:59:59Z"),
    *(
        "",
        "é" * 1024,
        "🙂" * 64,
        "\ud800",
        2**63 - 1,
        2**63,
        -1,
        10**650,
        1e308,
        [1e308],
        [-1, "a"],
    ),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(AWKWARD),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@st.composite
def records(draw):
    event = dict(draw(st.sampled_from(SAMPLES)))
    for name in draw(st.lists(st.sampled_from([*event, "at", "expires"]), max_size=2)):
        event[name] = draw(st.sampled_from(AWKWARD) | values)
    raw = json.dumps(event).encode()
    if draw(st.integers(0, 4)) == 0:
        cut = draw(st.integers(0, len(raw)))
        raw = raw[:cut] + draw(st.binary(max_size=4)) + raw[cut + draw(st.integers(0, 4)) :]
    return raw


def test_any_record_is_folded_or_set_aside(tmp_path, sized):
    @settings(max_examples=sized(150, 5000))
    @given(st.lists(records(), min_size=5, max_size=20))
    def fold(raws):
        rows = Generation.scratch(tmp_path)
        projection = Projector(rows, CoreFold(), Created(1, START, "log", 1), "test")
        batch = Batch(0, 0, len(raws), [Record(*numbered) for numbered in enumerate(raws)])
        try:
            assert projection.apply([batch], 0) == (len(raws),)
            for record, event in events_in(batch, 1):
                if isinstance(event, Scoped):
                    assert effects.describe(event, 0, record.offset).offset == record.offset
        except LogMismatch as newer:
            assert "upgrade" in str(newer)
        finally:
            rows.close()

    fold()


@given(values)
def test_a_value_is_refused_or_comes_back_equal(value):
    with suppress(InvalidInput):
        check_json(value, "value")
        event = Remembered(1, START, Scope("n"), "id", value)
        assert repr(codec.decode(codec.encode(event)).content) == repr(value)


def test_routing_never_changes():
    assert memory_partition(Scope("default", "ana"), 1024) == crc32(b"7:default3:ana0:0:") % 1024
    in_conversation = crc32("7:default6:会议".encode()) % 1000
    assert memory_partition(Scope("default", "ana", "bot", "会议"), 1000) == in_conversation
    assert key_partition(Scope("n", None, "a"), "k", 999) == crc32(b"1:n0:1:a0:1:k") % 999
