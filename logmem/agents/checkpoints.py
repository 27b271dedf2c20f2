"""LangGraph's checkpoints as named keys. Nothing here needs LangGraph, so export can use it.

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

import asyncio
import os
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import MsgspecError, Struct, msgpack
from msgspec.structs import replace

from logmem.api.calls import for_each, verbatim
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.runtime.timing import one_deadline
from logmem_projections.rows.types import Entry

# A serializer's name for a format, and the bytes.
Typed = tuple[str, bytes]

_ROWS, _WRITES, _CHUNKS = "langgraph.checkpoint.", "langgraph.writes.", "langgraph.chunk."
_CHAT = "langgraph.chat."
_CHUNK_SIZES = (512 * 1024, 32 * 1024, 2048)
# A list's length is written at its start, so those bytes are kept out of the chunks.
_HEAD_BYTES = 8
_DIGEST_BYTES, _NONCE_BYTES = 12, 4
_PAGE = 200
_PLAIN = re.compile(r"[\w-]{0,40}", re.ASCII)


class Place(NamedTuple):
    thread: str
    namespace: str
    id: str


_writing: dict[tuple[object, Place], set[asyncio.Future[None]]] = {}


class _Value(Struct, array_like=True):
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
    values: dict[str, _Value] = {}


class _Writes(Struct, array_like=True):
    task: str
    path: str
    values: list[tuple[int, str, _Value]]


class Write(NamedTuple):
    """The fields are in the order in which LangGraph applies writes."""

    path: str
    task: str
    number: int
    channel: str
    value: Typed


class Loaded(NamedTuple):
    row: Row
    values: dict[str, Typed]
    writes: list[Write]


@one_deadline
async def put(mem: Memory, row: Row, values: dict[str, Typed]) -> None:
    chunks = _Chunks(mem, _key(_CHUNKS, row.place.thread))
    if row.parent and any(len(data) >= _CHUNK_SIZES[-1] for _, data in values.values()):
        parent = await _row_at(mem, row.place._replace(id=row.parent))
        await chunks.share(parent.values.values() if parent else ())
        if parent:
            if under_way := _writing.get((backend_of(mem), parent.place)):
                await asyncio.wait(under_way, timeout=backend_of(mem).timeout / 4)
            await chunks.share(_written(await _write_entries(mem, parent.place)))
    row = replace(row, values={channel: chunks.split(value) for channel, value in values.items()})
    await chunks.write()
    await mem.set_named(_row_key(row.place), _pack(row))


@one_deadline
async def put_writes(
    mem: Memory, place: Place, task: str, path: str, values: Sequence[tuple[int, str, Typed]]
) -> None:
    chunks = _Chunks(mem, _key(_CHUNKS, place.thread))
    call = _Writes(task, path, [(n, channel, chunks.split(value)) for n, channel, value in values])
    packed = verbatim(b64encode(_pack(call)).decode())
    with _noted_as_writing(mem, place):
        await chunks.write()
        await mem.append_at(_key(_WRITES, *place) + _token(task), (), packed)


@one_deadline
async def get(mem: Memory, place: Place) -> Loaded | None:
    """With no id, the latest."""
    if place.id:
        row = await _row_at(mem, place)
        return None if row is None else await load(mem, row)
    prefix = _key(_ROWS, place.thread, place.namespace)
    deleted: set[Place] = set()
    while True:
        async for row in _rows(mem, prefix, page=len(deleted) + 1):
            if row.place not in deleted:
                break
        else:
            return None
        if loaded := await load(mem, row):
            return loaded
        # Start again from the top: a prune takes the latest once there is a newer one.
        deleted.add(row.place)


async def load(mem: Memory, row: Row) -> Loaded | None:
    """`row` was read at the handle's consistency, so the rest is read without asking the log."""
    chunks = _Chunks(mem, _key(_CHUNKS, row.place.thread))
    writes: dict[tuple[str, int], Write] = {}
    try:
        values = {channel: await chunks.join(value) for channel, value in row.values.items()}
        for call in _calls(entry.value for entry in await _write_entries(mem, row.place)):
            for number, channel, value in call.values:
                # A repeated write changes nothing, but an error or an interrupt is the latest.
                if number < 0 or (call.task, number) not in writes:
                    write = Write(call.path, call.task, number, channel, await chunks.join(value))
                    writes[call.task, number] = write
    except _Deleted:
        return None
    return Loaded(row, values, sorted(writes.values()))


