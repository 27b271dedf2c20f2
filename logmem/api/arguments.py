"""The types of argument that calls take, and the checks that several calls share."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeAlias
from zoneinfo import ZoneInfo

from logmem_projections.errors import InvalidInput
from logmem_projections.fold.sources import reference_to
from logmem_projections.format.conversion import is_model
from logmem_projections.format.values import (
    MAX_EVENT_BYTES,
    as_json,
    check_name,
    is_number,
)
from logmem_projections.query.filters import check_where
from logmem_projections.query.lookups import Target
from logmem_projections.rows.types import Item

# REST, MCP and the command line each have a table that says how they spell these types. A label
# tells apart those that are one type to Python. See `declarations.py`.
Name: TypeAlias = Annotated[str, "name"]
Content: TypeAlias = Annotated[Any, "content"]
Metadata: TypeAlias = Annotated[dict[str, Any], "metadata"]
Where: TypeAlias = Annotated[dict[str, Any], "where"]
Limit: TypeAlias = Annotated[int, "limit"]
Version: TypeAlias = Annotated[int, "version"]
Score: TypeAlias = Annotated[float, "score"]
Weight: TypeAlias = Annotated[float, "weight"]
Vector: TypeAlias = Annotated[Any, "vector"]
Messages: TypeAlias = Annotated[Iterable[Any], "messages"]
Contents: TypeAlias = Annotated[Iterable[Any], "contents"]
MemoryId: TypeAlias = str | Item
Sources: TypeAlias = Sequence[str | Item]
Replace: TypeAlias = bool | Sequence[Item]
Zone: TypeAlias = str | ZoneInfo
Duration: TypeAlias = float | timedelta
Kinds: TypeAlias = str | Sequence[str] | dict[str, list[str]]
Redact: TypeAlias = Callable[[Any], Any]

# For a default that differs from passing None.
NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda self: "..."})()

_MAX_VECTOR_LENGTH = 65536


def payload(value: Any, what: str, redact: Redact) -> tuple[Any, bytes | None]:
    """The JSON part and the binary part, of which an event carries one."""
    if type(value) is str and value.isascii() and len(value) < MAX_EVENT_BYTES - 2:
        return redact(value), None
    if isinstance(value, bytes):
        if len(value) > MAX_EVENT_BYTES:
            raise InvalidInput(f"{what} is past the limit of 8 MiB; split it, or store a reference")
        return None, bytes(value)
    return redact(as_json(value, what)), None


def metadata_of(value: Any, redact: Redact, what: str = "metadata") -> dict[str, Any]:
    if not isinstance(value, dict) and not is_model(value):
        raise InvalidInput(f"{what} must be a dict, not {type(value).__name__}")
    fields: dict[str, Any] = redact(as_json(value, what))
    if not isinstance(fields, dict):
        raise InvalidInput(f"{what} must be a dict, not {type(value).__name__}")
    return fields


def where_of(value: Any) -> dict[str, Any]:
    where = metadata_of(value, lambda same: same, "where")
    check_where(where)
    return where


def kinds_of(kind: Any) -> tuple[tuple[str, ...] | None, tuple[str, ...]]:
    """The kinds that are wanted, or None for any, and those that are not."""
    if kind is None or isinstance(kind, str):
        return None if kind is None else (check_name(kind, "kind"),), ()
    excluding = isinstance(kind, dict) and kind.keys() == {"$nin"}
    names = kind["$nin"] if excluding else kind
    if not isinstance(names, list | tuple | set | frozenset):
        raise InvalidInput(
            'kind must be a non-empty string, a list of them or {"$nin": [...]}, '
            f"not {type(kind).__name__}"
        )
    kinds = tuple({check_name(name, "kind") for name in names})
    return (None, kinds) if excluding else (kinds, ())


def target(memory: object) -> Target:
    return reference_to(memory) if isinstance(memory, Item) else check_name(memory, "id")


def plain_number(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and value.ndim == 0 else value


def moment(value: object, what: str) -> datetime:
    if not isinstance(value, datetime):
        raise InvalidInput(f"{what} must be a datetime, not {type(value).__name__}")
    if value.utcoffset() is None:
        raise InvalidInput(
            f"{what} has no time zone, so hosts would read it differently; "
            "use datetime.now(UTC), or add tzinfo"
        )
    try:
        utc = value.astimezone(UTC)
    except OverflowError:
        raise InvalidInput(f"{what} is out of range in UTC; use years 1 to 9999") from None
    return datetime.combine(utc.date(), utc.timetz())  # Not a subclass, such as pandas'.


def duration(value: object, what: str) -> timedelta:
    try:
        span = timedelta(seconds=value) if is_number(value) else value  # type: ignore[arg-type]
    except (OverflowError, ValueError):
        span = None
    if not isinstance(span, timedelta) or span <= timedelta(0):
        raise InvalidInput(
            f"{what} must be a positive number of seconds or a timedelta, not {value!r:.60}"
        )
    return span


def expiry(time: datetime, ttl: object) -> datetime | None:
    if ttl is None:
        return None
    try:
        return time + duration(ttl, "ttl")
    except OverflowError:
        raise InvalidInput("ttl ends after the year 9999; leave it out to keep for good") from None


def check_count(value: object, what: str) -> None:
    """None passes: it means no limit, or no condition."""
    if value is not None and (
        not isinstance(value, int) or isinstance(value, bool) or not 0 <= value < 2**63
    ):
        raise InvalidInput(f"{what} must be a whole number, 0 or more, not {value!r:.60}")


def checked_size(value: int, what: str) -> int:
    if value is None:
        raise InvalidInput(f"{what} must be a whole number, 0 or more, not None")
    check_count(value, what)
    return value


def check_score(value: Any, what: str) -> None:
    if not (is_number(value) and 0 <= value <= 1):
        raise InvalidInput(f"{what} must be a number from 0 to 1, not {value!r:.60}")


def vector_of(value: Any) -> list[float] | None:
    if value is None:
        return None
    numbers = value.tolist() if hasattr(value, "tolist") else value
    if (
        not isinstance(numbers, list | tuple)
        or not 0 < len(numbers) <= _MAX_VECTOR_LENGTH
        or not all(is_number(number) and abs(number) < 1e38 for number in numbers)
    ):
        raise InvalidInput(f"vector must be a list of 1 to {_MAX_VECTOR_LENGTH:,} finite numbers")
    return [float(number) for number in numbers]


def time_zone(zone: object) -> str:
    """The zone's IANA name."""
    name = (
        "UTC" if zone is None or zone is UTC else zone.key if isinstance(zone, ZoneInfo) else zone
    )
    try:
        return "UTC" if name == "UTC" else ZoneInfo(name).key  # type: ignore[arg-type]
    except (KeyError, ValueError, TypeError, OSError):
        raise InvalidInput(
            f"timezone must be a name such as 'Europe/Lisbon', not {zone!r:.60}"
        ) from None
