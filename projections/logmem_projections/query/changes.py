"""What became of events in the log: for their writers, for watchers and for time travel."""

from typing import Any, TypeAlias

from logmem_projections.fold import effects, named, outcomes, projector
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    Edited,
    Intent,
    Patched,
    Scope,
    ScopedEvent,
)
from logmem_projections.query.base import Now, Query
from logmem_projections.storage.generation import Transactional
from logmem_projections.storage.scans import Budget, Transaction

# An intent's outcome, and its answer: a patched value, a new number, or MISSING.
Decision: TypeAlias = tuple[Outcome, Any]


def decision_of(
    rows: Transactional, intent: Intent, partition: int, offset: int
) -> Decision | None:
    """None if later intents have pushed it out of the bounded records."""
    with rows.read() as txn:
        first = outcomes.first_offset(txn, partition, intent.intent)
        first = offset if first is None else first
        if outcome := outcomes.outcome_at(txn, partition, first):
            if outcome.verdict != Verdict.APPLIED or not isinstance(intent, Patched | Edited):
                return outcome, MISSING
            if (answer := outcomes.answer_at(txn, partition, first)) is not MISSING:
                return outcome, answer
    return None


class DecidedAt(Query[int | None]):
    partition: int
    intent: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> int | None:
        return outcomes.first_offset(txn, self.partition, self.intent)


class AsChange(Query[Change | None]):
    """An event as a watcher of `scope` sees it now. None if it had no effect."""

    scope: Scope
    event: ScopedEvent
    partition: int
    offset: int

    def run(self, txn: Transaction, now: Now, budget: Budget) -> Change | None:
        scope, event, partition, offset = self.scope, self.event, self.partition, self.offset
        if effects.had_no_effect(txn, event, partition, offset, _cursor(txn, partition)):
            return None
        redacted = effects.is_forgotten(txn, event, partition, offset, now())
        change = effects.describe(event, partition, offset, redacted=redacted)
        return change if scope.covers(event.scope) else effects.narrowed(change, scope)


class BornAt(Query[int | None]):
    """The offset at which a named key's present life began."""

    scope: Scope
    key: str

    def run(self, txn: Transaction, now: Now, budget: Budget) -> int | None:
        row = named.alive(named.row_for(txn, self.scope, self.key)[1], now())
        return row.born if row else None


def _cursor(txn: Transaction, partition: int) -> int:
    cursors = projector.stored_cursors(txn)
    return cursors[partition] if cursors else 0
