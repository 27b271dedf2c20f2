"""One corpus's index, in memory: segments of postings, and a table of what ranking needs.

Each document has a number, given in the order of arrival. A document never changes: when its row
does, it dies and a new one takes its place. Number 0 is never given, so it can stand for "none"
and still be looked up. Only one thread may use an index at a time.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from logmem_projections.pacing import give_way, paced
from logmem_projections.search import cues, segment
from logmem_projections.search.english import TIME_WORDS
from logmem_projections.search.first_uses import BYTES_PER_WORD, FirstUses
from logmem_projections.search.segment import COUNT_BITS, Floats, Mask, Numbers, Segment
from logmem_projections.search.terms import Analyzer, chunks_of, is_unspaced
from logmem_projections.search.text import speaker_of

_D = TypeVar("_D", bound=np.dtype[Any])

# The table's columns. Those before BEFORE are stored, and the rest are derived from them.
FINGERPRINT, TIME, EXPIRES, PLACE, CONVERSATION, KIND, FEEDBACK = range(7)
FACT, SPEAKER, TRAITS, LENGTH, SKETCH, BEFORE, AFTER, NEW_WORDS, THREAD, GROUP = range(7, 17)
STORED_COLUMNS = BEFORE
# The flags in TRAITS. No filter may judge a document that REDIRECTS by its own columns.
ASKS, TELLS_TIME, REDIRECTS, CITES = 1, 2, 4, 8
# A document TELLS something unless it is a machine's turn or only asks. What it tells may be
# PERSONAL, and may be of CHANGES. It STATES if it is personal, or is the user's turn.
TELLS, PERSONAL, CHANGES, STATES = 16, 32, 64, 128
# It has a name in the middle of a sentence. It is a line of the user's, or of a named person's.
NAMES, BY_USER, BY_PERSON = 256, 512, 1024
NEVER = 2**62

# Segments stop merging at this size, so that no merge or write takes long.
_SEGMENT_DOCUMENTS = 16_384
_SEGMENT_BYTES = 8 * 2**20
_MERGED_AT_ONCE = 4
_LINKED_ONE_BY_ONE = 64
_BYTES_PER_KEY = 200
_BYTES_WHEN_EMPTY = 4096


class Document(Struct, gc=False):
    """`columns` are those before FACT. `fields` are the terms that narrow a filter.

    The versions of a fact share a `fact` other than 0, and a match of any leads to the same one.

    Neither this nor a tuple of strings stays with the garbage collector. A large build's lists
    would set off full collections, each of which stops the event loop for tens of milliseconds.
    """

    key: bytes
    text: str
    fields: tuple[str, ...]
    columns: tuple[int, ...]
    fact: int = 0
    cites: bool = False
    role: str = ""


class Index:
    def __init__(self, analyzer: Analyzer) -> None:
        self.analyzer = analyzer
        # The index holds every change up to these cursors. None until it is built.
        self.cursors: tuple[int, ...] | None = None
        self.segments: list[Segment] = []
        self.keys = [b""]
        self.numbers: dict[bytes, int] = {}
        self.table: Numbers = np.zeros((GROUP + 1, 1), np.int64)
        self.live: Mask = np.zeros(1, np.bool_)
        self.total_length = 0
        self.speakers = Counter[int]()
        self.next_expiry = NEVER
        self.rated = False
        # Every trait that some document has had.
        self.traits = 0
        # Figures for every document that are worked out on demand, and kept until any changes.
        self.derived: dict[Hashable, Floats] = {}
        # How many documents have come or gone since the index was stored, and their postings.
        self.unsaved_documents = self.unsaved_postings = 0
        # For the latest filters that the postings cannot answer, which documents pass.
        self.verdicts: dict[str, Mask] = {}
        # The number that stands for all of a fact's versions in GROUP.
        self._groups: dict[int, int] = {}
        self._first_uses = FirstUses()
        # Each conversation's last turn. None while the turns need linking again.
        self._last_turns: dict[int, int] | None = {}

    @property
    def size(self) -> int:
        """One more than the highest number given."""
        return len(self.keys)

    @property
    def dead(self) -> int:
        return len(self.keys) - 1 - len(self.numbers)

    @property
    def nbytes(self) -> int:
        held = self.table.nbytes + _BYTES_PER_KEY * self.size + _BYTES_WHEN_EMPTY
        held += BYTES_PER_WORD * len(self._first_uses.firsts)
        return held + sum([each.nbytes for each in self.segments])

    def column(self, column: int) -> Numbers:
        return self.table[column, : len(self.keys)]

    def postings_of(self, term: str) -> bytes:
        """Those of live documents, in order, as the bytes of an array."""
        found = b""
        for each in self.segments:
            place = bisect_left(terms := each.terms, term)
            if place < len(terms) and terms[place] == term:
                found += each.view[each.starts[place] : each.starts[place + 1]]
        if found and self.dead:
            postings = np.frombuffer(found, np.uint32)
            return postings[self.live.take(postings >> COUNT_BITS)].tobytes()
        return found

    def add(self, documents: Sequence[Document]) -> None:
        """Each replaces any document that has its key."""
        analyzer = self.analyzer
        chunks = [
            (*chunks_of(document.text), *document.fields) for document in paced(documents, 32)
        ]
        built = segment.build(self.size, chunks, analyzer, _time_terms(analyzer))
        rows = []
        for _, text, _, columns, fact, cites, role in map(astuple, paced(documents, 32)):
            speaker = speaker_code(label := speaker_of(text), analyzer)
            traits = (
                _traits(text, label, speaker_code(role, analyzer) or speaker, analyzer)
                | cites * CITES
            )
            rows.append((*columns, fact, speaker, traits, 0, 0))
        give_way()
        table = np.array(rows, np.int64).T
        table[TRAITS] |= built.marked * TELLS_TIME | (table[FACT] != 0) * REDIRECTS
        table[LENGTH], table[SKETCH] = built.lengths, built.sketches
        self.append(built.segment, [document.key for document in documents], table)
        self.unsaved_documents += len(documents)
        self.unsaved_postings += len(built.segment.postings)

    def append(self, added: Segment, keys: list[bytes], table: Numbers) -> None:
        """An empty key marks a dead document."""
        first, end = self.size, self.size + len(keys)
        if end > len(self.live):
            self.table, self.live = grown(self.table, end), grown(self.live, end)
        live = np.fromiter(map(bool, keys), np.bool_, len(keys))
        self.segments.append(added)
        self.derived.clear()
        self.keys += keys
        self.live[first:end] = live
        self.table[:STORED_COLUMNS, first:end] = table
        self.table[THREAD : GROUP + 1, first:end] = np.arange(first, end)
        for place in table[FACT].nonzero()[0].tolist():
            group = self._groups.setdefault(int(table[FACT, place]), first + place)
            self.table[GROUP, first + place] = group
        give_way()
        self._first_uses.add(added, self.live, *self._use_columns())
        table = table[:, live]
        self.total_length += int(table[LENGTH].sum())
        self.speakers.update(table[SPEAKER].tolist())
        self.next_expiry = int(table[EXPIRES].min(initial=self.next_expiry))
        self.rated |= bool(table[FEEDBACK].any())
        self.traits |= int(np.bitwise_or.reduce(table[TRAITS]))
        if len(keys) > _LINKED_ONE_BY_ONE:
            self._last_turns = None
        for number, key in paced(enumerate(keys, first), 1024):
            if key:
                old = self.numbers.get(key, 0)
                if self._last_turns is not None:
                    self._link(number, old, self._last_turns)
                if old:
                    self._bury(old)
                self.numbers[key] = number
        self._first_uses.pass_on(self.postings_of, *self._use_columns())

    def remove(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if number := self.numbers.pop(key, 0):
                if self._last_turns is not None and self.table[CONVERSATION, number]:
                    before, after = self.table[BEFORE : AFTER + 1, number].tolist()
                    self._join(before, after, int(self.table[CONVERSATION, number]))
                self._bury(number)
        self._first_uses.pass_on(self.postings_of, *self._use_columns())

    def expire(self, now: int) -> None:
        if self.next_expiry <= now:
            expires, live = self.column(EXPIRES), self.live[: self.size]
            self.remove([self.keys[n] for n in np.flatnonzero(live & (expires <= now)).tolist()])
            self.next_expiry = int(expires[live].min(initial=NEVER))

    def mergeable(self, *, fully: bool = False) -> list[Segment]:
        """The newest segments, if enough are of like size. So each posting is merged few times.

        To merge `fully` is to take as many as fit in one.
        """
        run: list[Segment] = []
        documents = weight = 0
        for older in reversed(self.segments):
            fits = documents + older.size <= _SEGMENT_DOCUMENTS
            fits &= weight + older.nbytes <= _SEGMENT_BYTES
            if run and not (fits and (fully or older.nbytes <= 2 * weight)):
                break
            run.insert(0, older)
            documents, weight = documents + older.size, weight + older.nbytes
        return run if len(run) >= (2 if fully else _MERGED_AT_ONCE) else []

    def merge(self, newest: list[Segment]) -> None:
        self.segments[-len(newest) :] = [segment.merge(newest, self.live)]

    @property
    def is_linked(self) -> bool:
        return self._last_turns is not None

    def link_turns(self) -> None:
        """Chain each conversation's turns in log order, whatever order they arrived in."""
        table = self.table
        turns = np.flatnonzero(self.live[: self.size] & (self.column(CONVERSATION) != 0))
        turns = turns[np.lexsort((table[PLACE, turns], table[CONVERSATION, turns]))]
        conversations = table[CONVERSATION, turns]
        opens = conversations != np.append(0, conversations[:-1])
        closes = np.roll(opens, -1)
        table[BEFORE, turns] = np.where(opens, 0, np.roll(turns, 1))
        table[AFTER, turns] = np.where(closes, 0, np.roll(turns, -1))
        table[THREAD, turns] = turns[opens][opens.cumsum() - 1]
        lasts = zip(conversations[closes].tolist(), turns[closes].tolist(), strict=True)
        self._last_turns = dict(lasts)

    def _link(self, number: int, replaced: int, last_turns: dict[int, int]) -> None:
        table = self.table
        if not (conversation := int(table[CONVERSATION, number])):
            return
        before, after = last_turns.get(conversation, 0), 0
        if replaced:
            before, after = table[BEFORE : AFTER + 1, replaced].tolist()
        elif table[PLACE, before] > table[PLACE, number]:
            self._last_turns = None
            return
        table[THREAD, number] = table[THREAD, before or after or number]
        self._join(before, number, conversation)
        self._join(number, after, conversation)

    def _join(self, before: int, after: int, conversation: int) -> None:
        assert self._last_turns is not None
        if before:
            self.table[AFTER, before] = after
        if after:
            self.table[BEFORE, after] = before
        elif before:
            self._last_turns[conversation] = before
        else:
            del self._last_turns[conversation]

    def _use_columns(self) -> tuple[Numbers, Numbers, Numbers]:
        return self.table[TIME], self.table[PLACE], self.table[NEW_WORDS]

    def _bury(self, number: int) -> None:
        self._first_uses.bury(number)
        self.derived.clear()
        self.live[number] = False
        self.keys[number] = b""
        self.total_length -= int(self.table[LENGTH, number])
        self.speakers[int(self.table[SPEAKER, number])] -= 1
        self.unsaved_documents += 1


