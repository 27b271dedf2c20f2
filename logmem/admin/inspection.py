"""How a store stands."""

from datetime import datetime
from itertools import islice

from msgspec import Struct

from logmem.admin.job import engine_of
from logmem.api.memory import Memory
from logmem.engine.folder import CORE, Folder
from logmem.runtime.timing import deadline_in
from logmem_projections.errors import LogmemError, Unavailable
from logmem_projections.fold import custom, projector
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Cursors
from logmem_projections.storage.files import STORAGE_ERRORS, explained, size_of

_SET_ASIDE_SHOWN = 20


class SetAside(Struct):
    partition: int
    offset: int
    reason: str


class ProjectionStatus(Struct):
    """`lag` is each partition's offsets still to fold, or None if the log did not answer."""

    name: str
    version: int
    cursors: Cursors
    lag: Cursors | None
    set_aside: int
    set_aside_records: list[SetAside]
    halted: str | None


class Status(Struct):
    log_id: str
    location: str
    partitions: int
    frozen_at: datetime | None
    ends: Cursors | None
    log_error: str | None
    size_bytes: int
    projections: list[ProjectionStatus]


async def status(mem: Memory) -> Status:
    """Answers when the log is down too. Lists every projection in the folder, the core first."""
    engine = engine_of(mem)
    header, ends, error = engine.log.header, None, None
    try:
        ends = await engine.log.ends(deadline_in(engine.timeout))
    except LogmemError as raised:
        error = str(raised)
    size, projections = await engine.worker.run(lambda: _survey(engine.folder, ends))
    if not isinstance(engine.follower.error, Unavailable | None):
        projections[0].halted = str(engine.follower.error)
    return Status(
        header.id,
        engine.log.location,
        header.partitions,
        header.frozen_at,
        ends,
        error,
        size,
        projections,
    )


async def refresh_indexes(mem: Memory) -> None:
    """Bring the search indexes that exist level, so that the next query need not."""
    engine = engine_of(mem)
    await engine.level("local")
    await engine.searcher.refresh()


def _survey(folder: Folder, ends: Cursors | None) -> tuple[int, list[ProjectionStatus]]:
    found = []
    try:
        for name in [CORE, *filter(custom.FOLDER_NAME.fullmatch, folder.derived_names())]:
            with folder.derived(name).read() as txn:
                source = projector.source_of(txn)
                if source is None and name != CORE:
                    continue  # Emptied, and nobody runs it any more.
                cursors = projector.stored_cursors(txn) or (0,) * len(ends or ())
                records = islice(projector.set_aside_records(txn), _SET_ASIDE_SHOWN)
                found.append(
                    ProjectionStatus(
                        name.rpartition("-v")[0] or name,
                        source.version if source else CoreFold.version,
                        cursors,
                        ends and tuple(max(e - c, 0) for e, c in zip(ends, cursors, strict=False)),
                        projector.set_aside_count(txn),
                        [SetAside(*position, reason) for position, reason in records],
                        custom.halt_of(txn),
                    )
                )
    except STORAGE_ERRORS as error:
        raise explained(error, folder.path) from None
    return size_of(folder.path), found
