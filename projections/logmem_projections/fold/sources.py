"""What was derived from what, and withdrawing it when a source is forgotten.

    SOURCES     MEMORIES key                      -> the memory's sources
    CITATIONS   source | dependent | revision     -> the dependent
    CITED_IDS   namespace id owner | position     -> the source
    GONE        source                            -> 1 if it ended with gaps, or else empty
    OUTDATED    source                            -> it, at its last revision that withdraws
    FORGET_ALLS as CLEARS                         -> offset of the last clear that withdraws
    GAP_CLEARS  as CLEARS                         -> the same, of those that leave gaps

A source may lie in another partition, and either event may be folded first. Whichever comes second
withdraws the dependent, so every interleaving ends in the same rows. Withdrawing only sets the
memory's expiry, to WITHDRAWN or to GAPPED, and GAPPED wins. That hides it from every read at once,
and leaves its own partition's decisions as they were. The sweeper then logs its tombstone, as for
any other expiry.

Citations outlive their memories, so that a chain holds through a link that expired or was replaced.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

from msgspec.structs import replace

from logmem_projections.fold import memories
from logmem_projections.fold.versions import GAPPED, WITHDRAWN
from logmem_projections.format.events import Cause, Cleared, Forgotten, Scope, Source
from logmem_projections.rows import keys
from logmem_projections.rows.keys import POSITION, token, tokens
from logmem_projections.rows.types import Item, pack, scope_of, unpack_item, unpacker
from logmem_projections.storage.scans import Transaction, rows_matching, rows_under

unpack_source = unpacker(Source)


def reference_to(item: Item) -> Source:
    return Source(scope_of(item), item.id, item.partition, item.offset, item.kind)


def tombstone_for(
    ended: Source, cause: Cause, time: datetime, intent: str, *, gap: bool
) -> Forgotten:
    return Forgotten(
        3 if gap else 2, time, ended.scope, ended.id, ended.kind, ended.offset, cause, gap,
        intent=intent,
    )  # fmt: skip


def sources_at(txn: Transaction, key: bytes) -> list[Source]:
    row = txn.get(keys.SOURCES + key)
    return [] if row is None else memories.unpack_sources(row)


def cite(txn: Transaction, dependent: Source, sources: list[Source], changed: list[bytes]) -> None:
    for source in sources:
        revision = keys.OFFSET.pack(source.revision) if source.revision else b""
        txn.put(keys.CITATIONS + _key(source) + _key(dependent) + revision, pack(dependent))
        txn.put(_id_key(source), pack(replace(source, revision=0)))
    if ended := [each for each in sources if is_forgotten(txn, each) or is_outdated(txn, each)]:
        _withdraw(txn, [dependent], any(_leaves_gaps(txn, each) for each in ended), changed)


def forget(txn: Transaction, source: Source, gap: bool, changed: list[bytes]) -> None:
    _mark_gone(txn, source, gap)
    _withdraw(txn, dependents_of(txn, source), gap, changed)


def outdate(txn: Transaction, revised: Source, changed: list[bytes]) -> None:
    """Withdraw what was drawn from the revisions before this one."""
    if is_outdated(txn, revised):
        return
    txn.put(keys.OUTDATED + _key(revised), pack(revised))
    prefix, stale = keys.CITATIONS + _key(revised), []
    for key, row in rows_under(txn, prefix):
        dependent = unpack_source(row)
        if int.from_bytes(key[len(prefix + _key(dependent)) :]) < revised.revision:
            stale.append(dependent)
    _withdraw(txn, stale, True, changed)


def forget_all(
    txn: Transaction, event: Cleared, partition: int, offset: int, changed: list[bytes]
) -> None:
    names = tokens(event.scope)
    kind = event.kind and token(event.kind)
    pattern = (*names.wanted(), kind or None)
    dependents = [
        unpack_source(row)
        for key, row in rows_matching(txn, keys.CITATIONS + names.namespace, pattern)
        if (partition, 0) <= _position_in(key) <= (partition, offset)
    ]
    _withdraw(txn, dependents, event.gap, changed)


def is_forgotten(txn: Transaction, source: Source) -> bool:
    return txn.get(keys.GONE + _key(source)) is not None or memories.cleared_since(
        txn, source.scope, source.kind, source.partition, source.offset, keys.FORGET_ALLS
    )


def is_outdated(txn: Transaction, source: Source) -> bool:
    row = txn.get(keys.OUTDATED + _key(source))
    return row is not None and source.revision < unpack_source(row).revision


def stored(txn: Transaction, source: Source) -> Item | None:
    """The memory itself, alive or not. An ended one that was imported may share another's place."""
    row = txn.get(memories.key_for(source.scope, source.kind, source.offset))
    return item if row and (item := unpack_item(row)).id == source.id else None


