"""logmem without `await`. Calls run on one background event loop, so any thread may make them.

`scripts/sync-stubs` writes this package's types.
"""

from functools import wraps
from typing import Any, Self

import logmem
from logmem.api import projected
from logmem.sync import admin, transfer
from logmem.sync.background import OutcomeUnknown
from logmem.sync.connection import Connection
from logmem.sync.mirror import Mirror

__all__ = ["Memory", "OutcomeUnknown", "Projected", "admin", "open", "transfer"]


class Memory(Mirror, of=logmem.Memory):
    @wraps(logmem.Memory.scope)
    def scope(self, **names: str) -> Self:
        # It touches no file, so it need not visit the loop.
        return self.around(self._target().scope(**names), self._connection)

    @wraps(logmem.Memory.close)
    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Projected(Mirror, of=projected.Projected):
    pass


@wraps(logmem.open, assigned=("__doc__",))
def open(*path: Any, **options: Any) -> Memory:
    opening = logmem.open(*path, **options)
    connection = Connection(opening._options)
    return Memory.around(logmem.Memory(connection.engine(), opening._scope), connection)
