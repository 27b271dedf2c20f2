"""From options to a running engine, or to an error with nothing left open."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial

from logmem.engine.engine import Engine
from logmem.engine.folder import CORE, Folder
from logmem.engine.options import Options
from logmem.logs.base import Log
from logmem.logs.embedded.log import EMBEDDED, EmbeddedLog
from logmem.runtime.timing import Clock, deadline_in
from logmem.runtime.worker import Worker
from logmem_projections.errors import Corrupt, LogmemError, LogMismatch, NotFound
from logmem_projections.fold import custom
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.projector import Projector, Source, source_of
from logmem_projections.storage.database import Database
from logmem_projections.storage.files import STORAGE_ERRORS

Connect = Callable[[Options, Source | None], Awaitable[Log]]


async def connect_kafka(options: Options, source: Source | None) -> Log:
    from logmem.logs.kafka.log import KafkaLog

    assert options.address is not None
    log = KafkaLog(options.address, options.security, options.timeout)
    if source and options.consistency == "local" and source.location == log.location:
        log.header = source.header  # Checked against the broker when one first answers.
        return log
    try:
        await log.connect(
            # A folder that knows its log must not bring a deleted topic back empty.
            create=options.create and source is None,
            partitions=options.partitions,
            deadline=deadline_in(options.timeout),
        )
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
    timeout = options.timeout
    async with AsyncExitStack() as undo:
        worker = Worker("logmem-read")
        undo.push_async_callback(worker.close, timeout)
        folder = Folder(options.path, timeout)
        undo.push_async_callback(worker.run, folder.release)
        source = await worker.run(partial(_inspect, folder, options))
        log: Log
        if options.address is None:
            log = await _open_embedded(worker, folder, options)
        else:
            log = await connect(options, source)
        undo.push_async_callback(log.close, timeout)
        projections = await worker.run(partial(_attach, folder, log, options))
        engine = Engine(options, folder, log, projections, clock, worker)
        undo.pop_all()
        undo.push_async_callback(engine.close)
        # With a broker to wait for, local consistency starts from what is there.
        if options.consistency == "fresh" or options.address is None or source is None:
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
        with suppress(LogmemError):  # The thread goes on, and nobody else would close its log.
            await (await opening).close(timeout)
        raise


def _inspect(folder: Folder, options: Options) -> Source | None:
    """Which log the folder follows. Refuses a wrong folder before anything is created."""
    folder.check_is_ours()
    source = _source_in(folder.derived(CORE), options.timeout) if folder.has_core() else None
    if options.address is not None:
        if folder.has_log():
            raise LogMismatch(
                f"{folder.path} holds an embedded log, so it cannot follow {options.address.url}; "
                "use a new folder, and move the data with logmem export and logmem import"
            )
    elif not folder.has_log():
        if source and source.location != EMBEDDED:
            raise LogMismatch(f"{folder.path} follows {source.location}; pass that as its log")
        if source:
            raise Corrupt(f"{folder.log} is missing; restore it from a snapshot")
        if not options.create:
            raise NotFound(f"there is no store at {folder.path}; check the path, or write first")
    return source


def _source_in(store: Database, timeout: float) -> Source | None:
    try:
        with store.read() as txn:
            return source_of(txn)
    except (Corrupt, *STORAGE_ERRORS):
        store.start_over(store.live, timeout)
        return None


def _attach(folder: Folder, log: Log, options: Options) -> dict[str, tuple[Projector, Database]]:
    """The core and each of the user's projections, by name."""
    store = folder.derived(CORE)
    attached = {CORE: (Projector(store, CoreFold(), log.header, log.location), store)}
    for declared in options.projections:
        store = folder.derived(custom.folder_name(declared))
        projection: Projector = custom.HaltingProjector(
            store, custom.UserFold(declared), log.header, log.location
        )
        attached[declared.name] = projection, store
    for projection, store in attached.values():
        new = _source_in(store, options.timeout) is None
        with store.read() as txn:
            current = projection.check_source(txn)
        if not current:
            store.start_over(store.live, options.timeout)
        if new or not current:
            projection.apply([], options.timeout)  # Records which log this is.
    return attached
