"""How LangGraph's checkpoints are kept in named keys, and which keys go when some are pruned.

    langgraph.checkpoint.THREAD.NAMESPACE.ID       -> a Row, compressed
    langgraph.writes.THREAD.NAMESPACE.ID.TASK      -> one list of Writes for each call, compressed
    langgraph.chunk.THREAD.NAME                    -> part of a large value, compressed
    langgraph.chat.THREAD.                         -> which of its messages its session has had

A checkpoint shares the chunks that its parent or its parent's writes have too, so a list that grows
is stored once. Chunks are written before their row, and new ones get a new name, so pruning never
takes one from a run that is under way. A row whose chunks are gone counts as deleted.

The start of a long value is cut into larger chunks than its end. So a row names only a few dozen
however long its thread grows, at the price of storing each byte once for each size.
"""

import re
import zlib
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

# A serializer's name for a format, and the bytes.
Typed = tuple[str, bytes]

ROWS, WRITES, CHUNKS = "langgraph.checkpoint.", "langgraph.writes.", "langgraph.chunk."
CHAT = "langgraph.chat."
_PLAIN = re.compile(r"[\w-]{0,40}", re.ASCII)


class Place(NamedTuple):
    thread: str
    namespace: str
    id: str


class Value(Struct, array_like=True):
    format: str
    head: bytes
    chunks: list[bytes]
    tail: bytes


class Row(Struct, array_like=True):
    """`shell` is the checkpoint without its channels' values."""

    place: Place
    parent: str | None
    shell: Typed
    metadata: Typed
    values: dict[str, Value] = {}
    # The channels that replay their ancestors' writes. Rows of earlier releases have None.
    deltas: list[str] | None = None


class Writes(Struct, array_like=True):
    task: str
    path: str
    values: list[tuple[int, str, Value]]


def chunks_of(values: Iterable[Value]) -> set[bytes]:
    return {name for value in values for name in value.chunks}


def token(name: str) -> str:
    return (
        name
        if _PLAIN.fullmatch(name)
        else "#" + blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    )


def key_for(root: str, *names: str) -> str:
    return root + "".join(f"{token(name)}." for name in names)


def row_key(place: Place) -> str:
    """The id stays as it is, since ids sort by time."""
    return key_for(ROWS, place.thread, place.namespace) + place.id


def pack(record: Row | Writes) -> bytes:
    return zlib.compress(msgpack.encode(record))


def unpack_row(packed: bytes) -> Row:
    return msgpack.decode(zlib.decompress(packed), type=Row)


def calls_in(values: Iterable[list[str]]) -> list[Writes]:
    packed = [b64decode(call) for value in values for call in value]
    return [msgpack.decode(zlib.decompress(each), type=Writes) for each in packed]


def written_in(entries: Iterable[list[str]]) -> list[Value]:
    return [value for call in calls_in(entries) for *_, value in call.values]


def deltas_in(shell: Mapping[str, Any], metadata: Mapping[str, Any]) -> list[str]:
    counted = metadata.get("counters_since_delta_snapshot") or {}
    return sorted(counted.keys() & shell["channel_versions"].keys())


def superseded(
    rows: list[Row], spared: Iterable[Row], deltas_of: Callable[[Row], Iterable[str]]
) -> list[Row]:
    """All but each namespace's latest, the `spared`, and the ancestors that those replay."""
    by_place = {row.place: row for row in rows}
    left = dict(by_place)
    latest = {row.place.namespace: row for row in sorted(rows, key=lambda row: row.place.id)}
    for kept in (*latest.values(), *spared):
        unseeded, row = set(deltas_of(kept)), by_place.get(kept.place)
        left.pop(kept.place, None)
        while row and row.parent and (unseeded := unseeded - row.values.keys()):
            row = left.pop(row.place._replace(id=row.parent), None)
    return [*left.values()]


def keys_to_delete(
    rows: list[Row], doomed: Collection[Place], writes: Mapping[Place, Mapping[str, list[str]]]
) -> tuple[list[str], list[str], list[str]]:
    """Of one thread: the chunks that only the `doomed` use, their writes, and their rows."""
    used: dict[bool, set[bytes]] = {True: set(), False: set()}
    for row in rows:
        values = [*row.values.values(), *written_in(writes[row.place].values())]
        used[row.place in doomed] |= chunks_of(values)
    return (
        [key_for(CHUNKS, rows[0].place.thread) + name.hex() for name in used[True] - used[False]],
        [key for place in doomed for key in writes[place]],
        [*map(row_key, doomed)],
    )
