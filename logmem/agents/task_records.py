"""How a task is stored, and how its changes read as events.

A task is one named key, so each step of its life is one compare-and-set. Its creation and its end
set the whole value, and the steps of a lease, and reopening, patch it.
"""

from datetime import datetime
from typing import Any, Literal, TypeAlias

import msgspec

from logmem.api.calls import verbatim
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.effects import Change
from logmem_projections.format.results import Result
from logmem_projections.rows.types import Entry
from logmem_projections.search.text import EXPERIENCE_KIND

Status: TypeAlias = Literal["open", "claimed", "completed", "failed"]

TASK_PREFIX = "task/"


class Task(Result, kw_only=True):
    """A task as it stood when it was read. `attempts` counts its claims, and tells them apart."""

    id: str
    input: Any
    status: Status = "open"
    output: Any = None
    error: str | None = None
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)
    worker: str | None = None
    attempts: int = 0
    lease_ends: datetime | None = None
    created_at: datetime
    finished_at: datetime | None = None
    priority: int = 0
    not_before: datetime | None = None
    reopened: int = 0


class TaskEvent(Result):
    """A step in a task's life. docs/tasks.md lists the types. Only a claim names its `worker`."""

    type: str
    task_id: str
    time: datetime
    user: str | None
    agent: str | None
    conversation: str | None
    position: str | None
    worker: str | None = None


_EVENT_OF = {"open": "task_created", "completed": "task_completed", "failed": "task_failed"}


def stored_form(task: Task) -> dict[str, Any]:
    """`finished` is there for `find_named`, which matches by equality alone."""
    value: dict[str, Any] = msgspec.structs.asdict(task)
    for field in ("lease_ends", "created_at", "finished_at", "not_before"):
        value[field] = value[field] and value[field].isoformat()
    # What the user gave was redacted when it was given.
    record: dict[str, Any] = verbatim(value)
    return record | {"finished": task.finished_at is not None}


def task_of(entry: Entry, now: datetime) -> Task:
    """A claim whose lease has run out reads as open, though nobody has written that."""
    try:
        task = msgspec.convert(entry.value, Task)
    except msgspec.ValidationError as error:
        raise InvalidInput(
            f"the named key {entry.key!r:.80} is not a task ({error}); "
            f"keys under {TASK_PREFIX} are for Tasks, so rename it"
        ) from None
    if task.status == "claimed" and task.lease_ends is not None and task.lease_ends <= now:
        task.status = "open"
    return task


def event_of(change: Change, *, claims: bool) -> TaskEvent | None:
    value, patch, worker = change.data.get("value"), change.data.get("patch"), None
    is_task = change.key is not None and change.key.startswith(TASK_PREFIX)
    if is_task and isinstance(value, dict):
        name, task_id = _EVENT_OF.get(str(value.get("status"))), value.get("id")
    elif is_task and isinstance(patch, dict):
        name, task_id = _step_of(patch, claims), str(change.key).removeprefix(TASK_PREFIX)
        worker = patch.get("worker")
    elif change.kind == EXPERIENCE_KIND:
        name, task_id = "memory_distilled", change.data.get("metadata", {}).get("task_id")
    else:
        return None
    if name is None or not isinstance(task_id, str):
        return None
    scope = change.user, change.agent, change.conversation
    return TaskEvent(name, task_id, change.time, *scope, change.position, worker)


def _step_of(patch: dict[str, Any], claims: bool) -> str | None:
    if "reopened" in patch:
        return "task_reopened"
    if not claims or "lease_ends" not in patch:
        return None
    if patch.get("status") == "open":
        return "task_released"
    return "task_claimed" if "attempts" in patch else "task_renewed"
