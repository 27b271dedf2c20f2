"""Every error that reaches a caller. Each message names the cause and the remedy."""

from collections.abc import Awaitable, Callable
from typing import Any


class LogmemError(Exception):
    """The base of all logmem errors."""


class InvalidInput(LogmemError, ValueError):
    """An argument, value or file cannot be used. Nothing changed."""


class ScopeError(LogmemError):
    """A call would leave its scope, or is ambiguous within it."""


class Conflict(LogmemError):
    """A compare-and-set met another version. Nothing changed."""


class NotFound(LogmemError):
    """The memory, key, session or store does not exist."""


class QuotaExceeded(LogmemError):
    """The write would take a user past the handle's quota. Nothing changed."""


class Unavailable(LogmemError):
    """The log or the folder could not be used in time. Nothing was written."""


class OutcomeUnknown(LogmemError):
    """The write may have landed, or may yet land.

    `await error.retry()` finishes the call that failed and returns its result. It applies the
    write at most once, whether or not the first attempt landed.
    """

    def __init__(self, message: str, resume: Callable[[], Awaitable[Any]] | None = None) -> None:
        super().__init__(message)
        self.resume = resume

    def retry(self) -> Awaitable[Any]:
        if self.resume is None:
            raise self
        return self.resume()

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues pickle errors, and the handle behind `resume` cannot travel.
        return type(self), self.args


class LogMismatch(LogmemError):
    """The log is not the one that this folder follows, or needs a newer logmem."""


class NeedsUpgrade(LogMismatch):
    """The write needs a newer format than the log has."""


class Corrupt(LogmemError):
    """Stored bytes are damaged."""


class Damaged(Corrupt):
    """A row or a page of one database does not decode. `store` is that database's name."""

    def __init__(self, message: str, store: str = "") -> None:
        super().__init__(message)
        self.store = store


def closed() -> Unavailable:
    return Unavailable("this handle is closed; open the store again")
