"""Looking a query's terms and dates up in an index: BM25, as shares of the whole query."""

from collections import defaultdict
from functools import lru_cache
from math import log
from typing import NamedTuple

from logmem_projections.search import layout
from logmem_projections.search.layout import NUMBER, POSTING_BYTES, POSTING_SLOTS, Head, Snapshot
from logmem_projections.search.query import Query
from logmem_projections.storage.scans import Budget, Transaction, rows_under

# Memories are short, so a repeated word and a longer text both say little.
_K1 = 0.6
_B = 0.3
_DATE_WEIGHT = 1.5
_RARE_MEMORIES = 3
_COMMON_SHARE = 0.25
_COMMON_MEMORIES = 20
_POSTINGS_PER_ROW = 16


class Match(NamedTuple):
    """One term's share of the query, and its strength in each slot: about 1, and at most 1.6."""

    share: float
    strengths: dict[int, float]


class Matches(NamedTuple):
    """`exact` holds the slots with a rare identifier, or rare words that are most of the query."""

    terms: list[Match]
    date: Match
    exact: set[int]
    speakers: set[int]


def match(txn: Transaction, index: bytes, head: Head, query: Query, budget: Budget) -> Matches:
    strength_of = _strengths(round(max(head.total_length / head.live, 1), 1))
    found: dict[str, dict[int, float]] = {}
    for term in query.weights:
        strengths: dict[int, float] = {}
        for _, row in rows_under(txn, layout.term_prefix(index, term)):
            budget.spend(1 + len(row) // POSTING_BYTES // _POSTINGS_PER_ROW)
            slots, codes = layout.split_postings(row)
            strengths.update(zip(slots, layout.pick(strength_of, codes), strict=True))
        budget.spend(1)
        if strengths or term not in query.date_terms:
            found[term] = strengths
    weights = {term: query.weights[term] * _rarity(head, len(found[term])) for term in found}
    dated = _dated(txn, index, query, budget) if query.periods else {}
    date_weight = _DATE_WEIGHT * _rarity(head, len(dated)) if dated else 0.0
    total = sum(weights.values()) + date_weight or 1.0

    rare: defaultdict[int, float] = defaultdict(float)
    for term, strengths in found.items():
        if len(strengths) <= _RARE_MEMORIES:
            for slot in strengths:
                rare[slot] += 1.0 if term in query.identifiers else weights[term] / total
    return Matches(
        [Match(weights[term] / total, strengths) for term, strengths in found.items() if strengths],
        Match(date_weight / total, dated),
        {slot for slot, share in rare.items() if share > 0.501},
        {layout.speaker_hash(term) for term in found if _is_speaker(txn, index, term)},
    )


def common_terms(snapshot: Snapshot, query: Query, budget: Budget) -> set[str]:
    """Terms that much of the scope holds, such as its speakers' names."""
    _, txn, index, head, _ = snapshot
    budget.spend(len(query.weights) * (1 + head.slots // POSTING_SLOTS))
    least = max(_COMMON_MEMORIES, _COMMON_SHARE * head.live) * POSTING_BYTES
    return {
        term
        for term in query.weights
        if sum(len(row) for _, row in rows_under(txn, layout.term_prefix(index, term))) > least
    }


def _is_speaker(txn: Transaction, index: bytes, term: str) -> bool:
    prefix, cursor = layout.term_prefix(index, layout.SPEAKER + term), txn.cursor()
    return cursor.set_range(prefix) and cursor.key().startswith(prefix)


def _rarity(head: Head, holders: int) -> float:
    # A word that nobody used counts as the rarest, not as more: small scopes lack most words.
    holders = max(holders, 1)
    return log(1 + (head.live - holders + 0.5) / (holders + 0.5))


@lru_cache(maxsize=256)
def _strengths(mean_length: float) -> list[float]:
    return [
        count * (1 + _K1) / (count + _K1 * (1 - _B + _B * length / mean_length))
        for count, length in map(layout.count_and_length, range(256))
    ]


def _dated(txn: Transaction, index: bytes, query: Query, budget: Budget) -> dict[int, float]:
    dated: dict[int, float] = {}
    days = layout.POSTINGS + index + layout.DAY.encode()
    for key, row in rows_under(txn, days):
        budget.spend(1 + len(row) // POSTING_BYTES // _POSTINGS_PER_ROW)
        day = int(key[len(days) : -1 - NUMBER.size])
        if nearness := max([period.nearness(day) for period in query.periods]):
            dated.update(dict.fromkeys(layout.split_postings(row)[0], nearness))
    return dated
