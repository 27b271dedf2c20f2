"""The log as a past store may show it: without what is gone, and with what was revised."""

from datetime import datetime
from operator import attrgetter

from logmem_projections.fold import effects, gaps, memories, named, projector, sources, versions
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Event,
    Gap,
    Purging,
    Record,
    Remembered,
    Restated,
    Revised,
    Source,
)
from logmem_projections.format.routing import memory_partition
from logmem_projections.format.subjects import format_needed
from logmem_projections.format.values import json_and_binary
from logmem_projections.query.base import Now, Query
from logmem_projections.query.recall import due
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, POSITION
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Budget, Transaction, rows_under


def _begins_a_history(txn: Transaction, event: Event) -> bool:
    """Whether it restates a key whose earlier changes were trimmed."""
    if not isinstance(event, Restated) or event.born != event.as_of:
        return False
    row = named.row_for(txn, event.scope, event.key)[1]
    return row is not None and row.born == event.born


def revised_from(
    item: Item, cited: list[Source], before: list[Source], time: datetime, revision_id: str
) -> Revised:
    """The event that would make `item` as it stands."""
    content, binary = json_and_binary(item.content)
    event = Revised(
        2, time, scope_of(item), item.id, item.offset, item.revision, revision_id, item.at,
        content, binary, item.kind, item.metadata or None, item.expires,
        key=item.key, sources=cited, before=before or None,
    )  # fmt: skip
    event.v = format_needed(event)
    return event


class WithRevisions(Query[Batch]):
    """A batch in which each revised memory stands, as it now is, where it was first written."""

    batch: Batch
    partitions: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Batch:
        batch, first = self.batch, memories.revision_key(self.batch.partition, self.batch.start)
        records = {record.offset: record for record in batch.records}
        for key, row in budget.limit(rows_under(txn, first[: -OFFSET.size], first)):
            if (offset := POSITION.unpack(key[-POSITION.size :])[1]) >= batch.end:
                break
            revision = memories.unpack_revision(row)
            item = memories.item_at(txn, revision.memory)
            original = codec.decode(records[offset].value) if offset in records else None
            time = original.time if isinstance(original, Remembered) else item.at
            cited = sources.sources_at(txn, revision.memory)
            before = memories.before_at(txn, revision.memory)
            event = revised_from(item, cited, before, time, revision.id)
            event.vector = memories.vector_at(txn, revision.memory)
            records[offset] = Record(offset, codec.encode_json(event))
        return batch._replace(records=sorted(records.values(), key=attrgetter("offset")))


class StillShown(WithRevisions):
    """And without the events that had no effect. Those whose content is gone have no value."""

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Batch:
        budget.spend(4 * len(self.batch.records))
        batch, partition, moment = super().run(txn, now, budget), self.batch.partition, now()
        cursor = (projector.stored_cursors(txn) or (0,) * self.partitions)[partition]
        shown = []
        for record, event in projector.events_in(batch, self.partitions):
            if isinstance(event, Revised):
                if event.target == record.offset:
                    alive = event.expires is None or event.expires > moment
                    shown.append(record if alive else Record(record.offset, b""))
            elif isinstance(event, Purging) or _begins_a_history(txn, event):
                shown.append(record)
            elif not effects.had_no_effect(txn, event, partition, record.offset, cursor):
                gone = effects.is_forgotten(txn, event, partition, record.offset, moment)
                shown.append(Record(record.offset, b"") if gone else record)
        return batch._replace(records=shown)


class GapsBefore(Query[list[tuple[int, Gap]]]):
    """Each with its partition, the gaps of the assertions that were written before the `cuts`."""

    cuts: projector.Cursors

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[tuple[int, Gap]]:
        rows = budget.limit(rows_under(txn, keys.GAPS))
        prefixes = {versions.prefix_of(keys.VERSIONS + key[1:]) for key, _ in rows}
        for key in budget.limit(due(txn, versions.GAPPED)):
            if key.startswith(keys.MEMORIES) and (item := memories.item_at(txn, key)).key:
                prefixes.add(versions.prefix_for(scope_of(item), item.key))
        return [
            (home, gap)
            for prefix in sorted(prefixes)
            for gap in gaps.events_for(txn, prefix, now(), withdrawn_too=True)
            if gap.target < self.cuts[home := memory_partition(gap.scope, len(self.cuts))]
        ]
