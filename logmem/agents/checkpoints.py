"""Reading and writing LangGraph's checkpoints, which the core's format/checkpoints.py lays out.

Nothing here needs LangGraph, so export can use it.
"""

import asyncio
import os
import zlib
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import MsgspecError
from msgspec.structs import replace

from logmem.api.calls import for_each, verbatim
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.runtime.timing import one_deadline
from logmem_projections.format.checkpoints import (
    CHAT,
    CHUNKS,
    ROWS,
    WRITES,
    Place,
    Row,
    Typed,
    Value,
    Writes,
    calls_in,
    chunks_of,
    key_for,
    keys_to_delete,
    pack,
    row_key,
    token,
    unpack_row,
    written_in,
)
from logmem_projections.rows.types import Entry

_CHUNK_SIZES = (512 * 1024, 32 * 1024, 2048)
# A list's length is written at its start, so those bytes are kept out of the chunks.
_HEAD_BYTES = 8
_DIGEST_BYTES, _NONCE_BYTES = 12, 4
_PAGE = 200

_writing: dict[tuple[object, Place], set[asyncio.Future[None]]] = {}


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
    chunks = _Chunks(mem, key_for(CHUNKS, row.place.thread))
    if row.parent and any(len(data) >= _CHUNK_SIZES[-1] for _, data in values.values()):
        parent = await _row_at(mem, row.place._replace(id=row.parent))
        await chunks.share(parent.values.values() if parent else ())
        if parent:
            if under_way := _writing.get((backend_of(mem), parent.place)):
                await asyncio.wait(under_way, timeout=backend_of(mem).timeout / 4)
            await chunks.share(
                written_in([e.value for e in await _write_entries(mem, parent.place)])
            )
    row = replace(row, values={channel: chunks.split(value) for channel, value in values.items()})
    await chunks.write()
    await mem.set_named(row_key(row.place), pack(row))


@one_deadline
async def put_writes(
    mem: Memory, place: Place, task: str, path: str, values: Sequence[tuple[int, str, Typed]]
) -> None:
    chunks = _Chunks(mem, key_for(CHUNKS, place.thread))
    call = Writes(task, path, [(n, channel, chunks.split(value)) for n, channel, value in values])
    packed = verbatim(b64encode(pack(call)).decode())
    with _noted_as_writing(mem, place):
        await chunks.write()
        await mem.append_at(key_for(WRITES, *place) + token(task), (), packed)


@one_deadline
async def get(mem: Memory, place: Place) -> Loaded | None:
    """With no id, the latest."""
    if place.id:
        row = await _row_at(mem, place)
        return None if row is None else await load(mem, row)
    prefix = key_for(ROWS, place.thread, place.namespace)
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
    chunks = _Chunks(mem, key_for(CHUNKS, row.place.thread))
    writes: dict[tuple[str, int], Write] = {}
    try:
        values = {channel: await chunks.join(value) for channel, value in row.values.items()}
        for call in calls_in(entry.value for entry in await _write_entries(mem, row.place)):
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
    async for row in _rows(mem, key_for(ROWS, *known), min(limit or _PAGE, _PAGE)):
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
        if key.startswith(WRITES):
            chunks = _Chunks(mem, CHUNKS + key.removeprefix(WRITES).partition(".")[0] + ".")
            written = [each for call in calls_in([value]) for each in call.values]
            return None, [(channel, await chunks.join(part)) for _, channel, part in written]
        if key.startswith(ROWS):
            row = unpack_row(value)
            later = key_for(ROWS, row.place.thread, row.place.namespace)
            if not await mem.list_named(later, after=key, limit=1, consistency="local"):
                loaded = await load(mem, row)
                return row.place, [*loaded.values.items()] if loaded else []
    except (_Deleted, TypeError, ValueError, zlib.error, MsgspecError):
        pass  # It is being deleted, or is someone's own key that only looks like ours.
    return None, []


def chat_key(thread: str) -> str:
    return key_for(CHAT, thread)


async def delete(mem: Memory, thread: str, choose: Callable[[list[Row]], list[Row]]) -> None:
    """Delete the rows that `choose` picks. They go last, so that a repeat finishes the job."""
    rows = await select(mem, thread, None, lambda _: True)
    doomed = {row.place for row in choose(rows)}
    if not doomed:
        return
    writes = {r.place: {e.key: e.value for e in await _write_entries(mem, r.place)} for r in rows}
    for keys in keys_to_delete(rows, doomed, writes):
        await for_each(mem.forget_named, keys)


async def copy_thread(mem: Memory, source: str, target: str) -> None:
    """The rows are read first and written last, so each finds all that it needs."""
    rows = await select(mem, source, None, lambda _: True)
    for root in (CHAT, CHUNKS, WRITES):
        old, new = key_for(root, source), key_for(root, target)
        async for page in _pages(mem, old):
            await _set_all(mem, [(new + each.key.removeprefix(old), each.value) for each in page])
    copies = [replace(row, place=row.place._replace(thread=target)) for row in reversed(rows)]
    await _set_all(mem, [(row_key(row.place), pack(row)) for row in copies])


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

    async def share(self, values: Iterable[Value]) -> None:
        for name in chunks_of(values):
            if await self._fetch(name) is not None:
                self._names[name[:_DIGEST_BYTES]] = name

    def split(self, value: Typed) -> Value:
        format, data = value
        names, start = [], _HEAD_BYTES
        for size in _CHUNK_SIZES:
            while start + size <= len(data):
                names.append(self._name(data[start : start + size]))
                start += size
        return Value(format, data[:_HEAD_BYTES], names, data[start:])

    async def write(self) -> None:
        new = self._new.items()
        await _set_all(self._mem, [(self._prefix + n.hex(), zlib.compress(c)) for n, c in new])

    async def join(self, value: Value) -> Typed:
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


async def _write_entries(mem: Memory, place: Place) -> list[Entry]:
    return await mem.list_named(key_for(WRITES, *place), consistency="local")


async def _row_at(mem: Memory, place: Place) -> Row | None:
    packed = await mem.fetch_named(row_key(place))
    return None if packed is None else unpack_row(packed)


async def _rows(mem: Memory, prefix: str, page: int) -> AsyncIterator[Row]:
    async for entries in _pages(mem, prefix, page):
        for entry in entries:
            yield unpack_row(entry.value)


async def _pages(mem: Memory, prefix: str, size: int = _PAGE) -> AsyncIterator[list[Entry]]:
    """From the last key to the first."""
    after = None
    while page := await mem.list_named(prefix, limit=size, after=after, reverse=True):
        yield page
        if len(page) < size:
            return
        after = page[-1].key
