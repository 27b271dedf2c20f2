"""Keeping a forget in one conversation from making another conversation's version the user's.

A key's leading gaps are dropped, since in their own scope they hide nothing. But across a user's
conversations the latest word decides, and those lie in other partitions, which a fold cannot see.
So the writer adds a retirement, in the user's own scope, wherever such a gap was needed.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import NamedTuple

from msgspec.structs import replace

from logmem_projections.fold import gaps, memories, versions
from logmem_projections.fold.versions import RETIRED, Assertion
from logmem_projections.format.events import Cleared, Event, Forgotten, Retired
from logmem_projections.query.base import Now, Query
from logmem_projections.query.facts import timelines_for_user
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Budget, Transaction

_TICK = timedelta(microseconds=1)


class _Word(NamedTuple):
    """These sort as `Current` ranks a user's timelines."""

    at: datetime
    timeline: bytes
    place: bytes
    entry: Assertion


def may_uncover(event: Event) -> bool:
    if type(event) is Cleared:
        return event.gap and bool(event.kind or event.scope.conversation)
    return type(event) is Forgotten and event.gap and event.scope.user is not None


class Covers(Query[list[Event]]):
    """The retirements to log with `events`."""

    hides_idle = False
    events: list[Event]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Event]:
        going = facts_ended_by(txn, self.events, budget)
        facts = {memories.by_key_prefix(item): item for item in going.values() if item.user}
        return [
            _retirement(item, self.events[0].time, at, expires)
            for item in facts.values()
            for at, expires in _needed(txn, timelines_for_user(txn, item), going, now(), budget)
        ]


def facts_ended_by(txn: Transaction, events: list[Event], budget: Budget) -> dict[bytes, Item]:
    """By their MEMORIES keys, the keyed memories that these tombstones and clears end."""
    ended: list[Item | None] = []
    for event in events:
        if isinstance(event, Forgotten):
            ended.append(memories.by_exact_id(txn, event.scope, event.id)[1])
        elif isinstance(event, Cleared):
            rows = budget.limit(memories.assertions_in(txn, event.scope))
            items = (memories.item_at(txn, key) for _, key in rows)
            ended += (item for item in items if event.kind in (None, item.kind))
    return {memories.key_of(item): item for item in ended if item and item.key}


def _needed(
    txn: Transaction,
    timelines: list[bytes],
    going: dict[bytes, Item],
    now: datetime,
    budget: Budget,
) -> Iterator[tuple[datetime, datetime | None]]:
    """The time and expiry of each gap that will be dropped, and that hides another's version."""
    words: list[tuple[_Word, bool]] = []
    for prefix in timelines if len(timelines) > 1 else ():
        stays = False
        for place, entry in budget.limit(gaps.entries(txn, prefix, prefix)):
            if entry.expires is None or entry.expires > now:
                stays |= bool(entry.memory) and entry.memory not in going
                words.append((_Word(entry.at, prefix, place, entry), stays))
    standing: _Word | None = None
    for word, stays in sorted(words):
        if stays:
            standing = word
        elif standing and standing.entry.digest not in (RETIRED, word.entry.digest):
            yield max(word.at, standing.at + _TICK), word.entry.expires
            standing = standing if word.entry.expires else None


def _retirement(item: Item, time: datetime, at: datetime, expires: datetime | None) -> Retired:
    """Its id comes from what it says, so that two writers who both add it add only one."""
    scope = replace(scope_of(item), conversation=None)
    name = blake2b(repr((item.key, versions.place_of(item), at)).encode(), digest_size=16)
    return Retired(
        2, time, scope, f"gap-{name.hexdigest()}", str(item.key), None, at, expires=expires
    )
