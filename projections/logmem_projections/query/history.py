"""One key's or one memory's past, found by folding only its events, again, in scratch rows."""

from collections import deque
from contextlib import suppress
from typing import Any

from logmem_projections.fold import effects, named, outcomes
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.fold.projector import events_in, mentioning
from logmem_projections.format import codec
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Edited,
    Event,
    Intent,
    NamedEvent,
    Patched,
    Purging,
    Restated,
    Scope,
    Set,
    Unset,
)
from logmem_projections.format.subjects import Subject, subject_of
from logmem_projections.query.changes import Decision
from logmem_projections.rows.types import NamedRow
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction


class Refold:
    """Give it a partition's batches in order. It finds what each attempt at `intent` came to."""

    def __init__(self, subject: Subject, partitions: int, intent: str | None) -> None:
        self.decisions: list[Decision] = []
        self._subject = subject
        self._partitions = partitions
        self._intent = intent
        self._fold = CoreFold()

    def add(self, scratch: Generation, batch: Batch) -> None:
        batch = mentioning(batch, self._subject.name, "cleared", "purging")
        scratch.write(lambda txn: self._add(txn, batch))

    def _apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        self._fold.apply(txn, event, partition, offset)
        ours = isinstance(event, Intent) and event.intent == self._intent
        if ours and (outcome := outcomes.outcome_at(txn, partition, offset)):
            self.decisions.append((outcome, MISSING))

    def _add(self, txn: Transaction, batch: Batch) -> None:
        for record, event in events_in(batch, self._partitions):
            if self._bears_on_it(event):
                with suppress(codec.Undecodable):
                    self._apply(txn, event, batch.partition, record.offset)
        self._fold.finish(txn, batch.partition, batch.end)

    def _bears_on_it(self, event: Event) -> bool:
        if isinstance(event, Cleared):
            return event.scope.covers(self._subject.scope)
        return isinstance(event, Purging) or subject_of(event) == self._subject


class KeyHistory(Refold):
    """Holds the value in memory, where each change shares what it left alone with the last."""

    def __init__(
        self, scope: Scope, key: str, partitions: int, limit: int | None, intent: str | None = None
    ) -> None:
        super().__init__(Subject(scope, "key", key), partitions, intent)
        self.changes: deque[Change] = deque(maxlen=limit)
        self._row: NamedRow | None = None
        # No less than the value's encoded size, which spares measuring it at each change.
        self._size = 0

    def _apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        if not isinstance(event, NamedEvent):
            self._fold.apply(txn, event, partition, offset)
            outcome = outcomes.outcome_at(txn, partition, offset)
            applied = outcome is not None and outcome.verdict == Verdict.APPLIED
            if isinstance(event, Cleared) and event.kind is None and applied and self._row:
                change = effects.describe(event, partition, offset)
                change.key, self._row = self._subject.name, None
                self.changes.append(effects.narrowed(change, self._subject.scope))
        elif not outcomes.is_repeat(txn, event, partition, offset):
            before = self._row
            outcome, answer = self._decide(txn, event, partition, offset)
            outcomes.record(txn, event, partition, offset, outcome, MISSING)
            if event.intent == self._intent:
                self.decisions.append((outcome, answer))
            if outcome.verdict in (Verdict.APPLIED, Verdict.EXPIRED):
                self._show(event, before, partition, offset)

    def _decide(
        self, txn: Transaction, event: NamedEvent, partition: int, offset: int
    ) -> tuple[Outcome, Any]:
        if outcomes.is_too_late(txn, event, partition, offset):
            return Outcome(Verdict.TOO_LATE), MISSING
        answer = MISSING
        if isinstance(event, Unset):
            outcome, self._row = named.after_unset(event, self._row)
        elif isinstance(event, Restated):
            outcome, self._row = named.after_restating(txn, event, self._row, partition, offset)
            self._size = len(codec.encode_json(event)) if self._row else 0
        else:
            grown = len(codec.encode_json(event))
            self._size = grown if isinstance(event, Set) else self._size + grown
            outcome, row, answer = named.after_change(event, self._row, partition, offset)
            if row and self._size > named.SURELY_FITS and named.is_too_large(row):
                return named.refusal_of_size(event, self._row), MISSING
            self._row = row or self._row
        return outcome, answer

    def _show(
        self, event: NamedEvent, before: NamedRow | None, partition: int, offset: int
    ) -> None:
        row, change = self._row, effects.describe(event, partition, offset)
        if isinstance(event, Restated):
            if row is None or (before and before.born == row.born):
                return
            # Its history was trimmed, and begins here.
            change.type, change.version, change.time = "set", row.version, row.at
        if isinstance(event, Set | Patched | Edited | Restated) and row:
            change.value = row.value
        self.changes.append(change)
