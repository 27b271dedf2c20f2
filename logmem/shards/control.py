"""What the control log holds besides tokens: that the shards exist, and when each was purged."""

from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from logmem.engine.backend import Write
from logmem.engine.engine import Engine
from logmem.engine.options import Consistency
from logmem_projections.errors import LogMismatch
from logmem_projections.format.events import RESERVED, Scope, Set
from logmem_projections.query.entries import FetchEntry, ListReserved, stored_value

# Stands for the control log among the shards' numbers.
CONTROL = -1

_SCOPE = Scope(RESERVED)
_LAYOUT = RESERVED + "shards"
_PURGED = RESERVED + "purged/"


class Layout(Struct):
    """Logged once every shard's topic exists. A copy `is_whole` once it has been verified."""

    copy_of: str | None = None
    is_whole: bool = True

    def check_is_whole(self, location: str) -> None:
        if not self.is_whole:
            raise LogMismatch(
                f"{location} is a reshard or a restore that is unfinished; run `logmem reshard` "
                "or `logmem restore` again"
            )


class Purge(Struct):
    """A shard's latest purge. `lasts` has the last offset that it removed from each partition.

    Its `name` is random, since a version would come round again if the control log lost records.
    """

    name: str
    at: datetime
    lasts: dict[int, int]


async def layout_of(control: Engine, consistency: Consistency) -> Layout | None:
    entry = await control.read(FetchEntry(_SCOPE, _LAYOUT), consistency)
    return None if entry is None else msgspec.convert(entry.value, Layout)


def stored_layout(engine: Engine) -> Layout | None:
    """As far as it is folded. A log with no shards has one only if a restore made it."""
    value = stored_value(engine.follower.database, _SCOPE, _LAYOUT)
    return None if value is None else msgspec.convert(value, Layout)


async def set_layout(control: Engine, layout: Layout, *, if_absent: bool = False) -> None:
    await _set(control, _LAYOUT, msgspec.to_builtins(layout), 0 if if_absent else None)


async def purges(control: Engine, consistency: Consistency) -> dict[int, Purge]:
    entries = await control.read(ListReserved(_SCOPE, _PURGED), consistency)
    return {
        int(entry.key.removeprefix(_PURGED)): Purge(entry.value[0], entry.at, dict(entry.value[1]))
        for entry in entries
    }


async def announce_purge(control: Engine, number: int, lasts: dict[int, int]) -> str:
    """Log that a shard was purged, so that other hosts follow. Returns the purge's name."""
    name = control.clock.nonce()
    await _set(control, f"{_PURGED}{number}", [name, [*map(list, lasts.items())]], None)
    return name


async def _set(control: Engine, key: str, value: Any, if_version: int | None) -> None:
    time, intent = control.clock.stamp()
    event = Set(1, time, _SCOPE, key, value, intent=intent, if_version=if_version)
    await control.write(Write([event], decides=True))
