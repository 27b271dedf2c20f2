"""The shards' topics: creating them, and connecting to one over the control log's connections."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from logmem.engine.engine import Engine
from logmem.engine.options import Options
from logmem.logs.kafka.cluster import all_of
from logmem.logs.kafka.log import KafkaLog
from logmem.runtime.timing import deadline_in
from logmem_projections.errors import LogMismatch, NotFound
from logmem_projections.fold.projector import Source
from logmem_projections.format.events import Created

_CREATED_AT_ONCE = 8


async def create_all(control: Engine) -> None:
    """Create every shard's topic. Hosts may race, since each gives a shard the same identity."""
    turns = asyncio.Semaphore(_CREATED_AT_ONCE)

    def header(number: int, partitions: int) -> Created:
        # A topic that an operator made may have more partitions than are used.
        if partitions < control.partitions:
            raise LogMismatch(
                f"the topic of shard {number} has fewer partitions than {control.log.location}; "
                f"give each {control.partitions}"
            )
        return replace(control.log.header, id=shard_id(control, number), shard=number)

    async def create(number: int) -> None:
        async with turns:
            await (await _connected(control, number, partial(header, number))).close(0)

    await all_of([create(number) for number in range(control.log.header.shards or 0)])


async def connect(control: Engine, number: int, options: Options, known: Source | None) -> KafkaLog:
    is_known = known is not None and known.header.id == shard_id(control, number)
    if known and is_known and options.consistency == "local":
        log = _log_of(control, number)
        log.expect(known.header)
        return log
    return await _connected(control, number, None)


def shard_id(control: Engine, number: int) -> str:
    return f"{control.log.header.id}-{number}"


def _log_of(control: Engine, number: int) -> KafkaLog:
    assert isinstance(control.log, KafkaLog) and control.options.address is not None
    return KafkaLog(control.log.client, control.options.address.of_shard(number), owns_client=False)


async def _connected(
    control: Engine, number: int, new: Callable[[int], Created] | None
) -> KafkaLog:
    log = _log_of(control, number)
    try:
        await log.connect(new, control.partitions, deadline_in(control.timeout))
        if log.header.id != shard_id(control, number):
            raise LogMismatch(
                f"{log.location} is another log, and not shard {number} of "
                f"{control.log.location}; use a new name, or delete the earlier log's topics"
            )
    except BaseException as error:
        await log.close(0)
        if isinstance(error, NotFound):
            raise LogMismatch(
                f"{log.location} should hold shard {number}, and holds no log; restore that topic"
            ) from None
        raise
    return log
