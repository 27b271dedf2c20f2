"""Deriving a key's versions from its assertions.

A version is a run of neighbouring assertions, alive and with the same content. It shows as the
first of them, with the sources and the feedback of all. A retirement is a version that shows as
nothing, and so is a gap, unless it only repeats the version before it.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from operator import attrgetter

from msgspec import Struct

from logmem_projections.fold import gaps, memories, versions
from logmem_projections.fold.versions import RETIRED, Assertion
from logmem_projections.format.events import Scope
from logmem_projections.query.base import Now, Read
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Budget, Masked, Transaction, streams


class Version(Struct):
    assertions: list[Assertion]
    until: datetime | None

    def item(self, txn: Transaction) -> Item | None:
        if not self.assertions or self.assertions[0].digest == RETIRED:
            return None
        item, *repeats = [memories.item_at(txn, each.memory) for each in self.assertions]
        item.valid_until = self.until
        for repeat in repeats:
            item.sources += repeat.sources
            item.feedback += repeat.feedback
            item.expires = item.expires and repeat.expires and max(item.expires, repeat.expires)
        if repeats:
            item.sources = list(dict.fromkeys(item.sources))
        return item


class Timeline(Struct):
    """One key's assertions and gaps that are alive at `now`."""

    txn: Transaction
    prefix: bytes
    now: datetime
    budget: Budget
    # It passes over the repeats that change nothing of what a version shows.
    outline: bool = False

    @classmethod
    def of(cls, txn: Transaction, item: Item, now: datetime, budget: Budget) -> "Timeline":
        return cls(txn, versions.prefix_for(scope_of(item), str(item.key)), now, budget)

    def at(self, moment: datetime | None) -> Version | None:
        """The version that was valid then, or with None the current one."""
        end = self.prefix + (keys.time_key(moment) if moment else b"") + keys.PAST
        forgotten: bytes | None = None
        for place, entry in self._alive(end, backwards=True):
            # Other content ends what came before a gap, even if this host has yet to see it begin.
            if forgotten not in (None, entry.digest):
                return None
            # Only a scheduled one waits for this host's clock, so a skewed clock hides no write.
            if moment or not entry.scheduled or entry.at <= self.now:
                if entry.memory:
                    return self.around(place, entry)
                forgotten = entry.digest
        return None

    def last_said(self, moment: datetime | None) -> datetime | None:
        """The time of the assertion or gap that decides what was valid then."""
        end = self.prefix + (keys.time_key(moment) if moment else b"") + keys.PAST
        entries = (entry for _, entry in self._alive(end, backwards=True))
        return next((e.at for e in entries if moment or not e.scheduled or e.at <= self.now), None)

    def around(self, place: bytes, assertion: Assertion) -> Version:
        run, until = [assertion], None
        for _, earlier in self._alive(place, backwards=True):
            if earlier.digest != assertion.digest:
                break
            run.append(earlier)
        run.reverse()
        for _, later in self._alive(place + b"\x00"):
            if later.digest != assertion.digest:
                until = later.at
                break
            run.append(later)
        return _version(run, until)

    def all(self) -> list[Version]:
        alive = (each for _, each in self._alive(self.prefix))
        runs = [list(run) for _, run in groupby(alive, attrgetter("digest"))]
        ends = [*(run[0].at for run in runs[1:]), None]
        return list(map(_version, runs, ends))

    def ended_by(self, place: bytes) -> tuple[Assertion, Assertion] | None:
        """The live gap at `place` and the assertion that it ends, if it ends one."""
        entries = self._alive(place + b"\x00", backwards=True)
        at, gap = next(entries, (b"", None))
        if gap is None or gap.memory or at != place:
            return None
        between: set[bytes] = set()
        for _, earlier in entries:
            if earlier.memory:
                ends = earlier.digest != gap.digest and between <= {earlier.digest}
                return (gap, earlier) if ends else None
            if earlier.expires is None:  # A gap that expires leaves the ending to a later one.
                between.add(earlier.digest)
        return None

    def _alive(self, start: bytes, *, backwards: bool = False) -> gaps.Entries:
        # The outline is right only once every clear is swept.
        outline = self.outline and not isinstance(self.txn, Masked)
        found = gaps.entries(self.txn, self.prefix, start, backwards=backwards, outline=outline)
        for place, entry in found:
            self.budget.spend(1)
            if entry.expires is None or entry.expires > self.now:
                yield place, entry


