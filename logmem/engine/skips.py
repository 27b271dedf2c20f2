"""Getting past a record that looks newer, once an operator has said that it is no event.

The operator's `skipped` event lies later in the same partition, where a stuck fold never gets. So
a fold that stops looks ahead for it. Every host either waits there or sets the record aside.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from logmem.logs.base import Log, scan
from logmem.runtime.timing import deadline_in
from logmem_projections.fold.projector import Projector, StuckAt, events_in
from logmem_projections.format.events import Position, Skipped

_T = TypeVar("_T")


class Skips:
    def __init__(self, log: Log, timeout: float) -> None:
        self._log = log
        self._timeout = timeout
        self._found: set[Position] = set()
        # For a record that folding is stuck at, how far past it the search has got.
        self._searched: dict[Position, int] = {}

    async def obeyed(self, projector: Projector, fold: Callable[[], Awaitable[_T]]) -> _T:
        """Run `fold`, and run it again after each record that an operator has set aside."""
        while True:
            try:
                return await fold()
            except StuckAt as stuck:
                if stuck.position not in self._found:
                    await self._search_past(stuck.position)
                if stuck.position not in self._found:
                    raise
                projector.skipped.add(stuck.position)

    async def _search_past(self, stuck: Position) -> None:
        ends = await self._log.ends(deadline_in(self._timeout))
        start = {stuck.partition: self._searched.get(stuck, stuck.offset)}
        async for batch in scan(self._log, start, ends, self._timeout):
            self._searched[stuck] = batch.end
            marks = batch._replace(records=[r for r in batch.records if b"skipped" in r.value])
            for _, event in events_in(marks, len(ends)):
                if isinstance(event, Skipped):
                    self._found.add(Position(stuck.partition, event.offset))
            if stuck in self._found:
                return
