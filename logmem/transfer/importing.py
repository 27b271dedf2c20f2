"""A checked file into a store."""

import threading
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, cast

from msgspec.structs import replace

from logmem import Item, Memory
from logmem.admin.dump import load
from logmem.agents.task_records import TASK_PREFIX
from logmem.api import calls
from logmem.api.scoped import backend_of, scope_of_handle
from logmem.api.sessions.messages import MESSAGE_KIND
from logmem.engine.backend import Write
from logmem.engine.options import Progress
from logmem.runtime.tasks import on_own_thread
from logmem.transfer.notes import NOTE_KIND, Folder
from logmem.transfer.reading import CheckedFile, File, Reading, ReadOptions, all_skipped, check_file
from logmem_projections.errors import InvalidInput, QuotaExceeded
from logmem_projections.format.codec import MAX_RECORD_BYTES
from logmem_projections.format.events import Remembered, Scope, Set
from logmem_projections.query.export import Content
from logmem_projections.query.filters import EVERYTHING
from logmem_projections.query.lookups import GetExact
from logmem_projections.query.recall import Count
from logmem_projections.query.store_wide import limit_for
from logmem_projections.rows.types import scope_of


async def import_file(
    memory: Memory, file: File, *, progress: Progress | None = None, **options: Any
) -> Reading:
    """Store the rows of a file or a folder of notes, or none if any is bad. Safe to run again.

    `options` are the fields of `ReadOptions`.
    """
    if unknown := options.keys() - ReadOptions.__annotations__.keys():
        raise InvalidInput(f"import_file has no option {min(unknown)!r}; check its spelling")
    cancelled = threading.Event()

    def go_on(done: int, total: int) -> None:
        if cancelled.is_set():
            raise InterruptedError

    with ExitStack() as stack:
        checking = check_file(file, scope_of_handle(memory), ReadOptions(**options), go_on)
        checked = await on_own_thread(lambda: stack.enter_context(checking), cancelled.set)
        await write_checked(memory, checked, progress)
        return checked.reading


async def write_checked(memory: Memory, checked: CheckedFile, progress: Progress | None) -> None:
    checked.check_fits(backend_of(memory).event_limit(MAX_RECORD_BYTES))
    await backend_of(memory).write(Write([], format=checked.log_format))
    reading, done = checked.reading, 0
    await count_overdue(memory, checked)
    stale = await _stored_notes(memory, checked.folder) if checked.folder else {}
    if reading.skipped and not (reading.events or stale):
        raise InvalidInput(f"nothing was imported, since {all_skipped(reading)}")
    stored = partial(
        backend_of(memory).read, Count(scope_of_handle(memory), EVERYTHING, True), None
    )
    before, batches = await stored(), checked.batches()
    while batch := await on_own_thread(lambda: next(batches, None)):
        if progress:
            progress(done, reading.events)
        done += len(batch)
        if checked.folder:
            new = [each for each in cast(list[Remembered], batch) if not stale.pop(each.id, None)]
            batch = [await _under_unused_id(memory, each) for each in new]
        elif checked.is_chat_export:
            batch = await _unseen(memory, batch)
        try:
            await load(memory, [_sparing_own_text(event) for event in batch])
        except QuotaExceeded as error:
            raise QuotaExceeded(
                f"the import stopped, and earlier rows may be in: {error}"
            ) from None
        # Writing faster than the fold would leave a backlog, which every fresh read waits for.
        await memory.recall(limit=1, consistency="local")
    # Other writers move the count too, so it is kept within what the file can account for.
    reading.added = min(max(await stored() - before, 0), reading.memories)
    # Last, so that an interruption leaves both texts and never neither.
    reading.removed = await calls.for_each(memory.forget, [*stale.values()])


async def count_overdue(memory: Memory, checked: CheckedFile) -> None:
    """Note in the reading how many of the file's memories are past the policy's limits already."""
    policy, now = await memory.retention(), calls.now(memory)

    def counted() -> int:
        old, others, active = 0, Counter[object](), set()
        for event in checked:
            if isinstance(event, Remembered):
                age, kind = now - (event.at or now), limit_for(policy, event.kind)
                is_old = kind is not None and age >= policy.kinds[kind]
                old += is_old
                is_message = (event.kind or "").partition(":")[0] == MESSAGE_KIND
                if policy.idle_sessions and is_message and event.scope.conversation:
                    others[session := (event.scope.user, event.scope.conversation)] += not is_old
                    if age < policy.idle_sessions:
                        active.add(session)
        return old + sum(number for session, number in others.items() if session not in active)

    if policy.kinds or policy.idle_sessions:
        checked.reading.overdue = await on_own_thread(counted)


def _sparing_own_text(event: Content) -> Content:
    """A redactor must not mangle the ids and times that the layers keep."""
    if isinstance(event, Set) and event.key.startswith("consolidation/"):
        event.value = calls.verbatim(event.value)
    elif (
        isinstance(event, Set)
        and event.key.startswith(TASK_PREFIX)
        and isinstance(event.value, dict)
    ):
        own = event.value.keys() & {"id", "created_at", "finished_at", "lease_ends", "not_before"}
        event.value |= {field: calls.verbatim(event.value[field]) for field in own}
    return event


async def _unseen(memory: Memory, batch: list[Content]) -> list[Content]:
    """Each export holds the whole history again, which would otherwise fill the log."""
    ids: dict[Scope, list[str]] = defaultdict(list)
    for event in batch:
        if isinstance(event, Remembered):
            ids[event.scope].append(event.id)
    read = backend_of(memory).read
    # The count before the first batch was a fresh read, and a repeat that is missed does no harm.
    seen = {scope: set(await read(GetExact(scope, names), "local")) for scope, names in ids.items()}
    return [e for e in batch if not (isinstance(e, Remembered) and e.id in seen[e.scope])]


async def _stored_notes(memory: Memory, folder: Folder) -> dict[str, Item]:
    """This exact scope's notes from the folder, by the id that their section gives."""
    found: dict[str, Item] = {}
    how: dict[str, Any] = {"kind": NOTE_KIND, "where": {"folder": folder.path}, "limit": calls.PAGE}
    last = None
    while page := await memory.recall(**how, before=last, consistency="fresh"):
        last = page[-1]
        for item in page:
            is_ours = item.id.startswith("note-") and scope_of(item) == scope_of_handle(memory)
            if is_ours and folder.governs(item.metadata.get("path")):
                found[item.id.partition(".")[0]] = replace(item, content=None)
    return found


async def _under_unused_id(memory: Memory, note: Remembered) -> Remembered:
    """An edit that is undone brings back a section whose id was forgotten, and so is barred."""
    names = (f"{note.id}.{number}" if number else note.id for number in count())
    while True:
        name = next(names)
        held = await backend_of(memory).read(GetExact(note.scope, [name]), "local")
        if held.get(name, True) is not None:
            return replace(note, id=name)
