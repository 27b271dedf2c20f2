"""From matches to a score between 0 and 1.

A memory's evidence is a sum. Each query term adds its share of the query, times its strength in
the memory or, if that is more, a part of its strength in a turn nearby; and a little more if the
conversation has it anywhere. Meaning counts in the same way. Factors then scale the sum, and the
score is 1 - exp(-evidence), stretched. Nothing is relative to the best result, so a score means
the same from query to query.
"""

from collections.abc import Callable, Collection, Iterable
from math import exp, tanh
from typing import NamedTuple, Protocol

from logmem_projections.search.layout import (
    ASKS,
    FEEDBACK_UNIT,
    NOWHERE,
    SPEAKER_SHIFT,
    TELLS_TIME,
    Table,
    pick,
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


class Meaning(Protocol):
    """How like the query each slot is, from 0 to 1. Slots without a vector are left out.

    `nearest` gives more than `count` if others tie with the last.
    """

    def nearest(self, count: int) -> dict[int, float]: ...

    def of(self, slots: Collection[int]) -> dict[int, float]: ...


class Decay(NamedTuple):
    """In microseconds."""

    now: int
    half_life: float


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
        exact = _EXACT + (0 if meaning is None else _MEANING * (1 + _CONVERSATION))
        self._exact = Match(exact, dict.fromkeys(matches.exact, 1.0))
        self._similar = Match(_MEANING, {})
        self._threads = [(share, set(pick(table.thread, held))) for share, held in matches.terms]
        self._most_similar: dict[int, float] = {}
        if meaning is not None and context:
            nearest = meaning.nearest(_NEAREST_FOR_CONVERSATIONS)
            for slot in sorted(nearest, key=nearest.__getitem__):
                self._most_similar[table.thread[slot]] = nearest[slot]

    def direct(self, count: int) -> dict[int, float]:
        """A quick estimate for the `count` best matches at least, or for all if there are fewer."""
        matches = [*self._matches.terms, self._matches.date, self._exact]
        if self._meaning is not None:
            matches.append(Match(_MEANING, self._promising(self._meaning, count)))
        matches = sorted([m for m in matches if m.strengths], key=lambda m: len(m.strengths))
        scaled = self._rated or self._decay
        sums: dict[int, float] = {}
        bounds = [share * max(strengths.values()) for share, strengths in matches]
        for done, (share, strengths) in enumerate(matches):
            slots: Iterable[int] = strengths
            # A common word often cannot lift a memory that lacks the rarer ones far enough.
            common = not scaled and len(strengths) > len(sums) >= count
            if common and sum(bounds[done:]) < sorted(sums.values())[-count]:
                slots = sums.keys() & strengths.keys()
            get = sums.get
            sums |= {slot: get(slot, 0.0) + share * strengths[slot] for slot in slots}
        if scaled:
            return {s: total * self._feedback(s) * self._recency(s) for s, total in sums.items()}
        return sums

    def evidence(self, seeds: Collection[int]) -> dict[int, float]:
        """For these slots, and for the turns that take from them."""
        slots, near = self._around(seeds)
        if self._meaning is not None:
            self._similar.strengths.update(self._meaning.of(near))
        sums = self._from_conversation(slots)
        for share, strengths in (*self._matches.terms, self._similar):
            for slot, strength in self._spread(strengths, near).items():
                if slot in sums:
                    sums[slot] += share * strength
        for share, strengths in (self._matches.date, self._exact):
            for slot in strengths.keys() & slots:
                sums[slot] += share * strengths[slot]
        for factor in self._factors().values():
            sums = {slot: total * factor(slot) for slot, total in sums.items()}
        return sums

    def score(self, evidence: float) -> float:
        return 1 - exp(-self._stretch * evidence)

    def explain(self, slot: int) -> dict[str, float]:
        """The parts of a slot's score, which add up to it."""

        def own(*matches: Match) -> float:
            return sum([share * strengths.get(slot, 0.0) for share, strengths in matches])

        near, kept = self._around([slot])[0], self._kept(slot)
        parts = {
            "keywords": kept * own(*self._matches.terms),
            "meaning": kept * own(self._similar),
            "neighbours": sum(
                share * (self._spread(held, near).get(slot, 0.0) - kept * held.get(slot, 0.0))
                for share, held in (*self._matches.terms, self._similar)
            ),
            "conversation": self._from_conversation({slot})[slot],
            "date": own(self._matches.date),
            "exact": own(self._exact),
        }
        evidence = sum(parts.values())
        scale = self.score(evidence) / evidence if evidence else 0.0
        parts = {name: part * scale for name, part in parts.items()}
        for name, factor in self._factors().items():
            parts[name] = self.score(evidence * factor(slot)) - self.score(evidence)
            evidence *= factor(slot)
        return {name: part for name, part in parts.items() if part}

    def _around(self, seeds: Collection[int]) -> tuple[set[int], set[int]]:
        """The slots within two turns of the seeds, and those within four."""
        inner, outer = set(seeds), set[int]()
        if self._context:
            for column in (self._table.before, self._table.after):
                first = pick(column, seeds)
                second = pick(column, first)
                third = pick(column, second)
                inner.update(first, second)
                outer.update(third, pick(column, third))
        inner.discard(NOWHERE)
        outer.discard(NOWHERE)
        return inner, inner | outer

    def _promising(self, meaning: Meaning, count: int) -> dict[int, float]:
        """The nearest in meaning, and those that feedback or recency may lift past them."""
        nearest = meaning.nearest(len(self._table.place) if self._decay else count)
        return nearest | meaning.of(self._table.rated) if self._rated else nearest

    def _spread(self, strengths: dict[int, float], slots: set[int]) -> dict[int, float]:
        """The most that each turn keeps or takes of what these slots hold."""
        before, after, traits = self._table.before, self._table.after, self._table.traits
        spread: dict[int, float] = {}
        get = spread.get
        for slot in strengths.keys() & slots:
            strength = strengths[slot]
            previous, following = before[slot], after[slot]
            shares: tuple[tuple[int, float], ...] = ((slot, self._kept(slot)),)
            if self._context and (previous or following):
                shares += (
                    (following, _FROM_QUESTION if traits[slot] & ASKS else _FROM_PREVIOUS),
                    (after[following], _FROM_SECOND_PREVIOUS),
                    (previous, _FROM_NEXT),
                    (before[previous], _FROM_SECOND_NEXT),
                )
            for taker, share in shares:
                if (taken := share * strength) > get(taker, 0.0):
                    spread[taker] = taken
        return spread

    def _kept(self, slot: int) -> float:
        answered = self._table.traits[slot] & ASKS and self._context and self._table.after[slot]
        return _KEPT_BY_QUESTION if answered else 1.0

    def _from_conversation(self, slots: set[int]) -> dict[int, float]:
        """Standing alone must cost a memory nothing, so such a one is its own conversation."""
        threads = pick(self._table.thread, slots)
        shares = dict.fromkeys(threads, 0.0)
        for share, holders in self._threads:
            for thread in holders & shares.keys():
                shares[thread] += _CONVERSATION * share
        sums = dict(zip(slots, map(shares.__getitem__, threads), strict=True))
        if self._meaning is not None:
            for slot, thread in zip(slots, threads, strict=True):
                best = self._most_similar.get(thread) or self._similar.strengths.get(slot, 0.0)
                sums[slot] += _CONVERSATION * _MEANING * best
        return sums

    def _factors(self) -> dict[str, Callable[[int], float]]:
        """Only those that can matter to this query."""
        factors = (
            ("speaker", self._speaker, self._matches.speakers),
            ("time", self._tells_time, self._asks_when),
            ("feedback", self._feedback, self._rated),
            ("recency", self._recency, self._decay),
        )
        return {name: factor for name, factor, applies in factors if applies}

    def _speaker(self, slot: int) -> float:
        named = self._table.traits[slot] >> SPEAKER_SHIFT in self._matches.speakers
        return _SPEAKER if named else 1.0

    def _tells_time(self, slot: int) -> float:
        return _TELLS_TIME if self._table.traits[slot] & TELLS_TIME else 1.0

    def _feedback(self, slot: int) -> float:
        return 1 + _FEEDBACK_RANGE * tanh(self._table.feedback[slot] / FEEDBACK_UNIT / 2)

    def _recency(self, slot: int) -> float:
        if self._decay is None:
            return 1.0
        age = max(self._decay.now - self._table.time[slot], 0)
        return float(0.5 ** (age / self._decay.half_life))
