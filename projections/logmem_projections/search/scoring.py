"""From matches to a score between 0 and 1.

A memory's evidence is a sum. Each word of the query adds its share, times its strength in the
memory or, if that is more, a part of its strength in a turn nearby. Meaning counts as one more
word, and the best match in the memory's conversation adds a little. Factors then scale the sum,
and the score is 1 - exp(-evidence), stretched. Nothing is relative to the best result, so a score
means the same from query to query.

Length decides how far context counts. A short turn cannot be understood alone, so it borrows. A
long one touches on many things, so its matches say less, about itself and about its neighbours.
"""

from functools import lru_cache, reduce
from math import expm1
from operator import add, or_
from typing import NamedTuple

import numpy as np

from logmem_projections.rows.keys import micros
from logmem_projections.search import matching
from logmem_projections.search.corpus import FEEDBACK_UNIT
from logmem_projections.search.index import (
    AFTER,
    ASKS,
    BEFORE,
    FEEDBACK,
    GROUP,
    LENGTH,
    PLACE,
    SPEAKER,
    TELLS_TIME,
    THREAD,
    TIME,
    TRAITS,
    Index,
    name_code,
)
from logmem_projections.search.query import Query
from logmem_projections.search.segment import Floats, Mask, Numbers
from logmem_projections.search.terms import Analyzer

# What a turn keeps, and takes from the turns one and two before it and one and two after it.
NEIGHBOURS = np.array([1.0, 0.5, 0.55, 0.4, 0.3])
# A question lends more to its answer and keeps less, but no turn lends as much as it keeps.
_FROM_QUESTION, _KEPT_BY_QUESTION = 1.6, 0.85
CONVERSATION = 0.3
# In words that are not stop words: up to here a turn borrows in full, and lends in full.
SHORT, LONG = 15, 40
_LEAST_FOCUS = 0.4

MEANING = 1.3
_MEANING_IN_CONVERSATION = 0.35
_EXACT = 1.0
NAMED_SPEAKER = 1.6
OTHER_ROLE = 0.6
TELLS_WHEN = 1.4
_FEEDBACK_RANGE = 0.5
# A memory with every word of the query scores about 0.8, and one with a third of them 0.4.
_STRETCH = 1.3
_STRETCH_WITH_MEANING = 0.95

_OTHER_ROLES = {"user": "assistant ai tool", "assistant": "user human"}
_FEW_ALLOWED = 256
_CELLS_AT_ONCE = 2**20


class Scored(NamedTuple):
    """Best first. Unless it is `complete`, more may follow, none much better than the last."""

    numbers: list[int]
    scores: list[float]
    complete: bool


