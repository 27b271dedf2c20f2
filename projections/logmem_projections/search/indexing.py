"""Making a scope's index agree with the core projection.

The index is fed from the core's live rows, never from events, and the core is read only while
the index's write lock is held. So forgotten content cannot enter it, and any process may repeat
any step.
"""

from array import array
from collections import Counter, defaultdict
from hashlib import blake2b
from itertools import compress

from logmem_projections.rows import keys
from logmem_projections.rows.keys import OFFSET
from logmem_projections.rows.types import Item, pack, unpack_item
from logmem_projections.search import layout
from logmem_projections.search.english import TIME_WORDS
from logmem_projections.search.following import Plan
from logmem_projections.search.layout import (
    AFTER,
    BEFORE,
    FEEDBACK,
    FIELDS,
    NOWHERE,
    NUMBER,
    POSTING_SLOTS,
    TABLE_SLOTS,
    THREAD,
    Document,
    Head,
)
from logmem_projections.search.terms import STOP, terms_of
from logmem_projections.search.text import EXPERIENCE_KIND, speaker_of, text_of
from logmem_projections.storage.scans import Transaction, rows_under

# Bounds on one transaction, so that the write lock is never held for long.
_STEP_MEMORIES = 2048
_STEP_TERMS = 100_000
_MAX_FEEDBACK = 1e9
_TIME_TERMS = frozenset(terms_of(" ".join(TIME_WORDS)))


class Overtaken(Exception):
    """Someone else has changed or emptied the index, so a plan no longer fits it."""


def update(txn: Transaction, core: Transaction, index: bytes, plan: Plan, now: int) -> Plan:
    """Take one step through a plan, and return what is left. The last step records its cursors."""
    head = layout.head_of(txn, index, plan.scope)
    if head.revision != plan.revision:
        raise Overtaken
    writer = _Writer(txn, index, head)
    done = plan.done
    for key in plan.stale[done : done + _STEP_MEMORIES]:
        row = core.get(key)
        item = None if row is None else unpack_item(row)
        if item and item.expires and keys.micros(item.expires) <= now:
            item = None
        writer.settle(key, item)
        done += 1
        if writer.terms_touched > _STEP_TERMS:
            break
    if done == len(plan.stale):
        head.cursors = plan.cursors
    writer.flush()
    return plan._replace(revision=head.revision, done=done)


