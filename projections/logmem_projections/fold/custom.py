"""Users' own projections.

Each has a store of its own, in which the core fold runs too, without the memories' content. That
is how it knows, whatever its lag, which events were retries or lost a compare-and-set.

    ROWS  namespace | key  -> the user's value
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import lmdb
from msgspec.structs import replace

from logmem_projections.errors import InvalidInput, LogmemError
from logmem_projections.fold import effects, memories, named, projector
from logmem_projections.fold.dispatch import CoreFold
from logmem_projections.fold.effects import Change
from logmem_projections.format.events import (
    RESERVED,
    Batch,
    Event,
    Improved,
    KeyWrite,
    Position,
    Remembered,
    Restated,
    Revised,
    ScopedEvent,
    Set,
    Unset,
)
from logmem_projections.format.values import check_json, check_name
from logmem_projections.rows import keys
from logmem_projections.rows.types import pack, unpack_any
from logmem_projections.storage.scans import Transaction, rows_under

_ROWS = b"x"
_HALTED = keys.OWN + b"h"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
FOLDER_NAME = re.compile(rf"({_NAME.pattern})-v[0-9]+(\.[0-9]+)?")


class View:
    """One namespace's rows in one transaction. Keys are strings; values are JSON or bytes."""

    def __init__(self, txn: Transaction, namespace: str) -> None:
        self._txn = txn
        self._prefix = _ROWS + keys.token(namespace)

    def get(self, key: str, default: Any = None) -> Any:
        row = self._txn.get(self._key(key))
        return default if row is None else unpack_any(row)[1]

    def put(self, key: str, value: Any) -> None:
        if not isinstance(value, bytes):
            check_json(value, "value")
        self._txn.put(self._key(key), pack((key, value)))

    def delete(self, key: str) -> bool:
        return self._txn.delete(self._key(key))

    def items(self, prefix: str = "") -> list[tuple[str, Any]]:
        """In key order."""
        return sorted(self._starting_with(prefix and check_name(prefix, "prefix")))

    def _starting_with(self, prefix: str) -> Iterator[tuple[str, Any]]:
        for _, row in rows_under(self._txn, self._prefix + prefix.encode()[: keys.KEY_HEAD_BYTES]):
            key, value = unpack_any(row)
            if key.startswith(prefix):
                yield key, value

    def _key(self, key: str) -> bytes:
        return keys.named_key(self._prefix, check_name(key, "key"))


class Projection(Protocol):
    """Raise `version` whenever `fold` changes, and the projection is rebuilt."""

    name: ClassVar[str]
    version: ClassVar[int]

    def fold(self, view: View, change: Change) -> None:
        """Must be pure: it runs again on every host, and in every rebuild."""


class Halted(LogmemError):
    """A user's fold raised."""

    position: Position


def check_projections(declared: object) -> None:
    if not isinstance(declared, list | tuple):
        raise InvalidInput("projections must be a list of objects with name, version and fold")
    names = {"core"}
    for each in declared:
        name, version = getattr(each, "name", None), getattr(each, "version", None)
        fold = getattr(each, "fold", None)
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InvalidInput(
                f"a projection's name is up to 64 letters, digits, _ and -, not {name!r:.80}"
            )
        if type(version) is not int or not 0 <= version < 2**63:
            raise InvalidInput(f"projection {name} needs a version that is a whole number")
        if not callable(fold) or inspect.iscoroutinefunction(fold):
            raise InvalidInput(f"projection {name} needs a plain fold(view, change) method")
        if name.lower() in names:
            raise InvalidInput(f"the projection name {name} is taken; choose another")
        names.add(name.lower())


def folder_name(declared: Projection) -> str:
    return f"{declared.name}-v{declared.version}"


def halt_of(txn: Transaction) -> str | None:
    row = txn.get(_HALTED)
    return None if row is None else row.decode()


