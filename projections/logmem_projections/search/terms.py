"""Text to terms. Memories and queries pass through the same steps, so they always agree.

Any change to what a text yields needs a new `layout.VERSION`, which rebuilds stored indexes.
"""

import re
import threading
import unicodedata
from functools import lru_cache
from hashlib import blake2b

import Stemmer

from logmem_projections.search.english import BASE_FORMS, STOP_WORDS

# A term's first character can say what kind it is. No word begins with one of these.
STOP = "~"
WHOLE = "="

_MAX_TERM_CHARS = 48

_HAN = "\u3005\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Thai, Lao, Myanmar, Khmer and kana. Korean has spaces, but joins particles to its words.
_UNSPACED = (
    f"{_HAN}\u0e01-\u0e3a\u0e40-\u0e4e\u0e81-\u0ece\u1000-\u103f\u1780-\u17d3"
    "\u3041-\u3096\u30a1-\u30fa\u30fc\uac00-\ud7a3"
)
# `\w` leaves out combining marks, which would cut Indic, Arabic and Hebrew words apart.
_MARKS = "\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670\u0900-\u0963\u0966-\u0df3"
_WORD = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])+"
_EMOJI = "\u2600-\u27bf\U0001f300-\U0001f3fa\U0001f400-\U0001faff"
_TOKEN = re.compile(rf"{_WORD}(?:[-_./:@]+{_WORD})*(?:\+\+|#(?!\w))?|[{_UNSPACED}]+|[{_EMOJI}]")
_JOINERS = re.compile(r"[-_./:@+#]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0670]")
_INVISIBLE = re.compile("[\u00ad\u200c\u200d\u2060\ufeff]")
# Letters that Unicode does not take apart into a base and an accent.
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_LANGUAGES = {"CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic", "DEVANAGARI": "hindi"}

is_unspaced = re.compile(f"[{_UNSPACED}]").match
is_han = re.compile(f"[{_HAN}]").match

# A stemmer must not be shared between threads.
_stemmers = threading.local()


def tokens_of(text: str) -> list[str]:
    """Words, identifiers and runs of unspaced script, in their own case."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return _TOKEN.findall(text)


def terms_of(text: str) -> list[str]:
    return [term for token in tokens_of(text) for term in token_terms(token)]


def token_terms(token: str) -> tuple[str, ...]:
    return _cached(token) if len(token) <= _MAX_TERM_CHARS else _analysed(token)


def _analysed(token: str) -> tuple[str, ...]:
    if is_unspaced(token):
        # Without a dictionary, any character or pair of characters may be a word.
        return (*token, *map(str.__add__, token, token[1:]))
    words = [word for word in _JOINERS.split(token) if word]
    terms = [_word_term(word) for word in words]
    for word in words:
        if len(humps := _HUMP.split(word)) > 1:
            terms += map(_word_term, humps)
    if not token.replace("-", "").isalpha() and words != [token]:
        terms.append(WHOLE + _bounded(_folded(token)))
    return tuple(terms)


_cached = lru_cache(maxsize=1 << 15)(_analysed)


def _word_term(word: str) -> str:
    if len(word) > _MAX_TERM_CHARS or any(map(str.isdigit, word)):
        return _bounded(_folded(word) or word)
    language = _LANGUAGES.get(unicodedata.name(word[0], "").partition(" ")[0])
    if language:
        return _folded(_stem(language, word.casefold())) or word
    folded = _folded(word) or word
    if folded in STOP_WORDS:
        return STOP + folded
    return _stem("english", BASE_FORMS.get(folded, folded))


def _folded(word: str) -> str:
    word = word.casefold()
    if word.isascii():
        return word
    return _ACCENTS.sub("", unicodedata.normalize("NFD", word)).translate(_PLAIN)


def _bounded(term: str) -> str:
    if len(term) <= _MAX_TERM_CHARS:
        return term
    return blake2b(term.encode(), digest_size=16).hexdigest()


def _stem(language: str, word: str) -> str:
    stemmers = vars(_stemmers)
    if language not in stemmers:
        stemmers[language] = Stemmer.Stemmer(language, 0)
    return str(stemmers[language].stemWord(word))
