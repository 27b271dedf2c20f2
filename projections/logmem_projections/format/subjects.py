"""What each event is about, and which values it carries.

Routing, limits, history and erasure ask here. Each function ends in `assert_never`, so mypy
refuses a new event type until it has said where its content is.
"""

from typing import Literal, NamedTuple, assert_never

from logmem_projections.format.events import (
    Cleared,
    Created,
    Edited,
    Event,
    Forgotten,
    Improved,
    Patched,
    Purging,
    Remembered,
    Restated,
    Scope,
    Set,
    Skipped,
    Unset,
)


class Subject(NamedTuple):
    scope: Scope
    type: Literal["memory", "key"]
    name: str


def subject_of(event: Event) -> Subject | None:
    """None for an event about a whole scope, or about the log."""
    match event:
        case Remembered() | Improved() | Forgotten():
            return Subject(event.scope, "memory", event.id)
        case Set() | Patched() | Edited() | Unset() | Restated():
            return Subject(event.scope, "key", event.key)
        case Cleared() | Created() | Purging() | Skipped():
            return None
        case _:
            assert_never(event)


def json_values_of(event: Event) -> tuple[object, ...]:
    """The fields that may hold any JSON, to which the limits on depth and numbers apply."""
    match event:
        case Remembered():
            return event.content, event.metadata
        case Set() | Restated():
            return (event.value,)
        case Patched():
            return (event.patch,)
        case Edited():
            return event.operand, event.path
        case Improved() | Forgotten() | Unset() | Cleared() | Created() | Purging() | Skipped():
            return ()
        case _:
            assert_never(event)
