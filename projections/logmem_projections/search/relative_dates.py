"""Times that a query names from where it stands, such as "yesterday" and "3 weeks ago".

A date parser gives an instant, and finds one in "may" or "second" too. A search needs a whole day
or week, and no false alarms. So the phrases are matched here, dateutil does the arithmetic, and
dateparser's locale data gives the phrases of the languages that the store was opened with. Chinese,
Japanese and Korean need no entry there, so their phrases are always read.
"""

import re
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from dateutil.relativedelta import relativedelta

from logmem_projections.search.dates import Span, end_of_day, follows_since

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
    rf"|(?:last|on|since) (?P<weekday>{'|'.join(_WEEKDAYS)}))\b",
    re.ASCII,
)
_MAY_HOLD_A_PHRASE = re.compile("day|night|this|ago|last|past").search

# Each phrase, by the unit that it names and how many of those ago it was.
_UNSPACED_AGO = {
    ("day", 0): "今天 今日 今晚 今早 今朝 오늘",
    ("day", 1): "昨天 昨日 昨晚 昨夜 きのう 어제",
    ("day", 2): "前天 一昨日 おととい 그저께",
    ("week", 0): "本周 这周 這週 这个星期 这星期 今週 이번주",
    ("week", 1): "上周 上週 上个星期 上星期 上个礼拜 上礼拜 先週 지난주",
    ("week", 2): "上上周 上上週 先々週",
    ("month", 0): "本月 这个月 這個月 今月 이번달",
    ("month", 1): "上个月 上個月 上月 先月 지난달",
    ("year", 0): "今年 올해",
    ("year", 1): "去年 昨年 작년",
    ("year", 2): "前年 一昨年",
}
_UNSPACED = {word: ago for ago, words in _UNSPACED_AGO.items() for word in words.split()}
_UNSPACED_UNITS = {"天": "day", "日": "day", "月": "month", "年": "year"}
_DIGITS = "一二三四五六七八九十"
_UNSPACED_PHRASE = re.compile(
    rf"(?P<named>{'|'.join(sorted(_UNSPACED, key=len, reverse=True))})"
    r"(?P<weekday>(?<=[周週期拜])[一二三四五六日天末](?![起直共些样下]))?"
    rf"|(?<![\d{_DIGITS}月])(?P<count>\d{{1,3}}|[两{_DIGITS}]) ?[个個ヶか]?"
    r"(?P<unit>[天日月年周]|週間?|星期)[之以]?前"
)


def spans_in(text: str, now: datetime, languages: tuple[str, ...]) -> tuple[list[Span], str]:
    """The spans that `text` names, in the time zone of `now`, and the words that name them."""
    text, spans, words = text.lower(), [], []

    def add(match: re.Match[str], span: Span) -> None:
        onwards = follows_since(match)
        spans.append(Span(span.start, end_of_day(now)) if onwards else span)
        words.append(match[0] + " since" * onwards)

    if _MAY_HOLD_A_PHRASE(text):
        for match in _PHRASE.finditer(text):
            add(match, _span(match, now))
    for match in () if text.isascii() else _UNSPACED_PHRASE.finditer(text):
        add(match, _unspaced_span(match, now))
    for language in languages:
        for phrase, count, unit in _phrases(language) if language != "en" else ():
            if found := phrase.search(text):
                add(found, _ago(now, int(found[1] if count is None else count), unit))
                text = text.replace(found[0], " ")
    return spans, " ".join(words)


def _span(match: re.Match[str], now: datetime) -> Span:
    if match["named"]:
        return _ago(now, _DAYS_AGO[match["named"]], "day")
    if match["ago"]:
        return _ago(now, _count(match["ago"]), match["ago_unit"])
    if unit := match["within_unit"]:
        return Span(now - _length(_count(match["within"] or "1"), unit), end_of_day(now))
    if match["weekday"]:
        return _ago(now, (now.weekday() - _WEEKDAYS.index(match["weekday"])) % 7 or 7, "day")
    if match["unit"] == "weekend":
        week = _ago(now, int(match["which"] == "last" or now.weekday() < 5), "week")
        return Span(week.end - timedelta(days=2), week.end)
    return _ago(now, int(match["which"] == "last"), match["unit"])


def _unspaced_span(match: re.Match[str], now: datetime) -> Span:
    if count := match["count"]:
        number = int(count) if count.isdecimal() else _DIGITS.find(count) + 1 or 2
        return _ago(now, number, _UNSPACED_UNITS.get(match["unit"], "week"))
    unit, number = _UNSPACED[match["named"]]
    span = _ago(now, number, unit)
    if match["weekday"] == "末":
        return Span(span.end - timedelta(days=2), span.end)
    if match["weekday"]:
        start = span.start + timedelta(days=min("一二三四五六日天".index(match["weekday"]), 6))
        return Span(start, start + timedelta(days=1))
    return span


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
