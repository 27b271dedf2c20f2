"""Checking a folder and its log for whatever could lose data. It changes nothing."""

import shlex
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from logmem.admin import folder_checks
from logmem.admin.findings import Finding
from logmem.admin.inspection import NO_PURGE_HERE, Status, status_of
from logmem.admin.stores import named, store_of
from logmem.api.memory import Memory
from logmem.engine.divergence import Diverged
from logmem.engine.job import Job, perform
from logmem.engine.options import Progress
from logmem.logs.base import OffsetDeleted
from logmem.logs.embedded.log import EMBEDDED
from logmem.runtime.timing import deadline_in
from logmem.shards.control import CONTROL
from logmem_projections.errors import Corrupt, LogmemError
from logmem_projections.fold.projector import Cursors, events_in

_SKEW = timedelta(minutes=1)
_LAG = 10_000
# By default a purge waits a day, and a broker's cleaner can take two more.
_UNERASED = timedelta(days=3)


async def doctor(
    mem: Memory, *, shard: int | None = None, progress: Progress | None = None
) -> list[Finding]:
    """Check the topic's settings, every record's checksum, the clock, the disk and the lag."""
    store = store_of(mem, shard)
    root = store.control
    where = f"--path {shlex.quote(str(root.options.path or root.folder.path))}"
    where += f" --log {root.options.address.url}" if root.options.address else ""
    found = await perform(root, partial(_findings, where), progress, exclusive=False)
    stored = await store.stored()
    by_shard: dict[int, list[Finding]] = {CONTROL: found}
    for number in range(store.count) if shard is None else (shard,):
        check = partial(_of_the_log, where, number in stored)
        try:
            async with store.glanced_at(number) as engine:
                by_shard[number] = await perform(engine, check, progress, exclusive=False)
        except LogmemError as error:
            by_shard[number] = [failure(error)]
    return _summed_up(by_shard)


def _summed_up(by_shard: dict[int, list[Finding]]) -> list[Finding]:
    """Whatever is wrong is shown for each shard, and what is right once."""
    found = by_shard.pop(CONTROL)
    passed: defaultdict[str, set[int]] = defaultdict(set)
    for number, findings in by_shard.items():
        wrong = [each for each in findings if each.severity != "ok"]
        found += [replace(each, message=named(number, each.message)) for each in wrong]
        for check in {each.check for each in findings} - {each.check for each in wrong}:
            passed[check].add(number)
    for check, numbers in sorted(passed.items()):
        which = f"shard {min(numbers)}" if len(numbers) == 1 else f"{len(numbers)} shards"
        found.append(Finding(check, "ok", f"{which} passed"))
    return found


async def _findings(where: str, job: Job) -> list[Finding]:
    engine = job.engine
    on_disk = folder_checks.findings_in(engine.folder.path, engine.log.location == EMBEDDED)
    return await job.run(partial(list[Finding], on_disk)) + await _of_the_log(where, True, job)


async def _of_the_log(where: str, is_stored: bool, job: Job) -> list[Finding]:
    found = []
    try:
        async for finding in _checks(job, where):
            if is_stored or finding.check not in ("lag", "divergence"):
                found.append(finding)
    except LogmemError as error:
        found.append(failure(error))
    return found


def failure(error: LogmemError) -> Finding:
    """An error's message is its cause, and then its remedy."""
    cause, _, remedy = str(error).partition("; ")
    return Finding("log", "risk", cause, remedy or "run logmem status")


async def _checks(job: Job, where: str) -> AsyncIterator[Finding]:
    engine, log = job.engine, job.engine.log
    if log.location != EMBEDDED:
        from logmem.admin import topic_checks
        from logmem.logs.kafka.log import KafkaLog
        from logmem.logs.kafka.settings import stopped_cleaners

        assert isinstance(log, KafkaLog)
        settings = await log.settings(deadline_in(engine.timeout))
        for finding in topic_checks.findings_in(settings):
            yield finding
        if log.header.shard is None:  # The shards of a log are on the same brokers as its root.
            asking = partial(stopped_cleaners, log.topic)
            stopped = await log.topic.persist(asking, deadline_in(engine.timeout))
            for finding in topic_checks.cleaner_findings(stopped):
                yield finding
        if settings.changes_to_keep_events():
            return  # Such a topic is not read at all.
    ends = await job.ends()
    save = f"logmem export -o saved.jsonl {where} --consistency local"
    try:
        await engine.follower.confirm(deadline_in(engine.timeout))
        yield Finding("divergence", "ok", "the log holds all that this folder has folded")
    except Diverged:
        fix = f"{save} --on-divergence salvage && logmem replay {where} --on-divergence rebuild"
        yield Finding("divergence", "risk", str(engine.follower.recovery.loss), fix)
    try:
        records, latest = await _read_through(job, ends)
    except (Corrupt, OffsetDeleted) as error:
        fix = f"{save} && logmem import saved.jsonl --path NEW_FOLDER (for each namespace)"
        yield Finding("records", "risk", str(error).partition("; ")[0], fix)
    else:
        yield Finding("records", "ok", f"all {records:,} pass their checksums")
        if latest is not None and (ahead := latest - engine.clock.now()) > _SKEW:
            message = (
                f"the newest event is {ahead.total_seconds():,.0f} s ahead of this host's clock, "
                "so hosts disagree on order and expiry"
            )
            yield Finding("clock", "warning", message, "on each host: timedatectl set-ntp true")
        else:
            yield Finding("clock", "ok", "no recent event is ahead of this host's clock")
    status = await status_of(engine)
    yield _erasure(status, where)
    if status.upgrade_needed and status.shard is None:
        yield Finding("format", "warning", status.upgrade_needed, f"logmem upgrade {where}")
    for each in status.projections:
        lag = sum(each.lag or ())
        if each.halted and not engine.follower.recovery.loss:
            yield Finding("lag", "warning", f"{each.name}: {each.halted}", f"logmem status {where}")
        elif lag > _LAG:
            message = f"{each.name} is {lag:,} offsets behind"
            yield Finding("lag", "warning", message, f"logmem daemon {where}")
        else:
            yield Finding("lag", "ok", f"{each.name} is {lag:,} offsets behind")
        if each.set_aside:
            message = f"{each.name} set aside {each.set_aside:,} records that are no events"
            yield Finding("records", "warning", message, f"logmem status {where}")


def _erasure(status: Status, where: str) -> Finding:
    if status.unerased_seconds is None:
        return Finding("erasure", "ok", "nothing that was forgotten is still stored")
    age = timedelta(seconds=round(status.unerased_seconds))
    message = f"the oldest data that is forgotten and still stored is {age} old"
    message += ", and the broker's cleaner has yet to run" * status.cleaner_pending
    if status.purge_waits not in (None, NO_PURGE_HERE):
        cause, _, remedy = str(status.purge_waits).partition("; ")
        return Finding("erasure", "warning", f"{message}, and {cause}", remedy)
    if age > _UNERASED:
        return Finding("erasure", "warning", message, f"logmem purge {where}")
    return Finding("erasure", "ok", message)


async def _read_through(job: Job, ends: Cursors) -> tuple[int, datetime | None]:
    """How many records there are, and the latest time among the partitions' last events."""
    records, times = 0, {}
    async for batch in job.batches((0,) * len(ends), ends):
        records += len(batch.records)
        for _, event in events_in(batch._replace(records=batch.records[-1:]), len(ends)):
            times[batch.partition] = event.time
    return records, max(times.values(), default=None)
