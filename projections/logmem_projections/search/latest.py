"""The latest word: putting a person's statements on one subject in the order of time.

The subject is that of the statement that matches best. Another statement shares it if it holds
most of the same words of the query. With an embedder, the newest of those also leads to later
statements that are near it in meaning, since a change seldom repeats the old words.

Recency decides nothing else, and no score is ever lowered. A later statement is only lifted just
above the earlier ones, so a wrong guess costs the right answer a few places at most.
"""

from collections.abc import Callable, Iterator

import numpy as np

from logmem_projections.search.index import (
    ASKS,
    BY_PERSON,
    CHANGES,
    FACT,
    FEEDBACK,
    GROUP,
    LENGTH,
    PERSONAL,
    PLACE,
    SPEAKER,
    STATES,
    TELLS,
    TELLS_TIME,
    TIME,
    TRAITS,
)
from logmem_projections.search.scoring import Scorer
from logmem_projections.search.segment import Floats, Mask, Numbers

# Given a document and some others, how near each of the others is to it in meaning, from 0 to 1.
Nearness = Callable[[int, Numbers], Floats]

# How many statements are lifted, and how far each is above the one before.
LIFTED = 3
_STEP = 1.01
# The share of the best statement's matching words that another needs, to be on its subject.
SAME_SUBJECT, IF_IMPERSONAL = 0.75, 0.95
# One that tells of a change needs less, unless so many hold that much that it marks no subject.
IF_CHANGED, FEW_STATEMENTS = 0.35, 3
# With an embedder, one that tells of no change also needs this share of the best one's meaning.
SAME_MEANING = 0.5
# A statement that matches far worse than the best result is not what the query is about.
LEAST_OF_BEST = 0.5
# Notes that speak of nobody keep their order, unless a statement is among their latest few.
_LATEST_READ = 16
_REASONS = {"present": "latest", "earliest": "earliest"}

SUCCESSORS = 8
# A text of more words is about several things, so what is near it need not replace it.
ONE_STATEMENT = 16
_COMPARED = 128
# What words of change, and words such as "yesterday", add to a later statement's nearness.
CHANGE_WORDS, TIME_WORDS = 0.12, 0.04
# A successor this near comes first. One that is only likely ranks by its nearness, further down.
SURE, LIKELY = 0.34, 0.2
LIKELY_SHARE = 1.7
# Between people, who come back to their subjects, it must be nearer.
SURE_OF_A_PERSON = 0.6
_BELOW = 0.9


def lift_latest(scorer: Scorer, allowed: Mask | None, nearness: Nearness | None) -> None:
    """Lift the statements that the query's tense asks for, among those that are `allowed`."""
    index, tense = scorer.index, scorer.query.tense
    if tense == "past" or not LIFTED:
        return
    hits, values = scorer.matched()
    if allowed is not None:
        hits, values = hits[kept := allowed.take(hits)], values[kept]
    if len(hits) and _is_the_query(scorer, int(hits[first := values.argmax()])):
        hits, values = hits[kept := values < values[first]], values[kept]
    told = (index.table[TRAITS].take(hits) & TELLS).nonzero()[0]
    if not len(told):
        return
    most, values = values[values.argmax()], values.take(told)
    if (best := values[values.argmax()]) < LEAST_OF_BEST * most:
        return
    hits = hits.take(told)
    anchor = int(_by_time(scorer, hits[values == best])[0])
    # In a chat between people, one's word does not replace another's.
    if speaker := index.table.item(SPEAKER, anchor):
        speakers = index.table[SPEAKER].take(hits)
        hits = hits[(speakers == speaker) | (speakers == 0)]
    is_user = not index.table.item(TRAITS, anchor) & BY_PERSON
    same = _same_subject(scorer, anchor, hits, is_user)
    members = hits[same]
    sure: list[int] = []
    likely: dict[int, float] = {}
    if nearness and tense == "present" and index.table.item(LENGTH, anchor) <= ONE_STATEMENT:
        sure, likely = _successors(scorer, anchor, hits[~same], nearness, is_user)
    if len(members) + len(sure) + len(likely) == 1:
        return
    order = _by_time(scorer, np.append(members, sure).astype(np.int64) if sure else members)
    if not (index.table[TRAITS].take([*order[-_LATEST_READ:], *likely]) & STATES).any():
        return
    last = (order[::-1] if tense == "earliest" else order)[-LIFTED:].tolist()

    def lifts(candidates: Numbers, evidence: Floats) -> Iterator[tuple[int, float, str]]:
        # The last few must pass the rest, and the turns that borrow from any but the very last.
        rivals = np.zeros(index.size, np.bool_)
        rivals[members], rivals[last[-1]] = True, False
        passed = rivals.take(scorer.around(candidates)).any(axis=0)
        own = dict(zip(candidates.tolist(), evidence.tolist(), strict=True))
        level = max([own[n] for n in candidates[passed].tolist() if n not in last], default=0.0)
        for number in filter(own.__contains__, last):
            if own[number] > level or index.table.item(FEEDBACK, number) < 0:
                level = max(level, own[number])
            else:
                level *= _STEP
                yield number, level, "successor" if number in sure else _REASONS[tense]
        for number, near in likely.items():
            yield number, own.get(anchor, 0.0) * min(LIKELY_SHARE * near, _BELOW), "successor"

    scorer.lift([anchor, *last, *likely], lifts)


