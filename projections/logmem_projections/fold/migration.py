"""Each version of the rows has a folder of its own, since a running process checks no version.

Version 1's rows are valid in version 2, which only adds tables and fields for format 2. So a new
folder starts from a copy of the old one, and needs neither the whole log nor a broker.
"""

from collections.abc import Iterator

from logmem_projections.fold import index_feed
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector, reached
from logmem_projections.storage.database import Database, discard

COPIED_VERSIONS = {2: 1}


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
            yield from index_feed.blanked(txn.cursor().iternext())
            yield target.source_row()

        draft = new.draft("migration")
        try:
            draft.fill(rows())
            draft.sync()
            with new.write_lock.held(timeout):
                if reached(cursors, target.read_cursors()):
                    new.promote(draft)
        finally:
            if not draft.is_closed:  # Promoting closes it.
                discard(draft)
