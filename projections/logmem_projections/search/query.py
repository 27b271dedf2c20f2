"""What a query asks for. It has no syntax: whatever is not a word is passed over."""

import re
from typing import NamedTuple

from logmem_projections.search.dates import Period, periods_in
from logmem_projections.search.terms import (
    STOP,
    WHOLE,
    is_han,
    is_unspaced,
    terms_of,
    token_terms,
    tokens_of,
)

# One Chinese character can be a word, but is more often half of another.
_CHARACTER_WEIGHT = 0.4
_PARTICLES = frozenset("的了是在我你他她它们这那什么吗呢吧和有不个一哪谁怎何")
_ASKS_WHEN = re.compile(r"\s*when\b|.*?\b(how long|(what|which) (year|month|day|date))\b").match
_MAX_PERIODS = 8


class Query(NamedTuple):
    weights: dict[str, float]
    identifiers: frozenset[str]
    periods: list[Period]
    date_terms: frozenset[str]
    asks_when: bool


def parse(text: str) -> Query:
    weights: dict[str, float] = {}
    stop_words: dict[str, float] = {}
    identifiers = set()
    for index, token in enumerate(tokens_of(text)):
        if is_unspaced(token):
            weights |= _unspaced(token)
            continue
        # "IT", "US" and "Will" are names here, unless the whole query is in capitals.
        named = len(token) > 1 and (token.isupper() or (index > 0 and token.istitle()))
        for term in token_terms(token):
            skipped = term.startswith(STOP) and not (named and not text.isupper())
            (stop_words if skipped else weights)[term] = 1.0
            if term.startswith(WHOLE) or (len(term) > 3 and any(map(str.isdigit, term))):
                identifiers.add(term)
    periods, date_words = periods_in(text)
    date_terms = frozenset(terms_of(date_words))
    return Query(
        weights or stop_words,
        frozenset(identifiers) - date_terms,
        periods[:_MAX_PERIODS],
        date_terms,
        bool(_ASKS_WHEN(text.lower())),
    )


def without_terms(text: str, terms: set[str]) -> str:
    """`text` without the words that yield one of `terms`, unless no other word is left."""
    if not terms or all(term in terms or term.startswith(STOP) for term in terms_of(text)):
        return text
    return re.sub(
        r"(\w+)(?:['’]s\b)?",
        lambda word: "" if set(terms_of(word[1])) <= terms else word[0],
        text,
    )


def _unspaced(run: str) -> dict[str, float]:
    if len(run) <= 2:
        return {run: 1.0}
    characters = {c: _CHARACTER_WEIGHT for c in run if is_han(c) and c not in _PARTICLES}
    pairs = map(str.__add__, run, run[1:])
    return characters | {p: 1.0 if _PARTICLES.isdisjoint(p) else _CHARACTER_WEIGHT for p in pairs}