def _is_the_query(scorer: Scorer, number: int) -> bool:
    """An agent often stores a turn before it searches by it, and that copy is no answer."""
    traits, found = scorer.index.table.item(TRAITS, number), scorer.matches
    if not traits & ASKS or (traits & TELLS and not scorer.query.is_chatty):
        return False
    return bool(np.count_nonzero(found.numbers == number) == len(found.clauses))


def _same_subject(scorer: Scorer, anchor: int, hits: Numbers, is_user: bool) -> Mask:
    traits, overlap = scorer.index.table[TRAITS].take(hits), scorer.overlap(anchor, hits)
    changes = traits & CHANGES > 0
    same: Mask = (overlap >= SAME_SUBJECT) & changes | (hits == anchor)
    # People who talk to each other come back to a subject without replacing what they said.
    if not is_user:
        return same
    same |= overlap >= np.where(traits & PERSONAL, SAME_SUBJECT, IF_IMPERSONAL)
    if scorer.likeness is not None:
        near = scorer.likeness.take(hits) >= SAME_MEANING * scorer.likeness[anchor]
        same &= near | changes
    if np.count_nonzero((loosely := overlap >= IF_CHANGED) & ~same) <= FEW_STATEMENTS:
        same |= loosely & changes
    return same


def _successors(
    scorer: Scorer, old: int, others: Numbers, nearness: Nearness, is_user: bool
) -> tuple[list[int], dict[int, float]]:
    """The later statements that surely replace `old`, and the nearness of those that may."""
    table, likeness = scorer.index.table, scorer.likeness
    assert likeness is not None
    times, since = table[TIME].take(others), _times(scorer, np.array([old]))[0]
    later = (times > since) | (times == since) & (table[PLACE].take(others) > table[PLACE, old])
    others = others[later & (table[TRAITS].take(others) & (STATES | CHANGES) > 0)]
    if len(others) > _COMPARED:
        asked = likeness.take(others)
        others = others[asked >= np.partition(asked, -_COMPARED)[-_COMPARED]]
    if not len(others):
        return [], {}
    traits = table[TRAITS].take(others)
    changes = traits & CHANGES > 0
    near = (nearness(old, others) + likeness.take(others)) / 2
    near += CHANGE_WORDS * changes + TIME_WORDS * (traits & TELLS_TIME > 0)
    best = np.lexsort((table[PLACE].take(others), near))[::-1][:SUCCESSORS]
    others, near = others.take(best), near.take(best)
    sure = changes.take(best) & (
        near >= max(SURE if is_user else SURE_OF_A_PERSON, _BELOW * near[0])
    )
    likely = ~sure & (near >= LIKELY) & is_user
    nears = zip(others[likely].tolist(), near[likely].tolist(), strict=True)
    return others[sure].tolist(), dict(nears)


def _by_time(scorer: Scorer, numbers: Numbers) -> Numbers:
    if len(numbers) == 1:
        return numbers
    places = scorer.index.table[PLACE].take(numbers)
    ordered: Numbers = numbers.take(np.lexsort((places, _times(scorer, numbers))))
    return ordered


def _times(scorer: Scorer, numbers: Numbers) -> Numbers:
    """Any version of a fact leads to its valid one, so it takes the time of that one."""
    index = scorer.index
    times: Numbers = index.table[TIME].take(numbers)
    if not index.table[FACT].take(numbers).any():
        return times
    begun = index.live[: index.size] & (index.column(TIME) < scorer.end)
    versions = (begun & (index.column(FACT) != 0)).nonzero()[0]
    newest = np.zeros(index.size, np.int64)
    np.maximum.at(newest, index.table[GROUP].take(versions), index.table[TIME].take(versions))
    valid: Numbers = np.maximum(times, newest.take(index.table[GROUP].take(numbers)))
    return valid
