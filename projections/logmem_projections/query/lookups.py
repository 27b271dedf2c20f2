"""Finding particular memories, and what a write about them has to know first."""

from collections.abc import Iterator
from datetime import datetime

from msgspec.structs import replace

from logmem_projections.errors import InvalidInput, NotFound, ScopeError
from logmem_projections.fold import feedback, memories, projector, sources
from logmem_projections.fold.versions import unpack_assertion
from logmem_projections.format.events import Scope, Source
from logmem_projections.format.results import Result
from logmem_projections.format.routing import memory_partition
from logmem_projections.query.base import Now, Read
from logmem_projections.query.facts import as_got, is_retirement, version_of
from logmem_projections.query.filters import Filter
from logmem_projections.query.recall import Resume, walk
from logmem_projections.rows import keys
from logmem_projections.rows.types import Item, scope_of
from logmem_projections.storage.scans import Budget, Transaction, rows_matching, streams

# A memory is named by its id, or exactly by a reference to where it was written.
Target = str | Source


class Feedback(Result):
    """`giver` is None where nobody was named."""

    id: str
    weight: float
    note: str | None
    giver: str | None
    at: datetime


class Get(Read[Item | None]):
    target: Target

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Item | None:
        return find(txn, self.scope, self.target, now, budget)


class GetExact(Read[dict[str, Item | None]]):
    """Those of `ids` that this exact scope has used, each with its memory, or None if gone."""

    ids: list[str]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> dict[str, Item | None]:
        budget.spend(len(self.ids))
        found: dict[str, Item | None] = {}
        for name in self.ids:
            if (key := memories.key_by_id(txn, keys.tokens(self.scope).id_key(name))) is not None:
                item = memories.item_at(txn, key) if key else None
                found[name] = item if item and memories.is_alive(item, now()) else None
        return found


class Assertions(Read[list[tuple[Item, list[Source], list[Source]]]]):
    """A memory and, if it has a key, the rest of its version.

    Each is as stored, with its sources and its `before`.
    """

    target: Target

    def run(
        self, txn: Transaction, now: Now, budget: Budget
    ) -> list[tuple[Item, list[Source], list[Source]]]:
        return [
            (memories.item_at(txn, key), sources.sources_at(txn, key), memories.before_at(txn, key))
            for key in _keys_of(txn, find(txn, self.scope, self.target, now, budget), now, budget)
        ]


class ToForget(Read[tuple[list[Source], list[Source]]]):
    """The memories that forgetting ends, and those gone already that something still cites."""

    targets: list[Target]
    retirements_too: bool = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Source], list[Source]]:
        alive: list[Source] = []
        cited: list[Source] = []
        for target in self.targets:
            item = find(txn, self.scope, target, now, budget)
            ended = [memories.item_at(txn, key) for key in _keys_of(txn, item, now, budget)]
            if item is None and self.retirements_too:
                # A live memory that `find` passes over is a retirement.
                held = _stored(txn, self.scope, target, budget)
                ended = [each for each in held if memories.is_alive(each, now())]
                if len(ended) > 1:
                    raise ambiguous(ended[0].id)
            alive += map(sources.reference_to, ended)
            name = target if isinstance(target, str) else target.id
            for source in sources.cited_as(txn, self.scope, name):
                if source not in alive and target in (name, source):
                    cited.append(source)
        return alive, cited


class WholeFact(Read[tuple[list[Source], list[Source], list[Item]]]):
    """What forgetting a key in this scope and below ends.

    That is every assertion of it, and `with_sources` the memories with no key that they cite. The
    items show those that are alive, and what will be withdrawn with the assertions.
    """

    key: str
    with_sources: bool

    def run(
        self, txn: Transaction, now: Now, budget: Budget
    ) -> tuple[list[Source], list[Source], list[Item]]:
        names = keys.tokens(self.scope)
        pattern = (*names.wanted(), keys.token(self.key))
        rows = budget.limit(rows_matching(txn, keys.VERSIONS + names.namespace, pattern))
        said = [memories.item_at(txn, unpack_assertion(row).memory) for _, row in rows]
        own, cited = [*map(sources.reference_to, said)], dict[Source, Item]()
        for item in said if self.with_sources else ():
            for source in sources.sources_at(txn, memories.key_of(item)):
                if (held := sources.stored(txn, source)) and held.key is None:
                    cited[sources.reference_to(held)] = held
        going = dict.fromkeys([*own, *cited])
        for each in own:
            going |= dict.fromkeys(budget.limit(sources.descendants_of(txn, each)))
        stored = filter(None, (sources.stored(txn, each) for each in going))
        items = [i for i in stored if memories.is_alive(i, now()) and not is_retirement(txn, i)]
        return own, [*cited], items


