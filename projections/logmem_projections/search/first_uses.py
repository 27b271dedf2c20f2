"""Which document was the first to use each word, and so how many words each one introduced.

A turn that brings new words to a person's history tells news, where one that only has old words is
mostly small talk. That holds in any language. The counts depend only on the live documents and on
their times, so every process has the same ones, whatever order it indexed the documents in.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from logmem_projections.pacing import give_way, paced
from logmem_projections.search.segment import COUNT_BITS, Mask, Numbers, Segment
from logmem_projections.search.terms import FIELD, STOP, VARIANT, WHOLE

_NO_WORDS = STOP + VARIANT + FIELD + WHOLE
BYTES_PER_WORD = 100


class FirstUses:
    """Its methods take the index's columns of times and of places, and update that of `counts`."""

    def __init__(self) -> None:
        self.firsts: dict[str, int] = {}
        # A document's list may also have words that an earlier document has taken over since.
        self._words = defaultdict[int, list[str]](list)
        # The words whose first user has died, and whose next one is still to be found.
        self._orphans: set[str] = set()

    def add(
        self, added: Segment, live: Mask, times: Numbers, places: Numbers, counts: Numbers
    ) -> None:
        if not added.terms:
            return
        held = slice(added.first, added.first + added.size)
        order = np.lexsort((places[held], times[held], ~live[held]))
        ranks = order.argsort().take((added.postings >> COUNT_BITS) - added.first)
        earliest = order.take(np.minimum.reduceat(ranks, np.asarray(added.starts)[:-1]))
        give_way()
        moments = list(zip(times[held].tolist(), places[held].tolist(), strict=True))
        alive, firsts = live[held].tolist(), self.firsts
        for term, place in paced(zip(added.terms, earliest.tolist(), strict=True), 256):
            if alive[place] and term[0] not in _NO_WORDS:
                if other := firsts.get(term):
                    if (times.item(other), places.item(other)) <= moments[place]:
                        continue
                    counts[other] -= 1
                self._give(term, added.first + place, counts)

    def bury(self, number: int) -> None:
        self._orphans.update(
            [t for t in self._words.pop(number, ()) if self.firsts.get(t) == number]
        )

    def pass_on(
        self, postings_of: Callable[[str], bytes], times: Numbers, places: Numbers, counts: Numbers
    ) -> None:
        """Give the words of the documents that were buried to their next users."""
        orphans, self._orphans = self._orphans, set()
        for term in paced(orphans, 64):
            del self.firsts[term]
            if postings := postings_of(term):
                users = np.frombuffer(postings, np.uint32) >> COUNT_BITS
                users = users[times.take(users) == times.take(users).min()]
                self._give(term, int(users[places.take(users).argmin()]), counts)

    def _give(self, term: str, number: int, counts: Numbers) -> None:
        self.firsts[term] = number
        self._words[number].append(term)
        counts[number] += 1
