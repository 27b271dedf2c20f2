"""The journal's two files. A commit is one frame in `journal`, and one sync.

    journal        frames, each: salt | length | checksum | each partition's values
    journal.tail   how far the frames are durable, and whether a writer is in the middle of one

The file is filled with zeros first, so that a sync has no size or block map to write. It is used
again after each checkpoint. Each such *lap* has a random salt, so an older lap's frames mean
nothing, and no stored text can pass for a frame. The tail is shared memory, and is never synced.
It moves only after a sync, so whatever of it reaches the disk is never ahead of the frames.
"""

import mmap
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from struct import Struct as Layout
from zlib import crc32

from msgspec import Struct

from logmem.logs.embedded.segments import damaged
from logmem_projections.rows.types import unpacker
from logmem_projections.storage import system
from logmem_projections.storage.files import DiskFault

JOURNAL_BYTES = 1024 * 1024

_FRAMES, _TAIL = "journal", "journal.tail"
_TAIL_BYTES = 16
_HEAD = Layout(">8sII")
_POSITION_BITS = 32

Values = Mapping[int, list[bytes]]

_unpack_values = unpacker(dict[int, list[bytes]])


class Lap(Struct, frozen=True, array_like=True):
    number: int
    salt: bytes


def lap_after(lap: Lap | None) -> Lap:
    return Lap(lap.number + 1 if lap else 1, os.urandom(8))


def place_of(mark: int) -> tuple[int, int]:
    """The lap's number and the position that a tail's mark stands for."""
    return divmod(mark, 1 << _POSITION_BITS)


class Journal:
    """`folder` is a descriptor. Whoever changes anything holds the log's write lock."""

    def __init__(self, folder: int) -> None:
        self._file = _opened(folder, _FRAMES, JOURNAL_BYTES)
        weakref.finalize(self, os.close, self._file).atexit = False
        tail = _opened(folder, _TAIL, _TAIL_BYTES)
        try:
            # Whole aligned words, so that no reader sees half of a change.
            self.tail = memoryview(mmap.mmap(tail, _TAIL_BYTES)).cast("Q")
        finally:
            os.close(tail)

    @property
    def is_unfinished(self) -> bool:
        return bool(self.tail[1])

    def begin(self) -> None:
        self.tail[1] = 1

    def publish(self, lap: Lap, position: int) -> int:
        self.tail[0] = mark = lap.number << _POSITION_BITS | position
        self.tail[1] = 0
        return mark

    def write(self, lap: Lap, position: int, body: bytes) -> int:
        """Durably add a frame, and return where it ends."""
        frame = _HEAD.pack(lap.salt, len(body), crc32(body, position)) + body
        self._write_durably(frame, position)
        return position + len(frame)

    def frames(self, lap: Lap, start: int, end: int) -> Iterator[tuple[Values, int]]:
        """Each with where it ends, up to the first that is not whole."""
        data, at = os.pread(self._file, min(end, JOURNAL_BYTES) - start, start), 0
        while (body := _body_at(data, at, start, lap)) is not None:
            at += _HEAD.size + len(body)
            yield _unpack_values(body), start + at

    def recover(self, lap: Lap, start: int) -> int:
        """Make durable the frames past the tail, whose writer has died. Returns where they end.

        A frame is begun only once the one before is durable. So a bad one that is the last was
        torn, and never acknowledged, while one that a good one follows has been damaged.
        """
        end = max([after for _, after in self.frames(lap, start, JOURNAL_BYTES)], default=start)
        data, at = os.pread(self._file, JOURNAL_BYTES, 0), end
        while (at := data.find(lap.salt, at + 1)) >= 0:
            if _body_at(data, at, 0, lap) is not None:
                raise damaged(f"its journal fails a checksum at byte {end}")
        if end > start:
            # Written again, since a failed sync leaves pages that look clean and are not on disk.
            self._write_durably(data[start:end], start)
        return end

    def wipe(self) -> None:
        self._write_durably(bytes(JOURNAL_BYTES), 0)

    def _write_durably(self, data: bytes, position: int) -> None:
        _write(self._file, data, position)
        try:
            system.flush(self._file, data_only=True)
        except OSError as error:
            raise DiskFault(f"the log could not be synced ({error}): check the disk") from None


def has_room(position: int, body: bytes) -> bool:
    return position + _HEAD.size + len(body) <= JOURNAL_BYTES


def create(folder: int) -> None:
    remove(folder)
    # The tail begins unfinished, in case its maker dies before it publishes the first lap.
    for name, content in ((_FRAMES, bytes(JOURNAL_BYTES)), (_TAIL, bytes(8) + b"\1" * 8)):
        file = os.open(name, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=folder)
        try:
            # A page at a time, or the kernel may join pages, and write all of them at each sync.
            for start in range(0, len(content), mmap.PAGESIZE):
                _write(file, content[start : start + mmap.PAGESIZE], start)
            system.flush(file)
        finally:
            os.close(file)
    system.flush(folder)


def remove(folder: int) -> None:
    for name in (_FRAMES, _TAIL):
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


def _opened(folder: int, name: str, size: int) -> int:
    try:
        file = os.open(name, os.O_RDWR, dir_fd=folder)
    except FileNotFoundError:
        raise damaged(f"its file {name} is missing") from None
    if os.fstat(file).st_size != size:
        os.close(file)
        raise damaged(f"its file {name} has changed size")
    return file


def _write(file: int, data: bytes, position: int) -> None:
    while data:
        written = os.pwrite(file, data, position)
        data, position = data[written:], position + written


def _body_at(data: bytes, at: int, start: int, lap: Lap) -> bytes | None:
    if len(data) - at < _HEAD.size:
        return None
    salt, length, checksum = _HEAD.unpack_from(data, at)
    body = data[at + _HEAD.size : at + _HEAD.size + length] if salt == lap.salt else b""
    return body if body and len(body) == length and crc32(body, start + at) == checksum else None
