"""Cutting a history to a budget, such that a model's API still takes it.

The rules:

- A tool call, its results and whatever lies between them are one block, kept or dropped whole.
- A result is left out if its call is missing, or was made before the user last spoke.
- A call that lacks a result is left out, with its other results, once the conversation has moved
  on. Until then it stays, because its tool may be running.
- A Responses reasoning item stays or goes with what it led to.
- A history that was cut begins with the user, as some providers require.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from logmem.api.sessions.messages import (
    Message,
    calls_in,
    is_call_item,
    is_from_user,
    is_reasoning,
    results_in,
    role_of,
)

Block: TypeAlias = list[Message]


def growing_reads() -> Iterator[int]:
    """How many of the newest messages to read, until there are enough.

    Each read starts from the newest again, so that it never straddles a `replace`.
    """
    return (64 << doublings for doublings in range(56))


def blocks_of(messages: list[Message]) -> list[Block]:
    """The messages that may be sent, in order, split wherever a cut is safe."""
    leaders, broken = _link(messages)
    dropped = {_leader(leaders, index) for index in broken}
    blocks: list[Block] = []
    start = len(messages)
    for index in reversed(range(len(messages))):
        if (leader := _leader(leaders, index)) not in dropped:
            if index < start:
                blocks.append([])
            blocks[-1].append(messages[index])
            start = min(start, leader)
    return [block[::-1] for block in reversed(blocks)]


def newest_within(blocks: list[Block], budget: int, size: Callable[[Message], int]) -> list[Block]:
    for taken, block in enumerate(reversed(blocks)):
        budget -= sum(map(size, block))
        if budget < 0:
            return blocks[len(blocks) - taken :]
    return blocks


def window_of(blocks: list[Block], budget: int, size: Callable[[Message], int]) -> list[Block]:
    """The newest block always stays, and so does the question that it is a step towards."""
    kept = newest_within(blocks, budget, size) or blocks[-1:]
    if len(kept) == len(blocks):
        return kept
    if any(is_from_user(block[0]) for block in kept):
        return from_first_user(kept)
    question = next((block for block in reversed(blocks) if is_from_user(block[0])), None)
    if question is None:
        return kept
    steps = newest_within(kept, budget - sum(map(size, question)), size)
    is_answered = not any(calls_in(message) for message in kept[-1])
    return kept if is_answered and not steps else [question, *(steps or kept[-1:])]


def from_first_user(blocks: list[Block]) -> list[Block]:
    """Without the replies whose question was cut off. Instructions and summaries stay."""
    first = next((n for n, block in enumerate(blocks) if is_from_user(block[0])), len(blocks))
    return [b for b in blocks[:first] if role_of(b[0]) in ("system", "developer")] + blocks[first:]


def joined(blocks: Iterable[Block]) -> list[Message]:
    return [message for block in blocks for message in block]


def _link(messages: list[Message]) -> tuple[list[int], list[int]]:
    """For each message an earlier one that it is bound to, or itself; and the unmatched ones."""
    leaders, broken = list(range(len(messages))), []
    waiting: defaultdict[str, list[int]] = defaultdict(list)
    reasoning, last_step = None, 0

    def bind(*indexes: int) -> None:
        first, last = sorted(_leader(leaders, index) for index in indexes)
        leaders[last] = first

    for index, message in enumerate(messages):
        results, from_user = results_in(message), is_from_user(message)
        for call_id in results:
            if waiting[call_id]:
                bind(waiting[call_id].pop(), index)
            else:
                broken.append(index)
        if from_user:
            broken += [call for calls in waiting.values() for call in calls]
            waiting.clear()
        for call_id in calls_in(message):
            waiting[call_id].append(index)
        if results or from_user:
            if reasoning is not None and is_reasoning(messages[index - 1]):
                broken.append(reasoning)
            reasoning = None
        elif reasoning is not None:
            bind(reasoning, index)
        elif is_reasoning(message):
            reasoning = index
        if not results and not (is_call_item(message) and is_call_item(messages[index - 1])):
            last_step = index
    broken += [call for calls in waiting.values() for call in calls if call < last_step]
    return leaders, broken


def _leader(leaders: list[int], index: int) -> int:
    while leaders[index] != index:
        index = leaders[index]
    return index