async def select(
    mem: Memory,
    thread: str | None,
    namespace: str | None,
    admits: Callable[[Row], bool],
    limit: int | None = None,
) -> list[Row]:
    """Newest first. None stands for any thread, or any namespace."""
    ordered = thread is not None and namespace is not None
    known = () if thread is None else (thread,) if namespace is None else (thread, namespace)
    found: list[Row] = []
    async for row in _rows(mem, _key(_ROWS, *known), min(limit or _PAGE, _PAGE)):
        if namespace in (None, row.place.namespace) and admits(row):
            found.append(row)
            if ordered and len(found) == limit:
                break
    return sorted(found, key=lambda row: row.place.id, reverse=True)[:limit]


async def behind(mem: Memory, key: str, value: Any) -> tuple[Place | None, list[tuple[str, Typed]]]:
    """What a named key stands for: a task's writes, or the state of a thread's latest checkpoint.

    Earlier checkpoints give nothing, since they are made of those writes.
    """
    try:
        if key.startswith(_WRITES):
            chunks = _Chunks(mem, _CHUNKS + key.removeprefix(_WRITES).partition(".")[0] + ".")
            written = [each for call in _calls([value]) for each in call.values]
            return None, [(channel, await chunks.join(part)) for _, channel, part in written]
        if key.startswith(_ROWS):
            row = _unpack_row(value)
            later = _key(_ROWS, row.place.thread, row.place.namespace)
            if not await mem.list_named(later, after=key, limit=1, consistency="local"):
                loaded = await load(mem, row)
                return row.place, [*loaded.values.items()] if loaded else []
    except (_Deleted, TypeError, ValueError, zlib.error, MsgspecError):
        pass  # It is being deleted, or is someone's own key that only looks like ours.
    return None, []


def chat_key(thread: str) -> str:
    return _key(_CHAT, thread)


async def delete_thread(mem: Memory, thread: str) -> None:
    for root in (_ROWS, _WRITES, _CHUNKS, _CHAT):
        async for page in _pages(mem, _key(root, thread)):
            await for_each(mem.forget_named, [entry.key for entry in page])


async def delete(mem: Memory, thread: str, choose: Callable[[list[Row]], list[Row]]) -> None:
    """Delete the rows that `choose` picks. They go last, so that a repeat finishes the job."""
    rows = await select(mem, thread, None, lambda _: True)
    doomed = {row.place for row in choose(rows)}
    values = [v for row in rows if row.place in doomed for v in row.values.values()]
    kept = {n for row in rows if row.place not in doomed for n in _names(row.values.values())}
    writes = [entry for place in doomed for entry in await _write_entries(mem, place)]
    values += _written(writes)
    for place in {row.place for row in rows} - doomed if doomed else ():
        kept |= _names(_written(await _write_entries(mem, place)))
    for keys in (
        [_key(_CHUNKS, thread) + name.hex() for name in _names(values) - kept],
        [entry.key for entry in writes],
        [*map(_row_key, doomed)],
    ):
        await for_each(mem.forget_named, keys)


async def copy_thread(mem: Memory, source: str, target: str) -> None:
    """The rows are read first and written last, so each finds all that it needs."""
    rows = await select(mem, source, None, lambda _: True)
    for root in (_CHAT, _CHUNKS, _WRITES):
        old, new = _key(root, source), _key(root, target)
        async for page in _pages(mem, old):
            await _set_all(mem, [(new + each.key.removeprefix(old), each.value) for each in page])
    copies = [replace(row, place=row.place._replace(thread=target)) for row in reversed(rows)]
    await _set_all(mem, [(_row_key(row.place), _pack(row)) for row in copies])


@contextmanager
def _noted_as_writing(mem: Memory, place: Place) -> Iterator[None]:
    """LangGraph saves a step's writes and its checkpoint at once, and they hold the same values."""
    done, key = asyncio.get_running_loop().create_future(), (backend_of(mem), place)
    _writing.setdefault(key, set()).add(done)
    try:
        yield
    finally:
        done.set_result(None)
        _writing[key].remove(done)
        if not _writing[key]:
            del _writing[key]


