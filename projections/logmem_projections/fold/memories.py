"""A memory's rows: adding them, finding them and dropping them.

    PLACES  MEMORIES key                             -> the memory's `before`
    BY_AGE  namespace kind | time partition offset   -> MEMORIES key, for every keyed memory

Each fold appends the keys of the memories that it touches to `changed`: see index_feed.py.
"""

from array import array
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from msgspec import Struct

from logmem_projections.fold import activity, horizon, usage, versions
from logmem_projections.fold.outcomes import record_no_effect
from logmem_projections.fold.versions import Assertion
from logmem_projections.format.codec import in_utc
from logmem_projections.format.events import Remembered, Retired, Revised, Scope, Source
from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET, PARTITION, TIMED_POSITION, Tokens, token, tokens
from logmem_projections.rows.types import (
    Item,
    pack,
    pack_item,
    scope_of,
    unpack_any,
    unpack_item,
    unpacker,
)
from logmem_projections.storage.scans import (
    Transaction,
    rows_matching,
    rows_under,
    settled,
    streams,
)

# What IDS holds for a forgotten id.
BARRED = b""


class Revision(Struct, array_like=True):
    """A REVISIONS row. `offset` is where the winning event stands."""

    memory: bytes
    id: str
    offset: int


unpack_revision = unpacker(Revision)
unpack_sources = unpacker(list[Source])


class _Prefixes(NamedTuple):
    """How the keys begin for the memories of one exact scope and kind.

    `by_user` is empty with no user, and `active` unless the namespace lists them by ACTIVITY.
    """

    memories: bytes
    by_user: bytes
    by_agent: bytes
    active: bytes
    kind: bytes


