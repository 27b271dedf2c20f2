"""Words that show what a text does, whatever its subject: who speaks, and of which time.

No model reads a memory when it is written, so these lists are all that tells a change of mind from
small talk. They cover English and Chinese, and the commonest words of Japanese. A user's turn in
another language still counts as a statement, since its role says whose it is.
"""

import re
from collections import defaultdict
from string import ascii_letters, digits
from typing import Literal

from logmem_projections.search.text import compiled

# Which of several statements on one subject a query wants first. "past" wants the best match.
Tense = Literal["present", "earliest", "past"]

USERS = ("user", "human", "用户")
MACHINES = ("assistant", "ai", "model", "bot", "tool", "function", "system", "助手")
_UNSPACED_TIME_WORDS = "昨天 今天 明天 前天 昨晚 上周 下周 周末 个月 去年 今年 明年 最近 昨日 先週"
UNSPACED_TIME_WORDS = _UNSPACED_TIME_WORDS.split()

# People make their point at the start or the end of a long turn, so only those are read.
_READ_CHARACTERS = 400
_NO_LETTERS = bytes(c for c in range(256) if chr(c) not in ascii_letters + digits)
_TO_SPACES = bytes.maketrans(_NO_LETTERS, b" " * len(_NO_LETTERS))
_UP_TO_THE_LAST_CLAUSE = re.compile(r"(?s).*[.!,;\n。！，]").match
# A capital that begins no sentence. In Chinese, a title, or what follows "is called".
_NAMES = r"[A-ZÀ-ÞА-Я](?:(?<=[a-zà-ÿа-я,] .)|(?<=[\u3040-\u9fff].))[\w-]+"
_UNSPACED_NAMES = r"[《「“叫]([\u3040-\u9fff]{2,3})"
_HAS_A_NAME = re.compile(r"[A-Z](?<=[a-z] .)[a-z]|[《「]").search


class Words:
    """A text in lower case, split once for all the cues. ^ and $ stand for its ends."""

    def __init__(self, text: str) -> None:
        self.text = text = text.lower()
        spaced = text.encode(errors="replace").translate(_TO_SPACES).decode().split()
        self.set, self.line = set(spaced), f" ^ {' '.join(spaced)} $ "


class Cue:
    """Words and phrases between commas, and patterns between commas for unspaced scripts."""

    def __init__(self, spaced: str, unspaced: str) -> None:
        self._phrases = defaultdict[str, list[str]](list)
        for phrase in map(str.strip, spaced.split(",")):
            # A phrase is looked for only if its longest word is there, which is seldom.
            self._phrases[max(phrase.split(), key=len)].append(phrase)
        self._keys = frozenset(self._phrases)
        self._unspaced = re.sub(r",\s+", "|", unspaced)

    def found_in(self, words: Words) -> list[str]:
        found = [] if words.text.isascii() else compiled(self._unspaced).findall(words.text)
        for key in self._keys & words.set:
            found += [each for each in self._phrases[key] if f" {each} " in words.line]
        return found


FIRST_PERSON = Cue("i, my, me, mine, myself, we, our, us", "[我咱俺私僕]")
CHANGE = Cue(
    """now, nowadays, these days, anymore, any more, no longer, no more, used to, lately, recently,
    finally, instead, since, switched, switching, changed, changing, moved, moving, relocated,
    transferred, shifted, update, updated, upgraded, replaced, swapped, quit, stopped, dropped,
    canceled, cancelled, finished, gave up, given up, giving up, took up, taken up, broke up,
    split up, gone off, gone over, went off, went over, back to, started, starts, starting, began,
    became, joined, sold, left, lost, new, turns out, raised, lowered, increased, reduced, doubled,
    halved, postponed, rescheduled, promoted, retired, graduated""",
    """现在, 如今, 目前, 最近, 已经, 不再, 再也, 终于, 后来, 自从, 以前, 原来, 开始, 刚, 改, 换, 搬,
    戒, 辞, 卖[了掉], 放弃, 取消, 变[成得了], 转[到去行], 新的, 分手, 不[^，。！？]{1,12}了,
    やめ, 辞め, 変え, 変わ, 引っ越, もう, 今は""",
)

