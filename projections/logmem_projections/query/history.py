"""One key's or one memory's past, found by folding only its events, again, in scratch rows."""

from collections import deque
from contextlib import suppress

from logmem_projections.fold import effects, named, outcomes
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.effects import Change
from logmem_projections.fold.projector import events_in
from logmem_projections.format import codec
from logmem_projections.format.events import (
    Batch,
    Cleared,
    Event,
    Intent,
    NamedEvent,
    Purging,
    Scope,
)
from logmem_projections.format.subjects import Subject, subject_of
from logmem_projections.query.changes import Decision
from logmem_projections.storage.generation import Generation
from logmem_projections.storage.scans import Transaction


class Refold:
    """Give it a partition's batches in order. Subclasses observe each event that bears on it."""

    def __init__(self, subject: Subject, partitions: int) -> None:
        self._subject = subject
        self._partitions = partitions
        self._fold = CoreFold()

    def add(self, scratch: Generation, batch: Batch) -> None:
        scratch.write(lambda txn: self._add(txn, batch))

    def _observe(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        raise NotImplementedError

    def _add(self, txn: Transaction, batch: Batch) -> None:
        for record, event in events_in(batch, self._partitions):
            if self._bears_on_it(event):
                with suppress(codec.Undecodable):
                    self._fold.apply(txn, event, batch.partition, record.offset)
                    self._observe(txn, event, batch.partition, record.offset)
        self._fold.finish(txn, batch.partition, batch.end)

    def _bears_on_it(self, event: Event) -> bool:
        if isinstance(event, Cleared):
            return event.scope.covers(self._subject.scope)
        return isinstance(event, Purging) or subject_of(event) == self._subject


class KeyHistory(Refold):
    def __init__(self, scope: Scope, key: str, partitions: int, limit: int | None) -> None:
        super().__init__(Subject(scope, "key", key), partitions)
        self.changes: deque[Change] = deque(maxlen=limit)
        self._exists = False

    def _observe(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        scope, _, key = self._subject
        row = named.row_for(txn, scope, key)[1]
        existed, self._exists = self._exists, row is not None
        if isinstance(event, Cleared) and existed and row is None:
            change = effects.narrowed(effects.describe(event, partition, offset), scope)
            change.key = key
            self.changes.append(change)
        elif isinstance(event, NamedEvent) and not effects.had_no_effect(
            txn, event, partition, offset, offset + 1
        ):
            change = effects.describe(event, partition, offset)
            change.value = row and row.value
            self.changes.append(change)


class Decisions(Refold):
    """What each attempt at one intent came to."""

    def __init__(self, intent: Intent, subject: Subject | None, partitions: int) -> None:
        super().__init__(subject or Subject(intent.scope, "memory", ""), partitions)
        self.found: list[Decision] = []
        self._intent = intent.intent

    def _observe(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        ours = isinstance(event, Intent) and event.intent == self._intent
        if ours and (outcome := outcomes.outcome_at(txn, partition, offset)):
            self.found.append((outcome, outcomes.answer_at(txn, partition, offset)))
