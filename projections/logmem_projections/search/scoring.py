"""From matches to a score between 0 and 1.

A memory's evidence is a sum. Each query term adds its share of the query, times its strength in
the memory or, if that is more, a part of its strength in a turn nearby; and a little more if the
conversation has it anywhere. Meaning counts in the same way. Factors then scale the sum, and the
score is 1 - exp(-evidence), stretched. Nothing is relative to the best result, so a score means
the same from query to query.
"""

from collections.abc import Collection, Iterable, Sequence
from math import exp, prod, tanh
from typing import NamedTuple, Protocol

from logmem_projections.search.layout import (
    ASKS,
    FEEDBACK_UNIT,
    NOWHERE,
    SPEAKER_SHIFT,
    TELLS_TIME,
    Table,
)
from logmem_projections.search.matching import Match, Matches

# What a turn takes from those around it. A question lends more to its answer and keeps less,
# but no turn lends as much as it keeps.
_FROM_PREVIOUS, _FROM_QUESTION, _FROM_SECOND_PREVIOUS = 0.5, 0.8, 0.5
_FROM_NEXT, _FROM_SECOND_NEXT = 0.35, 0.25
_KEPT_BY_QUESTION = 0.85
_CONVERSATION = 0.3

_MEANING = 1.3
_EXACT = 1.0
_SPEAKER = 1.4
_TELLS_TIME = 1.4
_FEEDBACK_RANGE = 0.5
_NEAREST_FOR_CONVERSATIONS = 128
# A memory with every word of the query scores about 0.8, and one with a third of them 0.4.
_STRETCH = 1.3
_STRETCH_WITH_MEANING = 0.9

_SUMMANDS = ("keywords", "meaning", "neighbours", "conversation", "date", "exact")
_FACTORS = ("speaker", "time", "feedback", "recency")


class Meaning(Protocol):
    """How like the query each slot is, from 0 to 1. Slots without a vector are left out."""

    def nearest(self, count: int) -> dict[int, float]: ...

    def of(self, slots: Collection[int]) -> dict[int, float]: ...


class Decay(NamedTuple):
    """In microseconds."""

    now: int
    half_life: float


class _Signal(NamedTuple):
    share: float
    strengths: dict[int, float]
    threads: dict[int, float]


