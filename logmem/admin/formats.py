"""Moving a log to format 2."""

from msgspec import Struct

from logmem.admin.stores import engine_of
from logmem.api.memory import Memory
from logmem.engine.backend import Write
from logmem.engine.job import Job, perform
from logmem.logs.embedded.log import EmbeddedLog
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.format import codec
from logmem_projections.format.events import FORMAT, Upgraded

_CHANGES = [
    "Replace every host that runs a logmem of format 1 first. One that is left stops folding at "
    "the upgrade, so its fresh reads fail, though its writes still land and stay valid.",
    "An embedded log needs its folder to itself for this. A logmem of format 1 can then no longer "
    "open it.",
    "Each partition gets one event that marks the upgrade. No stored event changes.",
    "Keys, sources, revisions, receipts and feedback's givers become available.",
    "Forgetting a memory then also withdraws what was derived from it.",
    "It cannot be undone, except by restoring a snapshot or by export and import.",
]


class Upgrade(Struct):
    """`changes` says what the upgrade does, and is empty if the log needs none."""

    from_format: int
    to_format: int
    applied: bool
    changes: list[str]


async def upgrade(mem: Memory, *, dry_run: bool = False) -> Upgrade:
    """Let the log hold format 2. Replace the hosts that read only format 1 before this."""

    async def work(job: Job) -> Upgrade:
        engine = job.engine
        if (found := await engine.writer.log_format()) == FORMAT:
            return Upgrade(found, FORMAT, False, [])
        if not dry_run:
            mark = Upgraded(2, engine.clock.now())
            if isinstance(log := engine.log, EmbeddedLog):
                await log.check_removable(engine.lifecycle.deadline())
                marks = {partition: [codec.encode(mark)] for partition in range(engine.partitions)}
                await log.upgrade(marks, engine.timeout)
            else:
                await engine.write(Write([mark]))
            await engine.catch_up()
        return Upgrade(found, FORMAT, not dry_run, list(_CHANGES))

    try:
        return await perform(engine_of(mem), work, exclusive=False)
    except OutcomeUnknown as error:
        raise Unavailable(f"the upgrade is unfinished; run it again ({error})") from None
