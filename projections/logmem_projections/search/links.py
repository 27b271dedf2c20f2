"""The second hop: from the first results to the memories that they point to.

"What does my sister do?" matches "My sister is called Ingrid", and the answer is in a memory that
says only "Ingrid". So the best few matches lend some of their evidence to the other memories that
hold their rare names, to their sources, and to the facts that were drawn from them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from math import sqrt

from logmem_projections.fold import memories, sources
from logmem_projections.rows.types import Item, unpack_item
from logmem_projections.search import cues
from logmem_projections.search.index import CITES, LENGTH, Index
from logmem_projections.search.scoring import Scorer
from logmem_projections.search.segment import COUNT_BITS
from logmem_projections.search.terms import STOP
from logmem_projections.search.text import searched_text
from logmem_projections.storage.scans import Transaction

# The share of a match's evidence that goes along a citation, and along a name.
SOURCE, NAME = 0.7, 0.4
LEADERS, _CITING_LEADERS = 2, 10
_MOST_CITATIONS = 8
# A name that more memories hold points to none of them, and a long text has too many names.
MOST_HOLDERS = 6
LONGEST = 40
# In a small scope every word is rare.
_MEMORIES_PER_HOLDER = 50
_POSTING_BYTES = 4
_FIRST_WORD = re.compile(r"(?:[\w .'-]{1,31}: )?([A-Z][\w-]+)?").match


def follow_links(scorer: Scorer, core: Transaction, valid: Callable[[Item], Item | None]) -> None:
    """`valid` gives the version of a fact that the search would show."""
    index = scorer.index
    cites, by_names = index.traits & CITES, scorer.query.is_sentence and NAME
    lent: dict[int, float] = {}
    leaders = scorer.leaders(_CITING_LEADERS if cites else LEADERS)
    for place, (number, evidence) in enumerate(leaders):
        has_names = by_names and place < LEADERS and index.table.item(LENGTH, number) <= LONGEST
        row = core.get(index.keys[number]) if cites or has_names else None
        if row is None or (item := valid(unpack_item(row))) is None:
            continue
        shares: dict[int, float] = {}
        if has_names:
            shares = _by_names(scorer, searched_text(item.content))
        if cites:
            shares |= dict.fromkeys(_by_citation(index, core, item), SOURCE)
        shares.pop(number, None)
        for other, share in shares.items():
            lent[other] = max(lent.get(other, 0.0), share * evidence)
    # The first results are not to lift each other for what they have in common.
    for number, _ in leaders[:LEADERS]:
        lent.pop(number, None)
    scorer.lend(lent)


def _by_citation(index: Index, core: Transaction, item: Item) -> Iterator[int]:
    cited = sources.sources_at(core, memories.key_of(item))[:_MOST_CITATIONS]
    cited += islice(sources.dependents_of(core, sources.reference_to(item)), _MOST_CITATIONS)
    for each in cited:
        if number := index.numbers.get(memories.key_for(each.scope, each.kind, each.offset)):
            yield number


def _by_names(scorer: Scorer, text: str) -> dict[int, float]:
    index, shares = scorer.index, defaultdict[int, float](float)
    terms, most = index.analyzer.chunk_terms, dict[str, int]()
    # A sentence's first word has a capital anyway, so it counts as a name only if it is rare.
    rare = min(len(index.numbers) // _MEMORIES_PER_HOLDER, MOST_HOLDERS)
    if rare > 1 and (first := _FIRST_WORD(text)) and first[1]:
        most = dict.fromkeys(terms(first[1].encode()), rare)
    for name in cues.names_in(text):
        most |= dict.fromkeys(terms(name.encode()), MOST_HOLDERS)
    asked = [clause.terms[0] for clause in scorer.query.clauses]
    for term in most:
        if term[0] != STOP and len(term) > 1 and term not in asked:
            postings = index.postings_of(term)
            if 1 < (holders := len(postings) // _POSTING_BYTES) <= most[term]:
                for posting in memoryview(postings).cast("I"):
                    shares[posting >> COUNT_BITS] += NAME / sqrt(holders - 1)
    return {number: min(share, NAME) for number, share in shares.items()}
