"""Times that a query names from where it stands, such as "yesterday" and "3 weeks ago".

A date parser gives an instant, and finds one in "may" or "second" too. A search needs a whole day
or week, and no false alarms. So the phrases are matched here, dateutil does the arithmetic, and
dateparser's locale data gives the phrases of other languages.
"""

import re
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from dateutil.relativedelta import relativedelta

from logmem_projections.search.dates import Span

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_NUMBER_WORDS = "one two three four five six seven eight nine ten eleven twelve"
_COUNTS = {"a": 1, "an": 1} | {word: n for n, word in enumerate(_NUMBER_WORDS.split(), 1)}
_COUNT = rf"\d{{1,3}}|{'|'.join(_COUNTS)}"
_UNIT = "hour|day|week|month|year"
_DAYS_AGO = {"day before yesterday": 2, "yesterday": 1, "last night": 1, "today": 0, "tonight": 0}
_DAYS_AGO |= {f"this {part}": 0 for part in ("morning", "afternoon", "evening")}
_PHRASE = re.compile(
    rf"\b(?:(?P<named>{'|'.join(_DAYS_AGO)})"
    rf"|(?P<ago>{_COUNT}) (?P<ago_unit>{_UNIT})s? ago"
    rf"|(?:past|the last|last(?= (?:{_COUNT}) )) (?:(?P<within>{_COUNT}) )?"
    rf"(?P<within_unit>{_UNIT})s?(?! of\b)"
    r"|(?<!the )(?P<which>last|this) (?P<unit>weekend|week|month|year)"
    rf"|(?:last|on) (?P<weekday>{'|'.join(_WEEKDAYS)}))\b",
    re.ASCII,
)
_MAY_HOLD_A_PHRASE = re.compile("day|night|this|ago|last|past").search


def spans_in(text: str, now: datetime, languages: tuple[str, ...]) -> tuple[list[Span], str]:
    """The spans that `text` names, in the time zone of `now`, and the words that name them."""
    text, spans, words = text.lower(), [], []
    if _MAY_HOLD_A_PHRASE(text):
        for match in _PHRASE.finditer(text):
            spans.append(_span(match, now))
            words.append(match[0])
    for language in languages:
        for phrase, count, unit in _phrases(language) if language != "en" else ():
            if found := phrase.search(text):
                spans.append(_ago(now, int(found[1] if count is None else count), unit))
                words.append(found[0])
                text = text.replace(found[0], " ")
    return spans, " ".join(words)


def _span(match: re.Match[str], now: datetime) -> Span:
    if match["named"]:
        return _ago(now, _DAYS_AGO[match["named"]], "day")
    if match["ago"]:
        return _ago(now, _count(match["ago"]), match["ago_unit"])
    if unit := match["within_unit"]:
        return Span(now - _length(_count(match["within"] or "1"), unit), _ago(now, 0, "day").end)
    if match["weekday"]:
        return _ago(now, (now.weekday() - _WEEKDAYS.index(match["weekday"])) % 7 or 7, "day")
    if match["unit"] == "weekend":
        week = _ago(now, int(match["which"] == "last" or now.weekday() < 5), "week")
        return Span(week.end - timedelta(days=2), week.end)
    return _ago(now, int(match["which"] == "last"), match["unit"])


def _ago(now: datetime, count: int, unit: str) -> Span:
    """The whole day, week, month or year. A week begins on Monday."""
    then = now - _length(count, unit)
    if unit == "hour":
        return Span(then - timedelta(hours=1), then + timedelta(hours=1))
    days = {"week": then.weekday(), "month": then.day - 1, "year": then.timetuple().tm_yday - 1}
    start = then.replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days.get(unit, 0))
    return Span(start, start + _length(1, unit))


def _length(count: int, unit: str) -> Any:
    amount: dict[str, Any] = {f"{unit}s": count}
    return relativedelta(**amount)


def _count(word: str) -> int:
    return _COUNTS.get(word) or int(word)


@cache
def _phrases(language: str) -> list[tuple[re.Pattern[str], str | None, str]]:
    """Each with its count, unless that is its first group, and its unit. The longest come first."""
    from dateparser.data import language_order
    from dateparser.languages.loader import default_loader

    code = "nb" if language == "no" else language
    info = default_loader.get_locale(code).info if code in language_order else {}
    phrases = []
    for table in ("relative-type", "relative-type-regex"):
        for meaning, forms in info.get(table, {}).items():
            if found := re.fullmatch(rf"(?:(\d+)|\\1) ({_UNIT}) ago", meaning):
                for form in forms:
                    counted = re.sub(r"\(\\d[^)]*\)", lambda _: r"(\d{1,3})", form)
                    pattern = re.escape(form) if found[1] else counted
                    phrases.append((re.compile(rf"\b{pattern}\b"), found[1], found[2]))
    return sorted(phrases, key=lambda phrase: -len(phrase[0].pattern))
