"""What is kept of a finished task: a memory of kind "experience"."""

from datetime import datetime
from hashlib import blake2b
from typing import Any

from logmem.agents.task_records import Task
from logmem.api.sessions.messages import as_text
from logmem_projections.format.conversion import Verbatim
from logmem_projections.format.results import Result
from logmem_projections.rows.types import Item

_LONGEST_INPUT = 2000
_LONGEST_OUTCOME = 800


class Experience(Result):
    """`input` is the task's, as text, and `lesson` is what the distiller made of the task."""

    id: str
    task_id: str | None
    input: str
    lesson: Any
    succeeded: bool | None
    at: datetime
    score: float | None = None


async def summarise(task: Task) -> str:
    """The default distiller: how the task ended, and how hard it was."""
    tries = f" after {task.attempts} attempts" if task.attempts > 1 else ""
    if task.status == "failed":
        return f"Failed{tries}: {_shortened(task.error, _LONGEST_OUTCOME)}"
    result = "" if task.output is None else f": {_shortened(task.output, _LONGEST_OUTCOME)}"
    return f"Succeeded{tries}{result}"


def memory_id(task: Task) -> str:
    """The same for every worker, and new for a reopened task or a later one of the same id."""
    name = f"{task.reopened or ''}{task.created_at.isoformat()} {task.id}"
    return "experience-" + blake2b(name.encode(), digest_size=8).hexdigest()


def content_of(task: Task, lesson: Any) -> dict[str, Any]:
    """It holds the input, so that a like task finds it whatever the lesson says."""
    return {"task": _shortened(task.input, _LONGEST_INPUT), "lesson": lesson}


def metadata_of(task: Task) -> dict[str, Any]:
    return task.metadata | {"task_id": Verbatim(task.id), "succeeded": task.status == "completed"}


def experience_of(item: Item) -> Experience:
    """One that was stored with `remember` is all lesson."""
    content, about = item.content, item.metadata
    if not isinstance(content, dict) or content.keys() != {"task", "lesson"}:
        content = {"task": "", "lesson": content}
    return Experience(
        item.id,
        about.get("task_id"),
        content["task"],
        content["lesson"],
        about.get("succeeded"),
        item.at,
        item.score,
    )


def _shortened(value: Any, longest: int) -> str:
    """Both ends stay, since a long answer tends to finish with its conclusion."""
    text = as_text(value).strip()
    return text if len(text) <= longest else f"{text[: longest // 2]} … {text[-longest // 2 :]}"