def citations_in(txn: Transaction, scope: Scope, after: bytes) -> Iterator[tuple[bytes, Source]]:
    """The CITATIONS key and the dependent of each citation whose source lies in the scope."""
    names = tokens(scope)
    for key, row in rows_matching(txn, keys.CITATIONS + names.namespace, names.wanted(), after):
        yield key, unpack_source(row)


def source_in(txn: Transaction, citation: bytes) -> Source:
    owner, kind, position = (keys.past_tokens(citation, 1, count) for count in (1, 4, 5))
    name = position + POSITION.size
    id_token = citation[name : keys.past_tokens(citation, name, 1)]
    key = citation[1:owner] + id_token + citation[owner:kind] + citation[position:name]
    return unpack_source(txn.get(keys.CITED_IDS + key, b""))


def dependents_of(txn: Transaction, source: Source) -> Iterator[Source]:
    return (unpack_source(row) for _, row in rows_under(txn, keys.CITATIONS + _key(source)))


def cited_as(txn: Transaction, scope: Scope, memory_id: str) -> Iterator[Source]:
    """The sources in a scope that have or had this id, and that are not yet forgotten."""
    names = tokens(scope)
    prefix = keys.CITED_IDS + names.namespace + token(memory_id)
    for _, row in rows_matching(txn, prefix, names.wanted()):
        if not is_forgotten(txn, source := unpack_source(row)):
            yield source


def is_in_use(txn: Transaction, source: Source, known: dict[Source, bool]) -> bool:
    """Whether some memory that is still stored was derived from it, however indirectly.

    `known` keeps the answers for these rows, so that asking about a whole chain walks it once.
    """
    path = [] if source in known else [(source, dependents_of(txn, source))]
    known.setdefault(source, False)
    while path:
        dependent = next(path[-1][1], None)
        if dependent is None:
            path.pop()
        elif known.get(dependent) or stored(txn, dependent):
            known.update({each: True for each, _ in path})
            break
        elif dependent not in known:
            known[dependent] = False
            path.append((dependent, dependents_of(txn, dependent)))
    return known[source]


def descendants_of(txn: Transaction, source: Source) -> Iterator[Source]:
    """Itself first."""
    yield source
    waiting, seen = [source], {source}
    while waiting:
        for dependent in dependents_of(txn, waiting.pop()):
            if dependent not in seen:
                yield dependent
                seen.add(dependent)
                waiting.append(dependent)


def is_needed(txn: Transaction, key: bytes, row: bytes, known: dict[Source, bool]) -> bool:
    """For a purge: whether this row still bears on a memory. The others name what is gone."""
    named = unpack_source(row)
    if not key.startswith(keys.CITED_IDS) and stored(txn, named):
        return True
    return not key.startswith(keys.OUTDATED) and is_in_use(txn, named, known)


def _withdraw(
    txn: Transaction, dependents: Iterable[Source], gap: bool, changed: list[bytes]
) -> None:
    waiting, when = list(dependents), GAPPED if gap else WITHDRAWN
    while waiting:
        dependent = waiting.pop()
        if (item := stored(txn, dependent)) and item.expires not in (when, GAPPED):
            memories.withdraw(txn, key := memories.key_of(item), item, when)
            changed.append(key)
        if _mark_gone(txn, dependent, gap):
            waiting += dependents_of(txn, dependent)


def _mark_gone(txn: Transaction, source: Source, gap: bool) -> bool:
    """Returns whether that was news."""
    key = keys.GONE + _key(source)
    return txn.replace(key, b"1") != b"1" if gap else txn.put(key, b"", overwrite=False)


def _leaves_gaps(txn: Transaction, source: Source) -> bool:
    return (
        bool(txn.get(keys.GONE + _key(source)))
        or is_outdated(txn, source)
        or memories.cleared_since(
            txn, source.scope, source.kind, source.partition, source.offset, keys.GAP_CLEARS
        )
    )


def _key(source: Source) -> bytes:
    names, position = tokens(source.scope), POSITION.pack(source.partition, source.offset)
    return names.namespace + names.owner + token(source.kind) + position + token(source.id)


def _position_in(citation: bytes) -> tuple[int, ...]:
    return POSITION.unpack_from(citation, keys.past_tokens(citation, len(keys.CITATIONS), 5))


def _id_key(source: Source) -> bytes:
    id_key = tokens(source.scope).id_key(source.id)[len(keys.IDS) :]
    return keys.CITED_IDS + id_key + POSITION.pack(source.partition, source.offset)
