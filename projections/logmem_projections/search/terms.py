"""Text to terms. Memories and queries pass through the same steps, so they always agree.

Any change to what a text yields needs a new name for the folder of stored indexes.
"""

import re
import threading
import unicodedata
from functools import lru_cache
from hashlib import blake2b
from itertools import pairwise

import Stemmer

from logmem_projections.errors import InvalidInput
from logmem_projections.search.english import BASE_FORMS, STOP_WORDS
from logmem_projections.search.text import compiled

# A term's first character can say what kind it is. No word begins with one of these.
STOP = "~"
WHOLE = "="
VARIANT = "+"
FIELD = "#"

ENGLISH = ("en",)
_MAX_TERM_CHARS = 48
_CACHED_CHUNKS = 1 << 16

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
_JOINER = r"(?:[-_./:@]+|(?<=\d),(?=\d{3}(?!\d)))"
_TOKEN = rf"{_WORD}(?:{_JOINER}{_WORD})*(?:\+\+|#(?!\w))?|[{_UNSPACED}]+|[{_EMOJI}]"
# The same for ASCII text, and several times as fast.
_ASCII_TOKEN = re.compile(rf"[A-Za-z0-9]+(?:{_JOINER}[A-Za-z0-9]+)*(?:\+\+|#(?!\w))?")
_JOINERS = re.compile(r"[-_./:@+#,]+")
_COMPOUNDS = re.compile(r"[^./:@+#,]+")
# No token holds one of these, so a text can be split at them before any pattern sees it.
_SEPARATORS = bytes(c for c in range(128) if not chr(c).isalnum() and chr(c) not in "-_./:@+#,")
_TO_SPACES = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_QUANTITY = re.compile(
    r"(?![0-9a-f]{7,}$)(\d+(?:[.,]\d+)*)([^\W\d_]{1,8}(?:/[a-zA-Z]+)?)"
).fullmatch
_SPACED_DIGITS = re.compile(r"[0-9]{1,5}(?:[ \u00a0\u2009\u202f][0-9]{2,6})+(?![0-9])")
_MAY_HOLD_SPACED_DIGITS = re.compile(r"[0-9][ \u00a0\u2009\u202f][0-9]").search
_ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0670]")
_INVISIBLE = re.compile("[\u00ad\u200c\u200d\u2060\ufeff]")
# Letters that Unicode does not take apart into a base and an accent.
_PLAIN = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_SPELLED_OUT = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe"})
_SCRIPTS = {"CYRILLIC": "ru", "GREEK": "el", "ARABIC": "ar", "DEVANAGARI": "hi"}

_UNSPACED_START, _HAN_START = f"[{_UNSPACED}]", f"[{_HAN}]"
_is_decade = re.compile(r"(?:19|20)\d0s").fullmatch

# A stemmer must not be shared between threads.
_stemmers = threading.local()


def is_unspaced(text: str) -> bool:
    return not text.isascii() and bool(compiled(_UNSPACED_START).match(text))


def is_han(text: str) -> bool:
    return bool(compiled(_HAN_START).match(text))


def tokens_of(text: str) -> list[str]:
    """Words, identifiers and runs of unspaced script, in their own case."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
        return compiled(_TOKEN).findall(text)
    return _ASCII_TOKEN.findall(text)


def chunks_of(text: str) -> list[bytes]:
    """Pieces that no token spans. Most recur, so a text is analysed by looking its pieces up."""
    chunks = text.encode(errors="replace").translate(_TO_SPACES).split()
    return chunks + [number.encode() for number in joined_numbers(text)]


def joined_numbers(text: str) -> list[str]:
    """The numbers that are written in groups, such as 10 000 or 555 0199, without their spaces."""
    if not _MAY_HOLD_SPACED_DIGITS(text):
        return []
    return ["".join(number.split()) for number in _SPACED_DIGITS.findall(text)]


def quantity_parts(token: str) -> tuple[str, ...]:
    """The number and the unit of a token such as 25mg, which others write with a space."""
    found = _QUANTITY(token) if token[0].isdigit() and not token.endswith("0s") else None
    return found.groups() if found else ()


def words_of(token: str) -> list[str]:
    """A token's parts between punctuation, and then the humps of those in camel case."""
    words = [word for word in _JOINERS.split(token) if word]
    humps = [_HUMP.split(word) for word in words if not word.islower()]
    return words + [hump for parts in humps if len(parts) > 1 for hump in parts]


def whole_term(token: str) -> str | None:
    """An identifier as one term. Its parts are terms too, so a short digest is enough."""
    if token.replace("-", "").isalpha() or not _JOINERS.search(token):
        return None
    return WHOLE + blake2b(folded(token).encode(), digest_size=6).hexdigest()