class _Deleted(Exception):
    """A chunk is gone."""


class _Chunks:
    def __init__(self, mem: Memory, prefix: str) -> None:
        self._mem = mem
        self._prefix = prefix
        self._nonce = os.urandom(_NONCE_BYTES)
        self._names: dict[bytes, bytes] = {}
        self._new: dict[bytes, bytes] = {}

    async def share(self, values: Iterable[_Value]) -> None:
        for name in _names(values):
            if await self._fetch(name) is not None:
                self._names[name[:_DIGEST_BYTES]] = name

    def split(self, value: Typed) -> _Value:
        format, data = value
        names, start = [], _HEAD_BYTES
        for size in _CHUNK_SIZES:
            while start + size <= len(data):
                names.append(self._name(data[start : start + size]))
                start += size
        return _Value(format, data[:_HEAD_BYTES], names, data[start:])

    async def write(self) -> None:
        new = self._new.items()
        await _set_all(self._mem, [(self._prefix + n.hex(), zlib.compress(c)) for n, c in new])

    async def join(self, value: _Value) -> Typed:
        parts = [value.head]
        for name in value.chunks:
            if (chunk := await self._fetch(name)) is None:
                raise _Deleted
            parts.append(zlib.decompress(chunk))
        return value.format, b"".join([*parts, value.tail])

    def _name(self, chunk: bytes) -> bytes:
        content = blake2b(chunk, digest_size=_DIGEST_BYTES).digest()
        if content not in self._names:
            self._names[content] = content + self._nonce
            self._new[content + self._nonce] = chunk
        return self._names[content]

    async def _fetch(self, name: bytes) -> bytes | None:
        fetch = partial(self._mem.fetch_named, self._prefix + name.hex())
        # Its partition may have been folded less far than its row's.
        chunk: bytes | None = await fetch(consistency="local") or await fetch(consistency="fresh")
        return chunk


async def _set_all(mem: Memory, values: list[tuple[str, object]]) -> None:
    await for_each(lambda pair: mem.set_named(pair[0], verbatim(pair[1])), values)


def _names(values: Iterable[_Value]) -> set[bytes]:
    return {name for value in values for name in value.chunks}


def _token(name: str) -> str:
    return (
        name
        if _PLAIN.fullmatch(name)
        else "#" + blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    )


def _key(root: str, *names: str) -> str:
    return root + "".join(f"{_token(name)}." for name in names)


def _row_key(place: Place) -> str:
    """The id stays as it is, since ids sort by time."""
    return _key(_ROWS, place.thread, place.namespace) + place.id


def _pack(record: Row | _Writes) -> bytes:
    return zlib.compress(msgpack.encode(record))


def _unpack_row(packed: bytes) -> Row:
    return msgpack.decode(zlib.decompress(packed), type=Row)


def _calls(values: Iterable[list[str]]) -> list[_Writes]:
    packed = [b64decode(call) for value in values for call in value]
    return [msgpack.decode(zlib.decompress(each), type=_Writes) for each in packed]


def _written(entries: list[Entry]) -> list[_Value]:
    return [value for call in _calls(e.value for e in entries) for *_, value in call.values]


async def _write_entries(mem: Memory, place: Place) -> list[Entry]:
    return await mem.list_named(_key(_WRITES, *place), consistency="local")


async def _row_at(mem: Memory, place: Place) -> Row | None:
    packed = await mem.fetch_named(_row_key(place))
    return None if packed is None else _unpack_row(packed)


async def _rows(mem: Memory, prefix: str, page: int) -> AsyncIterator[Row]:
    async for entries in _pages(mem, prefix, page):
        for entry in entries:
            yield _unpack_row(entry.value)


async def _pages(mem: Memory, prefix: str, size: int = _PAGE) -> AsyncIterator[list[Entry]]:
    """From the last key to the first."""
    after = None
    while page := await mem.list_named(prefix, limit=size, after=after, reverse=True):
        yield page
        if len(page) < size:
            return
        after = page[-1].key
