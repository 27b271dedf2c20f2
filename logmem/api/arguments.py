"""Checks that several calls share."""

from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import MAX_EVENT_BYTES, check_json, is_number

Duration: TypeAlias = float | timedelta

# For a default that differs from passing None.
NOT_GIVEN: Any = type("NotGiven", (), {"__repr__": lambda self: "..."})()

_MAX_VECTOR_LENGTH = 65536


def payload(value: Any, what: str) -> tuple[Any, bytes | None]:
    """The JSON part and the binary part, of which an event carries one."""
    if isinstance(value, bytes):
        if len(value) > MAX_EVENT_BYTES:
            raise InvalidInput(f"{what} is past the limit of 8 MiB; split it, or store a reference")
        return None, bytes(value)
    check_json(value, what)
    return value, None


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
