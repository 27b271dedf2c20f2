"""Storing a labelled set, asking its questions, and scoring what recall and the prompt gave.

A set is played in order of time: a question with `until` is asked before the later memories are
stored. So nothing that came later can reach its results, its prompt, or the weights of its words.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime
from itertools import groupby
from statistics import mean

from msgspec import Struct
from msgspec.structs import replace

from logmem.agents.context import PromptContext
from logmem.api.memory import Memory
from logmem.api.memory_writes import NewMemory
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.evaluation.datasets import Dataset, Question, Said
from logmem_projections.format.messages import is_chat
from logmem_projections.rows.types import Item

DEPTHS = (1, 5, 10)
ALL = "all"
_AT_ONCE = 256
_NEVER = datetime.max.replace(tzinfo=UTC)

# Called with a user's scope once more of her memories are stored, such as to consolidate them.
Prepare = Callable[[Memory], Awaitable[object]]


class Answer(Struct):
    """For each result, the ids that it stands for. `shown` is None if no prompt was built.

    `facts` are the user's current ones, or None if the set was not consolidated.
    """

    question: Question
    page: list[set[str]]
    shown: set[str] | None = None
    facts: list[Item] | None = None


async def play(mem: Memory, data: Dataset, prepare: Prepare | None = None) -> list[Answer]:
    """Store the set in `mem`, which should be empty, and ask each question at its time."""
    unstored, answers = defaultdict[str | None, list[Said]](list), []
    for memory in data.memories:
        unstored[memory.user].append(memory)
    asked = sorted(data.questions, key=lambda each: (each.user or "", each.until or _NEVER))
    for (user, until), questions in groupby(asked, lambda each: (each.user, each.until)):
        scope = mem if user is None else mem.scope(user=user)
        waiting = unstored[user]
        unstored[user] = [each for each in waiting if until and each.at and each.at >= until]
        if due := [each for each in waiting if not (until and each.at and each.at >= until)]:
            await store(scope, due)
            if prepare is not None:
                await prepare(scope)
        facts = prepare and await scope.recall(keyed=True, limit=None, as_of=until)
        answers += [replace(await ask(scope, question), facts=facts) for question in questions]
    return answers


async def store(scope: Memory, memories: Iterable[Said]) -> None:
    conversations = defaultdict[str | None, list[NewMemory]](list)
    for each in memories:
        kind = each.kind or (MESSAGE_KIND if is_chat(each.content) else None)
        new = NewMemory(each.content, id=each.id, at=each.at, kind=kind, key=each.key)
        conversations[each.conversation].append(new)

    async def store_one(name: str | None) -> None:
        chat, turns = scope if name is None else scope.scope(conversation=name), conversations[name]
        for start in range(0, len(turns), _AT_ONCE):
            await chat.remember_many(turns[start : start + _AT_ONCE])

    names = list(conversations)
    for start in range(0, len(names), _AT_ONCE):
        await asyncio.gather(*map(store_one, names[start : start + _AT_ONCE]))


async def ask(scope: Memory, question: Question, *, prompt: bool = True) -> Answer:
    page = await scope.recall(question.question, limit=max(DEPTHS), until=question.until)
    answer = Answer(question, [*map(_ids_of, page)])
    if prompt:
        context = PromptContext(scope, search_memory=True, clip=True, all_users=scope.user is None)
        shown = await context.memories(question.question)
        answer.shown = set().union(*map(_ids_of, shown))
    return answer


def figures(answers: Sequence[Answer]) -> dict[str, dict[str, float]]:
    """By category, and then by measure. Each is a mean over the questions to which it applies."""
    values = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    for answer in answers:
        category = answer.question.category
        for name in (ALL,) if category is None else (ALL, str(category)):
            for measure, value in _measures(answer).items():
                values[name][measure].append(value)
    return {
        name: {"questions": len(values[name]["top"])}
        | {measure: mean(each) for measure, each in values[name].items()}
        for name in sorted(values, key=lambda name: (name != ALL, name))
    }


def _measures(answer: Answer) -> dict[str, float]:
    groups, stale, page = answer.question.groups, set(answer.question.stale), answer.page
    right = set[str]().union(*groups)

    def share_in(ids: set[str]) -> float:
        return mean([not group.isdisjoint(ids) for group in groups])

    found = {f"recall@{depth}": share_in(set().union(*page[:depth])) for depth in DEPTHS}
    found["top"] = bool(page and page[0] & right)
    if stale:
        found["right_first"] = next((bool(i & right) for i in page if i & (right | stale)), False)
    if answer.shown is not None:
        found["in_prompt"] = share_in(answer.shown)
        if stale:
            found["only_stale"] = bool(answer.shown & stale) and not answer.shown & right
    if answer.facts is not None:
        if words := answer.question.fact:
            texts = [str(f.content).casefold() for f in answer.facts if _ids_of(f) & right]
            found["has_fact"] = any(word.casefold() in text for word in words for text in texts)
        if stale:
            cited = map(_ids_of, answer.facts)
            found["stale_fact"] = any(ids & stale and not ids & right for ids in cited)
    return {measure: float(value) for measure, value in found.items()}


def _ids_of(item: Item) -> set[str]:
    """A fact stands for the messages that it was drawn from."""
    return {item.id, *item.sources}