class Additions:
    """Folds format 1's memories, which are nearly all: what `put` does, in half the time."""

    def __init__(self, changed: list[bytes]) -> None:
        self._changed = changed
        # For each scope and kind in this batch, its keys, and the sizes of its new memories.
        self._streams: dict[tuple[Scope, str | None], tuple[_Prefixes, Tokens, list[int]]] = {}
        # The ACTIVITY rows that need not be written again. Clear it before rows may be dropped.
        self.active: set[tuple[bytes, int]] = set()

    def add(self, txn: Transaction, event: Remembered, partition: int, offset: int) -> bool:
        """Returns False if the id is taken."""
        scope, kind = event.scope, event.kind
        at = in_utc(event.at or event.time)
        expires = event.expires and in_utc(event.expires)
        if (known := self._streams.get((scope, kind))) is None:
            known = self._streams[scope, kind] = _prefixes(scope, kind), tokens(scope), []
        (stream, by_user, by_agent, active, kind_token), names, sizes = known
        last_bytes, id_key = OFFSET.pack(offset), names.id_key(event.id)
        if not txn.put(id_key, kind_token + last_bytes, overwrite=False):
            if not horizon.unbar_if_lapsed(txn, id_key, partition):
                record_no_effect(txn, partition, offset)
                return False
            txn.put(id_key, kind_token + last_bytes)
        content = event.content if event.binary is None else event.binary
        # This tuple packs to the same bytes as `pack_item` gives, and faster.
        row = (
            event.id, content, kind, event.metadata or {}, at, scope.user, scope.agent,
            scope.conversation, 0, expires, scope.namespace, partition, offset,
        )  # fmt: skip
        txn.put(key := stream + last_bytes, packed := pack(row))
        self._changed.append(key)
        place = TIMED_POSITION.pack(micros := keys.micros(at), partition, offset)
        if by_user:
            txn.put(by_user + place, key)
        if not active:
            txn.put(by_agent + place, key)
        elif (second := (by_user, micros // activity.SECOND)) not in self.active:
            self.active.add(second)
            txn.put(active + OFFSET.pack(second[1] * activity.SECOND) + names.user, b"")
        if expires:
            txn.put(keys.EXPIRING + keys.time_key(expires) + key, b"")
        size = len(packed) - usage.width_of(offset)
        if event.vector:
            txn.put(keys.VECTORS + key, vector := pack(event.vector))
            size += len(vector)
        sizes.append(size)
        return True

    def count(self, txn: Transaction) -> None:
        """Add the batch's memories to their users' usage, in one update for each scope."""
        for (scope, _), (_, _, sizes) in self._streams.items():
            usage.add(txn, scope, len(sizes), sum(sizes))
        self._streams.clear()
        self.active.clear()


def item_from(event: Remembered | Revised | Retired, partition: int, offset: int) -> Item:
    scope = event.scope
    item = Item(
        event.id, "", event.kind, {}, in_utc(event.at or event.time), scope.user, scope.agent,
        scope.conversation, 0.0, None, scope.namespace, partition, offset,
        key=event.key, sources=[source.id for source in event.sources],
    )  # fmt: skip
    if not isinstance(event, Retired):
        item.content = event.content if event.binary is None else event.binary
        item.metadata = event.metadata or {}
    item.expires = event.expires and in_utc(event.expires)
    return item


def put(txn: Transaction, item: Item, event: Remembered | Revised | Retired) -> bytes:
    """Write a memory that is not there, and return its key."""
    key = key_of(item)
    txn.put(tokens(event.scope).id_key(item.id), id_row(key))
    retired = isinstance(event, Retired)
    digest = versions.RETIRED if retired or not item.key else versions.digest_of(item.content)
    _place(txn, item, Assertion(key, digest, item.at, item.expires, item.at > event.time))
    if not isinstance(event, Retired) and (vector := event.vector32 or event.vector):
        txn.put(keys.VECTORS + key, packed := pack(vector))
        usage.add(txn, event.scope, 0, len(packed))
    if not isinstance(event, Retired) and event.before and item.conversation:
        txn.put(keys.PLACES + key, pack(event.before))
    if item.key and not retired:
        txn.put(age_key(item), key)
    return key


def drop(txn: Transaction, key: bytes, item: Item) -> None:
    """All of its rows but its id's and its feedback."""
    _displace(txn, key, item)
    if vector := txn.pop(keys.VECTORS + key):
        usage.add(txn, scope_of(item), 0, -len(vector))
    if item.sources:
        txn.delete(keys.SOURCES + key)
    if item.conversation:
        txn.delete(keys.PLACES + key)
    if item.key:
        txn.delete(age_key(item))
    if item.revision:
        txn.delete(revision_key(item.partition, item.offset))


def withdraw(txn: Transaction, key: bytes, item: Item, when: datetime) -> None:
    """Give a memory WITHDRAWN or GAPPED as its expiry."""
    assertion = Assertion(key, b"", item.at, when, False)
    if item.key:
        assertion = versions.assertion_at(txn, versions.place_of(item))
        if item.expires != versions.WITHDRAWN:
            assertion.own_expiry = item.expires
    _displace(txn, key, item)
    item.expires = assertion.expires = when
    _place(txn, item, assertion)


def cleared_since(
    txn: Transaction,
    scope: Scope,
    kind: str | None,
    partition: int,
    offset: int,
    table: bytes = keys.CLEARS,
) -> bool:
    """Whether a clear at or after `offset` covered this exact scope and kind."""
    return last_clear(txn, scope, kind, partition, table) >= offset


def last_clear(
    txn: Transaction, scope: Scope, kind: str | None, partition: int, table: bytes
) -> int:
    """The offset of the last clear that covered this exact scope and kind, or -1."""
    names, last = tokens(scope), -1
    choices = [{keys.ABSENT, name} for name in (*names[1:4], token(kind))]
    for wider in product(*choices):
        mark = txn.get(table + names.namespace + b"".join(wider) + PARTITION.pack(partition))
        if mark is not None:
            last = max(last, OFFSET.unpack(mark)[0])
    return last


def by_exact_id(txn: Transaction, scope: Scope, memory_id: str) -> tuple[bytes, Item | None]:
    key = key_by_id(txn, tokens(scope).id_key(memory_id))
    return (key, item_at(txn, key)) if key else (b"", None)


def key_by_id(txn: Transaction, id_key: bytes) -> bytes | None:
    """The MEMORIES key for an IDS key: BARRED if that is forgotten, and None if it is unknown."""
    row = txn.get(id_key)
    return row and key_from(id_key, row)


def key_from(id_key: bytes, row: bytes) -> bytes:
    """An IDS row holds only the end of its MEMORIES key, since its own key has the scope."""
    namespace, _, user, agent, conversation = keys.split_tokens(id_key)
    return keys.MEMORIES + namespace + conversation + user + agent + row


def id_row(key: bytes) -> bytes:
    return key[keys.past_tokens(key, len(keys.MEMORIES), 4) :]


def is_alive(item: Item, now: datetime) -> bool:
    """The one test, for every read. A memory that is withdrawn has expired: see sources.py."""
    return item.expires is None or item.expires > now


def item_at(txn: Transaction, key: bytes) -> Item:
    """The memory that an index points to. A missing row fails to decode, which reads as damage."""
    return unpack_item(txn.get(key, b""))


def key_of(item: Item) -> bytes:
    return key_for(scope_of(item), item.kind, item.offset)


def key_for(scope: Scope, kind: str | None, offset: int) -> bytes:
    return _prefixes(scope, kind).memories + OFFSET.pack(offset)


def revision_key(partition: int, offset: int) -> bytes:
    return keys.REVISIONS + keys.POSITION.pack(partition, offset)


def age_key(item: Item) -> bytes:
    place = TIMED_POSITION.pack(keys.micros(item.at), item.partition, item.offset)
    return keys.BY_AGE + token(item.namespace) + token(item.kind) + place


def by_key_prefix(item: Item) -> bytes:
    names = tokens(scope_of(item))
    return keys.BY_KEY + names.namespace + names.user + names.agent + token(item.key)


def store_feedback(txn: Transaction, key: bytes, item: Item) -> None:
    """Write a memory again whose feedback has changed."""
    replaced = txn.replace(key, packed := pack_item(item)) or b""
    usage.add(txn, scope_of(item), 0, len(packed) - len(replaced))
    if item.key:
        relist([versions.place_of(item)], txn)


def by_key_rows(item: Item) -> list[bytes]:
    """The key of a memory's row in BY_KEY, if it has one."""
    if not (item.key and item.user and item.conversation):
        return []
    return [by_key_prefix(item) + token(item.conversation) + OFFSET.pack(item.offset)]


def before_at(txn: Transaction, key: bytes) -> list[Source]:
    row = txn.get(keys.PLACES + key)
    return [] if row is None else unpack_sources(row)


def vector_at(txn: Transaction, key: bytes) -> list[float] | None:
    row = txn.get(keys.VECTORS + key)
    vector = None if row is None else unpack_any(row)
    return array("f", vector).tolist() if isinstance(vector, bytes) else vector


def index_for(scope: Scope, kind: str | None) -> tuple[bytes, keys.Pattern]:
    """The prefix and pattern of the streams that list a scope's memories, each in order.

    For a whole namespace they lack the memories with a user and no agent: see `streams_in`.
    """
    names = tokens(scope)
    user, agent, conversation = names.wanted()
    wanted_kind = None if kind is None else token(kind)
    if conversation:
        return settled(keys.MEMORIES + names.namespace + conversation, (user, agent, wanted_kind))
    if user:
        return settled(keys.BY_USER + names.namespace + user, (agent, wanted_kind))
    return settled(keys.BY_AGENT + names.namespace, (agent, wanted_kind))


def streams_in(
    txn: Transaction, scope: Scope, kind: str | None, after: bytes = b""
) -> Iterator[bytes]:
    """The streams that between them list each of a scope's memories once, in key order."""
    yield from streams(txn.cursor(), *index_for(scope, kind), after)
    if scope.is_whole_namespace():
        pattern = None, keys.ABSENT, None if kind is None else token(kind)
        yield from streams(txn.cursor(), keys.BY_USER + tokens(scope).namespace, pattern, after)


def entries_in(
    txn: Transaction, scope: Scope, kind: str | None, after: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    """The rows of those streams, from just past the key `after`."""
    for stream in streams_in(txn, scope, kind, after):
        yield from rows_under(txn, stream, max(stream, after + b"\x00"))


def assertions_in(
    txn: Transaction, scope: Scope, after: bytes = b""
) -> Iterator[tuple[bytes, bytes]]:
    """The VERSIONS key and MEMORIES key of each keyed memory in a scope, listed or not."""
    names = tokens(scope)
    for place, row in rows_matching(txn, keys.VERSIONS + names.namespace, names.wanted(), after):
        yield place, versions.unpack_assertion(row).memory


@lru_cache(maxsize=16384)
def _prefixes(scope: Scope, kind: str | None) -> _Prefixes:
    namespace, user, agent, conversation, _, _ = tokens(scope)
    tail = agent + token(kind)
    by_activity = scope.user is not None and scope.agent is None
    return _Prefixes(
        keys.MEMORIES + namespace + conversation + user + tail,
        b"" if scope.user is None else keys.BY_USER + namespace + user + tail,
        keys.BY_AGENT + namespace + tail,
        keys.ACTIVITY + namespace + token(kind) if by_activity else b"",
        token(kind),
    )


def _place(txn: Transaction, item: Item, assertion: Assertion) -> None:
    key = assertion.memory
    txn.put(key, packed := pack_item(item))
    usage.add(txn, scope_of(item), 1, len(packed) - usage.width_of(item.offset))
    if item.expires:
        txn.put(keys.EXPIRING + keys.time_key(item.expires) + key, b"")
    if item.key:
        relist(versions.add(txn, versions.place_of(item), assertion), txn)
        for row_key in by_key_rows(item):
            txn.put(row_key, key)
    else:
        _list(txn, key, item, True)


def _displace(txn: Transaction, key: bytes, item: Item) -> None:
    usage.add(txn, scope_of(item), -1, usage.width_of(item.offset) - len(txn.pop(key) or b""))
    _list(txn, key, item, False)
    if item.expires:
        txn.delete(keys.EXPIRING + keys.time_key(item.expires) + key)
    if item.key:
        relist(versions.remove(txn, versions.place_of(item)), txn)
        for row_key in by_key_rows(item):
            txn.delete(row_key)


def relist(listing: versions.Listing, txn: Transaction) -> None:
    for place in listing:
        assertion = versions.assertion_at(txn, place)
        item = item_at(txn, assertion.memory)
        is_listed, is_echo = versions.standing(txn, place, assertion, is_rated=item.feedback != 0)
        _list(txn, assertion.memory, item, is_listed)
        if is_echo and not (item.sources or item.feedback):
            txn.delete(keys.OUTLINES + place[1:])
        else:
            txn.put(keys.OUTLINES + place[1:], b"")


def _list(txn: Transaction, key: bytes, item: Item, listed: bool) -> None:
    """Put a memory in each index that recall walks, or take it out."""

    def place_in(index: bytes, belongs: bool = True) -> None:
        if listed and belongs:
            txn.put(index + place, key)
        else:
            txn.delete(index + place)

    place = TIMED_POSITION.pack(keys.micros(item.at), item.partition, item.offset)
    _, by_user, by_agent, active, _ = _prefixes(scope_of(item), item.kind)
    if by_user:
        place_in(by_user)
    if active:
        activity.update(txn, by_user + place)
    else:
        place_in(by_agent)
    for index in filter(None, (by_user, by_agent)) if item.key else ():
        place_in(keys.KEYED + index)
        place_in(keys.RATED + index, item.feedback != 0)
