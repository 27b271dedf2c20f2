"""Calendar dates that a query names, such as "5 March" and "in 2023"."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from dateutil.relativedelta import relativedelta

from logmem_projections.search.english import MONTHS

_MONTH = "|".join([*MONTHS, "sept", *(name[:3] for name in MONTHS)])
_NUMBERS = {name[:3]: number for number, name in enumerate(MONTHS, 1)}
_FORMS = [
    re.compile(form, re.IGNORECASE | re.ASCII)
    for form in (
        r"(?<![\w-])(?P<year>\d{4})-(?P<month>[01]\d)(?:-(?P<day>[0-3]\d))?(?![\w-])",
        r"(?P<year>\d{4})年(?:(?P<month>\d\d?)月(?:(?P<day>\d\d?)[日号])?)?",
        r"(?P<year>)(?<!\d)(?P<month>\d\d?)月(?:(?P<day>\d\d?)[日号])?",
        r"\b(?P<cue>(?:in|during|of|since|last|early|late|mid)[ -])?"
        rf"(?:(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?)?(?P<month>{_MONTH})\b"
        r"(?:\.? (?P<day_after>\d\d?)(?:st|nd|rd|th)?\b)?(?:,? ?(?P<year>\d{4})\b)?",
        r"\b(?:in|during|of|since) (?P<year>\d{4})\b",
    )
]
_MAY_HOLD_A_DATE = re.compile(rf"\d{{4}}|\d月|\b(?:{_MONTH})\b", re.ASCII).search
_SINCE_BEFORE = re.compile(r"(?:\bsince (?:the )?|自从?)$", re.IGNORECASE).search
_SINCE_AFTER = re.compile("以来|至今|到现在|以降").match


class Span(NamedTuple):
    """From `start`, up to but not including `end`."""

    start: datetime
    end: datetime


class Period(NamedTuple):
    """A day, a month or a year. Zero stands for any. After "since", it runs `onwards` to now."""

    year: int
    month: int
    day: int
    onwards: bool = False

    def spans(self, years: range, now: datetime) -> Iterator[Span]:
        """One with no year of its own comes round in each of `years`."""
        if self.onwards:
            # Eight years hold a leap day, so "since 29 February" has a start too.
            spans = self._replace(onwards=False).spans(range(now.year - 8, now.year + 1), now)
            starts = [span.start for span in spans if span.start <= now]
            yield from (Span(start, end_of_day(now)) for start in starts[-1:])
            return
        days, months = bool(self.day), bool(self.month and not self.day)
        length = relativedelta(days=days, months=months, years=not self.month)
        for year in [self.year] if self.year else years:
            with suppress(ValueError, OverflowError):  # There is no such day.
                start = datetime(year, self.month or 1, self.day or 1, tzinfo=now.tzinfo)
                yield Span(start, start + length)


def periods_in(text: str) -> tuple[list[Period], str]:
    """The periods that `text` names, and the words that name them."""
    periods, words = [], []
    if _MAY_HOLD_A_DATE(text.lower()):
        for form in _FORMS:
            for match in form.finditer(text):
                if period := _period(match.groupdict()):
                    periods.append(period._replace(onwards=follows_since(match)))
                    words.append(match[0] + " since" * periods[-1].onwards)
                    text = text.replace(match[0], " ")
    return periods, " ".join(words)


def follows_since(date: re.Match[str]) -> bool:
    before = date.string[max(date.start() - 12, 0) : date.start()]
    around = _SINCE_BEFORE(before) or _SINCE_AFTER(date.string, date.end())
    return bool(around) or date[0].lower().startswith("since")


def end_of_day(now: datetime) -> datetime:
    return now.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=1)


def _period(found: dict[str, str | None]) -> Period | None:
    year, day = int(found["year"] or 0), int(found.get("day") or found.get("day_after") or 0)
    month = found.get("month") or "0"
    if month.isdigit():
        return Period(year, int(month), day) if year or found["year"] == "" else None
    # Alone, "may", "march" and "June" are as likely a verb or a name.
    if year or day or found["cue"]:
        return Period(year, _NUMBERS[month[:3].lower()], day)
    return None