def respellings(token: str) -> list[str]:
    """Other ways to write a token or a part of it: e-mail as email, and 1970s as 70s."""
    found = [token.replace(",", "")] if "," in token else []
    found += [token[2:]] if _is_decade(token) else []
    for compound in _COMPOUNDS.findall(token):
        parts = [hump for word in _JOINERS.split(compound) for hump in _HUMP.split(word) if hump]
        if len(parts) > 2:
            found += [a + b for a, b in pairwise(parts) if (a + b).isalpha()]
        joined = "".join(parts)
        if joined != compound and (joined.isalpha() or (len(parts) == 2 and parts[0].isalpha())):
            found.append(joined)
    if not token.isascii():
        words = [word.casefold() for word in words_of(token)]
        found += [plain for word in words if (plain := word.translate(_SPELLED_OUT)) != word]
    return found


def folded(word: str) -> str:
    word = word.casefold()
    if word.isascii():
        return word
    return _ACCENTS.sub("", unicodedata.normalize("NFD", word)).translate(_PLAIN)


class Analyzer:
    """Nothing says which language a word is in, so it gets a stem for each of them."""

    def __init__(self, languages: tuple[str, ...]) -> None:
        self.languages = languages
        self._english = "en" in languages
        self._others = [language for language in languages if language != "en"]
        self._cached = lru_cache(_CACHED_CHUNKS)(self._analysed)
        self._stems = lru_cache(_CACHED_CHUNKS)(self._stemmed)

    def terms(self, text: str) -> list[str]:
        return [term for chunk in chunks_of(text) for term in self.chunk_terms(chunk)]

    def chunk_terms(self, chunk: bytes) -> tuple[str, ...]:
        return self._cached(chunk) if len(chunk) <= _MAX_TERM_CHARS else self._analysed(chunk)

    def stems(self, word: str) -> tuple[str, ...]:
        if len(word) <= _MAX_TERM_CHARS:
            return self._stems(word)
        # The head stays, so that a long hash is still found by its first characters.
        word = folded(word) or word
        return (word[: _MAX_TERM_CHARS // 2] + blake2b(word.encode(), digest_size=8).hexdigest(),)

    def respelled(self, token: str) -> list[str]:
        """The terms of the token's other spellings."""
        terms: list[str] = []
        for spelling in respellings(token):
            terms += [whole] if (whole := whole_term(spelling)) else self.stems(spelling)
        return terms

    def _analysed(self, chunk: bytes) -> tuple[str, ...]:
        bare = chunk.strip(b".,:-")
        if bare.isalpha() and (bare.islower() or bare.istitle()):
            return self.stems(bare.decode().lower())
        terms: list[str] = []
        for token in tokens_of(chunk.decode()):
            if is_unspaced(token):
                # Without a dictionary, any character or pair of characters may be a word.
                terms += [*token, *map(str.__add__, token, token[1:])]
                continue
            for word in words_of(token):
                terms += self.stems(word)
            if whole := whole_term(token):
                terms.append(whole)
            terms += [VARIANT + term for term in self.respelled(token)]
            for part in quantity_parts(token):
                terms += [term for term in self.chunk_terms(part.encode()) if term not in terms]
        return tuple(terms)

    def _stemmed(self, word: str) -> tuple[str, ...]:
        plain = folded(word) or word
        if not word.isalpha() and any(map(str.isdigit, word)):
            return (plain,)
        languages, stems = self._others, []
        if script := _SCRIPTS.get(unicodedata.name(word[0], "").partition(" ")[0]):
            languages = [script, *languages]
        elif self._english:
            if plain in STOP_WORDS:
                return (STOP + plain,)
            stems.append(_stem("en", BASE_FORMS.get(plain, plain)))
        # A stemmer reads accents, which people often leave out.
        for language in languages:
            stems += [folded(_stem(language, form)) or plain for form in (word.casefold(), plain)]
        return tuple(dict.fromkeys(stems))


analyzer_for = lru_cache(maxsize=8)(Analyzer)


def checked_languages(languages: object) -> tuple[str, ...]:
    """Two-letter codes, in one order, since they are part of an index's identity."""
    if isinstance(languages, list | tuple) and languages and all(map(_has_stemmer, languages)):
        return tuple(sorted(set(languages)))
    raise InvalidInput(
        'languages must be a list of two-letter codes, such as ["de", "en"], of languages that '
        f"Snowball stems, not {languages!r:.60}. Chinese, Japanese, Korean and Thai need no entry"
    )


def _has_stemmer(code: object) -> bool:
    if not (isinstance(code, str) and re.fullmatch("[a-z]{2}", code)):
        return False
    try:
        _stem(code, "")
    except KeyError:
        return False
    return True


def _stem(language: str, word: str) -> str:
    stemmers = vars(_stemmers)
    if language not in stemmers:
        stemmers[language] = Stemmer.Stemmer(language, 0)
    return str(stemmers[language].stemWord(word))
