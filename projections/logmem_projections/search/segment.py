"""A segment: the postings of a run of documents, which never change once they are built.

A posting is one 32-bit number: a document's number, and below it how often the term occurs there.
All of a segment's postings lie in one array, by term and then by document.
"""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress, count
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from logmem_projections.pacing import give_way, paced
from logmem_projections.search.terms import FIELD, STOP, VARIANT, Analyzer, is_unspaced

Numbers: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Postings: TypeAlias = NDArray[np.uint32]

COUNT_BITS = 6
MAX_COUNT = (1 << COUNT_BITS) - 1
_TERM_SHIFT = 32
# What Python needs for a short string and its place in a list.
_BYTES_PER_TERM = 80
# A negation turns half of a sketch's bits, so that no text is near its own denial.
_NEGATIONS = frozenset({"~not", "~no", "~t", "never", "cannot", "不", "没", "未", "无", "ない"})
_NEGATED = 0x5555_5555_5555_5555
# So many terms take well under a millisecond in any one pass.
_RUN = 1024


class Segment:
    """Holds the `size` documents from number `first` on. `terms` are sorted."""

    def __init__(
        self, first: int, size: int, terms: list[str], holders: Numbers, postings: Postings
    ) -> None:
        self.id = os.urandom(8)
        self.first = first
        self.size = size
        self.terms = terms
        self.holders = holders
        self.postings = postings
        self.nbytes = postings.nbytes + _BYTES_PER_TERM * len(terms)
        # Slicing these views, and joining the slices, is several times faster than NumPy's way.
        self.starts, self.view = np.concatenate([[0], holders.cumsum()]).data, postings.data

    def terms_from(self, prefix: str) -> list[str]:
        terms = self.terms
        return terms[bisect_left(terms, prefix) : bisect_left(terms, prefix + "\U0010ffff")]


class Built(NamedTuple):
    """A segment, each of its documents' lengths in words, and which have a marked term.

    Each word that is no number flips one bit of a document's sketch. So two sketches differ in
    about as many bits as the documents do in words.
    """

    segment: Segment
    lengths: Numbers
    marked: Mask
    sketches: Numbers


def build(
    first: int, documents: Sequence[Sequence[Any]], analyzer: Analyzer, marks: frozenset[str]
) -> Built:
    """A document is a sequence of chunks of text, as bytes, and of ready terms, as strings.

    Python sees each distinct chunk once. What is done for each occurrence is done by NumPy.
    """
    size, numbering = len(documents), defaultdict[Any, int](count().__next__)
    chunks = _numbers(map(numbering.__getitem__, chain.from_iterable(paced(documents, 32))))
    analysed = [(c,) if type(c) is str else analyzer.chunk_terms(c) for c in paced(numbering, 64)]
    terms, term_numbers = _vocabulary(analysed)

    widths = _numbers(map(len, analysed))
    starts, repeats = (widths.cumsum() - widths)[chunks], widths[chunks]
    owners = np.arange(size).repeat(_numbers(map(len, documents))).repeat(repeats)
    places = (starts - (repeats.cumsum() - repeats)).repeat(repeats) + np.arange(len(owners))
    occurrences = term_numbers[places]

    give_way()
    words = np.ones(len(terms))
    # A word of an unspaced script has about two characters, each of which is also in two pairs.
    for place in range(bisect_left(terms, "\u0e00"), len(terms)):
        if is_unspaced(terms[place]):
            words[place] = 0.5 * (len(terms[place]) == 1)
    for sign in (STOP, VARIANT, FIELD):
        words[bisect_left(terms, sign) : bisect_left(terms, chr(ord(sign) + 1))] = 0
    is_marked = np.fromiter(map(marks.__contains__, paced(terms, _RUN)), np.bool_, len(terms))
    pairs = occurrences << _TERM_SHIFT | (owners + first) << COUNT_BITS
    pairs, counts = np.unique(pairs, return_counts=True)
    flipped = np.bitwise_xor.accumulate(np.append(0, _numbers(map(_bit, terms))[occurrences]))
    ends: Numbers = flipped[np.searchsorted(owners, np.arange(size + 1))]
    return Built(
        _from_pairs(first, size, terms, pairs | np.minimum(counts, MAX_COUNT)),
        np.ceil(np.bincount(owners, words[occurrences], size)).astype(np.int64),
        np.bincount(owners[is_marked[occurrences]], minlength=size) > 0,
        ends[1:] ^ ends[:-1],
    )


def merge(segments: Sequence[Segment], live: Mask) -> Segment:
    """Neighbouring segments as one, with no posting or term of a document that is not `live`."""
    terms, term_numbers = _vocabulary(segment.terms for segment in segments)
    postings = np.concatenate([segment.postings for segment in segments])
    holders = np.concatenate([segment.holders for segment in segments])
    pairs = (term_numbers.repeat(holders) << _TERM_SHIFT | postings)[live[postings >> COUNT_BITS]]
    give_way()
    pairs.sort()
    give_way()
    return _from_pairs(segments[0].first, sum(s.size for s in segments), terms, pairs)


def _from_pairs(first: int, size: int, terms: list[str], pairs: Numbers) -> Segment:
    """`pairs` are sorted, and each is a term's number above a posting."""
    holders = np.bincount(pairs >> _TERM_SHIFT, minlength=len(terms))
    if not holders.all():
        terms, holders = list(compress(terms, holders.tolist())), holders[holders > 0]
    return Segment(first, size, terms, holders, pairs.astype(np.uint32))


def _vocabulary(groups: Iterable[Sequence[str]]) -> tuple[list[str], Numbers]:
    """The distinct terms in order, and where each term of the `groups` lies among them."""
    terms = list(paced(chain.from_iterable(groups), _RUN))
    distinct = list(dict.fromkeys(paced(terms, _RUN)))
    # A sort cannot give way. Once its runs are in order, it has only to merge them.
    for start in paced(range(0, len(distinct), _RUN), 1):
        distinct[start : start + _RUN] = sorted(distinct[start : start + _RUN])
    distinct.sort()
    places = dict(zip(paced(distinct, _RUN), count()))
    return distinct, _numbers(map(places.__getitem__, terms))


def _bit(term: str) -> int:
    if term in _NEGATIONS:
        return _NEGATED
    return 1 << crc32(term.encode()) % 63 if term.isalpha() or term[0] == STOP else 0


def _numbers(values: Iterable[int]) -> Numbers:
    return np.fromiter(paced(values, _RUN), np.int64)