def grown(array: "np.ndarray[Any, _D]", size: int) -> "np.ndarray[Any, _D]":
    """A copy whose last axis has room for `size` and some more, filled with zeros."""
    larger = np.zeros((*array.shape[:-1], size + size // 4), array.dtype)
    larger[..., : array.shape[-1]] = array
    return larger


@lru_cache(maxsize=4096)
def name_code(name: str | None) -> int:
    """A kind's or a speaker's number in the table, which is 0 for none."""
    if name is None:
        return 0
    return int.from_bytes(blake2b(name.encode(), digest_size=7).digest()) + 1


@lru_cache(maxsize=1024)
def speaker_code(label: str, analyzer: Analyzer) -> int:
    """A speaker is known by their first name, which in Chinese is the last pair of characters."""
    terms = analyzer.terms(label)
    return name_code(terms[-1 if is_unspaced(label) else 0] if terms else None)


@lru_cache(maxsize=32)
def role_codes(labels: tuple[str, ...], analyzer: Analyzer) -> frozenset[int]:
    return frozenset(speaker_code(label, analyzer) for label in labels)


def _traits(text: str, label: str, speaker: int, analyzer: Analyzer) -> int:
    asks = "?" in text and ("? " in text or "?\n" in text or text.endswith("?"))
    traits = ASKS if asks or "？" in text else 0
    if speaker and speaker in role_codes(cues.MACHINES, analyzer):
        return traits
    if speaker in role_codes(cues.USERS, analyzer):
        traits |= BY_USER
    elif speaker:
        traits |= BY_PERSON | cues.has_a_name(text, len(label)) * NAMES
    if not (told := cues.told_in(text[len(label) + 1 :] if label else text)).text:
        return traits
    if cues.FIRST_PERSON.found_in(told):
        traits |= PERSONAL | STATES
    elif traits & BY_USER:
        traits |= STATES
    return traits | TELLS | bool(cues.CHANGE.found_in(told)) * CHANGES


@lru_cache(maxsize=8)
def _time_terms(analyzer: Analyzer) -> frozenset[str]:
    return frozenset([*analyzer.terms(" ".join(TIME_WORDS)), *cues.UNSPACED_TIME_WORDS])
