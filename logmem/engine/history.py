"""One key's or one memory's past, found by folding only its events, again, in scratch rows."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from logmem.logs.base import scan
from logmem_projections.errors import Unavailable
from logmem_projections.fold import effects, named, outcomes
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.fold.projector import events_in
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Event,
    Forgotten,
    Improved,
    Intent,
    Keyed,
    Purging,
    Remembered,
    Scope,
    Scoped,
)
from logmem_projections.format.routing import key_partition
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Budget, Transaction

if TYPE_CHECKING:
    from logmem.engine.engine import Engine
    from logmem.engine.options import Consistency

# Called after each event is folded, with its offset.
_Observer = Callable[[Transaction, Event, int], None]


async def of_key(
    engine: "Engine", scope: Scope, key: str, limit: int | None, consistency: "Consistency | None"
) -> list[Change]:
    partition = key_partition(scope, key, engine.partitions)
    changes: deque[Change] = deque(maxlen=limit)
    exists = False

    def observe(txn: Transaction, event: Event, offset: int) -> None:
        nonlocal exists
        row = named.row_for(txn, scope, key)[1]
        existed, exists = exists, row is not None
        if isinstance(event, Cleared) and existed and not exists:
            change = effects.describe(event, partition, offset)
            change.user, change.agent, change.conversation = (
                scope.user,
                scope.agent,
                scope.conversation,
            )
            change.key = key
            changes.append(change)
        elif isinstance(event, Keyed) and not effects.had_no_effect(
            txn, event, partition, offset, offset + 1
        ):
            change = effects.describe(event, partition, offset)
            change.value = row and row.value
            changes.append(change)

    cursors = await engine.read(lambda txn, _: engine.core.cursors(txn), consistency)
    await _refold(engine, partition, cursors[partition], partial(_names, scope, key), observe)

    def born(txn: Transaction, budget: Budget) -> int:
        row = named.alive(named.row_for(txn, scope, key)[1], engine.now())
        return row.born if row else cursors[partition]

    # Asked last, so that a key forgotten during the scan is not shown either.
    first_shown = await engine.read(born, "local")
    for change in changes:
        if change.version is not None and change.offset < first_shown:
            change.data, change.value, change.redacted = {}, None, True
    return list(changes)


async def decide_again(
    engine: "Engine", intent: Intent, partition: int, offset: int
) -> tuple[Outcome, Any]:
    """The outcome and answer of an intent that stands at or before `offset`."""
    found: list[tuple[Outcome, Any]] = []

    def observe(txn: Transaction, event: Event, at: int) -> None:
        ours = isinstance(event, Intent) and event.intent == intent.intent
        if ours and (outcome := outcomes.outcome_at(txn, partition, at)):
            found.append((outcome, outcomes.answer_at(txn, partition, at)))

    if isinstance(intent, Keyed):
        matters = partial(_names, intent.scope, intent.key)
    else:
        matters = partial(_is_about, intent.scope, getattr(intent, "id", None))
    await _refold(engine, partition, offset + 1, matters, observe)
    if not found:
        raise Unavailable("it has been forgotten and purged since, so its outcome is lost")
    return min(found, key=lambda decision: decision[0].verdict == Verdict.TOO_LATE)


def _names(scope: Scope, key: str, event: Scoped) -> bool:
    return (isinstance(event, Keyed) and event.key == key and event.scope == scope) or (
        isinstance(event, Cleared) and event.scope.covers(scope)
    )


def _is_about(scope: Scope, memory_id: str | None, event: Scoped) -> bool:
    if isinstance(event, Remembered | Improved | Forgotten):
        return event.id == memory_id and event.scope == scope
    return isinstance(event, Cleared) and event.scope.covers(scope)


async def _refold(
    engine: "Engine",
    partition: int,
    end: int,
    matters: Callable[[Scoped], bool],
    observe: _Observer,
) -> None:
    fold = CoreFold()

    def fold_batch(batch: Batch, txn: Transaction) -> None:
        for record, event in events_in(batch, engine.partitions):
            if isinstance(event, Purging) or (isinstance(event, Scoped) and matters(event)):
                with suppress(codec.Undecodable):
                    fold.apply(txn, event, partition, record.offset)
                    observe(txn, event, record.offset)
        fold.finish(txn, partition, batch.end)

    rows = await engine.worker.run(partial(Generation.scratch, engine.folder.projection))
    try:
        ends = (end,) * engine.partitions
        async for batch in scan(engine.log, {partition: 0}, ends, engine.timeout):
            await engine.worker.run(partial(rows.write, partial(fold_batch, batch)))
    finally:
        engine.worker.run(rows.close)
