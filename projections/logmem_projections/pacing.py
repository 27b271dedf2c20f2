"""Long work on a thread lets its event loop have a turn every millisecond.

Python would switch by itself every five, but the loop loses the interpreter at each LMDB call, and
then waits those five again. So a short call could take a hundred times as long as it does alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from time import monotonic
from typing import TypeVar

_T = TypeVar("_T")
Schedule = Callable[[Callable[[], None]], object]

_SLICE_SECONDS = 0.001
# After a turn longer than this the next slice grows too, so a busy loop leaves a third of the time.
_USUAL_TURN = 0.002
# The loop may be blocked, even on something that this thread holds.
_LONGEST_WAIT = 0.01
# A call takes several rounds of the loop, as one future wakes the next. A turn has room for them.
_ROUNDS_PER_TURN = 4


class _Thread(threading.local):
    schedule: Schedule | None = None
    due = 0.0


_thread = _Thread()


def give_way_to(schedule: Schedule) -> None:
    """From now on in this thread. `schedule` has the loop call a function."""
    _thread.schedule = schedule


def give_way() -> None:
    """Call it often, and never while holding a lock that short calls need."""
    if _thread.schedule is None or monotonic() < _thread.due:
        return
    turn, began = threading.Lock(), monotonic()
    turn.acquire()
    with suppress(RuntimeError):  # The loop has closed.
        _after(_ROUNDS_PER_TURN, _thread.schedule, turn.release)
        turn.acquire(timeout=_LONGEST_WAIT)
    now = monotonic()
    _thread.due = now + _SLICE_SECONDS * max(min(now - began, _LONGEST_WAIT) / _USUAL_TURN, 1)


def paced(items: Iterable[_T], every: int) -> Iterable[_T]:
    """The same items, read `every` at a time, giving way in between."""
    return items if _thread.schedule is None else chain.from_iterable(_runs(iter(items), every))


def _after(rounds: int, schedule: Schedule, then: Callable[[], None]) -> None:
    schedule(then if rounds == 1 else partial(_after, rounds - 1, schedule, then))


def _runs(items: Iterator[_T], size: int) -> Iterator[list[_T]]:
    while run := list(islice(items, size)):
        yield run
        if len(run) == size:
            give_way()
