"""What is kept of a finished task: a memory of kind "experience"."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from hashlib import blake2b
from typing import Any

from logmem.agents.task_records import Task
from logmem.api import calls
from logmem.api.memory import Memory
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.messages import as_text
from logmem.runtime.callbacks import call_hook
from logmem_projections.errors import InvalidInput, NotFound
from logmem_projections.format.conversion import Verbatim
from logmem_projections.format.results import Result
from logmem_projections.format.values import as_json
from logmem_projections.query.progress import Bookmark, ClearedSince
from logmem_projections.rows.types import Item
from logmem_projections.search.text import EXPERIENCE_KIND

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


class Experiences:
    def __init__(self, mem: Memory, distiller: Callable[[Task], Any], most: int | None) -> None:
        self._mem = mem
        self._distiller = calls.checked_function(distiller, "distiller")
        self._max_experiences = calls.checked_cap(most, "max_experiences")

    async def distil(self, read: Callable[[], Awaitable[Task]]) -> Experience | None:
        backend, scope = backend_of(self._mem), scope_of_handle(self._mem)
        began = await backend.read(Bookmark(scope), "fresh")
        finished = await read()
        if finished.finished_at is None:
            raise InvalidInput(
                f"the task {finished.id!r:.80} is not finished; call complete or fail first"
            )
        name = _memory_id(finished)

        async def stored() -> Experience | None:
            item = await self._mem.get(name, consistency="fresh")
            return None if item is None else experience_of(item)

        async def kept() -> Experience | None:
            # No write can depend on another key, so one that followed `forget_all` is undone.
            if await backend.read(ClearedSince(scope, began), "fresh"):
                await self._mem.forget(name)
                return None
            return await stored()

        async def distilled(_: str) -> Experience | None:
            experience = await calls.finishing(kept)
            with calls.tidying("remove old experiences"):
                await self._keep_to_cap()
            return experience

        if earlier := await stored():
            return earlier
        lesson = await call_hook(self._distiller, finished)
        if lesson is None:
            return None
        lesson = as_json(lesson, "the distiller's result")
        # A distiller is slow, and its task's owner may have been forgotten meanwhile.
        if (await read()).created_at != finished.created_at:
            raise NotFound(
                f"the task {finished.id!r:.80} was removed meanwhile, and another has its id; "
                "distil that one once it has finished"
            )
        write = self._mem.remember(
            _content_of(finished, lesson),
            id=name,
            kind=EXPERIENCE_KIND,
            metadata=_metadata_of(finished),
        )
        return await calls.then(write, distilled)

    async def _keep_to_cap(self) -> None:
        if self._max_experiences is None:
            return
        mem = self._mem
        own = [
            item
            for item in await mem.recall(kind=EXPERIENCE_KIND, limit=None)
            if (item.user, item.agent, item.conversation) == (mem.user, mem.agent, mem.conversation)
        ]
        await calls.for_each(partial(mem.forget, keep_derived=True), own[self._max_experiences :])


async def summarise(task: Task) -> str:
    """The default distiller: how the task ended, and how hard it was."""
    tries = f" after {task.attempts} attempts" if task.attempts > 1 else ""
    if task.status == "failed":
        return f"Failed{tries}: {_shortened(task.error, _LONGEST_OUTCOME)}"
    result = "" if task.output is None else f": {_shortened(task.output, _LONGEST_OUTCOME)}"
    return f"Succeeded{tries}{result}"


def _memory_id(task: Task) -> str:
    """The same for every worker, and new for a reopened task or a later one of the same id."""
    name = f"{task.reopened or ''}{task.created_at.isoformat()} {task.id}"
    return "experience-" + blake2b(name.encode(), digest_size=8).hexdigest()


def _content_of(task: Task, lesson: Any) -> dict[str, Any]:
    """It holds the input, so that a like task finds it whatever the lesson says."""
    return {"task": _shortened(task.input, _LONGEST_INPUT), "lesson": lesson}


def _metadata_of(task: Task) -> dict[str, Any]:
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