class UserFold:
    def __init__(self, declared: Projection) -> None:
        self.version = declared.version
        self._declared = declared
        self._core = CoreFold()

    def begin(self, txn: Transaction) -> None:
        self._core.begin(txn)

    def apply(self, txn: Transaction, event: Event, partition: int, offset: int) -> None:
        if isinstance(event, Restated) and not event.key.startswith(RESERVED):
            changes = self._corrections(txn, event, partition, offset)
        elif isinstance(event, Revised):
            changes = self._revision(txn, event, partition, offset)
        else:
            self._core.apply(txn, _bare(event), partition, offset)
            if not isinstance(event, ScopedEvent):
                return
            if effects.had_no_effect(txn, event, partition, offset, offset + 1):
                return
            changes = [_described(txn, event, partition, offset)]
        for change in changes:
            self._tell(txn, change)

    def finish(self, txn: Transaction, partition: int, cursor: int) -> None:
        self._core.finish(txn, partition, cursor)
        txn.delete(_HALTED)

    def _corrections(
        self, txn: Transaction, event: Restated, partition: int, offset: int
    ) -> list[Change]:
        """What a fold has missed, if it had seen part of a key's life before a purge removed it."""
        before = named.row_for(txn, event.scope, event.key)[1]
        self._core.apply(txn, event, partition, offset)
        after = named.row_for(txn, event.scope, event.key)[1]
        missed: list[Unset | Set] = []
        if (before and before.version) == (after and after.version) and (
            before is None or after is None or before.value == after.value
        ):
            return []
        if before:
            missed.append(Unset(1, event.time, event.scope, event.key, intent=event.intent))
        if after:
            missed.append(
                Set(
                    1, event.time, event.scope, event.key, event.value, event.binary, event.at,
                    intent=event.intent, expires=event.expires,
                )
            )  # fmt: skip
        return [_described(txn, each, partition, offset) for each in missed]

    def _revision(
        self, txn: Transaction, event: Revised, partition: int, offset: int
    ) -> list[Change]:
        """As `forgotten` and then `remembered`, which every fold knows what to do with."""
        known = memories.by_exact_id(txn, event.scope, event.id)[1]
        self._core.apply(txn, _bare(event), partition, offset)
        if effects.had_no_effect(txn, event, partition, offset, offset + 1):
            return []
        new = replace(effects.describe(event, partition, offset), type="remembered")
        return [replace(new, type="forgotten", data={}, cause="revised"), new] if known else [new]

    def _tell(self, txn: Transaction, change: Change) -> None:
        partition, offset = change.partition, change.offset
        try:
            self._declared.fold(View(txn, change.namespace), change)
        except lmdb.Error:
            raise
        except Exception as error:
            # Only the error's type: its message may quote a memory.
            halted = Halted(
                f"projection {self._declared.name} halted at partition {partition}, offset "
                f"{offset}: its fold raised {type(error).__name__}; fix it and open the store again"
            )
            halted.position = Position(partition, offset)
            raise halted from error


class HaltingProjector(projector.Projector):
    """Keeps what came before the event that its fold raised on, and goes no further."""

    _halted: Halted | None = None

    def apply(self, batches: Sequence[Batch], timeout: float) -> projector.Cursors:
        if self._halted is None:
            try:
                return super().apply(batches, timeout)
            except Halted as halted:
                reason = str(halted).encode()
                super().apply(list(_before(batches, halted.position)), timeout)
                self.rows.write(lambda txn: txn.put(_HALTED, reason), timeout)
                self._halted = halted
        raise Halted(*self._halted.args) from self._halted.__cause__


def _before(batches: Sequence[Batch], position: Position) -> Iterator[Batch]:
    for batch in batches:
        if batch.partition == position.partition and position.offset < batch.end:
            records = [record for record in batch.records if record.offset < position.offset]
            yield Batch(batch.partition, batch.start, position.offset, records)
            return
        yield batch


def _described(txn: Transaction, event: ScopedEvent, partition: int, offset: int) -> Change:
    change = effects.describe(event, partition, offset)
    if isinstance(event, KeyWrite) and (row := named.row_for(txn, event.scope, event.key)[1]):
        change.value, change.version = row.value, row.version
    return change


def _bare(event: Event) -> Event:
    if isinstance(event, Remembered | Revised):
        return replace(event, content=None, binary=None, metadata=None, vector=None, vector32=None)
    return replace(event, note=None) if isinstance(event, Improved) else event
