"""The passage of a long text that holds most of a query."""

from logmem_projections.search.matching import Matches
from logmem_projections.search.passages import WHOLE_CHARACTERS, passages_of
from logmem_projections.search.terms import Analyzer

_WORDS = 3
_PLACES_PER_WORD = 4
_BEFORE, _AFTER = 200, 400


def best_passage(text: str, matches: Matches, rows: list[int], analyzer: Analyzer) -> str:
    """`rows` are the clauses that the text matches, the weightiest first."""
    if not rows:
        return next(iter(passages_of(text[: 2 * WHOLE_CHARACTERS])), "")
    lower, shares = text.lower(), matches.shares
    # Analysing a text again would cost more than the search did, and most stems begin their words.
    needles = {}
    for row in rows[:_WORDS] if len(lower) == len(text) else ():
        if needle := next(filter(lower.__contains__, matches.words[row]), None):
            needles[needle] = float(shares[row])
    if not needles or not any(word in needles for word in matches.words[rows[0]]):
        return max(passages_of(text), key=lambda p: _share(p, matches, rows, analyzer), default="")
    best, most, place = 0, 0.0, -1
    for _ in range(_PLACES_PER_WORD):
        if (place := lower.find(next(iter(needles)), place + 1)) < 0:
            break
        window = lower[max(place - _BEFORE, 0) : place + _AFTER]
        if (held := sum([share for word, share in needles.items() if word in window])) > most:
            best, most = place, held
    start, end = max(best - _BEFORE, 0), best + _AFTER
    if start:
        start = max(text.find(" ", start, best), start)
    if end < len(text):
        end = max(text.rfind(" ", best, end), end - _BEFORE)
    return text[start:end].strip()


def _share(passage: str, matches: Matches, rows: list[int], analyzer: Analyzer) -> float:
    terms = set(analyzer.terms(passage))
    return sum([matches.shares[row] for row in rows if not terms.isdisjoint(matches.words[row])])
