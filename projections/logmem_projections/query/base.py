"""What every read is: a named struct of plain values, which one transaction answers.

Being data, a read can be routed to the shard that holds its scope, or sent to a server.
"""

from collections.abc import Callable
from datetime import datetime
from typing import ClassVar, Generic, TypeAlias, TypeVar

from msgspec import Struct

from logmem_projections.format.events import Scope
from logmem_projections.storage.scans import Budget, Transaction

_T = TypeVar("_T")

# Called only if a row can expire, since asking the clock costs a fifth of a read.
Now: TypeAlias = Callable[[], datetime]


class Query(Struct, Generic[_T], gc=False):
    """Anything that the engine asks of a projection."""

    # Whether the messages of a session that is past its idle deadline are kept from it.
    hides_idle: ClassVar[bool] = True

    def run(self, txn: Transaction, now: Now, budget: Budget) -> _T:
        """Spend `budget` on each row touched, so that a long read is moved off the event loop."""
        raise NotImplementedError


class Read(Query[_T]):
    """A query that a handle may ask. Its answer shows nothing outside `scope`."""

    scope: Scope
