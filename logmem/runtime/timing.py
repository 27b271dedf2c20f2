"""Deadlines, and the clock that stamps events."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Call: TypeAlias = Callable[_P, Coroutine[Any, Any, _T]]

_TOLERATED_STEP_BACK = 1_000_000
_call_began: ContextVar[float | None] = ContextVar("logmem_call_began", default=None)


def deadline_in(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds


def seconds_until(deadline: float) -> float:
    return deadline - asyncio.get_running_loop().time()


def call_began(loop: asyncio.AbstractEventLoop | None = None) -> float:
    """When the public call that is under way began, or now if it takes only one step."""
    began = _call_began.get()
    return (loop or asyncio.get_running_loop()).time() if began is None else began


@contextmanager
def call_begun_at(began: float | None) -> Iterator[None]:
    token = _call_began.set(began)
    try:
        yield
    finally:
        _call_began.reset(token)


def restart_call() -> None:
    """Give the call under way its whole timeout again, after a wait that was not the store's."""
    if _call_began.get() is not None:
        _call_began.set(asyncio.get_running_loop().time())


def one_deadline(call: _Call[_P, _T]) -> _Call[_P, _T]:
    """For a call of several steps, which share its timeout instead of having one each."""

    @wraps(call)
    async def timed(*arguments: _P.args, **options: _P.kwargs) -> _T:
        with call_begun_at(call_began()):
            return await call(*arguments, **options)

    return timed


class Pause:
    """A sleep that someone else can end early."""

    def __init__(self) -> None:
        self._over: asyncio.Future[None] | None = None

    async def wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._over = loop.create_future()
        timer = loop.call_later(seconds, self.cut_short)
        try:
            await self._over
        finally:
            timer.cancel()

    def cut_short(self) -> None:
        if self._over is not None and not self._over.done():
            self._over.set_result(None)


class Clock:
    """Tests pass their own `nanoseconds` and `entropy`, so they never sleep."""

    def __init__(
        self,
        nanoseconds: Callable[[], int] = time.time_ns,
        entropy: Callable[[int], bytes] = os.urandom,
    ) -> None:
        self._nanoseconds = nanoseconds
        self._entropy = entropy
        self._writer = entropy(7).hex()
        self._last = 0

    def now(self) -> datetime:
        return datetime.fromtimestamp(self._nanoseconds() // 1000 / 1e6, UTC)

    def nonce(self) -> str:
        """An id that any thread may ask for."""
        return self._entropy(14).hex()

    def stamp(self) -> tuple[datetime, str]:
        """A time and an id, each later than the last, so one writer's events never tie."""
        micros = self._nanoseconds() // 1000
        if micros <= self._last:
            if self._last - micros < _TOLERATED_STEP_BACK:
                micros = self._last + 1
            else:
                # The clock was corrected. Follow it, as a new writer so that no id repeats.
                self._writer = self._entropy(7).hex()
        self._last = micros
        return datetime.fromtimestamp(micros / 1e6, UTC), micros.to_bytes(7).hex() + self._writer
