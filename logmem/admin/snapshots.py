"""Snapshots: a folder of LMDB files, and a manifest that says whose they are and checksums them."""

import logging
import os
import secrets
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Unpack

import msgspec

from logmem.admin import backup_files
from logmem.admin.backup_files import checksum_at
from logmem.admin.staging import staged
from logmem.admin.stores import catch_up, engine_of, store_of
from logmem.api import opening
from logmem.api.memory import Memory
from logmem.engine import epochs
from logmem.engine.folder import CORE_NAME, checked_path
from logmem.engine.job import Job, perform
from logmem.logs.address import KafkaSecurity
from logmem.logs.embedded import segments
from logmem.logs.embedded.log import EMBEDDED, EmbeddedLog
from logmem.runtime.tasks import on_own_thread
from logmem.search.folders import VECTORS
from logmem.shards.folders import SHARDS
from logmem_projections.errors import Corrupt, InvalidInput, LogmemError, LogMismatch, NotFound
from logmem_projections.fold import custom
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import FORMAT
from logmem_projections.storage import registry
from logmem_projections.storage.database import discard, plant
from logmem_projections.storage.files import explained, sync, write_atomically
from logmem_projections.storage.generation import DATA_FILE, Generation

_MANIFEST = "snapshot.json"
_LOG = "log"
_LEAST_LEAP = 2**32
_UNSHARED_SECONDS = 10

logger = logging.getLogger("logmem.admin")


class VerifiedSnapshot(msgspec.Struct):
    """A restore rebuilds any `damaged` file but the log's."""

    time: datetime
    damaged: list[str]
    restorable: bool


class _Manifest(msgspec.Struct, omit_defaults=True):
    format: int
    log_id: str
    location: str
    time: datetime
    sha256: dict[str, str]
    # Of a sharded log: those that have a snapshot of their own in `shards/`.
    shards: list[int] = []


async def snapshot(mem: Memory, into: str | os.PathLike[str], *, shard: int | None = None) -> None:
    """Copy the store, while it is in use, to the new folder `into`."""
    store, folder = store_of(mem, shard), checked_path(into, "into")
    numbers = [*range(store.count)] if shard is None else [shard]
    with staged(folder) as stage:
        await perform(store.control, partial(_snapshot, stage, numbers))
        for number in numbers:
            async with store.borrowed(number) as engine:
                await perform(engine, partial(_snapshot, stage / SHARDS / str(number), []))


async def _snapshot(into: Path, shards: list[int], job: Job) -> None:
    engine, log = job.engine, job.engine.log
    with staged(into) as stage:
        await engine.catch_up()
        manifest = _Manifest(FORMAT, log.header.id, log.location, engine.clock.now(), {}, shards)
        # Projections first, so that the log's copy holds all that they have folded.
        for follower in engine.followers.values():
            name, rows = follower.database.folder.name, job.stoppable(follower.database.rows())
            copy = partial(Generation.fill, rows=rows)
            manifest.sha256[name] = await job.run(_save, stage, name, copy)
        # The log cannot give an embedder's vectors back, and they cost money to make.
        if copy_vectors := engine.indexes.vector_copier(job.stoppable):
            manifest.sha256[VECTORS] = await job.run(_save, stage, VECTORS, copy_vectors)
        if isinstance(log, EmbeddedLog):
            copy_log = partial(log.copy_into, stoppable=job.stoppable)
            manifest.sha256[_LOG] = await job.run(_save, stage, _LOG, copy_log)
        text = msgspec.json.format(msgspec.json.encode(manifest)).decode()
        await job.run(write_atomically, stage / _MANIFEST, text)


async def restore(
    snapshot: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    log: str | None = None,
    timeout: float = 10.0,
    **security: Unpack[KafkaSecurity],
) -> None:
    """Make a store in the new folder `path` from a snapshot, and fold what came after it."""
    source = checked_path(snapshot, "snapshot")
    manifest = _manifest_in(source)
    if (log is None) != (manifest.location == EMBEDDED):
        remedy = "pass that as its log" if log is None else "restore it with no log address"
        raise LogMismatch(f"{source} is a snapshot of another log ({manifest.location}); {remedy}")
    with staged(checked_path(path)) as stage:
        ends = await on_own_thread(partial(_unpack, source, manifest, stage))
        for number in manifest.shards:
            into = stage / "projection" / SHARDS / str(number)
            await on_own_thread(partial(seed, source, manifest.log_id, number, into))
        try:
            async with opening.open(
                stage, log=log, timeout=timeout, create=False, **security
            ) as mem:
                engine = engine_of(mem)
                if engine.log.header.id != manifest.log_id:
                    raise LogMismatch(f"{log} is another log, or was re-created")
                if ends is not None:
                    await epochs.begin_after_restore(
                        engine.reader, engine.writer, engine.clock, ends
                    )
                    await engine.catch_up()
                for number in manifest.shards:
                    await catch_up(mem, number)
        except (LogMismatch, NotFound) as error:
            raise LogMismatch(
                f"{source} does not fit this log, and was not restored: {error}"
            ) from None
    if log is None:
        logger.warning(
            "the snapshot knows nothing after %s, so whatever was forgotten or revoked since is "
            "back; forget and revoke it again, and use `logmem backup`, whose next run erases it",
            manifest.time.isoformat(),
        )


