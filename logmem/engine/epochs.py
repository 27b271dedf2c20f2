"""The log's epoch, which changes when offsets that were handed out may come round again.

A restore or an accepted loss logs a new one, as a reserved named value. Watch positions begin with
it, so one from a history that the log no longer has is refused.
"""

from typing import Any

from logmem.engine.backend import Write
from logmem.engine.reader import Reader
from logmem.engine.writer import Writer
from logmem.runtime.timing import Clock
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import RESERVED, Scope, Set
from logmem_projections.query.entries import FetchEntry

_SCOPE = Scope(RESERVED)
KEY = RESERVED + "epoch"
_READ = FetchEntry(_SCOPE, KEY)
_EARLIER_KEPT = 16


async def current(reader: Reader) -> tuple[str, dict[str, Any]]:
    """Return the current epoch's name, which is empty for the first epoch.

    Also return how far each earlier epoch's positions are still valid.
    """
    entry = await reader.read(_READ, "local")
    return ("", {}) if entry is None else (entry.value["name"], dict(entry.value["earlier"]))


async def begin_after_restore(
    reader: Reader, writer: Writer, clock: Clock, restored: Cursors
) -> None:
    """Begin a new epoch, in which old positions stay valid up to the `restored` offsets."""
    name, earlier = await current(reader)
    await begin(writer, clock, [*earlier.items(), (name, restored)][-_EARLIER_KEPT:])


async def begin(writer: Writer, clock: Clock, earlier: list[tuple[str, Any]]) -> None:
    time, intent = clock.stamp()
    value = {"name": clock.nonce()[:8], "earlier": earlier}
    await writer.write(Write([Set(1, time, _SCOPE, KEY, value, intent=intent)]))