class Scorer:
    def __init__(
        self,
        table: Table,
        matches: Matches,
        meaning: Meaning | None,
        *,
        asks_when: bool,
        context: bool,
        rated: bool,
        decay: Decay | None,
    ) -> None:
        self._table = table
        self._matches = matches
        self._meaning = meaning
        self._asks_when = asks_when
        self._context = context
        self._rated = rated
        self._decay = decay
        self._stretch = _STRETCH if meaning is None else _STRETCH_WITH_MEANING
        # Enough to outweigh whatever meaning can give another memory.
        self._exact = _EXACT + (0 if meaning is None else _MEANING * (1 + _CONVERSATION))
        thread_of = table.thread.__getitem__
        self._signals = [
            _Signal(share, strengths, dict.fromkeys(map(thread_of, strengths), 1.0))
            for share, strengths in matches.terms
        ]
        self._similar: dict[int, float] = {}
        if meaning is not None:
            nearest = meaning.nearest(_NEAREST_FOR_CONVERSATIONS)
            best = {
                thread_of(slot): nearest[slot] for slot in sorted(nearest, key=nearest.__getitem__)
            }
            self._signals.append(_Signal(_MEANING, self._similar, best))

    def direct(self, count: int) -> dict[int, float]:
        """A quick estimate for every match, and for the `count` nearest in meaning."""
        matches = [*self._matches.terms, self._matches.date]
        matches.append(Match(self._exact, dict.fromkeys(self._matches.exact, 1.0)))
        if self._meaning is not None:
            matches.append(Match(_MEANING, self._meaning.nearest(count)))
        (share, strengths), *rest = sorted(matches, key=lambda match: -len(match.strengths))
        sums = {slot: share * strength for slot, strength in strengths.items()}
        for share, strengths in rest:
            for slot, strength in strengths.items():
                sums[slot] = sums.get(slot, 0.0) + share * strength
        if self._rated or self._decay:
            return {s: total * self._feedback(s) * self._recency(s) for s, total in sums.items()}
        return sums

    def around(self, slots: Iterable[int]) -> set[int]:
        """These slots, and those that take from them."""
        found = set(slots)
        if self._context:
            for step in (self._table.before.__getitem__, self._table.after.__getitem__):
                near = list(map(step, slots))
                found.update(near, map(step, near))
        found.discard(NOWHERE)
        return found

    def evidence(self, slots: Collection[int]) -> dict[int, float]:
        if self._meaning is not None:
            self._similar.update(self._meaning.of(self.around(slots)))
        return {slot: sum(self._summands(slot)) * prod(self._factors(slot)) for slot in slots}

    def score(self, evidence: float) -> float:
        return 1 - exp(-self._stretch * evidence)

    def explain(self, slot: int) -> dict[str, float]:
        """The parts of a slot's score, which add up to it."""
        summands = self._summands(slot)
        evidence = sum(summands)
        scale = self.score(evidence) / evidence if evidence else 0.0
        parts = {name: part * scale for name, part in zip(_SUMMANDS, summands, strict=True)}
        for name, factor in zip(_FACTORS, self._factors(slot), strict=True):
            parts[name] = self.score(evidence * factor) - self.score(evidence)
            evidence *= factor
        return {name: part for name, part in parts.items() if part}

    def _summands(self, slot: int) -> Sequence[float]:
        table, context = self._table, self._context
        before, after = (table.before[slot], table.after[slot]) if context else (NOWHERE, NOWHERE)
        earlier, later, thread = table.before[before], table.after[after], table.thread[slot]
        kept = _KEPT_BY_QUESTION if after and table.traits[slot] & ASKS else 1.0
        lent = _FROM_QUESTION if table.traits[before] & ASKS else _FROM_PREVIOUS
        keywords = meaning = neighbours = conversation = 0.0
        for share, strengths, threads in self._signals:
            get = strengths.get
            own = get(slot, 0.0)
            if strengths is self._similar:
                meaning = share * own * kept
            else:
                keywords += share * own * kept
            if not (before or after):
                # Standing alone must cost a memory nothing, so it is its own conversation.
                conversation += share * own
                continue
            conversation += share * threads.get(thread, own)
            nearby = max(
                lent * get(before, 0.0),
                _FROM_SECOND_PREVIOUS * get(earlier, 0.0),
                _FROM_NEXT * get(after, 0.0),
                _FROM_SECOND_NEXT * get(later, 0.0),
            )
            if nearby > own * kept:
                neighbours += share * (nearby - own * kept)
        share, nearness = self._matches.date
        date = share * nearness.get(slot, 0.0)
        exact = self._exact if slot in self._matches.exact else 0.0
        return keywords, meaning, neighbours, _CONVERSATION * conversation, date, exact

    def _factors(self, slot: int) -> Sequence[float]:
        traits = self._table.traits[slot]
        return (
            _SPEAKER if traits >> SPEAKER_SHIFT in self._matches.speakers else 1.0,
            _TELLS_TIME if self._asks_when and traits & TELLS_TIME else 1.0,
            self._feedback(slot) if self._rated else 1.0,
            self._recency(slot) if self._decay else 1.0,
        )

    def _feedback(self, slot: int) -> float:
        return 1 + _FEEDBACK_RANGE * tanh(self._table.feedback[slot] / FEEDBACK_UNIT / 2)

    def _recency(self, slot: int) -> float:
        if self._decay is None:
            return 1.0
        age = max(self._decay.now - self._table.time[slot], 0)
        return float(0.5 ** (age / self._decay.half_life))
