"""Which users have memories in each second, so that a whole namespace can be read in order.

    ACTIVITY  namespace kind | second user   -> empty

A memory with a user and no agent is listed only in BY_USER. To merge every user's list would cost
a seek for each user. With these rows, a page merges only the users of the seconds that it covers.
A row exists exactly while that user's list has an entry in that second, so the messages of one
write share it.
"""

from collections.abc import Iterator
from heapq import merge
from itertools import groupby

from logmem_projections.rows.keys import (
    ABSENT,
    ACTIVITY,
    BY_USER,
    OFFSET,
    PAST,
    TIMED_POSITION,
    split_tokens,
)
from logmem_projections.storage.scans import Budget, Transaction, rows_between

SECOND = 1_000_000

_PLACE = -TIMED_POSITION.size


def key_for(entry: bytes) -> bytes:
    """The key of the row that stands for this BY_USER key."""
    namespace, user, _, kind = split_tokens(entry[:_PLACE])
    return ACTIVITY + namespace + kind + _second_of(entry[_PLACE:]) + user


def update(txn: Transaction, entry: bytes) -> None:
    """Call after this BY_USER key has been written or deleted."""
    stream, second = entry[:_PLACE], _second_of(entry[_PLACE:])
    if any(rows_between(txn, stream + second, stream + _after(second))):
        txn.put(key_for(entry), b"")
    else:
        txn.delete(key_for(entry))


def entries(
    txn: Transaction, stream: bytes, low: bytes, high: bytes, forwards: bool, budget: Budget
) -> Iterator[tuple[bytes, bytes]]:
    """The BY_USER rows behind one `stream` of ACTIVITY, in order, from place `low` up to `high`."""
    namespace, kind = split_tokens(stream)
    user_start = len(stream) + OFFSET.size
    first, end = stream + (low and _second_of(low)), stream + high[: OFFSET.size] + PAST
    active = (key for key, _ in rows_between(txn, first, end, forwards))
    for second, of_second in groupby(active, lambda key: key[len(stream) : user_start]):
        since, until, walks = max(low, second), min(high, _after(second)), []
        for key in of_second:
            budget.spend(1)
            own = BY_USER + namespace + key[user_start:] + ABSENT + kind
            walks.append(rows_between(txn, own + since, own + until, forwards))
        yield from walks[0] if len(walks) == 1 else merge(*walks, key=_place, reverse=not forwards)


def entries_after(txn: Transaction, stream: bytes, after: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The same entries, second by second but then user by user, from just past the key `after`.

    Each comes under a key to resume at. So a long walk visits each user once, and not once a page.
    """
    if after >= stream + PAST:
        return
    namespace, kind = split_tokens(stream)
    user_start, resumed = len(stream) + OFFSET.size, after[:_PLACE]
    for key, _ in rows_between(txn, max(stream, resumed), stream + PAST):
        second = key[len(stream) : user_start]
        own = BY_USER + namespace + key[user_start:] + ABSENT + kind
        since = after[_PLACE:] + b"\x00" if key == resumed else second
        for entry, row in rows_between(txn, own + since, own + _after(second)):
            yield key + entry[_PLACE:], row


def _place(row: tuple[bytes, bytes]) -> bytes:
    return row[0][_PLACE:]


def _second_of(place: bytes) -> bytes:
    return OFFSET.pack(OFFSET.unpack_from(place)[0] // SECOND * SECOND)


def _after(second: bytes) -> bytes:
    return OFFSET.pack(OFFSET.unpack(second)[0] + SECOND)