class Scorer:
    """`likeness` is each document's to the query in meaning, from 0 to 1.

    `half_life` is in seconds. A query with no words has no use for context, and gets none.
    """

    def __init__(
        self,
        index: Index,
        query: Query,
        likeness: Floats | None,
        half_life: float | None,
        min_score: float,
    ) -> None:
        self._index, self._query, self._likeness = index, query, likeness
        self._half_life, self._min_score = half_life, min_score
        self._context = bool(query.clauses)
        self._stretch = _STRETCH if likeness is None else _STRETCH_WITH_MEANING
        self.matches = found = matching.match(index, query)
        self._speakers, self._if_speaker = (
            list(named_speakers(index, query).values()),
            NAMED_SPEAKER,
        )
        if query.role and not self._speakers:
            self._speakers = [
                c for c in _other_roles(query.role, index.analyzer) if c in index.speakers
            ]
            self._if_speaker = OTHER_ROLE

        weighted = found.strengths * found.shares.take(found.rows)
        self._keywords = np.asarray(np.bincount(found.numbers, weighted, index.size), np.float64)
        own = shared = self._keywords
        if likeness is not None:
            own = own + MEANING * likeness
            shared = shared + MEANING * _MEANING_IN_CONVERSATION * likeness
        if found.date is not None:
            own = own + found.date
        self._hits = hits = (own > 0).nonzero()[0]
        self._best_in_thread = np.zeros(index.size)
        np.maximum.at(self._best_in_thread, index.table[THREAD].take(hits), shared.take(hits))
        self._exact: Floats | None = None
        if found.exact:
            # Enough to outweigh whatever meaning can give another memory.
            worth = _EXACT if likeness is None else _EXACT + MEANING * (1 + CONVERSATION)
            self._exact = np.zeros(index.size)
            self._exact[list(found.exact)] = worth * np.array(list(found.exact.values()))
        self._own = own

    def best(self, count: int, allowed: Mask | None, one_per_fact: bool) -> Scored:
        """Scores the `count` best direct matches, and the turns around them, in full."""
        hits, lowest = self._hits, 0.0
        if one_per_fact:
            hits = self._best_versions(hits)
        if allowed is not None and np.count_nonzero(allowed) <= _FEW_ALLOWED:
            candidates, complete = allowed.nonzero()[0], True
        else:
            seeds = hits
            if not (complete := len(hits) <= count):
                seeds, lowest = self._seeds(hits, count)
                if allowed is not None:
                    # What is not allowed still lends to its neighbours, so its seeds stay.
                    others, lowest = self._seeds(hits[allowed.take(hits)], count)
                    seeds = np.append(seeds, others)
            near = np.zeros(self._index.size, np.bool_)
            near[self._around(seeds)] = True
            near[0] = False
            candidates = (near if allowed is None else near & allowed).nonzero()[0]
        evidence = self._evidence(candidates)
        kept = evidence > lowest * _KEPT_BY_QUESTION
        candidates, evidence = candidates[kept], evidence[kept]
        order = best_first(self._index, candidates, evidence)
        scores = self._score(evidence[order])
        enough = int(np.count_nonzero(scores >= self._min_score)) if self._min_score else None
        complete = complete or -expm1(-self._stretch * 4 * lowest) < self._min_score
        return Scored(candidates[order[:enough]].tolist(), scores[:enough].tolist(), complete)

    def matched_rows(self, numbers: list[int]) -> list[list[int]]:
        """For each document, the clauses that it matches itself, the weightiest first."""
        weightiest = np.argsort(-self.matches.shares, kind="stable").tolist()
        held = self._strengths(np.array(numbers, np.int64)).T.tolist()
        return [[row for row in weightiest if strengths[row]] for strengths in held]

    def leans_on_meaning(self, number: int) -> bool:
        return bool(self._own[number] > 2 * self._keywords[number])

    def explain(self, number: int) -> dict[str, float]:
        """The parts of a document's score, which add up to it."""
        numbers = np.array([number])
        parts = {name: float(part[0]) for name, part in self._parts(numbers).items()}
        kept = float(self._weights(self._around(numbers))[0, 0] * self._focus(numbers)[0])
        parts["keywords"] = kept * self._keywords[number]
        if self._likeness is not None:
            parts["meaning"] = kept * MEANING * self._likeness[number]
        evidence = np.array(sum(self._parts(numbers).values()))
        parts["neighbours"] -= parts["keywords"] + parts.get("meaning", 0.0)
        scale = float(self._score(evidence)[0] / evidence[0])
        parts = {name: float(part * scale) for name, part in parts.items()}
        for name, factor in self._factors(numbers).items():
            parts[name] = float((self._score(evidence * factor) - self._score(evidence))[0])
            evidence = evidence * factor
        return {name: part for name, part in parts.items() if abs(part) > 1e-12}

    def _score(self, evidence: Floats) -> Floats:
        return -np.expm1(-self._stretch * evidence)

    def _estimates(self, hits: Numbers) -> Floats:
        estimates = self._own.take(hits) * self._focus(hits)
        if self._exact is not None:
            estimates += self._exact.take(hits)
        for factor in self._factors(hits).values():
            estimates *= factor
        return estimates

    def _best_versions(self, hits: Numbers) -> Numbers:
        """Of each fact, only the version that matches best, since all lead to one result."""
        groups, estimates = self._index.table[GROUP].take(hits), self._estimates(hits)
        most, winners = np.zeros(self._index.size), np.zeros(self._index.size, np.int64)
        np.maximum.at(most, groups, estimates)
        best = estimates == most.take(groups)
        winners[groups[best]] = hits[best]
        return winners[winners > 0]

    def _seeds(self, hits: Numbers, count: int) -> tuple[Numbers, float]:
        """The best by a quick estimate, and the estimate that none of the rest is above."""
        if len(hits) <= count:
            return hits, 0.0
        estimates = self._estimates(hits)
        ordered = estimates.copy()
        ordered.partition(-count)
        lowest = float(ordered[-count])
        best = (estimates >= lowest).nonzero()[0]
        if len(best) > count:
            best = best[best_first(self._index, hits[best], estimates[best])[:count]]
        return hits[best], lowest

    def _evidence(self, numbers: Numbers) -> Floats:
        step = max(_CELLS_AT_ONCE // (len(NEIGHBOURS) * (len(self.matches.shares) + 1)), 1)
        if len(numbers) > step:
            pieces = np.array_split(numbers, len(numbers) // step + 1)
            return np.concatenate([self._evidence(piece) for piece in pieces])
        parts = self._parts(numbers)
        # Sharing a conversation with a match is not enough to be found.
        found = parts["neighbours"] + parts.get("date", 0.0) > 0
        evidence: Floats = reduce(add, parts.values()) * found
        for factor in self._factors(numbers).values():
            evidence *= factor
        return evidence

    def _parts(self, numbers: Numbers) -> dict[str, Floats]:
        """Here "neighbours" includes what each document holds itself."""
        around, focus, found = self._around(numbers), self._focus(numbers), self.matches
        weights = self._weights(around)
        strengths = self._strengths(around.ravel()).reshape(len(found.shares), *around.shape)
        spread = ((strengths * weights).max(axis=1) * found.shares[:, None]).sum(axis=0)
        if self._likeness is not None:
            spread += MEANING * (self._likeness.take(around) * weights).max(axis=0)
        parts = {"neighbours": spread * focus}
        # Standing alone must cost a memory nothing, so such a one is its own conversation.
        threads = self._index.table[THREAD].take(numbers)
        if self._context:
            parts["conversation"] = CONVERSATION * focus * self._best_in_thread.take(threads)
        if found.date is not None:
            parts["date"] = found.date.take(numbers) * focus
        if self._exact is not None:
            parts["exact"] = self._exact.take(numbers)
        return parts

    def _strengths(self, numbers: Numbers) -> Floats:
        """By clause, and then by place in `numbers`."""
        found, columns = self.matches, np.zeros(self._index.size, np.int32)
        columns[numbers] = np.arange(1, len(numbers) + 1)
        wanted = columns.take(found.numbers)
        held = wanted.nonzero()[0]
        table = np.zeros((len(found.shares), len(numbers) + 1))
        table[found.rows.take(held), wanted.take(held)] = found.strengths.take(held)
        return table.take(columns.take(numbers), axis=1)

    def _around(self, numbers: Numbers) -> Numbers:
        """The documents and their neighbours, in the order of NEIGHBOURS."""
        if not self._context:
            return numbers[None]
        before, after = self._index.table[BEFORE], self._index.table[AFTER]
        previous, following = before.take(numbers), after.take(numbers)
        return np.array(
            [numbers, previous, before.take(previous), following, after.take(following)]
        )

    def _weights(self, around: Numbers) -> Floats:
        if not self._context:
            return np.ones(around.shape)
        lengths = self._index.table[LENGTH].take(around)
        borrowed = NEIGHBOURS[:, None] * (LONG * SHORT) / np.maximum(lengths[0], SHORT)
        weights: Floats = borrowed / np.maximum(lengths, LONG)
        asks = self._index.table[TRAITS].take(around[:2]) & ASKS
        weights[0] = np.where(asks[0] * around[3], _KEPT_BY_QUESTION, 1.0)
        weights[1] *= np.where(asks[1], _FROM_QUESTION, 1.0)
        return weights

    def _focus(self, numbers: Numbers) -> Floats:
        if not self._context:
            return np.ones(len(numbers))
        brevity = LONG / np.maximum(self._index.table[LENGTH].take(numbers), LONG)
        focus: Floats = np.maximum(np.sqrt(np.sqrt(brevity)), _LEAST_FOCUS)
        return focus

    def _factors(self, numbers: Numbers) -> dict[str, Floats]:
        """Only those that can matter to this query."""
        index, query, factors = self._index, self._query, {}
        if self._speakers:
            speakers = index.table[SPEAKER].take(numbers)
            said = reduce(or_, [speakers == code for code in self._speakers])
            factors["speaker"] = said * (self._if_speaker - 1.0) + 1.0
        if query.asks_when:
            tells = index.table[TRAITS].take(numbers) & TELLS_TIME
            factors["time"] = np.where(tells, TELLS_WHEN, 1.0)
        if index.rated:
            feedback = index.table[FEEDBACK].take(numbers) / FEEDBACK_UNIT
            factors["feedback"] = 1 + _FEEDBACK_RANGE * np.tanh(feedback / 2)
        if self._half_life:
            ages = np.maximum(micros(query.now) - index.table[TIME].take(numbers), 0) / 1e6
            # However old, a match still counts for more than none.
            factors["recency"] = np.exp2(-np.minimum(ages / self._half_life, 900))
        return factors


@lru_cache(maxsize=16)
def _other_roles(role: str, analyzer: Analyzer) -> list[int]:
    return [name_code(term) for term in analyzer.terms(_OTHER_ROLES[role])]


def named_speakers(index: Index, query: Query) -> dict[str, int]:
    """The query's terms that are a speaker's name, with their codes."""
    codes = {clause.terms[0]: name_code(clause.terms[0]) for clause in query.clauses}
    return {term: code for term, code in codes.items() if index.speakers.get(code)}


def best_first(index: Index, numbers: Numbers, values: Floats) -> Numbers:
    """Equals go newest first, whichever numbers this process happened to give them."""
    table = index.table
    return np.lexsort((table[PLACE].take(numbers), table[TIME].take(numbers), values))[::-1]
