"""Times as people and programs write them. A spelling with two meanings is refused."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo

from logmem_projections.errors import InvalidInput
from logmem_projections.format.values import is_number

Dates = Literal["day-first", "month-first", "epoch", "excel"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EXCEL_EPOCH = datetime(1899, 12, 30)
# Seconds reach this in the year 5138 and milliseconds in 1973, so size tells the unit.
_PAST_SECONDS = 1e11
_LONGEST = 200
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, len(name))
}
_NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]?\d+)?")
_CLOCK = re.compile(
    r"(?<![\d:+])(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?"
    r"\s*(?P<utc>z\b|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
)
_FILLER = re.compile(
    r"\b(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?|at|on|of)\b"
    r"|(?<=\d)(?:(?:st|nd|rd|th|t)\b|[年月日])"
)
# JavaScript, e-mail, Java and Go follow an offset with the zone's name, which adds nothing.
_ZONE_NAME = re.compile(
    r"(:\d\d[.\d]*\s*(?:GMT)?[+-]\d\d:?\d\d)(?:\s*\(.*\)|\[.*\]|(?<=\d{4}) [A-Z]{3,5})$"
)
# As Windows PowerShell and .NET write a time in JSON.
_DOT_NET = re.compile(r"/Date\((-?\d+)(?:[+-]\d{4})?\)/")
_WORD = re.compile(r"\d+|[^\W\d]+")
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?|\.\d+)([smhdw]?)")
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_YEAR_OR_MONTH = re.compile(r"([12]\d{3})(?:-(\d\d))?")
# The zone of a time that was typed with none. It counts as UTC, unless `in_their_zone` replaces it.
_UNSTATED = timezone(timedelta(0), "UTC")


class AmbiguousDate(InvalidInput):
    """Day and month could be either way round."""


class Times:
    """Reads the times of one file, and remembers what they showed about its habits."""

    def __init__(self, dates: Dates | None = None, zone: str | None = None) -> None:
        if dates is not None and dates not in get_args(Dates):
            raise InvalidInput(f"dates must be one of {', '.join(get_args(Dates))}")
        self._dates = dates
        self._zone = _zone_called(zone)
        self.orders_seen: set[Dates] = set()
        self.assumed_utc = False

    def read(self, value: object) -> datetime:
        try:
            moment = self._read(value.strip() if isinstance(value, str) else value)
            if moment.tzinfo is None:
                self.assumed_utc |= self._zone is None
                moment = moment.replace(tzinfo=self._zone or UTC)
            return moment.astimezone(UTC)
        except InvalidInput:
            raise
        except (ValueError, OverflowError):
            raise InvalidInput(
                f"{value!r:.60} is not a time; write it like 2024-05-08T13:56:00Z"
            ) from None

    def _read(self, value: object) -> datetime:
        if is_number(value):
            value = repr(value)
        if not isinstance(value, str):
            raise ValueError
        if _NUMBER.fullmatch(value):
            return self._from_number(value)
        if found := _DOT_NET.fullmatch(value):
            return _EPOCH + timedelta(milliseconds=int(found[1]))
        if len(value) > _LONGEST:
            raise ValueError
        value = _ZONE_NAME.sub(r"\1", value)
        # Python would take "2024-05-08+02:00" as two in the morning.
        if value[10:11] in ("", "T", " ") or value[8:9] == "T":
            try:
                return datetime.fromisoformat(value)
            except ValueError:
                pass
        return self._from_words(value)

    def _from_number(self, text: str) -> datetime:
        number = float(text)
        if self._dates == "excel":
            return _EXCEL_EPOCH + timedelta(milliseconds=round(number * 86_400_000))
        if self._dates != "epoch":
            if re.fullmatch(r"(19|20)\d{6}(\d{6})?", text):
                return datetime.fromisoformat(f"{text[:8]}T{text[8:] or '00'}")
            if re.fullmatch(r"\d(\.\d{1,6})?E\+\d+", text):
                raise InvalidInput(
                    f"{text} is a time that a spreadsheet has rounded; format the column as a "
                    "whole number and save it again, or accept it with --dates epoch"
                )
            if number < 1e8 or re.fullmatch(r"(19|20)\d{10}", text):
                raise InvalidInput(
                    f"{text:.40} may count Excel's days or time since 1970, or be neither; "
                    "say which with --dates excel or --dates epoch"
                )
        per_second = 1
        while abs(number) >= _PAST_SECONDS * per_second and per_second < 10**9:
            per_second *= 1000
        if text.isdecimal():
            return _EPOCH + timedelta(microseconds=int(text) * 10**6 // per_second)
        return _EPOCH + timedelta(seconds=number / per_second)

    def _from_words(self, text: str) -> datetime:
        rest = text.lower()
        if clock := _CLOCK.search(rest):
            rest = f"{rest[: clock.start()]} {rest[clock.end() :]}"
        words = _WORD.findall(_FILLER.sub(" ", rest))
        if len(words) != 3:
            raise ValueError
        day = datetime(*self._year_month_day(words, text, dotted=rest.count(".") > 1))
        return _at_clock(day, clock) if clock else day

    def _year_month_day(self, words: list[str], text: str, dotted: bool) -> tuple[int, int, int]:
        if len(words[0]) == 4 and words[0].isdecimal():
            return int(words[0]), _MONTHS.get(words[1]) or int(words[1]), int(words[2])
        year = int(words[2])
        if len(words[2]) == 2:
            year += 2000 if year < 69 else 1900
        elif len(words[2]) != 4:
            raise ValueError
        if words[0] in _MONTHS:
            return year, _MONTHS[words[0]], int(words[1])
        if words[1] in _MONTHS:
            return year, _MONTHS[words[1]], int(words[0])
        first, second = int(words[0]), int(words[1])
        order = self._dates
        if order not in ("day-first", "month-first"):
            # With a year of two digits, even which end is the year is open.
            if len(words[2]) == 4 and (dotted or first == second):
                order = "day-first"
            elif len(words[2]) == 4 and max(first, second) > 12:
                order = "day-first" if first > 12 else "month-first"
                self.orders_seen.add(order)
            else:
                raise AmbiguousDate(
                    f"{text!r:.60} can be read more than one way; "
                    "say which with --dates day-first or --dates month-first"
                )
        return (year, second, first) if order == "day-first" else (year, first, second)


def seconds_in(text: str) -> float:
    found = _DURATION.fullmatch(text)
    if not found or not float(found[1]):
        raise InvalidInput(f"{text!r:.40} is no duration above zero; write it like 90, 15m or 7d")
    return float(found[1]) * _SECONDS_IN[found[2]]


def time_meant(text: str) -> datetime:
    """A time that is typed, which may also be an age, or the start of a year or a month."""
    try:
        if (found := _DURATION.fullmatch(text)) and found[2]:
            return datetime.now(UTC) - timedelta(seconds=seconds_in(text))
        if found := _YEAR_OR_MONTH.fullmatch(text):
            return datetime(int(found[1]), int(found[2] or 1), 1, tzinfo=_UNSTATED)
        moment = (times := Times()).read(text)
        return moment.replace(tzinfo=_UNSTATED) if times.assumed_utc else moment
    except (InvalidInput, OverflowError, ValueError):
        raise InvalidInput(
            f"{text!r:.60} is not clearly a time; write it like 2025-03-03T09:00:00Z, "
            "or like 2h for two hours ago"
        ) from None


def in_their_zone(options: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with each time that was typed with no zone put in their `timezone`."""
    unstated = [
        name
        for name, value in options.items()
        if isinstance(value, datetime) and value.tzinfo is _UNSTATED
    ]
    if not unstated or (zone := _zone_called(options.get("timezone"))) is None:
        return options
    return options | {name: options[name].replace(tzinfo=zone) for name in unstated}


def _at_clock(day: datetime, clock: re.Match[str]) -> datetime:
    hour = int(clock["hour"])
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if clock["half"] == "p" else 0)
    zone = UTC if clock["utc"] else None
    if clock["sign"]:
        offset = timedelta(hours=int(clock["hours"]), minutes=int(clock["minutes"] or 0))
        zone = timezone(-offset if clock["sign"] == "-" else offset)
    return day.replace(
        hour=hour,
        minute=int(clock["minute"]),
        second=int(clock["second"] or 0),
        microsecond=int((clock["part"] or "").ljust(6, "0")[:6]),
        tzinfo=zone,
    )


def _zone_called(name: str | None) -> tzinfo | None:
    if name is None:
        return None
    try:
        return UTC if name.upper() == "UTC" else ZoneInfo(name)
    except (AttributeError, KeyError, ValueError, OSError):
        raise InvalidInput(f"{name!r} is no time zone; use a name like Europe/Lisbon") from None
