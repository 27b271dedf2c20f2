"""What a partition's events should come to, in plain dictionaries. No code is the fold's."""

import copy
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby, takewhile
from typing import Any

from logmem_projections.fold import outcomes
from logmem_projections.format import events

ABSENT = object()
RETIRED = object()


@dataclass(frozen=True)
class Memory:
    content: Any
    kind: str | None
    at: datetime
    expires: datetime | None
    offset: int
    feedback: dict = field(default_factory=dict)
    key: str | None = None
    scheduled: bool = False
    revision: tuple = (0, "")
    is_gap: bool = False


@dataclass(frozen=True)
class Value:
    value: Any
    version: int
    expires: datetime | None


class Refused(Exception):
    pass


def lives(thing, now):
    return thing is not None and (thing.expires is None or thing.expires > now)


def within(scope, wider):
    names = ("namespace", "user", "agent", "conversation")
    return all(getattr(wider, name) in (None, getattr(scope, name)) for name in names)


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    target = target if isinstance(target, dict) else {}
    changed = {name: merged(target.get(name), v) for name, v in patch.items() if v is not None}
    return {name: v for name, v in target.items() if name not in patch} | changed


def edited(old, op, path, operand):
    """For paths of keys. Returns the new value and the answer."""
    if path:
        old = {} if old is ABSENT else old
        if not isinstance(old, dict):
            raise Refused
        member, answer = edited(old.get(path[0], ABSENT), op, path[1:], operand)
        return old | {path[0]: member}, answer
    if op == "increment" and (old is ABSENT or type(old) in (int, float)):
        return (total := operand if old is ABSENT else old + operand), total
    if op == "append" and (old is ABSENT or isinstance(old, list)):
        return (longer := [operand] if old is ABSENT else [*old, operand]), len(longer)
    if op == "set":
        return operand, None
    raise Refused


def withdrawn(models, ends):
    """By the events before `ends`, each withdrawn memory's place, and whether it leaves a gap."""

    def endings_of(source):
        for at, event in models[source.partition].withdrawing.items():
            if at < ends[source.partition] and forgets(event, at, source):
                yield getattr(event, "gap", True)
        if (place := (source.partition, source.offset)) in found:
            yield found[place]

    found, before = {}, None
    while found != before:
        before = dict(found)
        for number, model in enumerate(models):
            for offset, sources in model.sources.items():
                endings = [gap for source in sources for gap in endings_of(source)]
                if offset < ends[number] and endings:
                    found[number, offset] = any(endings)
    return found


def forgets(event, offset, source):
    if isinstance(event, events.Cleared):
        covers = within(source.scope, event.scope) and event.kind in (None, source.kind)
        return covers and source.offset <= offset
    if isinstance(event, events.Revised) and source.revision >= event.revision:
        return False
    return (event.scope, event.id, event.target) == (source.scope, source.id, source.offset)


