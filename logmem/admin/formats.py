"""Moving a log to the present format."""

from msgspec import Struct

from logmem.admin.stores import store_of
from logmem.api.memory import Memory
from logmem.engine.backend import Write
from logmem.logs.embedded.log import EmbeddedLog
from logmem_projections.errors import OutcomeUnknown, Unavailable
from logmem_projections.format.events import FORMAT, Upgraded

_ALWAYS = [
    "Replace every host that runs an older logmem first. One that is left stops folding at the "
    "upgrade, so its fresh reads fail, though its writes still land and stay valid.",
    "Each partition gets one event that marks the upgrade. No stored event changes.",
    "It cannot be undone, except by restoring a snapshot or by export and import.",
]
_BROUGHT_BY = {
    2: "Keys, sources, revisions, receipts and feedback's givers become available.",
    3: "Forgetting a source no longer makes an earlier version of a fact current. Retention, idle "
    "deadlines and summaries that leave later messages alone become available.",
}


class Upgrade(Struct):
    """`changes` says what the upgrade does, and is empty if the log needs none."""

    from_format: int
    to_format: int
    applied: bool
    changes: list[str]


async def upgrade(mem: Memory, *, dry_run: bool = False) -> Upgrade:
    """Let a topic hold the present format. Replace the hosts of older releases before this."""
    store = store_of(mem)
    control = store.control
    if (found := await control.writer.formats.current()) == FORMAT:
        return Upgrade(found, FORMAT, False, [])
    try:
        # The control log comes last, since it says whether the whole upgrade is done.
        for number in () if dry_run else reversed(store.numbers):
            async with store.borrowed(number) as engine:
                if isinstance(engine.log, EmbeddedLog):
                    await engine.write(Write([], format=FORMAT))
                else:
                    await engine.write(Write([Upgraded(FORMAT, engine.clock.now())]))
                await engine.catch_up()
    except OutcomeUnknown as error:
        raise Unavailable(f"the upgrade is unfinished; run it again ({error})") from None
    brought = [change for v, change in _BROUGHT_BY.items() if v > found]
    return Upgrade(found, FORMAT, not dry_run, [*_ALWAYS, *brought])
