"""logmem without `await`. Calls run on one background event loop, so any thread may make them.

`scripts/sync-stubs` writes this package's types.
"""

from functools import wraps
from typing import Any, Generic, Self, TypeVar

import logmem
from logmem import agents
from logmem.api import projected
from logmem.sync import admin, transfer
from logmem.sync.background import OutcomeUnknown
from logmem.sync.connection import Connection
from logmem.sync.mirror import Mirror

__all__ = [
    "DocumentStore",
    "KeyValueStore",
    "Memory",
    "OutcomeUnknown",
    "Projected",
    "PromptContext",
    "Session",
    "Sessions",
    "StateStore",
    "Tasks",
    "admin",
    "open",
    "transfer",
]

_Document = TypeVar("_Document")


class Memory(Mirror, of=logmem.Memory):
    @wraps(logmem.Memory.scope)
    def scope(self, **names: str) -> Self:
        # It touches no file, so it need not visit the loop.
        return self.around(self._target().scope(**names), self._connection, self._bound[0])

    @wraps(logmem.Memory.close)
    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Projected(Mirror, of=projected.Projected): ...


class Session(Mirror, of=agents.Session): ...


class Sessions(Mirror, of=agents.Sessions): ...


class Tasks(Mirror, of=agents.Tasks): ...


class PromptContext(Mirror, of=agents.PromptContext): ...


class KeyValueStore(Mirror, of=agents.KeyValueStore): ...


class StateStore(Mirror, of=agents.StateStore): ...


class DocumentStore(Mirror, Generic[_Document], of=agents.DocumentStore): ...


@wraps(logmem.open, assigned=("__doc__",))
def open(*path: Any, **options: Any) -> Memory:
    opening = logmem.open(*path, **options)
    connection = Connection(opening._options)
    engine = connection.engine()
    return Memory.around(logmem.Memory(engine, opening._scope), connection, engine)
