"""The file `length`: how many offsets the log is known to have reached, over all its partitions.

Checksums show that a row has changed, but not that it is the newest. LMDB's own pages have none,
and one flipped bit in a meta page or a page number leads LMDB to an older commit whose rows are
all valid. So each append also notes the new length outside LMDB, and opening compares the two.

The length is written after the records are durable, and is never synced. It may be behind the log
or unreadable, which proves nothing, but it is never ahead of a whole log.
"""

import os
import weakref
from contextlib import suppress
from struct import Struct

from logmem.logs.embedded.segments import damaged
from logmem_projections.fold.projector import Cursors

# The length and its complement, so that damage to this file is not taken for damage to the log.
_NOTE = Struct(">QQ")
_ALL_BITS = 2**64 - 1


class Length:
    """Read it before the log's ends, since another process may append to both meanwhile."""

    def __init__(self, folder: int) -> None:
        self._file = os.open("length", os.O_RDWR | os.O_CREAT, 0o600, dir_fd=folder)
        self.close = weakref.finalize(self, os.close, self._file)
        self.close.atexit = False
        length, complement = _NOTE.unpack(os.pread(self._file, _NOTE.size, 0).ljust(_NOTE.size))
        self._noted = length if length ^ complement == _ALL_BITS else 0

    def check(self, ends: Cursors) -> None:
        if (missing := self._noted - sum(ends)) > 0:
            raise damaged(f"it ends {missing:,} offsets before its last acknowledged write")

    def note(self, length: int) -> None:
        """For the holder of the log's write lock."""
        with suppress(OSError):  # The write is durable, and must not be reported as failed.
            os.pwrite(self._file, _NOTE.pack(length, length ^ _ALL_BITS), 0)
