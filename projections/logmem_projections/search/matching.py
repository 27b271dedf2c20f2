"""Looking a query's words and dates up in an index: BM25, as shares of the whole query."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import accumulate
from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np

from logmem_projections.rows.keys import micros
from logmem_projections.search.index import LENGTH, TIME, Index, name_code
from logmem_projections.search.query import Clause, Query
from logmem_projections.search.segment import COUNT_BITS, MAX_COUNT, Floats, Numbers

# Memories are short, so a repeated word and a longer text both say little.
K1 = 0.7
B = 0.5
# A word that recurs where it occurs is a subject, and one that is sprinkled about is not.
BURSTINESS = 0.8

# A scope is taken to have this many more memories, on other things. Otherwise a word that all of a
# small scope's memories hold would weigh nothing. In a large one, a short query's words
# each keep their part of this share of the rarest word's weight.
ASSUMED_MEMORIES = 20
LEAST_RARITY = 0.7
# No memory holds all of a long turn of chat, so past this many words a query asks for less of it.
WHOLE_QUERY = 10

_VARIANT = 0.6
_TYPO = 0.45
_TYPO_LETTERS, _SURE_TYPO_LETTERS, _TWO_TYPOS_LETTERS = 6, 8, 9
_SHORTEST_STEM = 5
_TYPOS_PER_QUERY = 16
_SHORT_HASH = range(7, 13)
_is_hash = re.compile(r"[0-9a-f]{7,}").fullmatch
_RARE_MEMORIES = 3
_POSTING_BYTES = 4
_ZERO = np.zeros(1)
# A term, how much a match by it is worth, and its postings.
_Found = tuple[str, float, bytes]

DATE = 3.0
# "Today" and "this week" are as often the setting of a question as what it asks about.
_PRESENT = 0.5
# People tell of a thing soon after it happens, and their day may not be the asker's.
_DAY = 86_400_000_000
_DAYS_AFTER, _DAYS_BEFORE = 7, 1
_NEAR_A_DATE, _NEAR_A_SPAN = 0.6, 0.25
_MOST_YEARS = 30


class Matches(NamedTuple):
    """One entry of `rows`, `numbers` and `strengths` for each clause and document that match.

    A row is a clause's place in `clauses`, `shares` and `words`. A strength is about 1, and at most
    1.7. `date` and `exact` are by document number. `exact` marks those with a rare identifier, or
    with rare words that are most of the query.
    """

    clauses: list[Clause]
    shares: Floats
    words: list[list[str]]
    rows: Numbers
    numbers: Numbers
    strengths: Floats
    date: Floats | None
    exact: dict[int, float]


def match(index: Index, query: Query) -> Matches:
    live, dated = len(index.numbers), _dated(index, query)
    clauses: list[Clause] = []
    parts, words = [], []
    discounts: dict[int, Floats] = {}
    typos_left, postings_of = _TYPOS_PER_QUERY, index.postings_of
    for clause in query.clauses:
        found = [(term, 1.0, held) for term in clause.terms if (held := postings_of(term))]
        hashes = _hashes(index, clause.word) if _is_hash(clause.word) else ()
        for term in (*clause.variants, *hashes):
            if held := postings_of(term):
                found.append((term, _VARIANT, held))
        if typos_left and _may_be_a_typo(clause, found):
            typos_left -= 1
            others = sorted(set(_near_spellings(index, clause)))
            found += [(term, _TYPO, held) for term in others if (held := postings_of(term))]
        # The words of a date stand for the date. Only a memory that has them too gains by them.
        if clause.terms[0] in query.date_terms and (not found or (query.spans and dated)):
            continue
        if clause.optional and not found:
            continue
        if len(found) == 1 and found[0][1] == 1:
            parts.append(found[0][2])
            words.append([clause.word, found[0][0]])
        else:
            held, discounts[len(clauses)] = _best_of_each(found)
            parts.append(held)
            words.append([clause.word, *[term for term, _, _ in found]])
        clauses.append(clause)

    sizes = [len(part) // _POSTING_BYTES for part in parts]
    postings = np.frombuffer(b"".join(parts), np.uint32).astype(np.int64)
    numbers, counts = postings >> COUNT_BITS, (postings & MAX_COUNT).astype(np.float64)
    rows, starts = np.arange(len(sizes)).repeat(sizes), [0, *accumulate(sizes)]
    mean_length = max(index.total_length / live, 1)
    damping = index.table[LENGTH].take(numbers) * (K1 * B / mean_length) + K1 * (1 - B)
    strengths = counts * (1 + K1) / (counts + damping)
    for row, discount in discounts.items():
        strengths[starts[row] : starts[row + 1]] *= discount

    # Small scopes lack most words, so one that nobody used counts for no more than those in use.
    repeats = np.add.reduceat(np.concatenate((counts, _ZERO)), starts).tolist()
    weights, least = [], LEAST_RARITY * _rarity(live, 1) / max(len(clauses), 2)
    for clause, size, total in zip(clauses, sizes, repeats, strict=False):
        rarity = _rarity(live, size or 1)
        if rarity < least and not index.speakers.get(name_code(clause.terms[0])):
            rarity = least
        weights.append(clause.weight * rarity * (total / size if size else 1) ** BURSTINESS)
    most = max([weight for weight, size in zip(weights, sizes, strict=True) if size], default=inf)
    weights = [min(weight, most) for weight in weights]
    total = sum(weights) + (dated[0] if dated else 0.0) or 1.0
    asked = total * sqrt(WHOLE_QUERY / max(sum([c.weight for c in clauses]), WHOLE_QUERY))
    shares = np.array(weights) / asked

    rare: dict[int, tuple[float, float]] = {}
    for row, size in enumerate(sizes):
        for place in range(size) if size <= _RARE_MEMORIES else ():
            number = int(numbers[starts[row] + place])
            worth = float(discounts[row][place]) if row in discounts else 1.0
            share, least = rare.get(number, (0.0, 1.0))
            more = 1.0 if clauses[row].identifier else weights[row] / total
            rare[number] = share + more, min(least, worth)
    exact = {number: worth for number, (share, worth) in rare.items() if share > 0.501}
    date = dated[1] * (dated[0] / asked) if dated else None
    return Matches(clauses, shares, words, rows, numbers, strengths, date, exact)


def _best_of_each(found: list[_Found]) -> tuple[bytes, Floats]:
    """For each document, its posting of the first term that it has, and that term's worth."""
    if not found:
        return b"", np.zeros(0)
    postings = np.frombuffer(b"".join([held for _, _, held in found]), np.uint32)
    sizes = [len(held) // _POSTING_BYTES for _, _, held in found]
    firsts = np.unique(postings >> COUNT_BITS, return_index=True)[1]
    return postings[firsts].tobytes(), np.repeat([worth for _, worth, _ in found], sizes)[firsts]


def _may_be_a_typo(clause: Clause, found: list[_Found]) -> bool:
    """A long word that only one memory has may be misspelt there too."""
    if found and max([len(held) for _, _, held in found]) > _POSTING_BYTES:
        return False
    is_long = len(clause.word) >= (_SURE_TYPO_LETTERS if found else _TYPO_LETTERS)
    return is_long and clause.word.isalpha() and clause.weight == 1


def _near_spellings(index: Index, clause: Clause) -> Iterator[str]:
    """Terms an edit or two away. They share its first letter, which people seldom get wrong."""
    for form in {clause.word, *clause.terms}:
        if len(form) >= _SHORTEST_STEM and form.isalpha():
            edits = 2 if len(form) >= _TWO_TYPOS_LETTERS else 1
            for segment in index.segments:
                if terms := segment.terms_from(form[0]):
                    yield from (t for t in _within(edits, form, terms) if t not in clause.terms)


def _within(edits: int, word: str, terms: list[str]) -> list[str]:
    from rapidfuzz import process
    from rapidfuzz.distance import OSA

    near = process.extract(word, terms, scorer=OSA.distance, score_cutoff=edits, limit=None)
    return [term for term, _, _ in near]


def _hashes(index: Index, word: str) -> list[str]:
    """Hashes that begin with this word, or that it begins with. A number is no hash."""
    longer = [term for segment in index.segments for term in segment.terms_from(word)]
    shorter = [word[:length] for length in _SHORT_HASH]
    return [t for t in longer + shorter if t != word and _is_hash(t) and not (t + word).isdigit()]


def _rarity(live: int, holders: int) -> float:
    return log((live + ASSUMED_MEMORIES + 1) / (holders + 0.5))


def _dated(index: Index, query: Query) -> tuple[float, Floats] | None:
    """The weight of the query's dates, and how near each document lies to one of them."""
    if not (query.periods or query.spans):
        return None
    times, live = index.column(TIME), index.live[: index.size]
    spans, weight, nearby = query.spans, DATE, _NEAR_A_SPAN
    if query.periods:
        first, last = _year(times[live].min()), _year(times[live].max())
        years, nearby = range(max(first - 1, last - _MOST_YEARS), last + 2), _NEAR_A_DATE
        spans = [span for period in query.periods for span in period.spans(years, query.now)]
    elif all(span.start <= query.now < span.end for span in spans) and not query.says_since:
        weight = _PRESENT
    within, near = np.zeros(index.size, np.bool_), np.zeros(index.size, np.bool_)
    for span in spans:
        start, end = micros(span.start), micros(span.end)
        within |= (times >= start) & (times < end)
        near |= (times >= start - _DAYS_BEFORE * _DAY) & (times < end + _DAYS_AFTER * _DAY)
    holders = int(np.count_nonzero((near if query.periods else within) & live))
    if not holders:
        return None
    nearness = np.maximum(within, nearby * near) * live
    return weight * _rarity(len(index.numbers), holders), nearness


def _year(moment: int) -> int:
    return (datetime.min + timedelta(microseconds=int(moment))).year