def _version(run: list[Assertion], until: datetime | None) -> Version:
    return Version([each for each in run if each.memory], until)


class Current:
    """For one read, each key's valid version, worked out once however many assertions it has.

    A key belongs to its exact scope. But a read that is `across` a user's conversations is about
    the user, so of her own scope and those conversations, the last to assert the key decides.
    """

    def __init__(
        self,
        txn: Transaction,
        now: datetime,
        budget: Budget,
        as_of: datetime | None = None,
        known: dict[bytes, Item | None] | None = None,
        *,
        across: bool = False,
    ) -> None:
        self._txn, self._now, self._budget, self._as_of = txn, now, budget, as_of
        self._known = {} if known is None else known
        self._across = across

    def of(self, item: Item) -> Item | None:
        if not (self._across and item.user):
            return self.under(versions.prefix_for(scope_of(item), str(item.key)))
        if (by_key := memories.by_key_prefix(item)) not in self._known:
            self._known[by_key] = self.under(self._deciding(item))
        return self._known[by_key]

    def under(self, prefix: bytes) -> Item | None:
        if prefix not in self._known:
            timeline = Timeline(self._txn, prefix, self._now, self._budget, outline=True)
            version = timeline.at(self._as_of)
            self._known[prefix] = version.item(self._txn) if version else None
        return self._known[prefix]

    def throughout(self, scope: Scope) -> Iterator[Item]:
        """Costs a seek for each key in the scope."""
        names = keys.tokens(scope)
        pattern = (*names.wanted(), None)
        for prefix in streams(self._txn.cursor(), keys.VERSIONS + names.namespace, pattern):
            if (item := self.under(prefix)) and self.of(item) is item:
                yield item

    def _deciding(self, item: Item) -> bytes:
        """The prefix of the timeline that has the user's latest word on the item's key."""
        own, *others = prefixes = timelines_for_user(self._txn, item)
        said = [
            (at, prefix)
            for prefix in (prefixes if others else ())
            if (at := Timeline(self._txn, prefix, self._now, self._budget).last_said(self._as_of))
        ]
        return max(said)[1] if said else own


def timelines_for_user(txn: Transaction, item: Item) -> list[bytes]:
    """The prefixes of the item's key: in its user's own scope, and then in her conversations."""
    names, key = keys.tokens(scope_of(item)), keys.token(item.key)
    start = keys.VERSIONS + names.namespace + names.user + names.agent
    by_key = memories.by_key_prefix(item)
    conversations = [each[len(by_key) :] for each in streams(txn.cursor(), by_key, (None,))]
    return [start + conversation + key for conversation in (keys.ABSENT, *conversations)]


def version_of(
    txn: Transaction, item: Item, now: datetime, budget: Budget, *, outline: bool = False
) -> Version:
    """The version that a live keyed memory is an assertion of. See `Timeline` for `outline`."""
    place, timeline = versions.place_of(item), Timeline.of(txn, item, now, budget)
    timeline.outline = outline
    return timeline.around(place, versions.assertion_at(txn, place))


def is_retirement(txn: Transaction, item: Item) -> bool:
    return bool(item.key) and versions.assertion_at(txn, versions.place_of(item)).digest == RETIRED


def as_got(txn: Transaction, item: Item, now: Now, budget: Budget) -> Item | None:
    """A stored memory as `get` gives it: current or not, but not dead, and not a retirement."""
    if item.expires is not None and not memories.is_alive(item, now()):
        return None
    if item.key is None:
        return item
    shown = version_of(txn, item, now(), budget, outline=True).item(txn)
    if shown is None or shown.offset == item.offset:
        return shown
    item.valid_until = shown.valid_until
    return item


class Versions(Read[list[Item]]):
    key: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Item]:
        prefix = versions.prefix_for(self.scope, self.key)
        timeline = Timeline(txn, prefix, now(), budget, outline=True)
        return [item for version in timeline.all() if (item := version.item(txn))]


class VersionAt(Read[Item | None]):
    key: str
    moment: datetime | None

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Item | None:
        prefix = versions.prefix_for(self.scope, self.key)
        return Current(txn, now(), budget, self.moment).under(prefix)
