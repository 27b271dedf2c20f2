"""What the layers' calls share: checks, ids, and keeping the engine's promises across steps.

A call has one deciding write. `then` makes the retry of an `OutcomeUnknown` resume the whole call.
`tidying` and `finishing` keep a later step's failure from claiming that nothing was written.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from logmem.api.handle import Handle
from logmem.api.scoped import backend_of
from logmem_projections.errors import InvalidInput, LogmemError, OutcomeUnknown
from logmem_projections.format.conversion import Verbatim, redacted
from logmem_projections.format.values import as_json

_Handle = TypeVar("_Handle", bound=Handle)
_T = TypeVar("_T")
_R = TypeVar("_R")
_Step = Callable[[], Awaitable[object]]

PAGE = 256

logger = logging.getLogger("logmem.agents")


def checked_memory(mem: _Handle) -> _Handle:
    if not isinstance(mem, Handle):
        raise InvalidInput(
            f"the first argument must be an open Memory, not {type(mem).__name__}; "
            "pass what `await logmem.open(...)` or scope() returns"
        )
    return mem


def checked_cap(value: int | None, what: str) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise InvalidInput(f"{what} must be 1 or more, or None for no cap, not {value!r:.60}")
    return value


def checked_function(function: _T, what: str) -> _T:
    if not callable(function):
        raise InvalidInput(f"{what} must be a function, not {type(function).__name__}")
    return function


def now(mem: Handle) -> datetime:
    return backend_of(mem).now()


def new_id(mem: Handle) -> str:
    """Sorts by time. Unlike the clock's ids, one cannot be guessed from another."""
    return f"{round(now(mem).timestamp() * 1e6):014x}{secrets.token_hex(7)}"


def verbatim(value: Any) -> Any:
    """A layer's own times, ids and encodings, which a redactor could take for secrets."""
    return redacted(value, Verbatim)


def as_stored(mem: Handle, value: Any, what: str) -> Any:
    """A user's value, converted and redacted as a write would."""
    return backend_of(mem).redact(as_json(value, what))


async def then(write: Awaitable[_T], finish: Callable[[_T], Awaitable[_R]]) -> _R:
    try:
        result = await write
    except OutcomeUnknown as unknown:
        resume = unknown.resume
        if resume is None:
            raise
        raise OutcomeUnknown(str(unknown), lambda: then(resume(), finish)) from None
    return await finish(result)


async def finishing(step: Callable[[], Awaitable[_T]]) -> _T:
    """For a step that must follow a write, and is safe to repeat."""
    try:
        return await step()
    except LogmemError as error:
        raise OutcomeUnknown(
            f"only part is done, and `await error.retry()` does the rest: {error}",
            partial(finishing, step),
        ) from None


@contextmanager
def tidying(what: str) -> Iterator[None]:
    try:
        yield
    except LogmemError as error:
        logger.warning("could not %s, which a later call will do: %s", what, error)


async def for_each(write: Callable[[_T], Awaitable[object]], things: Sequence[_T]) -> int:
    """Write a page of them at a time, so that they share commits. Counts the True results."""
    return await _run([partial(write, thing) for thing in things], [])


async def _run(steps: list[_Step], done: list[object]) -> int:
    for start in range(0, len(steps), PAGE):
        page = steps[start : start + PAGE]
        results = await asyncio.gather(*(step() for step in page), return_exceptions=True)
        failed = [
            pair for pair in zip(page, results, strict=True) if isinstance(pair[1], BaseException)
        ]
        done = done + [result for result in results if not isinstance(result, BaseException)]
        if failed:
            raise _failure(failed, steps[start + PAGE :], done)
    return done.count(True)


def _failure(
    failed: list[tuple[_Step, Any]], rest: list[_Step], done: list[object]
) -> BaseException:
    errors: list[BaseException] = [error for _, error in failed]
    if not done and not any(isinstance(error, OutcomeUnknown) for error in errors):
        return errors[0]
    again = [getattr(error, "resume", None) or step for step, error in failed]
    return OutcomeUnknown(
        f"only part may be done, and `await error.retry()` does the rest: {errors[0]}",
        lambda: _run(again + rest, done),
    )
