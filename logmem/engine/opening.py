"""From options to a running engine, or to an error with nothing left open."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing, suppress
from datetime import UTC, datetime
from functools import partial

from logmem.engine.divergence import Diverged
from logmem.engine.engine import Engine
from logmem.engine.folder import Folder
from logmem.engine.options import Options
from logmem.logs.base import Log, new_header
from logmem.logs.embedded.log import EMBEDDED, EmbeddedLog
from logmem.runtime.tasks import in_own_task, keep
from logmem.runtime.timing import Clock, deadline_in
from logmem.runtime.worker import Worker
from logmem_projections.errors import Corrupt, Damaged, LogmemError, LogMismatch, NotFound
from logmem_projections.fold import clears, custom, migration
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.migration import versioned
from logmem_projections.fold.projector import Fold, Projector, Source
from logmem_projections.query.progress import summary
from logmem_projections.rows.types import CORE
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS, DiskFull
from logmem_projections.storage.locks import Busy

Connect = Callable[[Options, Source | None], Awaitable[Log]]


async def connect_kafka(options: Options, source: Source | None) -> Log:
    from logmem.logs.kafka.log import Client, KafkaLog

    assert options.address is not None
    client = Client(options.address, options.security, options.timeout)
    log = KafkaLog(client, options.address, owns_client=True)
    if source and options.consistency == "local" and source.location == log.location:
        log.expect(source.header)
        return log
    try:
        # A folder that knows its log must not bring a deleted topic back empty.
        creates = options.create and source is None
        new = partial(new_header, shards=options.shards) if creates else None
        # One thread folds a shard, and the shards already spread the log over the brokers.
        partitions = options.partitions or (1 if options.shards else None)
        await log.connect(new, partitions, deadline_in(options.timeout))
    except BaseException as error:
        await log.close(0)
        if source and isinstance(error, NotFound):
            raise LogMismatch(
                f"this folder follows log {source.header.id} ({source.location}), and "
                f"{log.location} holds no log; correct the address, or use a new folder"
            ) from None
        raise
    return log


async def start(options: Options, clock: Clock, connect: Connect = connect_kafka) -> Engine:
    opening = asyncio.create_task(_start(options, clock, connect), name="logmem-open")
    try:
        return await in_own_task(opening, options.timeout)
    except asyncio.CancelledError:
        opening.add_done_callback(_close_unwanted)
        raise


def _close_unwanted(opening: "asyncio.Task[Engine]") -> None:
    """Close a store that finished opening after its caller was cancelled."""
    if not opening.cancelled() and opening.exception() is None:
        keep(asyncio.create_task(opening.result().close()))


async def _start(options: Options, clock: Clock, connect: Connect) -> Engine:
    timeout = options.timeout
    async with AsyncExitStack() as undo:
        worker = Worker("logmem-read")
        undo.push_async_callback(worker.close, timeout)
        folder = Folder(options.path, timeout)
        undo.callback(worker.run, folder.release)
        source = await worker.run(partial(_inspect, folder, options))
        log: Log
        if options.address is None:
            log = await _open_embedded(worker, folder, options)
        else:
            log = await connect(options, source)
        undo.push_async_callback(log.close, timeout)
        if log.header.shard is not None and not options.is_shard:
            raise LogMismatch(
                f"{log.location} is one shard of a sharded log; open "
                f"{log.location.rpartition('-shard-')[0]}, which leads to them all"
            )
        projections = await worker.run(partial(_attach, folder, log, options))
        engine = Engine(options, folder, log, projections, clock, worker)
        undo.pop_all()
        undo.push_async_callback(engine.close)
        # A handle with local consistency does not wait for a broker, if the folder has a
        # projection.
        if options.consistency == "fresh" or options.address is None or source is None:
            with (
                suppress(*[Diverged] * (options.on_divergence == "salvage")),
                suppress(*[DiskFull] * (options.consistency == "local")),
            ):
                await engine.catch_up(options.progress)
        undo.pop_all()
        return engine


async def _open_embedded(worker: Worker, folder: Folder, options: Options) -> Log:
    timeout = options.timeout
    opening = worker.run(
        partial(EmbeddedLog.open, folder.log, partitions=options.partitions, timeout=timeout)
    )
    try:
        return await asyncio.shield(opening)
    except asyncio.CancelledError:
        # The opening thread cannot be stopped, and nobody else would close its log.
        with suppress(LogmemError):
            await (await opening).close(timeout)
        raise


def _inspect(folder: Folder, options: Options) -> Source | None:
    """Return the log that the folder follows.

    A wrong folder is refused before anything is created.
    """
    folder.check_is_ours()
    # Every core is opened, since that is what refuses a folder that an older release has open.
    sources = [_source_in(folder.derived(name), options.timeout) for name in folder.cores()]
    source = next(filter(None, sources), None)
    if options.address is not None:
        if folder.has_log():
            raise LogMismatch(
                f"{folder.path} holds an embedded log, so it cannot follow {options.address.url}; "
                "use a new folder; logmem export and import move data between logs, as does reshard"
            )
    elif not folder.has_log():
        if source and source.location != EMBEDDED:
            raise LogMismatch(f"{folder.path} follows {source.location}; pass that as its log")
        if source:
            raise Corrupt(f"{folder.log} is missing; restore it from a snapshot")
        if not options.create:
            raise NotFound(f"there is no store at {folder.path}; check the path, or write first")
    if not folder.has_log() and not folder.cores() and not options.is_shard:
        folder.check_can_hold_a_new_store()
    return source


def _source_in(database: Database, timeout: float) -> Source | None:
    try:
        state = summary(database)
    except (Damaged, *STORAGE_ERRORS):
        database.start_over(database.live, timeout)
        return None
    return state.source if state else None


def _attach(folder: Folder, log: Log, options: Options) -> dict[str, tuple[Projector, Database]]:
    """The core and each of the user's projections, by name."""
    folder.derived(versioned(CORE)).show(clears.unswept)
    core = CoreFold(slices=True)
    attached = {CORE: _attach_one(folder, CORE, Projector, core, log, options.timeout)}
    for declared in options.projections:
        name, fold = custom.folder_name(declared), custom.UserFold(declared)
        attached[declared.name] = _attach_one(
            folder, name, custom.HaltingProjector, fold, log, options.timeout
        )
    return attached


def _attach_one(
    folder: Folder, name: str, kind: type[Projector], fold: Fold, log: Log, timeout: float
) -> tuple[Projector, Database]:
    database = folder.derived(versioned(name))
    projector = kind(database, fold, log.header, log.location)
    source = _source_in(database, timeout)
    if not projector.check_source(source):
        database.start_over(database.live, timeout)
    elif source is not None:
        return projector, database
    older = (versioned(name, each) for each in migration.COPIED_VERSIONS.get(CoreFold.version, ()))
    if copied := next(filter(folder.holds, older), None):
        old = folder.derived(copied)
        projector.check_source(_source_in(old, timeout))
        # A process that cannot get the lock or finish the copy in time folds the log instead.
        with (
            closing(folder.maintenance_lock()) as lock,
            suppress(Busy, Damaged),
            lock.held(timeout),
        ):
            if _source_in(database, timeout) is None:
                migration.start_from(old, database, projector, datetime.now(UTC), timeout)
    projector.apply([], timeout)  # Records which log this is.
    return projector, database
