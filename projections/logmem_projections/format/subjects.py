"""What each event is about, and which values it carries.

Routing, limits, history and erasure ask here. Each function ends in `assert_never`, so mypy
refuses a new event type until it has said where its content is.
"""

from array import array
from typing import Literal, NamedTuple, assert_never

from msgspec.structs import replace

from logmem_projections.format.events import (
    Cited,
    Cleared,
    Created,
    Edited,
    Event,
    Forgotten,
    Format,
    Gap,
    Horizon,
    Improved,
    Patched,
    Purging,
    Remembered,
    Restated,
    Retired,
    Retracted,
    Revised,
    Scope,
    Set,
    Skipped,
    Source,
    Unset,
    Upgraded,
)


class Subject(NamedTuple):
    scope: Scope
    type: Literal["memory", "key"]
    name: str


def subject_of(event: Event) -> Subject | None:
    """None for an event about a whole scope, a gap, or the log."""
    match event:
        case (
            Remembered() | Retired() | Revised() | Cited() | Improved() | Retracted() | Forgotten()
        ):
            return Subject(event.scope, "memory", event.id)
        case Set() | Patched() | Edited() | Unset() | Restated():
            return Subject(event.scope, "key", event.key)
        case Cleared() | Gap() | Created() | Purging() | Horizon() | Upgraded() | Skipped():
            return None
        case _:
            assert_never(event)


def json_values_of(event: Event) -> tuple[object, ...]:
    """The fields that may hold any JSON, to which the limits on depth and numbers apply."""
    match event:
        case Remembered() | Revised():
            return event.content, event.metadata
        case Set() | Restated():
            return (event.value,)
        case Patched():
            return (event.patch,)
        case Edited():
            return event.operand, event.path
        case Retired() | Cited() | Improved() | Retracted() | Forgotten() | Unset() | Cleared():
            return ()
        case Gap() | Created() | Purging() | Horizon() | Upgraded() | Skipped():
            return ()
        case _:
            assert_never(event)


def format_needed(event: Event) -> Format:
    """The oldest format that can express it."""
    match event:
        case Remembered():
            if event.before or _cites_a_revision(event.sources):
                return 3
            plain = event.key is None and event.vector32 is None and event.retry_since is None
            return 1 if plain and not event.sources else 2
        case Revised():
            return 3 if event.before or event.withdraws or _cites_a_revision(event.sources) else 2
        case Retired():
            return 3 if event.expires or _cites_a_revision(event.sources) else 2
        case Cited():
            return 3 if _cites_a_revision(event.sources) else 2
        case Improved():
            return 2 if event.giver else 1
        case Forgotten() | Cleared():
            return 3 if event.gap else 2 if event.cause else 1
        case Created():
            return 1 if event.shard is None and event.shards is None else 2
        case Gap():
            return 3
        case Retracted() | Horizon() | Upgraded():
            return 2
        case Set() | Patched() | Edited() | Unset() | Restated() | Purging() | Skipped():
            return 1
        case _:
            assert_never(event)


def in_format(event: Event, v: Format) -> Event | None:
    """The event as a log of format `v` can hold it, or None if that would lose its meaning.

    Forgetting works on every format. So a tombstone gives up its gap, and in format 1 also its
    cause and its right to lapse.
    """
    if event.v <= v or isinstance(event, Upgraded):
        return event
    if isinstance(event, Set):  # One of logmem's own keys, which an older host would mistake.
        return None
    if isinstance(event, Forgotten | Cleared):
        event = replace(event, gap=False, cause=event.cause if v > 1 else None)
    elif isinstance(event, Remembered | Retired | Revised | Cited):
        event = replace(event, sources=[replace(each, revision=0) for each in event.sources])
    if isinstance(event, Revised):
        event.withdraws = False
    elif isinstance(event, Remembered) and v == 1:
        vector = array("f", event.vector32).tolist() if event.vector32 else event.vector
        event = replace(event, vector=vector, vector32=None, retry_since=None)
    return replace(event, v=v) if format_needed(event) <= v else None


def _cites_a_revision(sources: list[Source]) -> bool:
    return any(source.revision for source in sources)
