"""Dropping a shard must not hide that its topic has lost writes.

A folder goes only once the broker is seen to hold all that it folded, since it may otherwise be the
last copy. Its marks stay behind, and are checked before the shard is folded again.
"""

import logging

from logmem.engine.divergence import Diverged, Loss, described, loss_of
from logmem.engine.engine import Engine
from logmem.engine.options import Options
from logmem.logs.base import Log
from logmem.runtime.timing import deadline_in
from logmem_projections.fold.marks import Mark, mark_of

# A shard that cannot be checked so soon stays for now, and holds up no other.
_CHECK_SECONDS = 2.0

logger = logging.getLogger("logmem.shards")


async def confirmed_marks(engine: Engine) -> list[Mark]:
    """Return each partition's mark. Raises `LogMismatch` if the log lacks what was folded."""
    timeout, follower = min(engine.timeout, _CHECK_SECONDS), engine.follower
    await follower.reach(engine.appender.acknowledged, deadline_in(timeout))
    with follower.database.read() as txn:
        marks = [mark_of(txn, partition) for partition in range(engine.partitions)]
    if losses := await _losses(engine.log, marks, timeout):
        raise Diverged(described(engine.log, losses))
    return marks


async def accepts_a_loss(log: Log, marks: list[Mark], options: Options) -> bool:
    """Return whether the log has lost records. That raises, unless the handle accepts losses."""
    losses = await _losses(log, marks, options.timeout)
    if losses and options.on_divergence != "rebuild":
        raise Diverged(
            f'{described(log, losses)}; open it with on_divergence="rebuild" to accept the loss. '
            "This host has dropped its copy, so only another's can be salvaged"
        )
    if losses:
        logger.warning("the shard will be folded again: %s", described(log, losses))
    return bool(losses)


async def _losses(log: Log, marks: list[Mark], timeout: float) -> list[Loss]:
    return [
        loss
        for partition, mark in enumerate(marks)
        if mark.end and (loss := await loss_of(log, partition, mark, timeout))
    ]
