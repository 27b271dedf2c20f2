"""What was derived from what, and withdrawing it when a source is forgotten.

    SOURCES     MEMORIES key                      -> the memory's sources
    CITATIONS   source | dependent                -> the dependent
    CITED_IDS   namespace id owner | position     -> the source
    GONE        source                            -> empty: it was forgotten, or withdrawn
    FORGET_ALLS as CLEARS                         -> offset of the last clear that withdraws

A source may lie in another partition, and either event may be folded first. Whichever comes second
withdraws the dependent, so every interleaving ends in the same rows. Withdrawing only sets the
memory's expiry to WITHDRAWN. That hides it from every read at once, and leaves its own partition's
decisions as they were. The sweeper then logs its tombstone, as for any other expiry.

Citations outlive their memories, so that a chain holds through a link that expired or was replaced.
"""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice

from logmem_projections.fold import memories
from logmem_projections.format.events import Cleared, Scope, Source
from logmem_projections.rows import keys
from logmem_projections.rows.keys import POSITION, token, tokens
from logmem_projections.rows.types import Item, pack, scope_of, unpack_item, unpacker
from logmem_projections.storage.scans import Transaction, rows_matching, rows_under

WITHDRAWN = datetime.min.replace(tzinfo=UTC)

unpack_source = unpacker(Source)
_unpack_sources = unpacker(list[Source])


def reference_to(item: Item) -> Source:
    return Source(scope_of(item), item.id, item.partition, item.offset, item.kind)


def sources_at(txn: Transaction, key: bytes) -> list[Source]:
    row = txn.get(keys.SOURCES + key)
    return [] if row is None else _unpack_sources(row)


def cite(txn: Transaction, dependent: Source, sources: list[Source], changed: list[bytes]) -> None:
    for source in sources:
        txn.put(keys.CITATIONS + _key(source) + _key(dependent), pack(dependent))
        txn.put(_id_key(source), pack(source))
    if any(is_forgotten(txn, source) for source in sources):
        _withdraw(txn, [dependent], changed)


def forget(txn: Transaction, source: Source, changed: list[bytes]) -> None:
    txn.put(keys.GONE + _key(source), b"")
    _withdraw(txn, dependents_of(txn, source), changed)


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
    _withdraw(txn, dependents, changed)


def is_forgotten(txn: Transaction, source: Source) -> bool:
    return txn.get(keys.GONE + _key(source)) is not None or memories.cleared_since(
        txn, source.scope, source.kind, source.partition, source.offset, keys.FORGET_ALLS
    )


def dependents_of(txn: Transaction, source: Source) -> Iterator[Source]:
    return (unpack_source(row) for _, row in rows_under(txn, keys.CITATIONS + _key(source)))


def cited_as(txn: Transaction, scope: Scope, memory_id: str) -> Iterator[Source]:
    """The sources in a scope that have or had this id, and that are not yet forgotten."""
    names = tokens(scope)
    prefix = keys.CITED_IDS + names.namespace + token(memory_id)
    for _, row in rows_matching(txn, prefix, names.wanted()):
        if not is_forgotten(txn, source := unpack_source(row)):
            yield source


def is_in_use(txn: Transaction, source: Source) -> bool:
    """Whether some memory that is still stored was derived from it, however indirectly."""
    derived = islice(descendants_of(txn, source), 1, None)
    return any(txn.get(_memory_key(each)) is not None for each in derived)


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


def is_needed(txn: Transaction, key: bytes, row: bytes) -> bool:
    """For a purge: whether this row still bears on a memory. The others name what is gone."""
    if key.startswith(keys.CITED_IDS):
        return is_in_use(txn, unpack_source(row))
    dependent = unpack_source(row)
    return txn.get(_memory_key(dependent)) is not None or is_in_use(txn, dependent)


def _withdraw(txn: Transaction, dependents: Iterable[Source], changed: list[bytes]) -> None:
    waiting = list(dependents)
    while waiting:
        dependent = waiting.pop()
        key = _memory_key(dependent)
        if (row := txn.get(key)) and (item := unpack_item(row)).expires != WITHDRAWN:
            memories.expire(txn, key, item, WITHDRAWN)
            changed.append(key)
        if txn.put(keys.GONE + _key(dependent), b"", overwrite=False):
            waiting += dependents_of(txn, dependent)


def _memory_key(source: Source) -> bytes:
    return memories.key_for(source.scope, source.kind, source.offset)


def _key(source: Source) -> bytes:
    names, position = tokens(source.scope), POSITION.pack(source.partition, source.offset)
    return names.namespace + names.owner + token(source.kind) + position + token(source.id)


def _position_in(citation: bytes) -> tuple[int, ...]:
    return POSITION.unpack_from(citation, keys.past_tokens(citation, len(keys.CITATIONS), 5))


def _id_key(source: Source) -> bytes:
    id_key = tokens(source.scope).id_key(source.id)[len(keys.IDS) :]
    return keys.CITED_IDS + id_key + POSITION.pack(source.partition, source.offset)
