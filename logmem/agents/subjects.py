"""Choosing a prompt's snippets, so that no statement is shown without the later word on it.

A model can tell which of two dated statements holds now, but not if it sees only one. So the
statements on one subject are shown together and in order, and get their room newest first.
"""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import reduce
from operator import or_

from msgspec.structs import replace

from logmem.agents.retrieval import STRONG, Found
from logmem_projections.search import cues
from logmem_projections.search.query import parse
from logmem_projections.search.terms import ENGLISH, analyzer_for, chunks_of
from logmem_projections.search.text import speaker_of

# A statement is on a subject if it has this share of the query's words that the subject's best
# match has. Less will do for one that tells of a change, or if few others have as much.
_SAME_SUBJECT, _LOOSELY, _FEW = 0.75, 1 / 3, 3
# The parts of a score which show that the search took a result to follow from the best statement.
_LIFTS = frozenset({"latest", "earliest", "successor"})
# The first few snippets may use the room that is otherwise kept back.
_ASSURED = 5
# A long text is shown whole if it leaves as much room for each of this many snippets.
_SHARES = 4
_MOST_MISSES = 16
_CHARACTERS_PER_TOKEN = 16


def chosen(
    found: list[Found],
    query: str,
    size: Callable[[Found], int],
    room: int,
    kept_back: int,
    top: int,
) -> list[Found]:
    """The snippets that fit in `room`, in the order of their claims, so the last may be dropped."""
    taken: list[Found] = []
    closed, misses = set[int](), 0
    for place, each in enumerate(_by_claim(found, query)):
        if len(taken) == top or misses == _MOST_MISSES:
            break
        if each.subject in closed:
            continue
        left = room - kept_back * (len(taken) >= _ASSURED)
        if each.passage:
            share = left // min(_SHARES, len(found) - place)
            if len(each.text) > _CHARACTERS_PER_TOKEN * share or size(each) > share:
                each = replace(each, text=each.passage)
        if len(each.text) <= _CHARACTERS_PER_TOKEN * left and (needed := size(each)) <= left:
            taken.append(each)
            room -= needed
        else:
            # What is still to come of its subject is older, and must not be shown without it.
            closed.add(each.subject)
            misses += 1
    return taken


def in_reading_order(taken: list[Found]) -> list[Found]:
    """The best subject first, and each subject's statements oldest first."""
    return sorted(taken, key=lambda each: (each.subject, _moment(each)))


def _by_claim(found: list[Found], query: str) -> Iterator[Found]:
    """Best first, but each statement after the later ones on its subject."""
    # Facts come before other memories and before chat, but a weak match pushes no strong one out.
    found = sorted(found, key=lambda f: (f.rank if f.score >= STRONG else 3, -f.score))
    subjects, asks_of_now = _subjects(found, query)
    seen = set[int]()
    for each in found:
        waiting = subjects[each.subject]
        # A question about the past needs its best match, and of many later ones only the last.
        if not asks_of_now and len(waiting) > _ASSURED:
            waiting = [each, waiting[-1]]
        while id(each) not in seen:
            if id(latest := waiting.pop()) not in seen:
                seen.add(id(latest))
                yield latest


def _subjects(found: list[Found], query: str) -> tuple[dict[int, list[Found]], bool]:
    """Numbers each snippet's subject, and gives each subject's snippets, oldest first."""
    analyzer = analyzer_for(ENGLISH)
    asked = parse(query, analyzer, datetime.now(UTC))
    wanted = [clause for clause in asked.clauses if clause.weight == 1] or asked.clauses
    bits = {clause.terms[0]: 1 << place for place, clause in enumerate(wanted)}
    texts = []
    for place, each in enumerate(found):
        each.subject = place
        if each.item and (label := speaker_of(each.text)).lower() not in cues.MACHINES:
            text = (each.passage or each.text).removeprefix(label + ":")
            if not text.endswith(("?", "？")) or cues.told_in(text).text:
                texts.append((each, set(chunks_of(text))))
    # Most pieces of text recur, so each is analysed once, for the words of the query that it has.
    holding = {
        chunk: sum([bits[term] for term in bits.keys() & terms])
        for chunk in set[bytes]().union(*[chunks for _, chunks in texts])
        if not bits.keys().isdisjoint(terms := analyzer.chunk_terms(chunk))
    }
    statements = [
        (each, reduce(or_, map(holding.__getitem__, holding.keys() & chunks), 0))
        for each, chunks in texts
    ]

    subjects = {each.subject: [each] for each in found}
    lifted = {each.subject for each, _ in statements if _is_lifted(each)}
    if lifted:
        # The search lifted these above the statement that matches best by itself.
        best = max(statements, key=lambda statement: _own_score(statement[0]))
        statements.sort(key=lambda statement: statement is not best)
    # Those that have none of the query's words share no subject.
    statements = [
        (each, words)
        for place, (each, words) in enumerate(statements)
        if words or each.subject in lifted or not place
    ]
    loosely = _SAME_SUBJECT if asked.is_chatty else _LOOSELY
    while statements:
        (first, words), *others = statements
        needed = words.bit_count() or 1
        near = [each for each in others if (each[1] & words).bit_count() >= loosely * needed]
        same = {
            f.subject for f, held in near if (held & words).bit_count() >= _SAME_SUBJECT * needed
        }
        is_few = len(near) - len(same) <= _FEW
        same |= {f.subject for f, _ in near if f.subject in same or is_few or _is_change(f)}
        same, lifted, statements = same | lifted, set(), others
        if same:
            statements = [each for each in others if each[0].subject not in same]
            members = [found[place] for place in same | {first.subject}]
            subject = min(same | {first.subject})
            for each in members:
                each.subject = subject
            subjects[subject] = sorted(members, key=_moment)
    return subjects, asked.tense == "present"


def _is_change(snippet: Found) -> bool:
    return bool(cues.CHANGE.found_in(cues.told_in(snippet.passage or snippet.text)))


def _is_lifted(snippet: Found) -> bool:
    return snippet.item is not None and not _LIFTS.isdisjoint(snippet.item.explanation or ())


def _own_score(snippet: Found) -> float:
    parts = (snippet.item and snippet.item.explanation) or {}
    return parts.get("keywords", 0.0) + parts.get("meaning", 0.0)


def _moment(snippet: Found) -> tuple[float, int]:
    item = snippet.item
    return (item.at.timestamp(), item.offset) if item else (0.0, 0)
