"""How much news a line of chat tells, whatever the query. Questions are about news, not small talk.

Between two people, news comes in the longer turns, with names, times and words that are new to the
history. What a user tells an assistant about themselves is short, and their long turns are work.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from logmem_projections.search.index import (
    ASKS,
    BY_PERSON,
    BY_USER,
    LENGTH,
    NAMES,
    NEW_WORDS,
    PERSONAL,
    TELLS_TIME,
    TRAITS,
    Index,
)
from logmem_projections.search.segment import Floats, Numbers


class Signs(NamedTuple):
    """The factor for each trait, and the powers of a line's numbers of new words and of words."""

    traits: tuple[tuple[int, float], ...]
    new_words: float
    length: float


OF_A_PERSON = Signs(((PERSONAL, 1.1), (NAMES, 1.12), (TELLS_TIME, 1.06), (ASKS, 0.94)), 0.1, 0.05)
OF_THE_USER = Signs(((PERSONAL, 1.15),), 0.05, -0.2)
# A line with the usual numbers has a factor of 1. Past the most, more words change nothing.
_USUAL_NEW_WORDS, _USUAL_LENGTH, _MOST_WORDS = 3, 15, 40
_LEAST_LENGTH = 8


def news_in(index: Index, numbers: Numbers) -> Floats:
    """A factor for each document, which is 1 for all but people's lines of chat."""
    signs = OF_A_PERSON, OF_THE_USER
    # A query that matches much of the scope may as well work it out for all, for later queries.
    if signs not in index.derived and 8 * len(numbers) > index.size:
        index.derived[signs] = _news_in(index, np.arange(index.size))
    known = index.derived.get(signs)
    return _news_in(index, numbers) if known is None else known.take(numbers)


def _news_in(index: Index, numbers: Numbers) -> Floats:
    by_traits, starts, by_words = _tables(OF_A_PERSON, OF_THE_USER)
    traits = index.table[TRAITS].take(numbers)
    cells = np.minimum(index.table[NEW_WORDS].take(numbers), _MOST_WORDS) * (_MOST_WORDS + 1)
    cells += np.minimum(index.table[LENGTH].take(numbers), _MOST_WORDS)
    cells += starts.take(traits)
    factors: Floats = by_traits.take(traits) * by_words.take(cells)
    return factors


@lru_cache(maxsize=1)
def _tables(of_a_person: Signs, of_the_user: Signs) -> tuple[Floats, Numbers, Floats]:
    """By traits, their factor and where their speaker's part of the last table starts."""
    traits, words = np.arange(2 * BY_PERSON), np.arange(_MOST_WORDS + 1)
    by_traits, starts = np.ones(len(traits)), np.zeros(len(traits), np.int64)
    by_words = [np.ones((len(words), len(words)))]
    for speaker, signs in ((BY_PERSON, of_a_person), (BY_USER, of_the_user)):
        theirs = traits & speaker > 0
        for trait, factor in signs.traits:
            by_traits[theirs & (traits & trait > 0)] *= factor
        starts[theirs] = len(by_words) * len(words) ** 2
        new_words = ((words + 1) / (_USUAL_NEW_WORDS + 1)) ** signs.new_words
        length = (np.maximum(words, _LEAST_LENGTH) / _USUAL_LENGTH) ** signs.length
        by_words.append(np.outer(new_words, length))
    return by_traits, starts, np.ravel(by_words)
