"""Sending a call's events to their shards. Each shard's part lands whole, but on its own."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from logmem.engine.backend import Store, Write
from logmem.shards.control import CONTROL
from logmem.shards.parts import Parts
from logmem.shards.reads import check_sources
from logmem_projections.errors import InvalidInput, OutcomeUnknown
from logmem_projections.fold.projector import Cursors
from logmem_projections.format import codec
from logmem_projections.format.events import Event, Scoped
from logmem_projections.format.routing import reaches_every_shard
from logmem_projections.query.changes import Decision


def _home_of(parts: Parts, event: Event) -> int:
    assert isinstance(event, Scoped)
    if sources := getattr(event, "sources", None):
        check_sources(event.scope, sources)
    return parts.home_of(event.scope)


async def send(parts: Parts, write: Write) -> Decision:
    """Send each event to its shard, and return the outcome from the first event's shard."""
    events, control = write.events, parts.cache.control
    if events:
        home = _home_of(parts, events[0])
    elif write.request and write.request.scope:
        home = parts.home_of(write.request.scope)
    else:
        return await control.write(write)
    split: dict[int, list[Event]] = {home: []}
    for event in events:
        every = reaches_every_shard(event)
        for number in range(parts.count) if every else (_home_of(parts, event),):
            split.setdefault(number, []).append(event)

    def part_for(number: int) -> Write:
        own = split[number]
        return replace(
            write,
            events=own,
            atomic=write.atomic or write.decides,
            decides=write.decides and own[0] is events[0],
            # A bookmark has nothing of the control log, whose intents are safe to send again.
            since=_bookmark_for(parts, number, write.since, home)
            if write.since and number != CONTROL
            else None,
        )

    if len(split) == 1:
        return await parts.on(home, lambda shard: shard.write(part_for(home)))
    for event in events:  # One shard must not refuse what the others have taken.
        codec.encode(event, control.event_limit(write.limit))
    results: dict[int, Decision] = {}
    resumes: dict[int, Callable[[], Awaitable[Decision]]] = {}

    def attempt(number: int, shard: Store) -> Awaitable[Decision]:
        return resumes[number]() if number in resumes else shard.write(part_for(number))

    async def finish(*, is_retry: bool) -> Decision:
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


def _bookmark_for(parts: Parts, number: int, since: Cursors, home: int) -> Cursors:
    """Return one shard's cursors from a bookmark, which covers either that shard or all of them."""
    size = parts.cache.control.partitions
    if len(since) == size * parts.count:
        return since[number * size : (number + 1) * size]
    if len(since) != size or number != home:
        raise InvalidInput("that retry is not of this write; run the same logmem at both ends")
    return since