class _Writer:
    """Gathers one transaction's changes, so that each packed row is rewritten once."""

    def __init__(self, txn: Transaction, index: bytes, head: Head) -> None:
        self._txn = txn
        self._index = index
        self._head = head
        self.terms_touched = 0
        self._blocks: dict[int, array[int]] = {}
        self._tails: dict[int, int] = {}
        self._added: defaultdict[tuple[str, int], dict[int, int]] = defaultdict(dict)
        self._removed: defaultdict[tuple[str, int], set[int]] = defaultdict(set)

    def settle(self, key: bytes, item: Item | None) -> None:
        stored = self._txn.get(layout.SLOTS + self._index + key)
        if item is not None:
            slot = self._add(key, item) if stored is None else NUMBER.unpack(stored)[0]
            self._rate(slot, item.feedback)
        elif stored is not None:
            self._remove(*NUMBER.unpack(stored))

    def flush(self) -> None:
        txn, index, head = self._txn, self._index, self._head
        for term, block in sorted(self._added.keys() | self._removed.keys()):
            self._write_postings(term, block)
        for block, cells in self._blocks.items():
            txn.put(layout.TABLE + index + NUMBER.pack(block), cells.tobytes())
        for thread, slot in self._tails.items():
            if slot:
                txn.put(self._tail_key(thread), NUMBER.pack(slot))
            else:
                txn.delete(self._tail_key(thread))
        expiring = layout.EXPIRING + index
        soonest = next(rows_under(txn, expiring), None)
        head.next_expiry = soonest and OFFSET.unpack_from(soonest[0], len(expiring))[0]
        revision = blake2b(pack(head), digest_size=keys.DIGEST_BYTES)
        for cells in self._blocks.values():
            revision.update(cells)
        head.revision = revision.digest()
        txn.put(layout.HEADS + index, pack(head))

    def _add(self, key: bytes, item: Item) -> int:
        txn, index, head = self._txn, self._index, self._head
        slot = head.free or head.slots
        if head.free:
            head.free = self._get(slot, AFTER)
        else:
            head.slots += 1
        text = text_of(item.content)
        counts = Counter(terms_of(text))
        length = sum([count for term, count in counts.items() if term[0] != STOP])
        counts[f"{layout.DAY}{item.at.toordinal()}"] = 1
        speaker = terms_of(speaker_of(text))[:1]
        counts.update([layout.SPEAKER + term for term in speaker])
        block = slot // POSTING_SLOTS
        for term, count in counts.items():
            self._added[term, block][slot] = layout.posting_code(count, length)
        self.terms_touched += len(counts)
        head.live += 1
        head.total_length += length

        thread, before = _thread_of(item), NOWHERE
        if _is_turn(item):
            before = self._tail(thread)
            self._tails[thread] = slot
            self._set(before, AFTER, slot)
        traits = _traits(text, counts, speaker)
        self._fill(slot, before, NOWHERE, thread, keys.micros(item.at), _place(item), traits, 0)

        expires = keys.micros(item.expires) if item.expires else None
        number = NUMBER.pack(slot)
        document = Document(key, " ".join(counts), length, expires)
        txn.put(layout.SLOTS + index + key, number)
        txn.put(layout.DOCUMENTS + index + number, pack(document))
        if expires:
            txn.put(layout.EXPIRING + index + OFFSET.pack(expires) + number, b"")
        return slot

    def _remove(self, slot: int) -> None:
        txn, index, head = self._txn, self._index, self._head
        number = NUMBER.pack(slot)
        document = layout.unpack_document(txn.pop(layout.DOCUMENTS + index + number) or b"")
        txn.delete(layout.SLOTS + index + document.key)
        if document.expires:
            txn.delete(layout.EXPIRING + index + OFFSET.pack(document.expires) + number)
        for term in document.terms.split(" "):
            self._removed[term, slot // POSTING_SLOTS].add(slot)
            self.terms_touched += 1
        head.live -= 1
        head.total_length -= document.length

        before, after = self._get(slot, BEFORE), self._get(slot, AFTER)
        self._set(before, AFTER, after)
        self._set(after, BEFORE, before)
        if not after:
            self._tails[self._get(slot, THREAD)] = before
        self._rate(slot, 0)
        self._fill(slot, NOWHERE, head.free, 0, 0, 0, 0, 0)
        head.free = slot

    def _rate(self, slot: int, feedback: float) -> None:
        old = self._get(slot, FEEDBACK)
        new = round(max(-_MAX_FEEDBACK, min(feedback, _MAX_FEEDBACK)) * layout.FEEDBACK_UNIT)
        if new != old:
            self._head.rated += bool(new) - bool(old)
            self._set(slot, FEEDBACK, new)

    def _write_postings(self, term: str, block: int) -> None:
        key = layout.term_prefix(self._index, term) + NUMBER.pack(block)
        slots, codes = layout.split_postings(self._txn.get(key, b""))
        if removed := self._removed.get((term, block)):
            kept = [slot not in removed for slot in slots]
            slots, codes = array("I", compress(slots, kept)), bytes(compress(codes, kept))
        if added := self._added.get((term, block)):
            slots.extend(added)
            codes += bytes(added.values())
        if codes:
            self._txn.put(key, slots.tobytes() + codes)
        else:
            self._txn.delete(key)

    def _tail(self, thread: int) -> int:
        if thread in self._tails:
            return self._tails[thread]
        row = self._txn.get(self._tail_key(thread))
        return NOWHERE if row is None else int(NUMBER.unpack(row)[0])

    def _tail_key(self, thread: int) -> bytes:
        return layout.TAILS + self._index + OFFSET.pack(thread)

    def _get(self, slot: int, field: int) -> int:
        return self._cells(slot)[slot % TABLE_SLOTS * FIELDS + field]

    def _set(self, slot: int, field: int, value: int) -> None:
        if slot != NOWHERE:
            self._cells(slot)[slot % TABLE_SLOTS * FIELDS + field] = value

    def _fill(self, slot: int, *fields: int) -> None:
        start = slot % TABLE_SLOTS * FIELDS
        self._cells(slot)[start : start + FIELDS] = array("q", fields)

    def _cells(self, slot: int) -> "array[int]":
        """The slot's block of the table, grown if the slot is new."""
        block, within = divmod(slot, TABLE_SLOTS)
        if (cells := self._blocks.get(block)) is None:
            row = self._txn.get(layout.TABLE + self._index + NUMBER.pack(block), b"")
            cells = self._blocks[block] = array("q", row)
        if (missing := (within + 1) * FIELDS - len(cells)) > 0:
            cells.extend([0] * missing)
        return cells


def _place(item: Item) -> int:
    """A number that no other memory has, and that is never 0."""
    return (item.partition << 52 | item.offset) + 1


def _is_turn(item: Item) -> bool:
    """An experience tells of one task, and owes nothing to whatever was stored next to it."""
    return item.conversation is not None and item.kind != EXPERIENCE_KIND


def _thread_of(item: Item) -> int:
    """One user's conversation. A memory that is no turn of one is a thread by itself."""
    if not _is_turn(item):
        return _place(item)
    names = keys.token(item.user) + keys.token(item.conversation)
    return int.from_bytes(blake2b(names, digest_size=8).digest()) >> 1


def _traits(text: str, terms: Counter[str], speaker: list[str]) -> int:
    traits = layout.ASKS if "? " in text or "?\n" in text or "？" in text or text[-1:] == "?" else 0
    if not _TIME_TERMS.isdisjoint(terms):
        traits |= layout.TELLS_TIME
    if speaker:
        traits |= layout.speaker_hash(speaker[0]) << layout.SPEAKER_SHIFT
    return traits
