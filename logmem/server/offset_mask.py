"""Where offsets lie in answers, reads and events, and sealing or opening each of them."""

import os
import re
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from logmem.engine.backend import Position
from logmem.server.offset_cipher import OffsetCipher
from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import (
    RESERVED,
    Cited,
    Event,
    Forgotten,
    Improved,
    Intent,
    Keyed,
    KeyWrite,
    Remembered,
    Retired,
    Retracted,
    Revised,
    Scope,
    ScopedEvent,
    Set,
    Source,
    Unset,
)
from logmem_projections.format.routing import memory_partition
from logmem_projections.format.subjects import subject_of
from logmem_projections.query import receipts
from logmem_projections.query.base import Read
from logmem_projections.query.entry_changes import EntriesSince, EntryChanges, row_of
from logmem_projections.query.export import Content
from logmem_projections.query.filters import Filter
from logmem_projections.query.lookups import Matching, Target
from logmem_projections.query.progress import Bookmark, ClearedSince
from logmem_projections.query.related import Relatives
from logmem_projections.query.views import ViewRead
from logmem_projections.rows.types import Entry, Item, scope_of

_NONCE = 8
_DIGITS = 16


class OffsetMask:
    def __init__(self, cipher: OffsetCipher, partitions: int) -> None:
        self._cipher = cipher
        self._partitions = partitions

    def answer(self, read: Read[Any], found: Any) -> Any:
        if isinstance(read, Bookmark):
            return self._bookmark(found)
        if isinstance(read, Position):
            return self.position(found)
        if isinstance(read, ViewRead):
            return found
        if isinstance(read, Matching) and (resume := found[1]):
            found = found[0], (resume[0], self._cipher.wrap(b"resume", resume[1] + b"."))
        return self.value(read.scope, found)

    def value(self, scope: Scope, found: Any) -> Any:
        """Encrypt the offsets in a read's result. `scope` is the one that its entries belong to."""
        match found:
            case Entry():
                return replace(found, version=self._cipher.version(scope, found.key, found.version))
            case Item():
                return replace(found, offset=self._cipher.offset(scope_of(found), found.offset))
            case Change():
                return self.change(found)
            case Source():
                return replace(found, offset=self._cipher.offset(found.scope, found.offset))
            case list() | tuple():
                return type(found)(self.value(scope, each) for each in found)
            case dict():
                return {name: self.value(scope, each) for name, each in found.items()}
            case Relatives(cited, derived, is_cut):
                return Relatives(self.value(scope, cited), self.value(scope, derived), is_cut)
            case receipts.Receipt():
                return replace(found, items=self.value(scope, found.items))
            case EntryChanges(bookmark, entries):
                hidden = row_of(RESERVED)
                shown = entries and {r: e for r, e in entries.items() if not r.startswith(hidden)}
                return EntryChanges(self._bookmark(bookmark), self.value(scope, shown))
        return found

    def change(self, change: Change) -> Change:
        scope, cipher = (
            Scope(change.namespace, change.user, change.agent, change.conversation),
            self._cipher,
        )
        if change.id is None:
            offset = cipher.version(scope, change.key or "", change.offset + 1)
        else:
            offset = cipher.offset(scope, change.offset)
        version = change.version and cipher.version(scope, change.key or "", change.version)
        position = change.position and self.position(change.position)
        return replace(change, offset=offset, version=version, position=position)

    def outcome(self, events: Sequence[Event], outcome: Outcome) -> Outcome:
        version = 0
        if events and isinstance(intent := events[0], Keyed):
            version = self._cipher.version(intent.scope, intent.key, outcome.version)
        return Outcome(outcome.verdict, version, outcome.reason, outcome.expires)

    def position(self, real: str) -> str:
        """Encrypt a position, padded so that its length does not give away the offsets' digits."""
        numbers = re.findall(r"\d+", real.rpartition(":")[2])
        padding = " " * sum(max(_DIGITS - len(number), 0) for number in numbers)
        sealed = self._cipher.to_text(b"position", (real + padding).encode())
        return f"{self._cipher.epoch}:{sealed}"

    def exported(self, event: Content) -> Content:
        if isinstance(event, Remembered | Retired | Cited) and event.sources:
            return replace(event, sources=self.value(event.scope, event.sources))
        return event

    def real_position(self, sealed: str) -> str:
        epoch, colon, text = sealed.partition(":")
        if real := self._cipher.from_text(b"position", text):
            return real.decode().rstrip()
        if colon and epoch != self._cipher.epoch:
            raise LogMismatch(
                'that position is in another log, or from before a restore; watch from "start", '
                "or from now"
            )
        raise InvalidInput(
            'the position is not one that this server gave; send it whole, or "start"'
        )

    def real_bookmark(self, sealed: Cursors) -> Cursors | None:
        is_bytes = all(0 <= number < 256 for number in sealed)
        plain = self._cipher.unwrap(b"bookmark", bytes(sealed)) if is_bytes else None
        return None if plain is None else tuple(array("q", plain[_NONCE:]))

    def real_read(self, read: Any) -> Any:
        fields: dict[str, Any] = {}
        if (target := getattr(read, "target", None)) is not None:
            fields["target"] = self._real_target(target)
        if targets := getattr(read, "targets", None):
            fields["targets"] = [*map(self._real_target, targets)]
        wanted = getattr(read, "filter", None)
        if isinstance(wanted, Filter) and (wanted.before or wanted.after):
            before, after = self._real_item(wanted.before), self._real_item(wanted.after)
            fields["filter"] = replace(wanted, before=before, after=after)
        if isinstance(read, Matching) and read.after != (0, b""):
            if (resume := self._cipher.unwrap(b"resume", read.after[1])) is None:
                raise _restored()
            fields["after"] = read.after[0], resume[:-1]
        if isinstance(read, EntriesSince | ClearedSince) and read.bookmark is not None:
            fields["bookmark"] = self.real_bookmark(read.bookmark)
            if fields["bookmark"] is None and isinstance(read, ClearedSince):
                raise _restored()
        return replace(read, **fields) if fields else read

    def real_event(self, event: ScopedEvent) -> ScopedEvent:
        cipher, scope = self._cipher, event.scope
        fields: dict[str, Any] = {}
        if isinstance(event, KeyWrite | Unset) and event.if_version:
            fields["if_version"] = cipher.real_version(scope, event.key, event.if_version)
        if isinstance(event, Remembered | Retired | Revised | Cited) and event.sources:
            fields["sources"] = [*map(self._real_source, event.sources)]
        if isinstance(event, Remembered | Revised) and event.before:
            fields["before"] = [*map(self._real_source, event.before)]
        if (
            isinstance(event, Revised | Improved | Retracted | Forgotten | Cited)
            and event.target is not None
        ):
            fields["target"] = cipher.real_offset(scope, event.target)
        if isinstance(event, Set) and event.key.startswith(receipts.PREFIX):
            fields["value"] = self._real_receipt(event)
        if isinstance(event, Intent):
            # The fold knows an intent by its id alone, and would give one tenant's answer to
            # another tenant who used the same id.
            about = scope, subject_of(event), type(event).__name__
            fields["intent"] = cipher.digest(*about, event.intent)
        return replace(event, **fields)

    def _bookmark(self, real: Cursors) -> Cursors:
        """Encrypt cursors with a nonce, or equal bookmarks would show that nobody had written."""
        return tuple(
            self._cipher.wrap(b"bookmark", os.urandom(_NONCE) + array("q", real).tobytes())
        )

    def _real_target(self, target: Target) -> Target:
        return target if isinstance(target, str) else self._real_source(target)

    def _real_source(self, source: Source) -> Source:
        partition = memory_partition(source.scope, self._partitions)
        offset = self._cipher.real_offset(source.scope, source.offset)
        return replace(source, partition=partition, offset=offset)

    def _real_item(self, item: Item | None) -> Item | None:
        return item and replace(item, offset=self._cipher.real_offset(scope_of(item), item.offset))

    def _real_receipt(self, event: Set) -> Any:
        try:
            recorded = msgspec.convert(event.value, receipts.Recorded)
        except msgspec.ValidationError:
            raise InvalidInput("that key is logmem's own; choose another") from None
        for each in recorded.items:
            each.memory = self._real_source(each.memory)
        return msgspec.to_builtins(recorded)


def _restored() -> LogMismatch:
    return LogMismatch("the store was restored during the call; make it again")
