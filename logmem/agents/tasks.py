"""Tasks: a record of work, a queue for workers, and the experiences that they leave."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from datetime import datetime, timedelta
from typing import Any, cast, get_args

from msgspec.structs import replace

from logmem.agents import experiences, one_user
from logmem.agents.experiences import Experience, Experiences, experience_of
from logmem.agents.key_prefix import KeyPrefix
from logmem.agents.task_queue import queue_of
from logmem.agents.task_records import (
    TASK_PREFIX,
    Status,
    Task,
    TaskEvent,
    event_of,
    stored_form,
    task_of,
)
from logmem.api import arguments, calls
from logmem.api.arguments import Duration
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.runtime.timing import deadline_in, one_deadline, seconds_until
from logmem_projections.errors import Conflict, InvalidInput, NotFound, Unavailable
from logmem_projections.fold.effects import Change
from logmem_projections.format.codec import encode_json
from logmem_projections.format.values import (
    MAX_EVENT_BYTES,
    as_json,
    check_name,
)
from logmem_projections.query.filters import matches
from logmem_projections.rows.types import Entry
from logmem_projections.search.text import EXPERIENCE_KIND, text_of

_CANDIDATES = 32
# A worker's name may take 6 KiB as JSON, and the times and the event's own fields the rest.
_ROOM_FOR_A_LEASE = 8192
# A waiting claim looks at the clock at least this often, in case it was set.
_LONGEST_SLEEP = 1.0


class Tasks:
    """The tasks of one exact scope. `distiller` turns a finished `Task` into text or JSON."""

    def __init__(
        self,
        mem: Memory,
        *,
        distiller: Callable[[Task], Any] = experiences.summarise,
        max_tasks: int | None = None,
        max_experiences: int | None = None,
    ) -> None:
        self._keys = KeyPrefix(mem, TASK_PREFIX)
        self._mem = mem
        self._experiences = Experiences(mem, distiller, max_experiences)
        self._max_tasks = calls.checked_cap(max_tasks, "max_tasks")

    @one_deadline
    async def create(
        self,
        input: Any,
        *,
        id: str | None = None,
        metadata: dict[str, Any] | None = None,
        priority: int = 0,
        delay: Duration | None = None,
    ) -> Task:
        """Repeating an `id` with the same input returns that task, so a retry never duplicates."""
        if type(priority) is not int or abs(priority) >= 2**63:
            raise InvalidInput(f"priority must be a whole number, not {priority!r:.60}")
        input = calls.as_stored(self._mem, input, "input")
        metadata = arguments.metadata_of(
            {} if metadata is None else metadata, backend_of(self._mem).redact
        )
        name = calls.new_id(self._mem) if id is None else id
        key = self._keys.key(name, "id")
        task = Task(id=name, input=input, metadata=metadata, created_at=calls.now(self._mem))
        task.priority, task.not_before = priority, self._after(delay) if delay else None
        self._check_room_for_lease(key, task)
        surplus = await self._to_make_room(key)

        async def created(_: Entry) -> Task:
            with calls.tidying("remove old tasks"):
                await calls.for_each(self._evict, surplus)
            return task

        try:
            write = self._mem.set_named(key, stored_form(task), if_version=0)
            return await calls.then(write, created)
        except Conflict:
            entry = await self._mem.fetch_entry(key, consistency="fresh")
            if entry is not None and (earlier := self._task(entry)).input == input:
                return earlier
            raise Conflict(f"another task has the id {name!r:.80}; choose a new one") from None

    async def get(self, id: str) -> Task | None:
        entry = await self._mem.fetch_entry(self._keys.key(id, "id"))
        return None if entry is None else self._task(entry)

    async def find(
        self,
        *,
        status: Status | None = None,
        where: dict[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[Task]:
        """By id, which is oldest first for generated ones. `where` filters their metadata."""
        where = {} if where is None else arguments.where_of(where)
        arguments.check_count(limit, "limit")
        if status not in (None, *get_args(Status)):
            raise InvalidInput(f"status must be one of {get_args(Status)}, not {status!r:.60}")
        found: list[Task] = []
        async for page in self._keys.pages():
            found += [
                t
                for t in map(self._task, page)
                if status in (None, t.status) and matches(t.metadata, where)
            ]
            if limit is not None and len(found) >= limit:
                break
        return found[:limit]

    async def delete(self, task: Task | str) -> bool:
        """Return whether it was there. Its experience stays."""
        return await self._mem.forget_named(self._key(task))

    async def claim(
        self, worker: str | None = None, *, lease: Duration = 60, wait: Duration | None = None
    ) -> Task | None:
        """Take an open task for `lease` seconds. None if there is none within `wait` seconds."""
        worker = None if worker is None else check_name(worker, "worker")
        span = arguments.duration(lease, "lease")
        deadline = deadline_in(_pause(wait, "wait").total_seconds())
        if not wait:
            return await self._claim_first(worker, span)
        while True:
            # Begun before the look, so that a task made just after it is not slept through.
            async with aclosing(cast(AsyncGenerator[Change, None], self._mem.watch())) as changes:
                task = await self._claim_first(worker, span)
                if task or seconds_until(deadline) <= 0:
                    return task
                sleep = min(seconds_until(deadline), _LONGEST_SLEEP)
                if opening := queue_of(self._mem).next_opening():
                    sleep = min(sleep, (opening - calls.now(self._mem)).total_seconds())
                with suppress(TimeoutError):
                    async with asyncio.timeout(sleep):
                        while not str((await anext(changes)).key).startswith(TASK_PREFIX):
                            pass

    @one_deadline
    async def renew(self, task: Task, *, lease: Duration = 60) -> Task:
        """Keep a claim for `lease` seconds from now."""
        span = arguments.duration(lease, "lease")

        async def extend(entry: Entry) -> Task:
            if entry.value["status"] != "claimed":
                raise InvalidInput("that task has no lease to renew; claim it first")
            return await self._patch(entry, self._lease(span))

        return await self._as_holder(task, extend)

    @one_deadline
    async def release(self, task: Task, *, delay: Duration | None = None) -> Task:
        """Give a claim up. The task goes behind those that wait, and stays shut for `delay`."""
        patch = self._opening(delay)
        return await self._as_holder(task, lambda entry: self._patch(entry, patch))

    @one_deadline
    async def reopen(self, task: Task | str, *, delay: Duration | None = None) -> Task:
        """Open a finished task again without its result, or a claimed one whose worker died."""
        patch = self._opening(delay) | dict.fromkeys(("output", "error", "finished_at"))
        entry = await self._entry(task)
        if (current := self._task(entry)).status == "open":
            return current
        return await self._patch(
            entry, patch | {"finished": False, "reopened": current.reopened + 1}
        )

    @one_deadline
    async def complete(self, task: Task | str, output: Any = None) -> Task:
        """Record the output. Raises `Conflict` if it has finished, or was claimed since."""
        output = calls.as_stored(self._mem, output, "output")
        return await self._finish(task, status="completed", output=output)

    @one_deadline
    async def fail(self, task: Task | str, error: str | BaseException) -> Task:
        """As `complete`, for a task that will not be tried again."""
        reason = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else error
        if not isinstance(reason, str):
            raise InvalidInput(f"error must be text or an exception, not {type(error).__name__}")
        reason = calls.as_stored(self._mem, reason, "error")
        return await self._finish(task, status="failed", error=reason)

    async def distil(self, task: Task | str) -> Experience | None:
        """Store a finished task's experience, once. None if the distiller returns None."""

        async def read() -> Task:
            return self._task(await self._entry(task))

        return await self._experiences.distil(read)

    @one_deadline
    async def similar(
        self, input: Any, *, limit: int = 5, min_score: float | None = None, all_users: bool = False
    ) -> list[Experience]:
        """Experiences of tasks like this input, best first, from this scope and below.

        In a scope with several users, a match that is one user's own needs `all_users`.
        """
        input = input.input if isinstance(input, Task) else input
        query = text_of(as_json(input, "input"))
        items = await self._mem.recall(
            query, kind=EXPERIENCE_KIND, limit=limit, min_score=min_score
        )
        if not one_user.checked_flag(all_users) and any(item.user for item in items):
            await one_user.check_one_user(
                self._mem, "use Tasks(mem.scope(user=...)), or pass all_users=True"
            )
        return [experience_of(item) for item in items]

    def watch(
        self, after: str | None = None, *, follow: bool = True, claims: bool = False
    ) -> AsyncIterator[TaskEvent]:
        """Lifecycle events in this scope and below, with the options of `Memory.watch`."""
        changes = self._mem.watch(after, follow=follow)
        return (event async for change in changes if (event := event_of(change, claims=claims)))

    def _key(self, task: Task | str) -> str:
        return self._keys.key(task.id if isinstance(task, Task) else task, "the task's id")

    def _task(self, entry: Entry) -> Task:
        return task_of(entry, calls.now(self._mem))

    def _lease(self, span: Duration) -> dict[str, Any]:
        ends = arguments.expiry(calls.now(self._mem), span)
        return {"status": "claimed", "lease_ends": ends and ends.isoformat()}

    def _after(self, delay: Duration | None) -> datetime:
        now = calls.now(self._mem)
        return arguments.expiry(now, _pause(delay, "delay") or None) or now

    def _opening(self, delay: Duration | None) -> dict[str, Any]:
        not_before = self._after(delay).isoformat()
        return {"status": "open", "worker": None, "lease_ends": None, "not_before": not_before}

    def _check_room_for_lease(self, key: str, task: Task) -> None:
        size = len(encode_json([scope_of_handle(self._mem), key, stored_form(task)]))
        limit = backend_of(self._mem).event_limit(MAX_EVENT_BYTES)
        if (excess := size + min(_ROOM_FOR_A_LEASE, limit // 8) - limit) > 0:
            raise InvalidInput(
                f"the task is {excess:,} bytes too large to leave room for its lease under the "
                f"limit of {limit:,}; store the input elsewhere, and pass a reference to it"
            )

    async def _entry(self, task: Task | str) -> Entry:
        entry = await self._mem.fetch_entry(self._key(task), consistency="fresh")
        if entry is None:
            name = task.id if isinstance(task, Task) else task
            raise NotFound(f"this scope has no task {name!r:.80}; check the id and the scope")
        return entry

    @one_deadline
    async def _claim_first(self, worker: str | None, span: Duration) -> Task | None:
        queue = queue_of(self._mem)
        while True:
            await queue.refresh(self._mem)
            if not (candidates := queue.first(_CANDIDATES, calls.now(self._mem))):
                return None
            # The first in line. After a lost race any other, or the losers would all meet again.
            others = random.sample(candidates[1:], len(candidates) // 2)
            for key, version in (candidates[0], *others):
                entry = await self._mem.fetch_entry(key, consistency="local")
                if entry is not None and entry.version == version:
                    claim = {"worker": worker, "attempts": entry.value["attempts"] + 1}
                    try:
                        return await self._patch(entry, claim | self._lease(span))
                    except Conflict:
                        pass
                    except InvalidInput as error:
                        if "8 MiB" not in str(error):
                            raise
                        calls.logger.warning("a task has no room for a lease, and is passed over")
                queue.drop(key, version)

    async def _patch(self, entry: Entry, patch: dict[str, Any]) -> Task:
        write = self._mem.update_named(entry.key, calls.verbatim(patch), if_version=entry.version)
        return await calls.then(write, self._written)

    async def _written(self, entry: Entry) -> Task:
        return self._task(entry)

    async def _finish(self, task: Task | str, **outcome: Any) -> Task:
        async def end(entry: Entry) -> Task:
            now = calls.now(self._mem)
            ended = replace(self._task(entry), lease_ends=None, finished_at=now, **outcome)
            write = self._mem.set_named(entry.key, stored_form(ended), if_version=entry.version)
            return await calls.then(write, self._written)

        return await self._as_holder(task, end)

    async def _as_holder(self, task: Task | str, step: Callable[[Entry], Awaitable[Task]]) -> Task:
        """Take the step, unless the task has finished or changed hands since `task` was read."""
        while True:
            entry = await self._entry(task)
            _check_holder(task, self._task(entry))
            try:
                return await step(entry)
            except Conflict:
                continue  # Perhaps only the holder's own renewal. The check tells.

    async def _to_make_room(self, key: str) -> list[Entry]:
        """The finished tasks that must go for `key` to fit under the cap."""
        if self._max_tasks is None:
            return []
        entries = await self._mem.list_named(TASK_PREFIX)
        excess = len(entries) + 1 - self._max_tasks
        if excess <= 0 or any(entry.key == key for entry in entries):
            return []
        finished = [entry for entry in entries if self._task(entry).finished_at is not None]
        if len(finished) < excess:
            raise Unavailable(
                f"{len(entries) - len(finished):,} tasks are unfinished, and max_tasks is "
                f"{self._max_tasks:,}; finish or delete some, or raise the cap"
            )
        return sorted(finished, key=lambda entry: entry.at)[:excess]

    async def _evict(self, entry: Entry) -> None:
        with suppress(Conflict):
            await self._mem.forget_named(entry.key, if_version=entry.version)


def _pause(value: Duration | None, what: str) -> timedelta:
    return timedelta(0) if value in (None, 0, timedelta(0)) else arguments.duration(value, what)


def _check_holder(given: Task | str, current: Task) -> None:
    name = f"the task {current.id!r:.80}"
    if current.finished_at is not None:
        raise Conflict(f"{name} has already {current.status}; get it to see the result")
    if not isinstance(given, Task):
        if current.attempts:
            raise Conflict(f"{name} has been claimed; pass the Task that claim returned")
    elif (given.created_at, given.attempts) != (current.created_at, current.attempts):
        raise Conflict(
            f"{name} has been claimed by another since; drop this work, and next time renew the "
            "lease before it runs out"
        )
