"""Making up, on a log of format 2, for what its events cannot say."""

from datetime import datetime
from hashlib import blake2b
from itertools import islice

from logmem_projections.fold import gaps, memories, sources, versions
from logmem_projections.format.events import (
    Cleared,
    Event,
    Forgotten,
    Retired,
    Revised,
    Source,
)
from logmem_projections.format.routing import memory_partition
from logmem_projections.query.base import Now, Query
from logmem_projections.query.facts import Timeline
from logmem_projections.query.uncovering import facts_ended_by
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Budget, Transaction, rows_under


class StandIns(Query[list[Event]]):
    """A retirement for each gap that `events` would leave, and tombstones for what they outdate.

    Their ids come from the memories and the events' time, so a repeat of the write adds nothing.
    """

    events: list[Event]
    partitions: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Event]:
        added: list[Event] = []
        ended: list[Item | None] = []
        time = self.events[0].time
        for event in self.events:
            if isinstance(event, Revised) and event.withdraws:
                home = memory_partition(event.scope, self.partitions)
                revised = Source(event.scope, event.id, home, event.target, event.kind)
                for each in islice(budget.limit(sources.descendants_of(txn, revised)), 1, None):
                    if item := sources.stored(txn, each):
                        ended.append(item)
                        added.append(_tombstone(item, time))
        facts = {memories.key_of(item): item for item in ended if item and item.key}
        leave_gaps = [e for e in self.events if isinstance(e, Forgotten | Cleared) and e.gap]
        # A clear of every kind takes whole timelines, so it needs no retirement in them.
        some = [e for e in leave_gaps if isinstance(e, Forgotten) or e.kind]
        facts |= facts_ended_by(txn, [*some], budget)
        for prefix in {versions.prefix_of(versions.place_of(item)) for item in facts.values()}:
            timeline = Timeline(txn, prefix, now(), budget)
            rows = budget.limit(rows_under(txn, prefix))
            for place, gap in gaps.covering(rows, lambda each: each.memory in facts):
                if _would_revive(timeline, place, gap, facts):
                    item = facts[gap.memory]
                    name, key = _name_for(item, "gap", time), str(item.key)
                    added.append(Retired(2, time, scope_of(item), name, key, None, item.at))
        return added


def _would_revive(
    timeline: Timeline, place: bytes, ended: versions.Assertion, going: dict[bytes, Item]
) -> bool:
    if not memories.is_alive(going[ended.memory], timeline.now):
        return False
    run = timeline.around(place, ended)
    others = [each.at for each in run.assertions if each.memory not in going]
    # A retirement is logged last, so it would also end whatever else has the same time.
    return all(at > ended.at for at in others) and run.until != ended.at


def _tombstone(item: Item, time: datetime) -> Forgotten:
    intent = _name_for(item, "withdrawn", time)
    return Forgotten(
        2, time, scope_of(item), item.id, item.kind, item.offset, "withdrawn", intent=intent
    )


def _name_for(item: Item, purpose: str, time: datetime) -> str:
    named = repr((scope_of(item), item.id, time)).encode()
    return f"{purpose}-{blake2b(named, digest_size=16).hexdigest()}"
