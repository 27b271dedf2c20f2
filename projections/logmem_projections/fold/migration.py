"""Each version of the rows has a folder of its own, since a running process checks no version.

Version 1's rows are valid in version 2, which only adds tables and fields. So a new
folder starts from a copy of the old one, and needs neither the whole log nor a broker.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from logmem_projections.fold import feedback, index_feed, usage
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector, reached
from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.rows.types import scope_of, unpack_item, unpack_named
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.scans import Transaction, rows_under

COPIED_VERSIONS = {2: 1}
# These have another form now, and only the old version's own writers were waiting for them.
_ANSWERS = (keys.RESULTS, keys.RESULT_BYTES)


def versioned(name: str, version: int | None = None) -> str:
    """The folder for `name`'s rows. No user's projection can have a dot in its name."""
    version = version or CoreFold.version
    return name if version == 1 else f"{name}.{version}"


def start_from(old: Database, new: Database, target: Projector, timeout: float) -> None:
    """Fill `new` from `old`, which follows the same log, if that is further on."""
    with old.read() as txn:
        cursors = target.cursors(txn)
        if not any(cursors):
            return

        def rows() -> Iterator[tuple[bytes, bytes]]:
            stored = index_feed.blanked(txn.cursor().iternext())
            yield from (row for row in stored if row[0][:1] not in _ANSWERS)
            yield target.source_row()

        draft = new.draft("migration")
        try:
            draft.fill(rows())
            for users in _usage_in(txn):
                draft.write(partial(_add_usage, users))
            draft.sync()
            with new.write_lock.held(timeout):
                if reached(cursors, target.read_cursors()):
                    new.promote(draft)
        finally:
            if not draft.is_closed:  # Promoting closes it.
                discard(draft)


def _usage_in(txn: Transaction) -> Iterator[list[tuple[Scope, int, int]]]:
    """Version 1 kept no count of what each user has."""

    def each_row() -> Iterator[tuple[Scope, int, int]]:
        for key, row in rows_under(txn, keys.MEMORIES):
            item = unpack_item(row)
            extras = len(txn.get(keys.VECTORS + key, b"")) + feedback.size_on(txn, key)
            yield scope_of(item), 1, len(row) - usage.width_of(item.offset) + extras
        for _, row in rows_under(txn, keys.NAMED):
            yield unpack_named(row).scope, 0, usage.size_of_named(row)

    rows = each_row()
    return iter(lambda: list(islice(rows, 10_000)), [])


def _add_usage(rows: list[tuple[Scope, int, int]], txn: Transaction) -> None:
    for row in rows:
        usage.add(txn, *row)
