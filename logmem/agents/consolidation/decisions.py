"""From a model's decisions to the steps of a plan, by rules that no reply can get around.

- Decisions apply in the order of their messages, whatever their order in the reply.
- An `add` never overwrites: under a key that is taken, it gets a key of its own.
- What a fact says already is remembered again with its new source, so it stays while either does.
- Every step cites a message of the user's, and takes that message's time.
- A fact with an `until` is retired at the end of that day, so that it stays on record.
"""

import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from itertools import count
from zoneinfo import ZoneInfo

from msgspec import Struct
from msgspec.structs import replace

from logmem.agents.consolidation.plans import Step
from logmem.agents.consolidation.protocol import Prompt, is_users, words_of
from logmem.agents.consolidation.replies import Decision
from logmem.api.sessions.messages import as_text
from logmem_projections.rows.types import Item

_END = "-end"


class Fact(Struct):
    """What consolidation needs to know of a fact. Only one that `is_text` can be repeated."""

    id: str
    key: str
    text: str
    at: datetime
    until: datetime | None = None
    is_text: bool = True


def same_key(key: str) -> str:
    """Models vary a key's spelling, and "Home city" must still supersede "home_city"."""
    return re.sub(r"[\s_-]+", "_", key).casefold()


def fact_of(item: Item) -> Fact:
    text = "" if isinstance(item.content, bytes) else as_text(item.content)
    return Fact(item.id, str(item.key), text, item.at, item.valid_until, text == item.content)


class Planner:
    """Makes one reply's steps. It keeps `facts`, which are by `same_key`, up to date with them."""

    def __init__(
        self, facts: dict[str, Fact], prompt: Prompt, zone: ZoneInfo, new_id: Callable[[], str]
    ) -> None:
        self._facts = facts
        self._prompt = prompt
        self._zone = zone
        self._new_id = new_id
        self._steps: list[Step] = []

    def steps_for(self, decisions: list[Decision]) -> list[Step]:
        """A step's sources are places among the prompt's messages."""
        shown, ordered = self._prompt.shown, []
        for decision in decisions:
            places = sorted({number - 1 for number in decision.sources}) or self._guessed(decision)
            if own := [place for place in places if is_users(shown[place])]:
                # One message may end a fact and begin another under its key.
                ends_first = decision.action == "retire" and same_key(decision.key) in self._facts
                ordered.append(((own[-1], not ends_first), decision, places))
        for (last, _), decision, places in sorted(ordered, key=lambda each: each[0]):
            self._decide(decision, places, shown[last].at)
        return self._steps

    def _guessed(self, decision: Decision) -> list[int]:
        """The user's message that best matches a decision with no sources, or else the last."""
        wanted = _terms(f"{decision.text} {decision.key}")
        shared, place = max(
            (len(wanted & _terms(words_of(item))), place)
            for place, item in enumerate(self._prompt.shown)
            if is_users(item)
        )
        # What only the context says was read before, and may have been forgotten on purpose.
        is_old = any(len(wanted & _terms(words_of(item))) > 1 for item in self._prompt.context)
        return [] if is_old and not shared and decision.action != "retire" else [place]

    def _decide(self, decision: Decision, places: list[int], at: datetime) -> None:
        name, text = same_key(decision.key), decision.text or ""
        old = self._valid(name, at)
        if decision.action == "retire":
            if old is not None:
                self._retire(name, old, places, at)
            return
        if decision.action == "repeat" and old is not None:
            if not old.is_text:
                return
            text = old.text
        if not text:
            return
        # An old history may add a value under a key that has a later one. It lands in the past.
        if decision.action == "add" and old is not None and old.at <= at:
            name = next(each for each in _spellings(name) if self._can_hold(each, text, at))
            old = self._valid(name, at)
        is_repeat = old is not None and _plain(old.text) == _plain(text)
        key = self._facts[name].key if name in self._facts else name
        step = Step(self._new_id(), key, old.text if old and is_repeat else text, at, places)
        step.action = "repeat" if is_repeat else "add" if old is None else "supersede"
        self._steps.append(step)
        if old is not None and at < old.at:
            step.action = "repeat" if is_repeat else "add"
            return
        if old is not None and old.until and not is_repeat:
            step.cancels = old.id + _END
        fact = self._facts[name] = old if old and is_repeat else Fact(step.id, key, text, at)
        if fact.until is None and (end := self._end_of(decision.until)):
            fact.until = max(end, at)
            ending = replace(step, id=fact.id + _END, text=None, at=fact.until, cancels=None)
            self._steps.append(replace(ending, action="end"))

    def _retire(self, name: str, old: Fact, places: list[int], at: datetime) -> None:
        step = Step(self._new_id(), old.key, None, at, places, "retire")
        if old.at <= at:
            step.cancels = old.id + _END if old.until else None
            del self._facts[name]
        self._steps.append(step)

    def _valid(self, name: str, at: datetime) -> Fact | None:
        fact = self._facts.get(name)
        return fact if fact and (fact.until is None or at < fact.until) else None

    def _can_hold(self, name: str, text: str, at: datetime) -> bool:
        return (held := self._valid(name, at)) is None or _plain(held.text) == _plain(text)

    def _end_of(self, until: str | None) -> datetime | None:
        """The user's midnight after that day. What is no date sets no end."""
        try:
            day = date.fromisoformat((until or "")[:10]) + timedelta(days=1)
            return datetime.combine(day, time(), self._zone).astimezone(ZoneInfo("UTC"))
        except (ValueError, OverflowError):
            return None


def _spellings(name: str) -> Iterator[str]:
    return (name if number == 1 else f"{name}_{number}" for number in count(1))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


def _terms(text: str) -> set[str]:
    # The analyser is loaded only by programs that need it.
    from logmem_projections.search.terms import STOP, analyzer_for

    return {term for term in analyzer_for(("en",)).terms(text) if not term.startswith(STOP)}
