"""The one place where events are checked against the log's format.

An embedded log is migrated by the first write that needs it. Hosts of an older release may share a
topic, so only an operator upgrades one. One format behind, a topic takes whatever its format can
express. Further behind it takes only what forgets, purges or revokes.
"""

from msgspec.structs import replace

from logmem.engine.backend import Write
from logmem.engine.reader import Reader
from logmem.logs.base import Log
from logmem.logs.embedded.log import EmbeddedLog
from logmem.runtime.timing import Clock
from logmem_projections.errors import NeedsUpgrade
from logmem_projections.format import codec
from logmem_projections.format.events import (
    FORMAT,
    RESERVED,
    Cleared,
    Event,
    Forgotten,
    Format,
    LogEvent,
    Restated,
    Unset,
    Upgraded,
)
from logmem_projections.format.subjects import in_format
from logmem_projections.query.older_formats import StandIns
from logmem_projections.query.progress import LogFormat


class FormatGate:
    def __init__(self, log: Log, reader: Reader, clock: Clock, timeout: float) -> None:
        self._log = log
        self._reader = reader
        self._clock = clock
        self._timeout = timeout
        self._embedded = log if isinstance(log, EmbeddedLog) else None
        self._learn(log.header.v)

    async def current(self) -> Format:
        """An older format is read each time, since another host may upgrade the log."""
        if self._format < FORMAT:
            marked = await self._reader.read(LogFormat(self._log.header.partitions), "fresh")
            self._learn(max(self._format, marked))
        return self._format

    async def fitted(self, write: Write) -> Write:
        """The write as the log can take it, or else `NeedsUpgrade`."""
        needed = max([write.format, *(event.v for event in write.events)])
        if needed <= self.passes or needed <= await self.current() <= self.passes:
            return write
        v = self._format
        events = [kept for event in write.events if (kept := in_format(event, v))]
        fits = write.format <= v and len(events) == len(write.events)
        if self._embedded and (needed == FORMAT or not fits):
            await self._migrate(self._embedded)
            return write
        if not fits or (events and not self.passes and not any(map(_is_no_new_data, events))):
            cause = "this write needs a newer one" if self.passes else "it takes no new data"
            raise NeedsUpgrade(
                f"this log is of format {v}, and {cause}; replace every host that runs an older "
                "logmem, then run `logmem upgrade` (admin.upgrade in Python)"
            )
        if v == 2 and events:
            stand_ins = StandIns([*write.events], self._log.header.partitions)
            events += await self._reader.read(stand_ins, "local")
        return replace(write, events=events)

    async def _migrate(self, log: EmbeddedLog) -> None:
        """Move an embedded log to the present format. It is one commit, so a kill does no harm."""
        mark = [codec.encode(Upgraded(FORMAT, self._clock.now()))]
        await log.upgrade(dict.fromkeys(range(self._log.header.partitions), mark), self._timeout)
        self._learn(FORMAT)

    def _learn(self, v: Format) -> None:
        self._format = v
        # Events up to this format need no check.
        self.passes = v if self._embedded or v >= FORMAT - 1 else 0


def _is_no_new_data(event: Event) -> bool:
    if isinstance(event, LogEvent | Forgotten | Cleared | Unset | Restated):
        return True
    return event.scope.namespace == RESERVED