_EARLIEST = Cue(
    """at first, original, originally, initial, initially, earlier, earliest, early on, previous,
    previously, former, formerly, used to, use to, prior, in the past $, back then, back when,
    at one time, at one point, at the start, the very start, the beginning, very beginning, outset,
    to begin with, to start with, start out, start off, started out, started off, ^ before,
    before $, before i, before it, before that, my old, oldest, i first, i once, my first,
    very first, first time""",
    "最初, 起初, 当初, 最早, [一刚最]开始, [以之从]前, 原[来先本], 本来, 曾经, 过去, 昔",
)
# "When is my first lesson?" and "What do I use to shave?" ask about no earlier time.
_EARLIEST_IF_PAST = frozenset({"my first", "use to", "before i", "^ before"})
_PRESENT = Cue(
    """now, nowadays, these days, current, currently, still, anymore, any more, latest, lately, yet,
    at present, at the moment, most recent, most recently, i last, end up, ended up, in the end,
    final, finally""",
    "现在, 目前, 如今, 当前, 最新, 最近, 还在, 仍然, 最后, 現在, 今は",
)
_PAST = Cue("did, was, were", "什么时候, 哪天, 何时, 那天, 那次, 当时, 上次")
# Whether a thing was done, and what was said or decided, are asked in order to know how it stands.
_STILL_HOLDS = Cue("^ did, i say, i tell, i decide, we decide, we agree, settle on", "决定")
ASKS_WHEN = Cue(
    """^ when, how long, what year, which year, what month, which month, what day, which day,
    what date, which date""",
    "什么时候, 哪[天年], 何时, 多久, いつ",
)
# Advice rests on what the user has said, so a request for it is about the user too.
ABOUT_THE_USER = Cue(
    "i, my, mine, suggest, suggestion, suggestions, recommend, recommendation, recommendations",
    "[我私僕], 推荐",
)
ABOUT_THE_ASSISTANT = re.compile(
    r"\b(?:(?:did|have|had) you|you(?:['’]ve| have| had)? (?:\w+[^e\W]ed|said|told|gave|wrote|made"
    r"|sent|found)|your (?:advice|answer|reply|response|suggestion|recommendation|explanation)s?)\b"
    r"|你[^，。？]{0,4}(?:说|讲|提到?|推荐|建议|告诉我|给我?)[过的了]"
)
# A question frames its subject with these, and the statement that answers it seldom repeats them.
FRAMING = Cue(
    """feel, feels, feeling, feelings, felt, think, thinks, thinking, thought, thoughts, opinion,
    opinions, view, views, stance, stand, attitude, my take, my position, like, likes, liked, love,
    loves, enjoy, enjoys, prefer, prefers, preferred, preference, preferences, fan, keen, fond,
    suggest, suggestion, suggestions, recommend, recommendation, recommendations, idea, ideas,
    status""",
    """觉得, 感觉, 认为, 看法, 态度, 想法, 怎么[样看]?, 什么, 喜欢, 推荐, 建议, 记得, 是不是, 多少,
    哪[里儿个些]""",
)


def told_in(text: str) -> Words:
    """What a turn tells: its start and its end, without the clauses that ask."""
    if len(text) > 2 * _READ_CHARACTERS:
        start, end = text[:_READ_CHARACTERS], text[-_READ_CHARACTERS:]
        # The cuts may fall within words, whose halves could pass for other words.
        text = f"{start.rstrip(ascii_letters)}\n{end.lstrip(ascii_letters)}"
    if not text.isascii():
        text = text.replace("？", "?") + "?" * text.endswith("吗")
    if "?" in text:
        *asking, rest = text.split("?")
        text = "".join([told[0] for told in map(_UP_TO_THE_LAST_CLAUSE, asking) if told]) + rest
    return Words(text.strip())


def has_a_name(text: str, start: int) -> bool:
    """One after a comma is mostly the person who is spoken to, so that does not count."""
    return _HAS_A_NAME(text, start, 2 * _READ_CHARACTERS) is not None


def names_in(text: str) -> list[str]:
    return compiled(_NAMES).findall(text) + (
        [] if text.isascii() else compiled(_UNSPACED_NAMES).findall(text)
    )


def tense_of(query: Words) -> tuple[Tense, list[str]]:
    """The tense of a question, and the words that show it."""
    present, earliest = _PRESENT.found_in(query), _EARLIEST.found_in(query)
    is_past = bool(_PAST.found_in(query))
    if earliest and (is_past or not (present or _EARLIEST_IF_PAST.issuperset(earliest))):
        return "earliest", earliest + present
    still_holds = is_past and _STILL_HOLDS.found_in(query) and not ASKS_WHEN.found_in(query)
    return "past" if is_past and not (present or still_holds) else "present", present
