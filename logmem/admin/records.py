"""Setting aside a record that stops every fold."""

from logmem.admin.stores import store_of
from logmem.api.arguments import checked_size
from logmem.api.memory import Memory
from logmem.engine.engine import Engine
from logmem.logs.base import scan
from logmem.shards.control import CONTROL
from logmem_projections.errors import InvalidInput
from logmem_projections.format import codec
from logmem_projections.format.events import Skipped


async def set_aside(mem: Memory, partition: int, offset: int, *, shard: int | None = None) -> None:
    """Have every host pass over a record that looks like a newer logmem's event, and is not.

    Open the store with `fold=False` for this, since folding is what fails.
    """
    async with store_of(mem, shard).glanced_at(CONTROL if shard is None else shard) as engine:
        await _set_aside(engine, partition, offset)


async def _set_aside(engine: Engine, partition: int, offset: int) -> None:
    ends = await engine.log.ends(engine.lifecycle.deadline())
    values = []
    place = checked_size(partition, "partition"), checked_size(offset, "offset")
    if partition < len(ends) and offset < ends[partition]:
        one = scan(engine.log, dict([place]), (offset + 1,) * len(ends), engine.timeout)
        values = [record.value async for batch in one for record in batch.records]
    if not any(map(codec.looks_newer, values)):
        raise InvalidInput(
            f"partition {partition} has no record of a newer format at offset {offset}; "
            "use the numbers that the error gave"
        )
    mark = codec.encode(Skipped(1, engine.clock.now(), offset))
    await engine.appender.submit(partition, [mark], engine.lifecycle.deadline())
