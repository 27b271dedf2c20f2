"""Making an index agree with the core projection, in short steps.

An index is fed from the core's rows, never from events, so a forgotten memory cannot enter it.
It looks again at the rows that the core's feed lists. If the feed does not reach back far enough,
it compares every row with the fingerprint that it has.

Long work is written as `Steps`: a generator that yields wherever others may have a turn. Its first
step is always brief enough for the event loop, and no transaction stays open across a yield.
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TypeAlias, TypeVar

from logmem_projections.fold import versions
from logmem_projections.fold.projector import Cursors, Projector, reached
from logmem_projections.pacing import paced
from logmem_projections.rows import keys
from logmem_projections.search.corpus import Corpus, Stream, fingerprint
from logmem_projections.search.index import FINGERPRINT, Index
from logmem_projections.storage.scans import Transaction, rows_under

_T = TypeVar("_T")
Steps: TypeAlias = Generator[None, None, _T]
_Row: TypeAlias = tuple[bytes, bytes | None]

_STEP_ROWS = 1024
_STEP_BYTES = 384 * 2**10
_BRIEF_ROWS = 16
_BRIEF_BYTES = 16 * 2**10
_BRIEF_MERGE_BYTES = 128 * 2**10
# Comparing one memory costs about as much as passing over this many changes.
_CHANGES_PER_MEMORY = 4
_BRIEF_CHANGES = 256


class _Emptied(Exception):
    """The core was emptied to be rebuilt, so rows that it had may have been missed."""


def catch_up(index: Index, corpus: Corpus, core: Projector) -> Steps[None]:
    """Take in all that the core holds now."""
    while True:
        with core.rows.read() as txn:
            cursors = core.cursors(txn)
        if cursors == index.cursors:
            break
        try:
            if not (yield from _follow_feed(index, corpus, core, cursors)):
                yield from _compare_all(index, corpus, core, cursors)
        except _Emptied:
            index.cursors = None
        else:
            index.cursors = cursors
            break
    if not index.is_linked:
        yield
        index.link_turns()


def rows_of(txn: Transaction, streams: Iterable[Stream]) -> Iterator[_Row]:
    for stream in streams:
        yield from (row for _, row in _rows_from(txn, stream, stream.prefix))


def _follow_feed(index: Index, corpus: Corpus, core: Projector, cursors: Cursors) -> Steps[bool]:
    if (seen := index.cursors) is None:
        return False
    behind = sum(cursors) - sum(seen)
    if behind > _BRIEF_CHANGES + _CHANGES_PER_MEMORY * len(index.numbers):
        return False
    if behind > _BRIEF_CHANGES:
        yield
    with core.rows.read() as txn:
        changed = corpus.changed(txn, seen, cursors)
    if changed is None:
        return False
    waiting = iter(sorted(changed))
    for turn in range(len(changed)):
        if turn or len(changed) > _BRIEF_ROWS:
            yield
        with core.rows.read() as txn:
            _check_not_emptied(core, txn, cursors)
            rows, more = _one_step((key, txn.get(key)) for key in waiting)
        if not turn and sum(len(row or b"") for _, row in rows) > _BRIEF_BYTES:
            yield
        yield from _take(index, corpus, rows)
        if not more:
            break
    return True


def _compare_all(index: Index, corpus: Corpus, core: Projector, cursors: Cursors) -> Steps[None]:
    """What changes meanwhile lies past `cursors`, so the next catch-up finds it in the feed."""
    yield
    unseen, is_new = set(index.numbers), not index.numbers
    with core.rows.read() as txn:
        _check_not_emptied(core, txn, cursors)
        left = [(stream, stream.prefix) for stream in reversed(corpus.streams(txn))]

    def resumed(txn: Transaction) -> Iterator[_Row]:
        while left:
            stream, start = left[-1]
            for place, row in _rows_from(txn, stream, start):
                left[-1] = stream, place + b"\x00"
                yield row
            left.pop()

    while left:
        with core.rows.read() as txn:
            _check_not_emptied(core, txn, cursors)
            rows, more = _one_step(resumed(txn))
        unseen.difference_update([key for key, _ in rows])
        yield from _take(index, corpus, rows)
        if more:
            yield
    if is_new and (newest := index.mergeable(fully=True)):
        yield
        index.merge(newest)
    # A stored copy's cursors are too old for the feed as well, so it is due to be stored again.
    index.unsaved_documents = max(index.unsaved_documents, len(index.numbers))
    gone = iter(unseen)
    while batch := list(islice(gone, _STEP_ROWS)):
        index.remove(batch)
        yield


def _take(index: Index, corpus: Corpus, rows: list[_Row]) -> Steps[None]:
    added, gone = [], []
    for key, row in paced(dict(rows).items(), 32):
        number = index.numbers.get(key)
        if number and row is not None and index.table[FINGERPRINT, number] == fingerprint(row):
            continue
        if row is not None and (document := corpus.document(key, row)):
            added.append(document)
        else:
            gone.append(key)
    index.remove(gone)
    if added:
        index.add(added)
        while newest := index.mergeable():
            if sum([segment.nbytes for segment in newest]) > _BRIEF_MERGE_BYTES:
                yield
            index.merge(newest)


def _rows_from(txn: Transaction, stream: Stream, start: bytes) -> Iterator[tuple[bytes, _Row]]:
    for place, value in rows_under(txn, stream.prefix, start):
        if stream.prefix.startswith(keys.VERSIONS):
            value = versions.unpack_assertion(value).memory
        yield place, ((value, txn.get(value)) if stream.indirect else (place, value))


def _one_step(rows: Iterator[_Row]) -> tuple[list[_Row], bool]:
    """As many rows as one step may take, and whether there may be more."""
    taken, room = [], _STEP_BYTES
    for row in rows:
        taken.append(row)
        room -= len(row[1] or b"")
        if room <= 0 or len(taken) == _STEP_ROWS:
            return taken, True
    return taken, False


def _check_not_emptied(core: Projector, txn: Transaction, cursors: Cursors) -> None:
    if not reached(core.cursors(txn), cursors):
        raise _Emptied