async def verify_snapshot(snapshot: str | os.PathLike[str]) -> VerifiedSnapshot:
    """Check each file of a snapshot or a backup against its checksum, without restoring it."""
    source = checked_path(snapshot, "snapshot")
    if backup_files.is_backup(source):
        backup = backup_files.manifest_in(source)
        names = await on_own_thread(partial(list[str], backup_files.damaged_in(source, backup)))
        return VerifiedSnapshot(backup.time, names, not names)
    manifest = _manifest_in(source)
    damaged = await on_own_thread(partial(_damaged_in, source, manifest))
    found = VerifiedSnapshot(manifest.time, [f"{n}.mdb" for n in damaged], _LOG not in damaged)
    for part in (f"{SHARDS}/{number}" for number in manifest.shards):
        try:
            found.damaged += [f"{part}/{n}" for n in (await verify_snapshot(source / part)).damaged]
        except (NotFound, Corrupt):
            found.damaged.append(f"{part}/{_MANIFEST}")
    return found


def seed(snapshot: Path, log_id: str, number: int, into: Path) -> None:
    """Fill a shard's new folder from a sharded log's snapshot, if that has it. It blocks."""
    source = snapshot / SHARDS / str(number)
    try:
        manifest = _manifest_in(source)
        if manifest.log_id != f"{log_id}-{number}":
            raise LogMismatch(f"{source} is a snapshot of another log ({manifest.location})")
        with staged(into) as stage:
            _unpack(source, manifest, stage)
    except LogmemError as error:
        logger.warning("shard %d is folded from its beginning: %s", number, error)
    else:
        logger.info("shard %d starts from the snapshot of %s", number, manifest.time.isoformat())


def _save(stage: Path, name: str, fill: Callable[[Generation], None]) -> str:
    copy = Generation(stage / "draft", durable=False)
    saved = stage / f"{name}.mdb"
    try:
        fill(copy)
        os.rename(copy.path / DATA_FILE, saved)
    finally:
        discard(copy)
    sync(saved)
    return checksum_at(saved)


def _manifest_in(source: Path) -> _Manifest:
    try:
        manifest = msgspec.json.decode((source / _MANIFEST).read_bytes(), type=_Manifest)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(
            f"{source} is not a snapshot: it has no {_MANIFEST}; "
            "pass the folder that logmem snapshot or logmem backup wrote"
        ) from None
    except OSError as error:
        raise explained(error, source) from None
    except (msgspec.MsgspecError, UnicodeError):
        raise _damaged(source, _MANIFEST) from None
    if manifest.format > FORMAT:
        raise InvalidInput(f"{source} is of format {manifest.format}; upgrade logmem to restore it")
    cores = set(filter(CORE_NAME.fullmatch, manifest.sha256))
    others = manifest.sha256.keys() - cores - {_LOG, VECTORS}
    lacks_log = (manifest.location == EMBEDDED) != (_LOG in manifest.sha256)
    if not cores or lacks_log or not all(map(custom.FOLDER_NAME.fullmatch, others)):
        raise _damaged(source, _MANIFEST)
    return manifest


def _damaged_in(source: Path, manifest: _Manifest) -> list[str]:
    try:
        return [
            name
            for name, checksum in manifest.sha256.items()
            if not (saved := source / f"{name}.mdb").is_file() or checksum_at(saved) != checksum
        ]
    except OSError as error:
        raise explained(error, source) from None


def _unpack(source: Path, manifest: _Manifest, stage: Path) -> Cursors | None:
    """Returns where the embedded log ended, if it is one that will be written to."""
    damaged = _damaged_in(source, manifest)
    if _LOG in damaged:
        raise _damaged(source, f"{_LOG}.mdb")
    for name in manifest.sha256:
        if name in damaged:
            logger.warning("%s.mdb in %s is damaged, so it is rebuilt from the log", name, source)
        else:
            into = stage / _LOG if name == _LOG else stage / "projection" / name
            plant(source / f"{name}.mdb", into)
    return skip_offsets(stage / _LOG) if _LOG in manifest.sha256 else None


def skip_offsets(folder: Path) -> Cursors | None:
    """Versions are offsets, and those handed out after the snapshot must never come again.

    The leap is random, since the same snapshot may be restored twice.
    """
    log = registry.attach(folder, durable=True, timeout=_UNSHARED_SECONDS)
    try:
        with log.read() as txn:
            header, ends = segments.header(txn), segments.ends(txn)
        if header is None or header.frozen_at:
            return None
        leap = _LEAST_LEAP + secrets.randbelow(_LEAST_LEAP)
        log.write(partial(segments.skip, offsets=leap), _UNSHARED_SECONDS)
        return ends
    finally:
        registry.detach(log, _UNSHARED_SECONDS)


def _damaged(source: Path, name: str) -> Corrupt:
    return Corrupt(f"the snapshot {source} is damaged: {name} is missing or changed; use another")