class Model:
    def __init__(self):
        self.memories = {}
        # By scope and offset, the forgotten versions that an earlier one is still stored for.
        self.gaps = {}
        self.values = {}
        self.barred = set()
        self.clears = []
        self.last_purge = -1
        # By offset: each derived memory's sources, and each event that withdraws.
        self.sources = {}
        self.withdrawing = {}
        # For each intent: the offset where it was decided, and its result.
        self.decided = {}

    def frozen(self):
        then = copy.copy(self)
        then.memories, then.values = dict(self.memories), dict(self.values)
        then.gaps = dict(self.gaps)
        return then

    def recall(self, scope, now, gone, as_of=None):
        """In log order. `gone` says, by offset, whether each withdrawn one leaves a gap."""
        shown, keys = [], set()
        for (owner, name), memory in self._alive(scope, now, gone):
            if memory.key:
                keys.add((owner, memory.key))
            elif as_of is None or memory.at <= as_of:
                shown.append((name, memory.content, memory.offset, sum(memory.feedback.values())))
        for owner, key in keys:
            runs = self.versions(owner, key, now, gone)
            begun = [
                run
                for run in runs
                if any(m.at <= as_of if as_of else not m.scheduled or m.at <= now for _, m in run)
            ]
            said = [each for run in begun[-1:] for each in run if not each[1].is_gap]
            has_begun = any(
                m.at <= as_of if as_of else not m.scheduled or m.at <= now for _, m in said
            )
            if has_begun and (first := said[0])[1].content is not RETIRED:
                feedback = sum(sum(memory.feedback.values()) for _, memory in said)
                shown.append((first[0], first[1].content, first[1].offset, feedback))
        return sorted(shown, key=lambda each: each[2])

    def versions(self, scope, key, now, gone):
        """Runs of (id, memory), retirements and gaps among them."""
        withdrawn = [(name, m) for name, m in self.memories.items() if gone.get(m.offset)]
        gaps = [(name, replace(m, is_gap=True)) for name, m in (*withdrawn, *self.gaps.items())]
        alive = self._alive(scope, now, gone) + [each for each in gaps if lives(each[1], now)]
        said = [(name, m) for (owner, name), m in alive if (owner, m.key) == (scope, key)]
        said.sort(key=lambda each: (each[1].at, each[1].offset))
        return [list(run) for _, run in groupby(said, lambda each: each[1].content)]

    def _alive(self, scope, now, gone):
        return [
            (name, memory)
            for name, memory in self.memories.items()
            if within(name[0], scope) and lives(memory, now) and memory.offset not in gone
        ]

    def _cleared_since(self, event, since):
        return since is not None and any(
            offset >= since and within(event.scope, scope) and kind in (None, event.kind)
            for scope, kind, offset in self.clears
        )

    def fetch(self, scope, key, now):
        found = self.values.get((scope, key))
        return (found.value, found.version) if lives(found, now) else None

    def apply(self, event, offset):
        if isinstance(event, events.Remembered | events.Retired):
            name, at = (event.scope, event.id), event.at or event.time
            taken = name in self.memories or name in self.barred
            if not taken and not self._cleared_since(event, event.retry_since):
                memory = Memory(
                    RETIRED, event.kind, at, None, offset, {}, event.key, at > event.time
                )
                if isinstance(event, events.Remembered):
                    content = event.content if event.binary is None else event.binary
                    memory = replace(memory, content=content, expires=event.expires)
                self.memories[name], self.sources[offset] = memory, event.sources
        elif isinstance(event, events.Revised):
            memory = self.memories.get((event.scope, event.id))
            revision = (event.revision, event.revision_id)
            if event.withdraws:
                self.withdrawing[offset] = event
            if memory and memory.offset == event.target and revision > memory.revision:
                self.memories[event.scope, event.id] = replace(
                    memory,
                    content=event.content,
                    revision=revision,
                    scheduled=event.at > event.time,
                )
                self._revise_gaps(event.scope, memory, event.content)
        elif isinstance(event, events.Gap):
            self._restate(event)
        elif isinstance(event, events.Improved):
            memory = self.memories.get((event.scope, event.id))
            if memory and event.target in (None, memory.offset):
                feedback = dict(memory.feedback)
                feedback.setdefault(event.feedback_id, event.weight)
                self.memories[event.scope, event.id] = replace(memory, feedback=feedback)
        elif isinstance(event, events.Purging):
            self.last_purge = offset
        elif isinstance(event, events.Intent) and event.intent not in self.decided:
            since = event.retry_since
            if since is None or (since > self.last_purge and offset - since <= outcomes.WINDOW):
                self.decided[event.intent] = offset, self._decide(event, offset)

    def _decide(self, event, offset):
        if getattr(event, "cause", None) in ("forgotten", "withdrawn"):
            self.withdrawing[offset] = event
        if isinstance(event, events.Forgotten):
            return self._forget(event)
        if isinstance(event, events.Cleared):
            return self._clear(event, offset)
        if isinstance(event, events.Restated):
            return None  # It must change nothing on a whole log.
        name = (event.scope, event.key)
        old = self.values[name] if lives(self.values.get(name), event.time) else None
        if event.if_version not in (None, old.version if old else 0):
            if isinstance(event, events.Unset) and not old:
                self.values.pop(name, None)
            return "conflict"
        if isinstance(event, events.Unset):
            self.values.pop(name, None)
            return old is not None
        try:
            value, answer = self._changed(event, old.value if old else ABSENT)
        except Refused:
            return "refused"
        kept = old.expires if old and not isinstance(event, events.Set) else None
        self.values[name] = Value(value, offset + 1, event.expires or kept)
        return (value, offset + 1) if answer is None else answer

    def _changed(self, event, old):
        if isinstance(event, events.Set):
            return (event.value if event.binary is None else event.binary), None
        if isinstance(old, bytes):
            raise Refused
        if isinstance(event, events.Patched):
            return merged(old, event.patch), None
        return edited(old, event.op, event.path, event.operand)

    def _forget(self, event):
        name = (event.scope, event.id)
        memory = self.memories.get(name)
        if not (memory and memory.offset == event.target) and self._cleared_since(
            event, event.target
        ):
            return False
        self.barred.add(name)
        if memory and memory.key and event.gap and event.target in (None, memory.offset):
            self.gaps[event.scope, memory.offset] = memory
        self.memories.pop(name, None)
        self._drop_leading_gaps()
        return lives(memory, event.time)

    def _timeline(self, scope, key):
        both = (*self.memories.items(), *self.gaps.items())
        own = [(name, m) for name, m in both if (name[0], m.key) == (scope, key)]
        return sorted(own, key=lambda each: (each[1].at, each[1].offset))

    def _drop_leading_gaps(self):
        for scope, key in {(name[0], gap.key) for name, gap in self.gaps.items()}:
            for name, _ in takewhile(lambda each: each[0] in self.gaps, self._timeline(scope, key)):
                del self.gaps[name]

    def _revise_gaps(self, scope, old, content):
        for name, each in self._timeline(scope, old.key) if old.key else ():
            if (each.at, each.offset) > (old.at, old.offset):
                if name not in self.gaps or each.content != old.content:
                    break
                self.gaps[name] = replace(each, content=content)

    def _restate(self, event):
        if not any(
            offset >= event.target and kind is None and within(event.scope, scope)
            for scope, kind, offset in self.clears
        ):
            same = [
                m.content
                for _, m in self._timeline(event.scope, event.key)
                if m.offset == event.repeats
            ]
            self.gaps[event.scope, event.target] = Memory(
                same[0] if same else RETIRED, None, event.at, event.expires, event.target, {},
                event.key, event.scheduled,
            )  # fmt: skip
            self._drop_leading_gaps()

    def _clear(self, event, offset):
        self.clears.append((event.scope, event.kind, offset))
        for name, memory in list(self.memories.items()):
            if within(name[0], event.scope) and event.kind in (None, memory.kind):
                del self.memories[name]
                if event.gap and memory.key:
                    self.gaps[name[0], memory.offset] = memory
        self._drop_leading_gaps()
        if event.kind is None:
            self.barred = {name for name in self.barred if not within(name[0], event.scope)}
            self.values = {n: v for n, v in self.values.items() if not within(n[0], event.scope)}
