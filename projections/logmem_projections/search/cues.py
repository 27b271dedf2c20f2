"""Words that show what a text does, whatever its subject: who speaks, and of which time.

No model reads a memory when it is written, so these lists are all that tells a change of mind from
small talk. They cover English and Chinese, and the commonest words of Japanese. A user's turn in
another language still counts as a statement, since its role says whose it is.
"""

import re
from typing import Literal

# Which of several statements on one subject a query wants first. "past" wants the best match.
Tense = Literal["present", "earliest", "past"]

USERS = ("user", "human", "用户")
MACHINES = ("assistant", "ai", "model", "bot", "tool", "function", "system", "助手")
_UNSPACED_TIME_WORDS = "昨天 今天 明天 前天 昨晚 上周 下周 周末 个月 去年 今年 明年 最近 昨日 先週"
UNSPACED_TIME_WORDS = _UNSPACED_TIME_WORDS.split()

# People make their point at the start or the end of a long turn, so only those are read.
_READ_CHARACTERS = 400


def _any_of(spaced: str, unspaced: str) -> re.Pattern[str]:
    """Each lists patterns, with a comma and a space after each. Spaced ones are whole words."""
    words, runs = (re.sub(r",\s+", "|", each) for each in (spaced, unspaced))
    return re.compile(rf"\b(?:{words})\b|{runs}", re.ASCII)


FIRST_PERSON = _any_of("i, my, me, mine, myself, we, our, us", "[我咱俺私僕]")
_CHANGE = _any_of(
    """now, nowadays, these days, any ?more, no longer, no more, used to, lately, recently, finally,
    instead, since, switch(?:ed|ing), chang(?:ed|ing), mov(?:ed|ing), relocated, transferred,
    shifted, updated?, upgraded, replaced, swapped, quit, stopped, dropped, cancell?ed, finished,
    (?:gave|given|giving|took|taken|broke|split) up, (?:gone|went) (?:off|back|over), back to,
    start(?:ed|s|ing), began, became, joined, sold, left, lost, new, turns out, raised, lowered,
    increased, reduced, doubled, halved, postponed, rescheduled, promoted, retired, graduated""",
    """现在, 如今, 目前, 最近, 已经, 不再, 再也, 终于, 后来, 自从, 以前, 原来, 开始, 刚, 改, 换, 搬,
    戒, 辞, 卖[了掉], 放弃, 取消, 变[成得了], 转[到去行], 新的, 分手, 不[^，。！？]{1,12}了,
    やめ, 辞め, 変え, 変わ, 引っ越, もう, 今は""",
)
# A capital that begins no sentence, or in Chinese a title or what follows "is called".
_NAME = re.compile(
    r"(?<=[a-zà-ÿа-я,] )[A-ZÀ-ÞА-Я][\w-]+|(?<=[《「“叫])[\u3040-\u9fff]{2,3}"
    r"|(?<=[\u3040-\u9fff])[A-Z][A-Za-z0-9-]+"
)
_HAS_A_NAME = re.compile(r"[a-z] [A-Z][a-z]|[《「]").search
_QUESTION = re.compile(r"(?:^|(?<=[.!?,;\n。！？，]))[^.!?,;\n。！？，]*(?:[?？]|吗$)")

_EARLIEST = _any_of(
    """at first, original(?:ly)?, initial(?:ly)?, earlie(?:r|st), early on, previous(?:ly)?,
    former(?:ly)?, used? to, prior, in the past(?! \\w), back (?:then|when),
    at one (?:time|point), (?:at|in|from) the (?:very )?(?:start|beginning|outset),
    to (?:begin|start) with, (?:start|started) (?:out|off), before(?= *[?.,]| *$| (?:i|it|that)\\b),
    (?<=my )old(?:est)?, (?<=\\bi )(?:first|once), (?<=my )(?:very )?first, first time""",
    "最初, 起初, 当初, 最早, [一刚最]开始, [以之从]前, 原[来先本], 本来, 曾经, 过去, 昔",
)
_PRESENT = _any_of(
    """now, nowadays, these days, current(?:ly)?, still, any ?more, latest, lately, yet, present,
    at the moment, most recent(?:ly)?, (?<=\\bi )last, end(?:ed)? up, in the end, final(?:ly)?""",
    "现在, 目前, 如今, 当前, 最新, 最近, 还在, 仍然, 最后, 現在, 今は",
)
_PAST = _any_of("did, was, were", "什么时候, 哪天, 何时, 那天, 那次, 当时, 上次")
# Whether a thing was done, and what was said or decided, are asked in order to know how it stands.
_STILL_HOLDS = _any_of("^did, (?<!when )did (?:i|we) (?:say|tell|decide|agree|settle)", "决定")
ASKS_WHEN = _any_of(
    "^when, how long, (?:what|which) (?:year|month|day|date)",
    "什么时候, 哪[天年], 何时, 多久, いつ",
)
# Advice rests on what the user has said, so a request for it is about the user too.
ABOUT_THE_USER = _any_of("i, my, mine, suggest(?:ions?)?, recommend(?:ations?)?", "[我私僕], 推荐")
ABOUT_THE_ASSISTANT = _any_of(
    """(?:did|have|had) you, you(?:['’]ve| have| had)? (?:\\w+[^e\\W]ed|said|told|gave|wrote|made),
    you(?:['’]ve| have| had)? (?:sent|found),
    your (?:advice|answer|reply|response|suggestion|recommendation|explanation)s?""",
    "你[^，。？]?[^，。？]?[^，。？]?[^，。？]?(?:说|讲|提到?|推荐|建议|告诉我|给我?)[过的了]",
)
# A question frames its subject with these, and the statement that answers it seldom repeats them.
FRAMING = _any_of(
    """feel(?:s|ings?)?, felt, think(?:s|ing)?, thoughts?, opinions?, views?, stance, stand,
    attitude, (?<=my )(?:take|position), likes?, liked, loves?, enjoys?, prefer(?:s|red|ences?)?,
    fan, into, keen, fond, suggest(?:ions?)?, recommend(?:ations?)?, ideas?, status""",
    """觉得, 感觉, 认为, 看法, 态度, 想法, 怎么[样看]?, 什么, 喜欢, 推荐, 建议, 记得, 是不是, 多少,
    哪[里儿个些]""",
)


def told_in(text: str) -> str:
    """What a turn tells, in lower case: its start and its end, without its questions."""
    if len(text) > 2 * _READ_CHARACTERS:
        text = f"{text[:_READ_CHARACTERS]}\n{text[-_READ_CHARACTERS:]}"
    asks = "?" in text or "？" in text or text.endswith("吗")
    return (_QUESTION.sub("", text) if asks else text).lower()


def has_a_name(text: str, start: int) -> bool:
    """One after a comma is mostly the person who is spoken to, so that does not count."""
    return _HAS_A_NAME(text, start, 2 * _READ_CHARACTERS) is not None


def names_in(text: str) -> list[str]:
    return _NAME.findall(text)


def tells_of_change(told: str) -> bool:
    return _CHANGE.search(told) is not None


def tense_of(query: str) -> tuple[Tense, list[str]]:
    """The tense of a query in lower case, and the words that show it."""
    present, earliest = _PRESENT.findall(query), _EARLIEST.findall(query)
    is_past = _PAST.search(query) is not None
    # "When is my first lesson?" and "What do I use to shave?" ask about no earlier time.
    is_plain = not present and not {"first", "use to"}.issuperset(earliest)
    if earliest and (is_past or is_plain):
        return "earliest", earliest + present
    if is_past and not (present or _STILL_HOLDS.search(query)):
        return "past", []
    return "present", present
