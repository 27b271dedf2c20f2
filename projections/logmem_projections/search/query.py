"""What a query asks for. It has no syntax: whatever is not a word is passed over."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple

import stop_words

from logmem_projections.search.dates import Period, Span, periods_in
from logmem_projections.search.english import SPEECH_WORDS, STOP_WORDS
from logmem_projections.search.relative_dates import spans_in
from logmem_projections.search.terms import (
    STOP,
    VARIANT,
    Analyzer,
    folded,
    is_han,
    is_unspaced,
    tokens_of,
    whole_term,
    words_of,
)

# One Chinese character can be a word, but is more often half of another.
_CHARACTER_WEIGHT = 0.4
_PARTICLES = frozenset("的了是在我你他她它们这那什么吗呢吧和有不个一哪谁怎何")
_WEAK_WEIGHT = 0.3
# Lists of stop words also hold longer words, such as "trabajo", that can be a query's subject.
_LONGEST_STOP_WORD = 4
_MAX_PERIODS = 8
_CACHED_TOKEN_CHARS = 48

_ASKS_WHEN = re.compile(r"\b(?:how long|(?:what|which) (?:year|month|day|date))\b").search
_ABOUT_THE_ASSISTANT = re.compile(
    r"\b(?:(?:did|have|had) you|you(?:['’]ve| have| had)? (?:\w+[^e\W]ed|said|told|gave|wrote|made"
    r"|sent|found)|your (?:advice|answer|reply|response|suggestion|recommendation|explanation)s?)\b"
).search
_ASKING = frozenset({"long", "year", "month", "day", "date"})
_FIRST_PERSON = frozenset({"i", "my", "mine"})


class Clause(NamedTuple):
    """One word of a query. A memory matches by any of `terms`, or less well by a variant."""

    word: str
    terms: tuple[str, ...]
    variants: tuple[str, ...] = ()
    weight: float = 1.0
    identifier: bool = False


class Query(NamedTuple):
    """`now` is in the asker's time zone. `role` is whose words it asks for, if it says."""

    clauses: list[Clause]
    now: datetime
    periods: list[Period]
    spans: list[Span]
    date_terms: frozenset[str]
    asks_when: bool
    role: str | None


def parse(text: str, analyzer: Analyzer, now: datetime) -> Query:
    tokens, lower = tokens_of(text), text.lower()
    words = set(map(str.lower, tokens))
    foreign_stop_words = _stop_words_among(words, analyzer.languages)
    wanted: dict[tuple[str, ...], Clause] = {}
    skipped: dict[tuple[str, ...], Clause] = {}
    shouts = text.isupper()
    for place, token in enumerate(tokens):
        read = _cached_clauses if len(token) <= _CACHED_TOKEN_CHARS else _clauses
        for clause in read(token, analyzer):
            skip = clause.terms[0][0] == STOP
            if foreign_stop_words and token.lower() in foreign_stop_words:
                skip |= len(token) <= _LONGEST_STOP_WORD
                clause = clause._replace(weight=_WEAK_WEIGHT)
            # "IT", "US" and "Will" are names here, unless the whole query is in capitals.
            if skip and not (token.islower() or shouts or len(token) == 1):
                skip = not (token.isupper() or (place > 0 and token.istitle()))
            (skipped if skip else wanted).setdefault(clause.terms, clause)
    periods, date_words = periods_in(text)
    spans: list[Span] = []
    # Beside a calendar date, "last week" counts from that date and not from now.
    if not periods:
        spans, date_words = spans_in(text, now, analyzer.languages)
    role = "user" if words & _FIRST_PERSON else None
    return Query(
        list((wanted or skipped).values()),
        now,
        periods[:_MAX_PERIODS],
        spans[:_MAX_PERIODS],
        frozenset(analyzer.terms(date_words) if date_words else ()),
        lower.startswith("when ") or bool(words & _ASKING and _ASKS_WHEN(lower)),
        "assistant" if "you" in lower and _ABOUT_THE_ASSISTANT(lower) else role,
    )


def without_terms(text: str, terms: set[str], analyzer: Analyzer) -> str:
    """`text` without the words that yield one of `terms`, unless no other word is left."""
    if not terms or all(term in terms or term.startswith(STOP) for term in analyzer.terms(text)):
        return text
    return re.sub(
        r"(\w+)(?:['’]s\b)?",
        lambda word: "" if set(analyzer.terms(word[1])) <= terms else word[0],
        text,
    )


def _clauses(token: str, analyzer: Analyzer) -> tuple[Clause, ...]:
    if is_unspaced(token):
        return tuple(Clause(run, (run,), weight=weight) for run, weight in _unspaced(token))
    words, respelled = words_of(token), tuple(analyzer.respelled(token))
    # Another spelling stands for all of a short token's words, but only for part of a path.
    shared = respelled if len(words) <= 3 else ()
    clauses = []
    for word in words:
        stems = analyzer.stems(word)
        variants = (*[VARIANT + stem for stem in stems], *[t for t in shared if t not in stems])
        weight = _WEAK_WEIGHT if stems[0] in _speech_terms(analyzer) else 1.0
        identifier = len(word) > 3 and any(map(str.isdigit, word))
        clauses.append(Clause(folded(word), stems, variants, weight, identifier))
    if whole := whole_term(token):
        clauses.append(Clause(folded(token), (whole,), (VARIANT + whole, *shared), identifier=True))
    return tuple(clauses)


_cached_clauses = lru_cache(maxsize=1 << 13)(_clauses)


def _unspaced(run: str) -> Iterator[tuple[str, float]]:
    if len(run) <= 2:
        yield run, 1.0
        return
    yield from ((c, _CHARACTER_WEIGHT) for c in run if is_han(c) and c not in _PARTICLES)
    for pair in map(str.__add__, run, run[1:]):
        yield pair, 1.0 if _PARTICLES.isdisjoint(pair) else _CHARACTER_WEIGHT


@lru_cache(maxsize=8)
def _speech_terms(analyzer: Analyzer) -> frozenset[str]:
    return frozenset(analyzer.terms(" ".join(SPEECH_WORDS)))


def _stop_words_among(words: set[str], languages: tuple[str, ...]) -> set[str]:
    """Those of the language that has the most: "war" says nothing in German, but does in English.

    English ones are marked in their terms already.
    """
    found = {language: words & _stop_words(language) for language in languages if language != "en"}
    if not found:
        return set()
    english = [word for word in words if word in STOP_WORDS] if "en" in languages else []
    most = max(map(len, [english, *found.values()]))
    return {word for held in found.values() if len(held) == most for word in held}


@cache
def _stop_words(language: str) -> frozenset[str]:
    return frozenset(stop_words.safe_get_stop_words("nb" if language == "no" else language))
