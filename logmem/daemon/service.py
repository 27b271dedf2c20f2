"""The daemon's life. Its handle follows the log; the jobs here watch, index, consolidate and purge.

A job that fails is tried again. Only what waiting cannot mend ends the daemon.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from msgspec.structs import asdict

import logmem
from logmem import Corrupt, InvalidInput, LogmemError, LogMismatch, Memory, Unavailable, admin
from logmem.admin.inspection import status_of
from logmem.admin.stores import engine_of, store_of
from logmem.agents import Consolidated, Consolidator
from logmem.api.scoped import backend_of
from logmem.daemon.health import Health
from logmem.daemon.metrics import Metrics

if TYPE_CHECKING:
    from logmem.daemon.sharded import Sharded
    from logmem.shards.group import Joining

_TICK_SECONDS = 1.0
_PURGE_RETRY_SECONDS = 60.0
_PURGES_DUE_SECONDS = 10.0

_logger = logging.getLogger("logmem.daemon")


class Schedule(NamedTuple):
    purge_every: float | None = None
    model: Callable[..., Any] | None = None
    consolidate_every: float = 60
    trim_history: float | None = None
    # On a sharded log: the group to join, and a snapshot that new shards start from.
    joining: "Joining | None" = None
    snapshot: Path | None = None
    # The options of `Consolidator`.
    steering: Mapping[str, Any] = {}


class Front(Protocol):
    """What the daemon shows over HTTP."""

    def listening(self, health: Health, metrics: Metrics) -> AbstractAsyncContextManager[str]:
        """From before the store opens until it has closed. Gives the address that is bound."""

    async def attend(self, mem: Memory, sharded: "Sharded | None" = None) -> None:
        """Runs while the store is open, and is cancelled before it closes."""


async def run(path: str, options: dict[str, Any], front: Front, schedule: Schedule) -> bool:
    """Serve until SIGTERM or SIGINT. Returns False, having logged why, if it could not go on."""
    health = Health()
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    try:
        async with front.listening(health, Metrics(health)) as address:
            _log(logging.INFO, "listening", address=address)
            jobs = _Jobs(health, schedule, front)
            await until_one_ends(jobs.stopped_by(stopping), jobs.beat(), jobs.work(path, options))
    except Exception as error:
        _log(logging.ERROR, "cannot go on", **_described(error))
        return False
    _log(logging.INFO, "stopped")
    return True


class _Jobs:
    def __init__(self, health: Health, schedule: Schedule, front: Front) -> None:
        self._health = health
        self._schedule = schedule
        self._front = front
        self._failing: set[str] = set()
        self._set_aside = 0
        self._sharded: Sharded | None = None
        self._is_leaving = False

    async def stopped_by(self, stopping: asyncio.Event) -> None:
        await stopping.wait()
        if self._sharded is not None and self._sharded.group is not None:
            self._is_leaving, self._health.not_ready = True, "stopping"
            await self._sharded.group.hand_over()

    async def beat(self) -> None:
        while True:
            self._health.beat()
            await asyncio.sleep(_TICK_SECONDS)

    async def work(self, path: str, options: dict[str, Any]) -> None:
        mem = await self._open(path, options)
        declared = {(each.name, each.version) for each in options["projections"]}
        schedule = self._schedule
        try:
            sharded = self._sharded = _sharded(mem, schedule)
            refresh = sharded.refresh_indexes if sharded else partial(admin.refresh_indexes, mem)
            jobs: list[Awaitable[object]] = [
                self._front.attend(mem, sharded),
                self._repeat("status", lambda: self._observe(mem, declared), _TICK_SECONDS),
                self._repeat("index", refresh, _TICK_SECONDS),
                *(sharded.jobs() if sharded else ()),
            ]
            if (every := schedule.purge_every) is not None:
                # A shard may be due, or come to this server, at any time.
                pause = min(every, _PURGES_DUE_SECONDS) if sharded else every
                jobs.append(self._repeat("purge", partial(self._purge, mem, every), pause))
            if (model := schedule.model) is not None:
                run = (
                    partial(sharded.consolidate, mem.namespace, model, schedule.steering)
                    if sharded
                    else Consolidator(mem, model, **schedule.steering).run
                )
                job = partial(self._consolidate, run)
                jobs.append(self._repeat("consolidate", job, schedule.consolidate_every))
            await until_one_ends(*jobs)
        finally:
            self._health.not_ready = "stopping"
            await mem.close()

    async def _open(self, path: str, options: dict[str, Any]) -> Memory:
        def progress(done: int, total: int) -> None:
            self._health.not_ready = f"catching up: {done} of {total} offsets"

        while True:
            try:
                mem: Memory = await logmem.open(path, progress=progress, **options)
            except Unavailable as error:
                self._health.not_ready = "the store cannot be opened yet"
                self._failed("open", error)
                await asyncio.sleep(_TICK_SECONDS)
            else:
                self._succeeded("open")
                return mem

    async def _repeat(self, name: str, job: Callable[[], Awaitable[object]], pause: float) -> None:
        while True:
            try:
                await job()
            except Exception as error:
                is_one_shards = self._sharded is not None and name != "status"
                if isinstance(error, Corrupt | LogMismatch) and not is_one_shards:
                    raise
                self._failed(name, error)
                await asyncio.sleep(min(pause, _PURGE_RETRY_SECONDS))
            else:
                self._succeeded(name)
                await asyncio.sleep(pause)

    async def _observe(self, mem: Memory, declared: set[tuple[str, int]]) -> None:
        health, before, sharded = self._health, self._health.not_ready, self._sharded
        try:
            status = await status_of(engine_of(mem), is_routine=True)
            shards = await sharded.statuses() if sharded else []
        except Exception:
            health.not_ready = "the store cannot be read"
            raise
        # The folder may hold projections that are other processes' to fold, or nobody's.
        for each in (status, *shards):
            core, *others = each.projections
            each.projections = [core, *(p for p in others if (p.name, p.version) in declared)]
        stats = mem.stats()
        health.observe(status, stats.folded, stats.following_error)
        if sharded is not None:
            health.shards, health.broken_shards = shards, len(sharded.broken)
            health.rebalances = sharded.group.rebalances if sharded.group else 0
            health.not_ready = (
                "stopping" if self._is_leaving else health.not_ready or sharded.hindrance
            )
        if health.not_ready is None and before is not None:
            _log(logging.INFO, "ready", log=status.location)
        elif health.not_ready != before:
            cause = status.log_error or stats.following_error
            _log(logging.WARNING, "not ready", reason=health.not_ready, error=cause)
        self._report_set_aside(sum(each.projections[0].set_aside for each in (status, *shards)))

    def _report_set_aside(self, count: int) -> None:
        if count > self._set_aside:
            _log(logging.WARNING, "records set aside", count=count)
        self._set_aside = count

    async def _purge(self, mem: Memory, every: float) -> None:
        age = self._schedule.trim_history
        if self._sharded is None:
            self._purged(await admin.purge(mem, trim_history=age))
        else:
            await self._sharded.purge(every, age, self._purged)

    def _purged(self, done: admin.Purged) -> None:
        self._health.purged_events += done.removed
        self._health.last_purge = time.time()
        seconds = round(done.seconds, 3)
        _log(logging.INFO, "purged", removed=done.removed, deferred=done.deferred, seconds=seconds)

    async def _consolidate(self, run: Callable[[], Awaitable[Consolidated]]) -> None:
        counts = asdict(await run())
        error, self._health.unconsolidated = counts.pop("error"), counts["waiting"]
        del counts["decisions"]
        self._health.model_calls += counts["calls"]
        self._health.model_tokens += counts["tokens"]
        if counts["messages"]:
            _log(logging.INFO, "consolidated", **counts)
        if error is not None:
            raise Unavailable(error)

    def _failed(self, job: str, error: Exception) -> None:
        """An outage is one line in the log, however long it lasts."""
        self._health.failures[job] += 1
        level = logging.DEBUG if job in self._failing else logging.WARNING
        self._failing.add(job)
        _log(level, "job failed", job=job, **_described(error))

    def _succeeded(self, job: str) -> None:
        if job in self._failing:
            self._failing.remove(job)
            _log(logging.INFO, "job recovered", job=job)


def _sharded(mem: Memory, schedule: Schedule) -> "Sharded | None":
    store = store_of(mem)
    if store.count:
        from logmem.daemon.sharded import Sharded

        return Sharded(backend_of(mem).local, schedule.joining, schedule.snapshot)
    if schedule.joining or schedule.snapshot:
        raise InvalidInput(
            f"--group and --snapshot need a sharded log, and {store.control.log.location} has no "
            "shards; create one with --shards, or copy this one with `logmem reshard`"
        )
    return None


async def until_one_ends(*jobs: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()


def _described(error: Exception) -> dict[str, str]:
    """Only logmem's and the system's messages are known to quote no memory."""
    known = {"error": str(error)} if isinstance(error, LogmemError | OSError) else {}
    return {"exception": type(error).__name__, **known}


def _log(level: int, message: str, **fields: object) -> None:
    _logger.log(level, message, extra={"fields": fields})
