"""The rows of the keyword index.

Each scope that has been searched has an index of its own, under a digest of the scope. So its
term statistics are its own, and what other scopes hold costs it nothing. In an index, each memory
has a small number, its slot, which is used again once the memory is gone.

    HEADS      index                  -> Head
    SLOTS      index MEMORIES key     -> slot
    DOCUMENTS  index slot             -> Document
    TABLE      index block            -> the fields of TABLE_SLOTS slots, as 64-bit integers
    POSTINGS   index term 0 block     -> slots, then one byte for each: see `posting_code`
    TAILS      index thread           -> the slot of a conversation's last memory
    EXPIRING   index time slot        -> empty

Packed numbers are in the machine's own byte order, as LMDB's files are.
"""

import struct
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import compress
from math import log
from operator import itemgetter
from typing import NamedTuple, TypeVar
from zlib import crc32

from msgspec import Struct

from logmem_projections.format.events import Scope
from logmem_projections.rows import keys
from logmem_projections.rows.types import unpacker
from logmem_projections.storage.scans import Transaction, rows_under

_T = TypeVar("_T")

VERSION = 1

HEADS = b"h"
SLOTS = b"s"
DOCUMENTS = b"d"
TABLE = b"t"
POSTINGS = b"p"
TAILS = b"l"
EXPIRING = b"e"

NUMBER = struct.Struct(">I")
TABLE_SLOTS = 256
POSTING_SLOTS = 4096
POSTING_BYTES = 5
# Slot 0 is never used, so it can stand for "none" and still be looked up.
NOWHERE = 0

# The fields of a slot in TABLE. A free slot is all zeros, but for the next free one in AFTER.
BEFORE, AFTER, THREAD, TIME, PLACE, TRAITS, FEEDBACK = range(7)
FIELDS = 7
# TRAITS holds these flags, and above them the speaker's hash.
ASKS, TELLS_TIME, SPEAKER_SHIFT = 1, 2, 2
FEEDBACK_UNIT = 1_000_000
# A memory's day is indexed as a term: this mark, and the day's ordinal.
DAY = "@"
# So is its speaker, which tells a query whether any of its words names one.
SPEAKER = ":"

_LENGTH_STEP = 1.3
_MAX_COUNT = 8


class Head(Struct, array_like=True):
    """The index holds every change to its scope up to `cursors`, which is None until built.

    `revision` is new with each commit, so that readers know when their copies and plans are good.
    """

    scope: Scope
    cursors: tuple[int, ...] | None = None
    revision: bytes = b""
    live: int = 0
    total_length: int = 0
    rated: int = 0
    slots: int = 1
    free: int = NOWHERE
    next_expiry: int | None = None


class Document(Struct, array_like=True):
    """What it takes to remove a memory once the core has dropped its content."""

    key: bytes
    terms: str
    length: int
    expires: int | None


class _DocumentKey(Struct, array_like=True):
    key: bytes


unpack_head = unpacker(Head, "keywords")
unpack_document = unpacker(Document, "keywords")
_unpack_key = unpacker(_DocumentKey, "keywords")


class Table:
    """What ranking needs of each memory, by column and then by slot."""

    def __init__(self, txn: Transaction, index: bytes) -> None:
        cells = memoryview(b"".join([row for _, row in rows_under(txn, TABLE + index)])).cast("q")
        self.size = cells.nbytes
        self.before = cells[BEFORE::FIELDS]
        self.after = cells[AFTER::FIELDS]
        self.thread = cells[THREAD::FIELDS]
        self.time = cells[TIME::FIELDS]
        self.place = cells[PLACE::FIELDS]
        self.traits = cells[TRAITS::FIELDS]
        self.feedback = cells[FEEDBACK::FIELDS]

    @cached_property
    def rated(self) -> list[int]:
        return list(compress(range(len(self.feedback)), self.feedback))


class Snapshot(NamedTuple):
    """One scope's index at one moment, and the core at that moment or later."""

    core: Transaction
    txn: Transaction
    index_id: bytes
    head: Head
    table: Table


def pick(column: Sequence[_T], slots: Collection[int]) -> Sequence[_T]:
    """The column's value for each slot. Twice as fast as a loop, on the hottest path there is."""
    return itemgetter(*slots)(column) if len(slots) > 1 else [column[slot] for slot in slots]


def index_of(names: Iterable[bytes], log_id: str) -> bytes:
    """`names` are a scope's namespace, user, agent and conversation tokens."""
    identity = b"%d:%b%b" % (VERSION, keys.token(log_id), b"".join(names))
    return blake2b(identity, digest_size=keys.DIGEST_BYTES).digest()


def index_in(key: bytes) -> bytes:
    """The index that a row of any table belongs to."""
    return key[1 : 1 + keys.DIGEST_BYTES]


def head_of(txn: Transaction, index: bytes, scope: Scope) -> Head:
    row = txn.get(HEADS + index)
    return Head(scope) if row is None else unpack_head(row)


def memory_key(txn: Transaction, index: bytes, slot: int) -> bytes:
    return _unpack_key(txn.get(DOCUMENTS + index + NUMBER.pack(slot), b"")).key


def speaker_hash(term: str) -> int:
    return crc32(term.encode()) + 1


def term_prefix(index: bytes, term: str) -> bytes:
    return b"%b%b%b\x00" % (POSTINGS, index, term.encode())


def split_postings(row: bytes) -> tuple["array[int]", bytes]:
    codes_start = len(row) - len(row) // POSTING_BYTES
    return array("I", row[:codes_start]), row[codes_start:]


@lru_cache(maxsize=4096)
def posting_code(count: int, length: int) -> int:
    """A term's count and its memory's length in one byte. BM25 needs neither exactly."""
    step = round(log(max(length, 1), _LENGTH_STEP))
    return min(step, 31) * _MAX_COUNT + min(count, _MAX_COUNT) - 1


def count_and_length(code: int) -> tuple[int, float]:
    step, extra = divmod(code, _MAX_COUNT)
    return extra + 1, _LENGTH_STEP**step
