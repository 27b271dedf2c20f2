"""Each version of the rows has a folder of its own, and a new one starts from a copy of the last.

So an upgrade needs neither the whole log nor a broker. The rows of older versions decode as
today's do, but may lack their last fields. The copy packs them again, as a fold would, adds the
rows that those versions did not keep, and leaves out those that no read needs now.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from itertools import islice

from logmem_projections.fold import activity, index_feed, memories, unerased, usage, versions
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector, reached
from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.rows.types import (
    pack,
    pack_item,
    scope_of,
    unpack_feedback,
    unpack_item,
    unpack_named,
)
from logmem_projections.storage.database import Database, discard
from logmem_projections.storage.scans import Transaction, rows_under

# For each version, the older ones that it can start from, the newest first.
COPIED_VERSIONS = {4: (3, 2, 1)}
# Only the old version's own writers were waiting for the results, and usage is counted again.
_LEFT_OUT = (keys.RESULTS, keys.RESULT_BYTES, keys.USAGE)
_SIGNS_OF_FORGETTING = (keys.TOMBSTONES, keys.CLEARS, keys.REVISIONS, keys.INTERVALS)
_PACKED_AGAIN: dict[bytes, Callable[[bytes], bytes]] = {
    keys.MEMORIES: lambda row: pack_item(unpack_item(row)),
    keys.IDS: lambda row: row and memories.id_row(row),
    keys.FEEDBACK: lambda row: pack(unpack_feedback(row)),
    keys.VERSIONS: lambda row: pack(versions.unpack_assertion(row)),
}


def versioned(name: str, version: int | None = None) -> str:
    """The folder for `name`'s rows. No user's projection can have a dot in its name."""
    version = version or CoreFold.version
    return name if version == 1 else f"{name}.{version}"


def start_from(
    old: Database, new: Database, target: Projector, now: datetime, timeout: float
) -> None:
    """Fill `new` from `old`, which follows the same log, if that is further on."""
    with old.read() as txn:
        cursors = target.cursors(txn)
        if not any(cursors):
            return

        def rows() -> Iterator[tuple[bytes, bytes]]:
            for key, row in index_feed.blanked(txn.cursor().iternext()):
                if pack_again := _PACKED_AGAIN.get(key[:1]):
                    yield key, pack_again(row)
                elif key.startswith(keys.BY_AGENT) and _is_listed_by_activity(row):
                    namespace, _, *rest = keys.split_tokens(row[: -keys.OFFSET.size])
                    place = key[-keys.TIMED_POSITION.size :]
                    yield activity.key_for(b"".join([keys.BY_USER, namespace, *rest, place])), b""
                elif key[:1] not in _LEFT_OUT:
                    yield key, row
            for _, row in rows_under(txn, keys.VERSIONS):
                assertion = versions.unpack_assertion(row)
                item = memories.item_at(txn, assertion.memory)
                yield from ((key, assertion.memory) for key in memories.by_key_rows(item))
                if assertion.digest != versions.RETIRED:
                    yield memories.age_key(item), assertion.memory
            yield target.source_row()

        def note_unerased(rows: Transaction) -> None:
            for partition, cursor in enumerate(cursors):
                unerased.note(rows, partition, max(cursor - 1, 0), now)

        draft = new.draft("migration")
        try:
            draft.fill(rows())
            for users in _usage_in(txn):
                draft.write(partial(_add_usage, users))
            places = (place for place, _ in rows_under(txn, keys.VERSIONS))
            while some := list(islice(places, 10_000)):
                draft.write(partial(memories.relist, some))
            # The old rows cannot tell whether or when their dead records were purged.
            if any(next(rows_under(txn, table), None) for table in _SIGNS_OF_FORGETTING):
                draft.write(note_unerased)
            draft.sync()
            with new.write_lock.held(timeout):
                if reached(cursors, target.read_cursors()):
                    new.promote(draft)
        finally:
            if not draft.is_closed:  # Promoting closes it.
                discard(draft)


def _is_listed_by_activity(memory: bytes) -> bool:
    _, _, user, agent, _ = keys.split_tokens(memory[: -keys.OFFSET.size])
    return user != keys.ABSENT and agent == keys.ABSENT


def _usage_in(txn: Transaction) -> Iterator[list[tuple[Scope, int, int]]]:
    def each_row() -> Iterator[tuple[Scope, int, int]]:
        for key, row in rows_under(txn, keys.MEMORIES):
            item = unpack_item(row)
            given = (unpack_feedback(each) for _, each in rows_under(txn, keys.FEEDBACK + key))
            size = len(pack_item(item)) - usage.width_of(item.offset)
            size += sum(len(pack(each)) - usage.width_of(each.offset) for each in given)
            yield scope_of(item), 1, size + len(txn.get(keys.VECTORS + key, b""))
        for _, row in rows_under(txn, keys.NAMED):
            yield unpack_named(row).scope, 0, usage.size_of_named(row)

    rows = each_row()
    return iter(lambda: list(islice(rows, 10_000)), [])


def _add_usage(rows: list[tuple[Scope, int, int]], txn: Transaction) -> None:
    for row in rows:
        usage.add(txn, *row)
