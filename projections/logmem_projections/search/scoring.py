"""From matches to a score between 0 and 1.

A memory's evidence is a sum. Each word of the query adds its share, times its strength in the
memory or, if that is more, a part of its strength in a turn nearby. Meaning counts as one more
word, and the best match in the memory's conversation adds a little. Factors then scale the sum,
and the score is 1 - exp(-evidence), stretched. Nothing is relative to the best result, so a score
means the same from query to query.

Length decides how far context counts. A short turn cannot be understood alone, so it borrows. A
long one touches on many things, so its matches say less, about itself and about its neighbours.
"""

from collections.abc import Callable, Iterable
from functools import cache, reduce
from math import expm1
from operator import add, mul, or_
from typing import NamedTuple

import numpy as np

from logmem_projections.rows.keys import micros
from logmem_projections.search import cues, matching
from logmem_projections.search.corpus import FEEDBACK_UNIT
from logmem_projections.search.index import (
    AFTER,
    ASKS,
    BEFORE,
    BY_PERSON,
    BY_USER,
    FEEDBACK,
    LENGTH,
    NEVER,
    PLACE,
    SPEAKER,
    TELLS_TIME,
    THREAD,
    TIME,
    TRAITS,
    Index,
    name_code,
    role_codes,
)
from logmem_projections.search.news import news_in
from logmem_projections.search.order import best_few, best_first, best_versions
from logmem_projections.search.query import Query
from logmem_projections.search.segment import Floats, Mask, Numbers

# What a turn keeps, and takes from the turns one and two before it and one and two after it.
NEIGHBOURS = np.array([1.0, 0.5, 0.55, 0.4, 0.3])
# A question lends more to its answer and keeps less, but no turn lends as much as it keeps.
_FROM_QUESTION, _KEPT_BY_QUESTION = 1.8, 0.92
CONVERSATION = 0.38
# In words that are not stop words: up to here a turn borrows in full, and lends in full.
SHORT, LONG = 15, 40
_LEAST_FOCUS = 0.4

MEANING = 1.3
_MEANING_IN_CONVERSATION = 0.6
_EXACT = 1.0
NAMED_SPEAKER = 1.6
OTHER_ROLE = 0.6
TELLS_WHEN = 1.4
_FEEDBACK_RANGE = 0.5
# However old a memory is, `half_life` leaves it this share of its evidence.
_AGELESS = 0.5
# A memory with every word of the query scores about 0.8, and one with a third of them 0.4.
_STRETCH = 1.3
_STRETCH_WITH_MEANING = 0.95

_OTHER_ROLES = {"user": cues.MACHINES, "assistant": cues.USERS}
_FEW_ALLOWED = 256
_CELLS_AT_ONCE = 2**20


# Given documents and their evidence, yields those to lift: each with its new evidence and a reason.
Lifts = Callable[[Numbers, Floats], Iterable[tuple[int, float, str]]]


class Scored(NamedTuple):
    """Best first. Unless it is `complete`, more may follow, none much better than the last."""

    numbers: list[int]
    scores: list[float]
    complete: bool