class Matching(Read[tuple[list[Source], Resume | None]]):
    """A page of the stored memories that a filter admits, superseded ones too."""

    filter: Filter
    after: Resume
    most: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> tuple[list[Source], Resume | None]:
        (items, resume), moment = walk(txn, self.scope, self.after, self.most), now()
        found = [
            sources.reference_to(item)
            for item in items
            if memories.is_alive(item, moment)
            and self.filter.admits(item)
            and not is_retirement(txn, item)
        ]
        return found, resume


class Relinked(Read[list[Source | None]]):
    """This log's references for another log's sources. None for one that was forgotten here."""

    foreign: list[Source]

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Source | None]:
        budget.spend(len(self.foreign))
        cursors, found = projector.stored_cursors(txn) or (0,), list[Source | None]()
        for source in self.foreign:
            key = memories.key_by_id(txn, keys.tokens(source.scope).id_key(source.id))
            if key is None:
                # It had ended before the export. Every link to it gets the same place, which is
                # one that no clear has reached and that any later clear will.
                home = memory_partition(source.scope, len(cursors))
                last = memories.last_clear(txn, source.scope, source.kind, home, keys.FORGET_ALLS)
                found.append(replace(source, partition=home, offset=last + 1, revision=0))
            else:
                found.append(citation_of(memories.item_at(txn, key)) if key else None)
        return found


class ResolveSources(Read[list[Source]]):
    """References for a new memory that will have `own_id` in this exact scope."""

    targets: list[Target]
    own_id: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Source]:
        found: dict[Source, Source] = {}
        for target in self.targets:
            name = target if isinstance(target, str) else target.id
            if not isinstance(target, str) and not self.scope.covers(target.scope):
                raise ScopeError(
                    f"the source {name!r:.80} is outside this scope; write from a scope that "
                    "holds both, such as the user's"
                )
            item = find(txn, self.scope, target, now, budget)
            if item is None and name == self.own_id:
                raise _cycle(name)
            if item is None:
                raise NotFound(
                    f"this scope has no memory {name!r:.80} to be a source; check the id, and "
                    "write from a scope that holds it"
                )
            if not isinstance(target, str) and sources.is_outdated(txn, target):
                raise NotFound(
                    f"the source {name!r:.80} has been revised since it was read; read it again, "
                    "and draw on its present text"
                )
            found[sources.reference_to(item)] = citation_of(item)
        # A new memory has no dependents, so only an id that is taken can close a circle.
        if own := memories.by_exact_id(txn, self.scope, self.own_id)[1]:
            for derived in sources.descendants_of(txn, sources.reference_to(own)):
                budget.spend(1)
                if derived in found:
                    raise _cycle(self.own_id)
        return list(found.values())


class ListFeedback(Read[list[tuple[Source, Feedback]] | None]):
    """Each with the assertion that it was given to. None if there is no such memory."""

    target: Target

    def run(
        self, txn: Transaction, now: Now, budget: Budget
    ) -> list[tuple[Source, Feedback]] | None:
        item = find(txn, self.scope, self.target, now, budget)
        if item is None:
            return None
        return [
            (
                sources.reference_to(memories.item_at(txn, key)),
                Feedback(each.id, each.weight, each.note, each.giver, each.at),
            )
            for key in _keys_of(txn, item, now, budget)
            for each in feedback.on(txn, key)
        ]


def find(txn: Transaction, scope: Scope, target: Target, now: Now, budget: Budget) -> Item | None:
    found = None
    for stored in _stored(txn, scope, target, budget):
        if item := as_got(txn, stored, now, budget):
            if found is not None:
                raise ambiguous(item.id)
            found = item
    return found


def citation_of(item: Item) -> Source:
    return replace(sources.reference_to(item), revision=item.revision)


def _stored(txn: Transaction, scope: Scope, target: Target, budget: Budget) -> Iterator[Item]:
    if not isinstance(target, str):
        budget.spend(1)
        item = sources.stored(txn, target) if scope.covers(target.scope) else None
        if item and scope_of(item) == target.scope:
            yield item
        return
    names = keys.tokens(scope)
    prefix = keys.IDS + names.namespace + keys.token(target)
    for id_key in streams(txn.cursor(), prefix, names.wanted()):
        budget.spend(1)
        if key := memories.key_by_id(txn, id_key):
            yield memories.item_at(txn, key)


def ambiguous(name: str) -> ScopeError:
    return ScopeError(
        f"the id {name!r} is ambiguous: more than one memory in this scope "
        "has it; narrow the scope, or pass the Item that recall returned"
    )


def _keys_of(txn: Transaction, item: Item | None, now: Now, budget: Budget) -> list[bytes]:
    if item is None or item.key is None:
        return [memories.key_of(item)] if item else []
    return [each.memory for each in version_of(txn, item, now(), budget).assertions]


def _cycle(name: str) -> InvalidInput:
    return InvalidInput(
        f"the memory {name!r:.80} would be among its own sources, which is a cycle; "
        "give it another id, or leave that source out"
    )
