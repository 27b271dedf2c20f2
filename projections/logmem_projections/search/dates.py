"""Dates that a query names, and how near a memory's day is to them."""

import re
from datetime import date
from typing import NamedTuple

from logmem_projections.search.english import MONTHS

# People tell of a thing soon after it happens, and their day may not be the day in UTC.
_DAYS_AFTER = 7
_DAYS_BEFORE = 1
_NEARBY = 0.6
_LAST_DAY = date.max.toordinal()

_MONTH = "|".join([*MONTHS, "sept", *(name[:3] for name in MONTHS)])
_NUMBERS = {name[:3]: number for number, name in enumerate(MONTHS, 1)}
_FORMS = [
    re.compile(form, re.IGNORECASE | re.ASCII)
    for form in (
        r"(?<![\w-])(?P<year>\d{4})-(?P<month>[01]\d)(?:-(?P<day>[0-3]\d))?(?![\w-])",
        r"(?P<year>\d{4})年(?:(?P<month>\d\d?)月(?:(?P<day>\d\d?)[日号])?)?",
        r"\b(?P<cue>(?:in|during|of|last|early|late|mid)[ -])?"
        rf"(?:(?P<day>\d\d?)(?:st|nd|rd|th)? (?:of )?)?(?P<month>{_MONTH})\b"
        r"(?:\.? (?P<day_after>\d\d?)(?:st|nd|rd|th)?\b)?(?:,? ?(?P<year>\d{4})\b)?",
        r"\b(?:in|during|of) (?P<year>\d{4})\b",
    )
]
_MAY_HOLD_A_DATE = re.compile(rf"\d{{4}}|\b(?:{_MONTH})\b", re.ASCII).search


class Period(NamedTuple):
    """A day, a month or a year. Zero stands for any."""

    year: int
    month: int
    day: int

    def holds(self, ordinal: int) -> bool:
        day = date.fromordinal(min(max(ordinal, 1), _LAST_DAY))
        return (
            self.month in (0, day.month) and self.year in (0, day.year) and self.day in (0, day.day)
        )

    def nearness(self, ordinal: int) -> float:
        if self.holds(ordinal):
            return 1.0
        first, last = ordinal - _DAYS_AFTER, ordinal + _DAYS_BEFORE
        if self.holds(first) or self.holds(last):
            return _NEARBY
        # Only a single day is short enough to lie between the two ends.
        between = self.day and self._replace(day=0).nearness(ordinal)
        return _NEARBY if between and any(map(self.holds, range(first, last))) else 0.0


def periods_in(text: str) -> tuple[list[Period], str]:
    """The periods that `text` names, and the words that name them."""
    periods, words = [], []
    if _MAY_HOLD_A_DATE(text.lower()):
        for form in _FORMS:
            for match in form.finditer(text):
                if period := _period(match.groupdict()):
                    periods.append(period)
                    words.append(match[0])
                    text = text.replace(match[0], " ")
    return periods, " ".join(words)


def _period(found: dict[str, str | None]) -> Period | None:
    year, day = int(found["year"] or 0), int(found.get("day") or found.get("day_after") or 0)
    month = found.get("month") or "0"
    if month.isdigit():
        return Period(year, int(month), day) if year else None
    # Alone, "may", "march" and "June" are as likely a verb or a name.
    if year or day or found["cue"]:
        return Period(year, _NUMBERS[month[:3].lower()], day)
    return None
