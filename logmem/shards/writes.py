"""Sending a call's events to their shards. Each shard's part lands whole, but on its own."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from logmem.shards.parts import Part, Parts
from logmem.shards.reads import check_sources
from logmem_projections.errors import InvalidInput, OutcomeUnknown
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Event, Scoped
from logmem_projections.format.routing import reaches_every_shard

# Given a shard's number, the shard, and its events.
Send = Callable[[int, Part, list[Event]], Awaitable[Any]]


def home_of(parts: Parts, event: Event) -> int:
    assert isinstance(event, Scoped)
    if sources := getattr(event, "sources", None):
        check_sources(event.scope, sources)
    return parts.home_of(event.scope)


async def send_all(parts: Parts, events: Sequence[Event], limit: int, send: Send) -> Any:
    """Returns the result from the first event's own shard."""
    home = home_of(parts, events[0])
    split: dict[int, list[Event]] = {home: []}
    for event in events:
        every = reaches_every_shard(event)
        for number in range(parts.count) if every else (home_of(parts, event),):
            split.setdefault(number, []).append(event)
    if len(split) == 1:
        return await parts.on(home, lambda part: send(home, part, split[home]))
    for event in events:  # One shard must not refuse what the others have taken.
        codec.encode(event, limit)
    results: dict[int, Any] = {}
    resumes: dict[int, Callable[[], Awaitable[Any]]] = {}

    def attempt(number: int, part: Part) -> Awaitable[Any]:
        return resumes[number]() if number in resumes else send(number, part, split[number])

    async def finish(*, is_retry: bool) -> Any:
        left = [number for number in split if number not in results]
        errors: list[BaseException] = []
        for number, result in zip(left, await parts.outcomes_on_each(left, attempt), strict=True):
            if not isinstance(result, BaseException):
                results[number] = result
                continue
            errors.append(result)
            if isinstance(result, OutcomeUnknown):
                if result.resume is None:
                    raise result
                resumes[number] = result.resume
        if not errors:
            return results[home]
        if not (results or resumes or is_retry):
            raise errors[0]
        raise OutcomeUnknown(
            f"only some shards may have it, and `await error.retry()` does the rest: {errors[0]}",
            partial(finish, is_retry=True),
        )

    return await finish(is_retry=False)


def bookmark_for(parts: Parts, number: int, since: Cursors, home: int) -> Cursors:
    """A shard's part of a wide bookmark, or the whole of its own."""
    size = parts.holdings.control.partitions
    if len(since) == size * parts.count:
        return since[number * size : (number + 1) * size]
    if len(since) != size or number != home:
        raise InvalidInput("that retry is not of this write; run the same logmem at both ends")
    return since
