"""The layout of the core projection's rows.

All tables share one LMDB database; a key's first byte is its table. Names become tokens, of which
none is a prefix of another, so a prefix scan can never run from `foo` into `foobar`.

    MEMORIES    namespace conversation user agent kind | offset          -> Item
    BY_USER     namespace user agent kind | time partition offset        -> MEMORIES key
    BY_AGENT    namespace agent kind | time partition offset             -> MEMORIES key
    IDS         namespace id user agent conversation                     -> kind offset, or empty
    TOMBSTONES  namespace user agent conversation | partition id         -> IDS key
    FEEDBACK    MEMORIES key | feedback id                               -> Feedback
    VECTORS     MEMORIES key                                             -> the caller's vector
    NAMED       namespace user agent conversation | key                  -> NamedRow
    EXPIRING    time | MEMORIES key or NAMED key                         -> empty
    CLEARS      namespace user agent conversation kind | partition       -> offset
    KEYED       BY_USER key or BY_AGENT key, of a memory with a key      -> MEMORIES key
    RATED       the same, of one that also has feedback                  -> MEMORIES key
    BY_KEY      namespace user agent key conversation | offset           -> MEMORIES key
    SET_ASIDE   partition offset                                         -> why

BY_AGENT leaves out a memory with a user and no agent: see fold/activity.py. KEYED and RATED do not.
BY_KEY lists only what a user asserted within a conversation. An Item with no key, sources or
revision is stored without its last fields: see `pack_item` in types.py.

The other tables are described in the modules of fold/ that write them. Those with capital letters
are bookkeeping, which batching and purging change.
"""

from datetime import UTC, datetime
from functools import lru_cache
from hashlib import blake2b
from struct import Struct
from typing import NamedTuple

from logmem_projections.format.events import Scope

MEMORIES = b"m"
BY_USER = b"u"
BY_AGENT = b"a"
IDS = b"i"
TOMBSTONES = b"t"
FEEDBACK = b"f"
VECTORS = b"v"
NAMED = b"n"
EXPIRING = b"e"
CLEARS = b"c"
VERSIONS = b"k"
BOUNDARIES = b"b"
SOURCES = b"s"
FORGET_ALLS = b"d"
REVISIONS = b"r"
UPGRADES = b"g"
USAGE = b"q"
LAPSES = b"l"
HORIZONS = b"h"
GAPS = b"p"
OUTLINES = b"o"
PLACES = b"w"
BY_AGE = b"y"
IDLING = b"j"
ACTIVITY = b"z"
GAP_CLEARS = b"A"
# The three indexes of facts share a letter.
FACTS = b"x"
KEYED, RATED, BY_KEY = FACTS + b"k", FACTS + b"r", FACTS + b"b"
OUTDATED = b"V"
UNERASED = b"U"
INTERVALS = b"J"
PENDING = b"W"
NEWER = b"N"
CITATIONS = b"D"
CITED_IDS = b"E"
GONE = b"G"
ORPHANS = b"F"
OUTCOMES = b"O"
INTENTS = b"I"
RESULTS = b"R"
RESULT_BYTES = b"B"
PURGES = b"P"
CHANGES = b"C"
# What a purge works out beside its own fold. It sorts after every table.
PURGE_NOTES = b"~"

# The first byte of the rows that every store and projection keeps about itself.
OWN = b"\x00"
SET_ASIDE = OWN + b"x"

ABSENT = b"\x00"
# Sorts after whatever follows a prefix: no token, time, offset or UTF-8 text starts with it.
PAST = b"\xff"
HASHED = 0xFE
DIGEST_BYTES = 16
# Generated ids stay readable, so they sort by time and fill pages in order.
INLINE_BYTES = 28
KEY_HEAD_BYTES = 256

OFFSET = Struct(">Q")
PARTITION = Struct(">H")
POSITION = Struct(">HQ")
TIMED_POSITION = Struct(">QHQ")

_YEAR_ONE = datetime.min.replace(tzinfo=UTC)
_LENGTHS = [bytes([length]) for length in range(INLINE_BYTES + 1)]

Pattern = tuple[bytes | None, ...]


def token(name: str | None) -> bytes:
    if name is None:
        return ABSENT
    raw = name.encode()
    if len(raw) <= INLINE_BYTES:
        return _LENGTHS[len(raw)] + raw
    return b"\xfe" + blake2b(raw, digest_size=DIGEST_BYTES).digest()


def past_tokens(key: bytes, start: int, count: int) -> int:
    """Where the `count` tokens that begin at `start` end."""
    for _ in range(count):
        start += 1 + (DIGEST_BYTES if key[start] == HASHED else key[start])
    return start


def split_tokens(key: bytes) -> list[bytes]:
    """Of a table's letter followed by tokens alone."""
    found, start = [], 1
    while start < len(key):
        found.append(key[start : (start := past_tokens(key, start, 1))])
    return found


def micros(moment: datetime) -> int:
    """Microseconds since year 1, which sort as unsigned bytes."""
    age = moment - _YEAR_ONE
    return (age.days * 86_400 + age.seconds) * 1_000_000 + age.microseconds


def time_key(moment: datetime) -> bytes:
    return OFFSET.pack(micros(moment))


class Tokens(NamedTuple):
    """A scope's tokens, and the prefixes of the rows that it owns exactly."""

    namespace: bytes
    user: bytes
    agent: bytes
    conversation: bytes
    owner: bytes
    named: bytes

    def wanted(self) -> Pattern:
        """User, agent and conversation as a filter, where None matches anything."""
        names = (self.user, self.agent, self.conversation)
        return tuple([None if name == ABSENT else name for name in names])

    def id_key(self, memory_id: str) -> bytes:
        return IDS + self.namespace + token(memory_id) + self.owner


@lru_cache(maxsize=16384)
def tokens(scope: Scope) -> Tokens:
    namespace, user, agent = token(scope.namespace), token(scope.user), token(scope.agent)
    conversation = token(scope.conversation)
    owner = user + agent + conversation
    return Tokens(namespace, user, agent, conversation, owner, NAMED + namespace + owner)


def named_key(prefix: bytes, key: str) -> bytes:
    """A long key keeps its head, so that listing by prefix still finds it."""
    raw = key.encode()
    if len(raw) <= KEY_HEAD_BYTES:
        return prefix + raw
    return prefix + raw[:KEY_HEAD_BYTES] + b"\xfe" + blake2b(raw, digest_size=DIGEST_BYTES).digest()