class Scorer:
    """`likeness` is each document's to the query in meaning, from 0 to 1.

    `half_life` is in seconds. A query with no words has no use for context, and gets none.
    Only what was said before `end`, in microseconds, may lead to other memories.
    """

    def __init__(
        self,
        index: Index,
        query: Query,
        likeness: Floats | None,
        half_life: float | None,
        min_score: float,
        end: int = NEVER,
    ) -> None:
        self.index, self.query, self.end, self.likeness = index, query, end, likeness
        self._half_life, self._min_score = half_life, min_score
        self._context = bool(query.clauses)
        self._stretch = _STRETCH if likeness is None else _STRETCH_WITH_MEANING
        self.matches = found = matching.match(index, query)
        self._speakers, self._if_speaker = (
            list(named_speakers(index, query).values()),
            NAMED_SPEAKER,
        )
        if query.role and not self._speakers:
            others = role_codes(_OTHER_ROLES[query.role], index.analyzer)
            self._speakers = [code for code in others if code in index.speakers]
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
        self._estimated: Floats | None = None
        self._matched = own
        self._lent: Floats | None = None
        self._wanted: list[int] = []
        self._lifts: Lifts | None = None
        # The evidence that each lifted document has in place of its own, and the reason's name.
        self._lifted: dict[int, tuple[float, str]] = {}

    def matched(self) -> tuple[Numbers, Floats]:
        """The direct matches from before `end`, and how well each matches by itself."""
        self._hit_estimates()
        return self._before_end(self._matched)

    def leaders(self, count: int) -> list[tuple[int, float]]:
        """The best few direct matches from before `end`, with estimates of their evidence."""
        hits, estimates = self._before_end(self._hit_estimates())
        numbers, estimates = best_few(self.index, hits, estimates, count)
        times, places = self.index.table[TIME].item, self.index.table[PLACE].item
        best = zip(numbers.tolist(), estimates.tolist(), strict=True)
        return sorted(best, key=lambda each: (-each[1], -times(each[0]), -places(each[0])))

    def lend(self, evidence: dict[int, float]) -> None:
        """Add to these documents' evidence, whether or not they match."""
        if evidence:
            self._lent = np.zeros(self.index.size)
            self._lent[list(evidence)] = list(evidence.values())

    def lift(self, numbers: list[int], lifts: Lifts) -> None:
        """Score these documents in full whatever they match, and let `lifts` raise any of them."""
        self._wanted, self._lifts = numbers, lifts

    def overlap(self, number: int, others: Numbers) -> Floats:
        """The share of the query's words in this document that each of `others` holds too."""
        found, shares = self.matches, np.zeros(len(self.matches.shares))
        held = found.rows[found.numbers == number].tolist()
        # A speaker's name and the words that frame a question say nothing of its subject.
        if self._if_speaker == NAMED_SPEAKER:
            held = [r for r in held if name_code(found.clauses[r].terms[0]) not in self._speakers]
        held = [row for row in held if not found.clauses[row].frames] or held
        shares[held] = found.shares.take(held)
        sums = np.bincount(found.numbers, shares.take(found.rows), self.index.size)
        return np.asarray(sums.take(others) / (sums[number] or 1.0), np.float64)

    def best(self, count: int, allowed: Mask | None, one_per_fact: bool) -> Scored:
        """Scores the `count` best direct matches, and the turns around them, in full."""
        index, hits, lowest = self.index, self._hits, 0.0
        if allowed is not None and np.count_nonzero(allowed) <= _FEW_ALLOWED:
            candidates, complete = allowed.nonzero()[0], True
        else:
            seeds, complete = hits, True
            if one_per_fact or len(hits) > count:
                estimates = self._hit_estimates()
                if one_per_fact:
                    hits, estimates = best_versions(index, hits, estimates)
                complete = len(hits) <= count
                seeds, rated = best_few(index, hits, estimates, count)
                if allowed is not None and not complete:
                    # What is not allowed still lends to its neighbours, so its seeds stay.
                    mine = allowed.take(hits)
                    others, rated = best_few(index, hits[mine], estimates[mine], count)
                    seeds = np.append(seeds, others)
                lowest = 0.0 if complete or len(rated) < count else float(rated.min())
            near = np.zeros(index.size, np.bool_) if self._lent is None else self._lent > 0
            near[self.around(seeds)] = True
            near[self._wanted] = True
            near[0] = False
            candidates = (near if allowed is None else near & allowed).nonzero()[0]
        evidence = self.evidence(candidates)
        if self._lifts is not None:
            # Only the first round decides, since later ones may leave out what must be passed.
            self._lifted = {n: (to, why) for n, to, why in self._lifts(candidates, evidence)}
            self._lifts = None
        for number, (lifted, _) in self._lifted.items():
            place = candidates.searchsorted(number)
            if place < len(candidates) and candidates[place] == number:
                evidence[place] = max(evidence[place], lifted)
        kept = evidence > lowest * _KEPT_BY_QUESTION
        candidates, evidence = candidates[kept], evidence[kept]
        order = best_first(self.index, candidates, evidence)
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

    def explain(self, documents: list[int]) -> list[dict[str, float]]:
        """The parts of each document's score, which add up to it."""
        numbers = np.array(documents, np.int64)
        parts = self._parts(numbers)
        evidence = reduce(add, parts.values())
        kept = self._weights(self.around(numbers))[0] * self._focus(numbers)
        parts["keywords"] = kept * self._keywords.take(numbers)
        if self.likeness is not None:
            parts["meaning"] = kept * MEANING * self.likeness.take(numbers)
        parts["neighbours"] = parts["neighbours"] - parts["keywords"] - parts.get("meaning", 0.0)
        scale = self._score(evidence) / np.maximum(evidence, 1e-300)
        parts = {name: part * scale for name, part in parts.items()}
        for name, factor in self._factors(numbers).items():
            parts[name] = self._score(evidence * factor) - self._score(evidence)
            evidence = evidence * factor
        for place, number in enumerate(documents):
            if number in self._lifted:
                lifted, name = self._lifted[number]
                gain = -expm1(-self._stretch * lifted) + expm1(-self._stretch * evidence[place])
                parts.setdefault(name, np.zeros(len(numbers)))[place] = max(gain, 0.0)
        return [
            {name: part for name, part in zip(parts, row, strict=True) if abs(part) > 1e-12}
            for row in np.array(list(parts.values())).T.tolist()
        ]

    def _score(self, evidence: Floats) -> Floats:
        return -np.expm1(-self._stretch * evidence)

    def _before_end(self, values: Floats) -> tuple[Numbers, Floats]:
        if self.end == NEVER:
            return self._hits, values
        begun = self.index.table[TIME].take(self._hits) < self.end
        return self._hits[begun], values[begun]

    def _hit_estimates(self) -> Floats:
        if self._estimated is None:
            hits, factors = self._hits, self._factors(self._hits)
            own = self._own.take(hits) * self._focus(hits)
            self._matched = own * factors["speaker"] if "speaker" in factors else own
            own = own if self._exact is None else own + self._exact.take(hits)
            self._estimated = reduce(mul, factors.values(), own)
        return self._estimated

    def evidence(self, numbers: Numbers) -> Floats:
        """In full, but without any lift."""
        step = max(_CELLS_AT_ONCE // (len(NEIGHBOURS) * (len(self.matches.shares) + 1)), 1)
        if len(numbers) > step:
            pieces = np.array_split(numbers, len(numbers) // step + 1)
            return np.concatenate([self.evidence(piece) for piece in pieces])
        parts = self._parts(numbers)
        # Sharing a conversation with a match is not enough to be found.
        found = parts["neighbours"] + parts.get("date", 0.0) + parts.get("linked", 0.0) > 0
        evidence: Floats = reduce(add, parts.values()) * found
        for factor in self._factors(numbers).values():
            evidence *= factor
        return evidence

    def _parts(self, numbers: Numbers) -> dict[str, Floats]:
        """Here "neighbours" includes what each document holds itself."""
        around, focus, found = self.around(numbers), self._focus(numbers), self.matches
        weights = self._weights(around)
        strengths = self._strengths(around.ravel()).reshape(len(found.shares), *around.shape)
        spread = ((strengths * weights).max(axis=1) * found.shares[:, None]).sum(axis=0)
        if self.likeness is not None:
            spread += MEANING * (self.likeness.take(around) * weights).max(axis=0)
        parts = {"neighbours": spread * focus}
        # Standing alone must cost a memory nothing, so such a one is its own conversation.
        threads = self.index.table[THREAD].take(numbers)
        if self._context:
            parts["conversation"] = CONVERSATION * focus * self._best_in_thread.take(threads)
        if found.date is not None:
            parts["date"] = found.date.take(numbers) * focus
        if self._exact is not None:
            parts["exact"] = self._exact.take(numbers)
        if self._lent is not None:
            parts["linked"] = self._lent.take(numbers) * focus
        return parts

    def _strengths(self, numbers: Numbers) -> Floats:
        """By clause, and then by place in `numbers`."""
        found, columns = self.matches, np.zeros(self.index.size, np.int32)
        columns[numbers] = np.arange(1, len(numbers) + 1)
        wanted = columns.take(found.numbers)
        held = wanted.nonzero()[0]
        table = np.zeros((len(found.shares), len(numbers) + 1))
        table[found.rows.take(held), wanted.take(held)] = found.strengths.take(held)
        return table.take(columns.take(numbers), axis=1)

    def around(self, numbers: Numbers) -> Numbers:
        """The documents and their neighbours, in the order of NEIGHBOURS."""
        if not self._context:
            return numbers[None]
        before, after = self.index.table[BEFORE], self.index.table[AFTER]
        previous, following = before.take(numbers), after.take(numbers)
        return np.array(
            [numbers, previous, before.take(previous), following, after.take(following)]
        )

    def _weights(self, around: Numbers) -> Floats:
        if not self._context:
            return np.ones(around.shape)
        lengths = self.index.table[LENGTH].take(around)
        borrowed = NEIGHBOURS[:, None] * (LONG * SHORT) / np.maximum(lengths[0], SHORT)
        weights: Floats = borrowed / np.maximum(lengths, LONG)
        asks = self.index.table[TRAITS].take(around[:2]) & ASKS
        weights[0] = np.where(asks[0] * around[3], _KEPT_BY_QUESTION, 1.0)
        weights[1] *= np.where(asks[1], _FROM_QUESTION, 1.0)
        return weights

    def _focus(self, numbers: Numbers) -> Floats:
        if not self._context:
            return np.ones(len(numbers))
        lengths: Numbers = self.index.table[LENGTH].take(numbers)
        return _focus_by_length(LONG).take(lengths, mode="clip")

    def _factors(self, numbers: Numbers) -> dict[str, Floats]:
        """Only those that can matter to this query."""
        index, query, factors = self.index, self.query, {}
        if self._speakers:
            speakers = index.table[SPEAKER].take(numbers)
            said = reduce(or_, [speakers == code for code in self._speakers])
            factors["speaker"] = np.where(said, self._if_speaker, 1.0)
        if index.traits & (BY_USER | BY_PERSON) and query.is_sentence and not query.is_chatty:
            factors["news"] = news_in(index, numbers)
        if query.asks_when:
            tells = index.table[TRAITS].take(numbers) & TELLS_TIME
            factors["time"] = np.where(tells, TELLS_WHEN, 1.0)
        if index.rated:
            feedback = index.table[FEEDBACK].take(numbers) / FEEDBACK_UNIT
            factors["feedback"] = 1 + _FEEDBACK_RANGE * np.tanh(feedback / 2)
        if self._half_life:
            ages = np.maximum(micros(query.now) - index.table[TIME].take(numbers), 0) / 1e6
            fresh = np.exp2(-np.minimum(ages / self._half_life, 900))
            factors["recency"] = _AGELESS + (1 - _AGELESS) * fresh
        return factors


@cache
def _focus_by_length(long: int) -> Floats:
    """A text with more words than the table has entries counts for as little as the last."""
    brevity = long / np.maximum(np.arange(2048), long)
    focus: Floats = np.maximum(brevity**0.25, _LEAST_FOCUS)
    return focus


def named_speakers(index: Index, query: Query) -> dict[str, int]:
    """The query's terms that are a speaker's name, with their codes."""
    codes = {clause.terms[0]: name_code(clause.terms[0]) for clause in query.clauses}
    return {term: code for term, code in codes.items() if index.speakers.get(code)}
