"""How a store stands."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from logmem.admin.stores import named, store_of
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of
from logmem.engine.divergence import Diverged
from logmem.engine.engine import Engine
from logmem.engine.folder import Folder
from logmem.engine.options import Progress
from logmem.logs.base import is_cleaned
from logmem.runtime.timing import deadline_in, seconds_until
from logmem.search.hooks import HookFailed
from logmem.shards.auto_purge import hindrance, starts_purges
from logmem.shards.folders import SHARDS
from logmem.shards.shard_set import shards_of
from logmem_projections.errors import LogmemError, Unavailable
from logmem_projections.fold import custom
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.migration import versioned
from logmem_projections.fold.projector import Cursors
from logmem_projections.query.last_purge import unerased_in
from logmem_projections.query.progress import SetAside, format_of, summary
from logmem_projections.rows.types import CORE
from logmem_projections.storage.files import STORAGE_ERRORS, explained, size_of

NO_PURGE_HERE = (
    "this handle starts no purge; a process that stays open, such as `logmem daemon`, starts one "
    "when it is due, and `logmem purge` runs one now"
)
_UNTIL_THE_UPGRADE = {
    1: "the topic takes no new data until `logmem upgrade` has been run",
    2: "until `logmem upgrade` has been run, forgetting a fact's source makes the version before "
    "it current, and there is no retention policy",
}
_ASKED_EVERY = 30
# For each engine: when the broker was asked, about which purge, and the two answers.
_broker_said: WeakKeyDictionary[Engine, tuple[float, int, bool, str | None]] = WeakKeyDictionary()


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
    """That of a sharded log covers its control log, and then each shard in `held`.

    `unembedded` counts the events that embedding in the background has not reached, if it runs.
    """

    log_id: str
    location: str
    partitions: int
    frozen_at: datetime | None
    ends: Cursors | None
    log_error: str | None
    size_bytes: int
    projections: list[ProjectionStatus]
    format: int = 1
    shards: int | None = None
    shard: int | None = None
    held: "list[Status]" = []
    unembedded: int | None = None
    # The age of the oldest data that is forgotten and still stored, in this folder or in the log.
    unerased_seconds: float | None = None
    # Of the backups that were made through this folder.
    last_backup: datetime | None = None
    # Whether purged records wait for the broker's cleaner, and why no purge would start here.
    cleaner_pending: bool = False
    purge_waits: str | None = None
    # What does not hold until the topic is upgraded.
    upgrade_needed: str | None = None


async def status(mem: Memory, *, shard: int | None = None) -> Status:
    """Answers when the log is down too. Lists every projection in the folder, the core first."""
    store = store_of(mem, shard)

    async def of_shard(number: int) -> Status:
        async with store.glanced_at(number) as engine:
            return await status_of(engine)

    if shard is not None:
        return await of_shard(shard)
    held = map(of_shard, await store.stored())
    control, *others = await asyncio.gather(status_of(store.control), *held)
    return with_shards(control, others)


def with_shards(control: Status, held: list[Status]) -> Status:
    every = [control, *held]
    projections: dict[tuple[str, int], ProjectionStatus] = {}
    for each in every:
        for one in each.projections:
            blank = ProjectionStatus(one.name, one.version, (), (), 0, [], None)
            total = projections.setdefault((one.name, one.version), blank)
            total.cursors += one.cursors
            total.lag = None if total.lag is None or one.lag is None else total.lag + one.lag
            total.set_aside += one.set_aside
            if each.shard is None:
                total.set_aside_records, total.halted = one.set_aside_records, one.halted
            elif one.halted and not total.halted:
                total.halted = named(each.shard, one.halted)
    error = next(filter(None, (each.log_error for each in every)), None)
    backlogs = [each.unembedded for each in every if each.unembedded is not None]
    return replace(
        control,
        unembedded=sum(backlogs) if backlogs else None,
        ends=None if error else tuple(end for each in every for end in each.ends or ()),
        log_error=error,
        size_bytes=sum(each.size_bytes for each in every),
        projections=[*projections.values()],
        held=held,
        unerased_seconds=max(
            (e.unerased_seconds for e in every if e.unerased_seconds is not None), default=None
        ),
        cleaner_pending=any(each.cleaner_pending for each in every),
        purge_waits=next(filter(None, (each.purge_waits for each in every)), None),
    )


async def status_of(engine: Engine, *, is_routine: bool = False) -> Status:
    """A caller who `is_routine` asks every second, and the broker is not asked so often."""
    header, ends, error = engine.log.header, None, None
    try:
        ends = await engine.log.ends(deadline_in(engine.timeout))
        with suppress(Diverged):
            await engine.follower.confirm(deadline_in(engine.timeout))
    except LogmemError as raised:
        error = str(raised)
    size, projections = await engine.worker.run(lambda: _survey(engine.folder, ends))
    marked = format_of(engine.follower.database, header.partitions)
    if engine.follower.recovery.loss is not None:
        projections[0].halted = str(engine.follower.recovery.refusal())
    elif not isinstance(engine.follower.error, Unavailable | None):
        projections[0].halted = str(engine.follower.error)
    found = Status(
        header.id,
        engine.log.location,
        header.partitions,
        header.frozen_at,
        ends,
        error,
        size,
        projections,
        max(header.v, marked),
        header.shards,
        header.shard,
        unembedded=await engine.embedding.backlog(),
    )
    with suppress(FileNotFoundError):
        found.last_backup = datetime.fromtimestamp(engine.folder.last_backup.stat().st_mtime, UTC)
    if engine.options.address is not None:
        found.upgrade_needed = _UNTIL_THE_UPGRADE.get(found.format)
    if not header.frozen_at:
        await _add_erasure(engine, found, is_routine)
    return found


async def _add_erasure(engine: Engine, found: Status, is_routine: bool) -> None:
    dead = unerased_in(engine.follower.database)
    times = [time for *_, time in dead.notes]
    is_waiting = bool(times or dead.last.deferred)
    asked_at, version, pending, refusal = _broker_said.get(engine, (0.0, -1, True, None))
    is_known = is_routine and version == dead.version and seconds_until(asked_at + _ASKED_EVERY) > 0
    if not is_known and found.ends is not None and (is_waiting or dead.last.lasts):
        pending, refusal = True, None
        try:
            pending = not await is_cleaned(engine.log, dict(dead.last.lasts), engine.timeout)
            await engine.log.check_removable(deadline_in(engine.timeout))
        except LogmemError as error:
            refusal = str(error)
        _broker_said[engine] = deadline_in(0), dead.version, pending, refusal
    found.cleaner_pending = pending and bool(dead.last.lasts)
    if dead.last.oldest and (found.cleaner_pending or dead.last.deferred):
        times.append(dead.last.oldest)
    if times:
        found.unerased_seconds = max((engine.now() - min(times)).total_seconds(), 0)
    if is_waiting:
        found.purge_waits = refusal or await engine.worker.run(partial(hindrance, engine))
        if found.purge_waits is None and not starts_purges(engine):
            found.purge_waits = NO_PURGE_HERE


async def refresh_indexes(mem: Memory) -> None:
    """Have the search indexes that exist catch up, so that the next query need not."""
    store = store_of(mem)
    for number in store.with_users_data():
        if number in store.with_users_data():  # It may have been dropped during an earlier turn.
            with store.visited(number) as engine:
                await engine.indexes.refresh()


async def embed_new(mem: Memory, progress: Progress | None = None) -> None:
    """Do now what the handle would do in the background, in the shards that it has open."""
    store = shards_of(backend_of(mem))
    for number in store.with_users_data() if store.control.options.embedder else ():
        async with store.pinned(number) as engine:
            await engine.catch_up()
            try:
                await engine.embedding.catch_up(progress)
            except HookFailed as failure:
                raise Unavailable(f"{failure}; all is stored, and a search embeds it") from None


def _survey(folder: Folder, ends: Cursors | None) -> tuple[int, list[ProjectionStatus]]:
    found = []
    others = filter(custom.FOLDER_NAME.fullmatch, folder.derived_names())
    try:
        for name in [CORE, *(n.partition(".")[0] for n in others if n.endswith(versioned("")))]:
            state = summary(folder.derived(versioned(name)))
            if state is None and name != CORE:
                continue  # Emptied, and nobody runs it any more.
            cursors = state.cursors if state else (0,) * len(ends or ())
            found.append(
                ProjectionStatus(
                    name.rpartition("-v")[0] or name,
                    state.source.version if state else CoreFold.version,
                    cursors,
                    ends and tuple(max(e - c, 0) for e, c in zip(ends, cursors, strict=False)),
                    state.set_aside if state else 0,
                    state.set_aside_records if state else [],
                    state.halted if state else None,
                )
            )
    except STORAGE_ERRORS as error:
        raise explained(error, folder.path) from None
    return size_of(folder.path, but=folder.projection / SHARDS), found
