"""What a query asks for. It has no syntax: whatever is not a word is passed over."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple

from logmem_projections.search import cues
from logmem_projections.search.dates import Period, Span, periods_in
from logmem_projections.search.english import SPEECH_WORDS, STOP_WORDS
from logmem_projections.search.relative_dates import spans_in
from logmem_projections.search.terms import (
    STOP,
    VARIANT,
    Analyzer,
    folded,
    is_han,
    is_unspaced,
    joined_numbers,
    quantity_parts,
    tokens_of,
    whole_term,
    words_of,
)

# One Chinese character can be a word, but is more often half of another.
_CHARACTER_WEIGHT = 0.4
_PARTICLES = frozenset("的了是在我你他她它们这那什么吗呢吧和有不个一哪谁怎何")
# The weight of a pair of characters, by how many of the two are particles.
_PAIR_WEIGHTS = (1.0, 0.3, 0.0)
_WEAK_WEIGHT = 0.3
FRAMING_WEIGHT = 0.4
# Lists of stop words also hold longer words, such as "trabajo", that can be a query's subject.
_LONGEST_STOP_WORD = 4
_MAX_PERIODS = 8
_CACHED_TOKEN_CHARS = 48

# A query with more than these is a turn of chat, and no one question.
_QUESTION_CHARACTERS, QUESTION_SENTENCES = 300, 2
_SENTENCE_ENDS = re.compile(
    r"[.!?。！？](?:(?<=\w{3}[.!?])[.!?]*\s|(?<=[。！？]))(?=\s*\S)"
).findall


class Clause(NamedTuple):
    """One word of a query. A memory matches by any of `terms`, or less well by a variant.

    An `optional` one is a second spelling of other clauses, and is dropped if no memory has it.
    One that `frames` the question, as "think" and "still" do, is no part of its subject.
    """

    word: str
    terms: tuple[str, ...]
    variants: tuple[str, ...] = ()
    weight: float = 1.0
    identifier: bool = False
    optional: bool = False
    frames: bool = False


class Query(NamedTuple):
    """`now` is in the asker's time zone. `role` is whose words it asks for, if it says.

    A query that is no sentence is a list of keywords, and asks for those words alone. A chatty
    one has words of every tense and person, so it has no `role`, and its last question's `tense`.
    """

    clauses: list[Clause]
    now: datetime
    periods: list[Period]
    spans: list[Span]
    date_terms: frozenset[str]
    says_since: bool
    asks_when: bool
    role: str | None
    tense: cues.Tense
    is_sentence: bool
    is_chatty: bool


def parse(text: str, analyzer: Analyzer, now: datetime) -> Query:
    lower = (cued := cues.Words(text)).text
    is_chatty = len(text) > _QUESTION_CHARACTERS or len(_SENTENCE_ENDS(text)) >= QUESTION_SENTENCES
    tense, framing = cues.tense_of(cues.Words(_last_question(text)) if is_chatty else cued)
    framing += cues.FRAMING.found_in(cued)
    weak = set(" ".join(framing).split())
    # Unspaced text is cut at these words, so that no pair of characters spans their edges.
    spaced = text
    for word in () if text.isascii() else sorted(filter(is_unspaced, weak), key=len, reverse=True):
        spaced = spaced.replace(word, f" {word} ")
    tokens = tokens_of(spaced)
    words = set(map(str.lower, tokens))
    foreign_stop_words = _stop_words_among(words, analyzer.languages)
    wanted: dict[tuple[str, ...], Clause] = {}
    skipped: dict[tuple[str, ...], Clause] = {}
    shouts = text.isupper()
    for place, token in enumerate(tokens):
        read = _cached_clauses if len(token) <= _CACHED_TOKEN_CHARS else _clauses
        for clause in read(token, analyzer):
            skip = clause.terms[0][0] == STOP
            if not clause.weight:
                skipped.setdefault(clause.terms, clause._replace(weight=1.0))
                continue
            if weak and token.lower() in weak and not (place and token.istitle()):
                clause = clause._replace(weight=FRAMING_WEIGHT * clause.weight, frames=True)
            if foreign_stop_words and token.lower() in foreign_stop_words:
                skip |= len(token) <= _LONGEST_STOP_WORD
                clause = clause._replace(weight=_WEAK_WEIGHT)
            # "IT", "US" and "Will" are names here, unless the whole query is in capitals.
            if skip and not (token.islower() or shouts or len(token) == 1):
                skip = not (token.isupper() or (place > 0 and token.istitle()))
            (skipped if skip else wanted).setdefault(clause.terms, clause)
    for number in joined_numbers(text):
        wanted.setdefault((number,), Clause(number, (number,), (VARIANT + number,), optional=True))
    periods, date_words = periods_in(text)
    spans: list[Span] = []
    # Beside a calendar date, "last week" counts from that date and not from now.
    if not periods:
        spans, date_words = spans_in(text, now, analyzer.languages)
    role = "user" if cues.ABOUT_THE_USER.found_in(cued) else None
    if ("you" in lower or "你" in lower) and cues.ABOUT_THE_ASSISTANT.search(lower):
        role = "assistant"
    # A date says which time is meant, unless that time runs up to now.
    ends_earlier = any(span.end <= now for span in spans)
    if role == "assistant" or ends_earlier or any(not period.onwards for period in periods):
        tense = "past"
    return Query(
        list((wanted or skipped).values()),
        now,
        periods[:_MAX_PERIODS],
        spans[:_MAX_PERIODS],
        frozenset(analyzer.terms(date_words) if date_words else ()),
        "since" in date_words,
        bool(cues.ASKS_WHEN.found_in(cued)),
        None if is_chatty else role,
        tense,
        bool(wanted and skipped) or not _PARTICLES.isdisjoint(text),
        is_chatty,
    )


def _last_question(turn: str) -> str:
    """Or its last sentence, if it asks none."""
    end = max(turn.rfind("?"), turn.rfind("？"))
    start = (turn[:end] if end > 0 else turn.rstrip("。！"))[-_QUESTION_CHARACTERS:]
    return start[max(map(start.rfind, (". ", "! ", "? ", "\n", "。", "！", "？"))) + 1 :]


def without_terms(text: str, terms: set[str], analyzer: Analyzer) -> str:
    """`text` without the words that yield one of `terms`, unless no other word is left."""
    if not terms or all(term in terms or term.startswith(STOP) for term in analyzer.terms(text)):
        return text
    return re.sub(
        r"(\w+)(?:['’]s\b)?",
        lambda word: "" if set(analyzer.terms(word[1])) <= terms else word[0],
        text,
    )


def _clauses(token: str, analyzer: Analyzer) -> tuple[Clause, ...]:
    if is_unspaced(token):
        return tuple(Clause(run, (run,), weight=weight) for run, weight in _unspaced(token))
    words, respelled = words_of(token), tuple(analyzer.respelled(token))
    # Another spelling stands for all of a short token's words, but only for part of a path.
    shared = respelled if len(words) <= 3 else ()
    clauses = []
    for word in words:
        stems = analyzer.stems(word)
        variants = (*[VARIANT + stem for stem in stems], *[t for t in shared if t not in stems])
        weight = _WEAK_WEIGHT if stems[0] in _speech_terms(analyzer) else 1.0
        identifier = len(word) > 3 and any(map(str.isdigit, word))
        clauses.append(Clause(folded(word), stems, variants, weight, identifier))
    if whole := whole_term(token):
        clauses.append(Clause(folded(token), (whole,), (VARIANT + whole, *shared), identifier=True))
    if parts := quantity_parts(token):
        spaced = [clause for part in parts for clause in _clauses(part, analyzer)]
        clauses = spaced + [clause._replace(optional=True) for clause in clauses]
    return tuple(clauses)


_cached_clauses = lru_cache(maxsize=1 << 13)(_clauses)


def _unspaced(run: str) -> Iterator[tuple[str, float]]:
    """Its characters and pairs, with their weights. Particles alone have none, like stop words."""
    if len(run) <= 2 and _PARTICLES.isdisjoint(run):
        yield run, 1.0
        return
    # Particles and the ends of the run stand between words, so a character between two is a word.
    ends = [True, *[character in _PARTICLES for character in run], True]
    for place, character in enumerate(run):
        if not ends[place + 1] and is_han(character):
            yield character, 1.0 if ends[place] and ends[place + 2] else _CHARACTER_WEIGHT
    for place in range(len(run) - 1):
        yield run[place : place + 2], _PAIR_WEIGHTS[ends[place + 1] + ends[place + 2]]
    if len(run) == 1:
        yield run, 0.0


@lru_cache(maxsize=8)
def _speech_terms(analyzer: Analyzer) -> frozenset[str]:
    return frozenset(analyzer.terms(" ".join(SPEECH_WORDS)))


def _stop_words_among(words: set[str], languages: tuple[str, ...]) -> set[str]:
    """Those of the language that has the most: "war" says nothing in German, but does in English.

    English ones are marked in their terms already.
    """
    found = {language: words & _stop_words(language) for language in languages if language != "en"}
    if not found:
        return set()
    english = [word for word in words if word in STOP_WORDS] if "en" in languages else []
    most = max(map(len, [english, *found.values()]))
    return {word for held in found.values() if len(held) == most for word in held}


@cache
def _stop_words(language: str) -> frozenset[str]:
    import stop_words

    return frozenset(stop_words.safe_get_stop_words("nb" if language == "no" else language))
