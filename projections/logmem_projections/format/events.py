"""The events of formats 1 to 3. docs/event-format.md describes them for any language."""

from datetime import datetime
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeAlias

from msgspec import Meta, Struct

from logmem_projections.format.values import MAX_NAME_BYTES, MAX_WEIGHT

FORMAT: Final = 3
# Named keys that begin with this are logmem's own, and no listing, export or watch shows them.
RESERVED = "\x00logmem/"

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_BYTES)]
Time = Annotated[datetime, Meta(tz=True)]
Offset = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Partition = Annotated[int, Meta(ge=0, le=1023)]
Format: TypeAlias = Literal[1, 2, 3]
Cause: TypeAlias = Literal["forgotten", "withdrawn", "expired", "replaced"]
# The causes that also withdraw what was derived.
WITHDRAWING = ("forgotten", "withdrawn")


class Scope(
    Struct,
    frozen=True,
    omit_defaults=True,
    repr_omit_defaults=True,
    forbid_unknown_fields=True,
    cache_hash=True,
):
    """Whose data it is. A field that is absent matches anything when the scope is a filter."""

    namespace: Name
    user: Name | None = None
    agent: Name | None = None
    conversation: Name | None = None

    def is_whole_namespace(self) -> bool:
        return self.user is None and self.agent is None and self.conversation is None

    def covers(self, other: "Scope") -> bool:
        return (
            self.namespace == other.namespace
            and self.user in (None, other.user)
            and self.agent in (None, other.agent)
            and self.conversation in (None, other.conversation)
        )


class Source(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One memory exactly: a later one with the same id has another offset."""

    scope: Scope
    id: Name
    partition: Partition
    offset: Offset
    kind: Name | None = None
    # In a citation, the revision of the text that was drawn on.
    revision: Offset = 0


class Record(Struct, array_like=True, gc=False):
    """One entry of a partition. On Kafka `key` is unique, so compaction can remove it alone."""

    offset: int
    value: bytes
    key: bytes | None = None


class Batch(NamedTuple):
    """Every record of a partition from offset `start` up to `end`. Offsets may have gaps."""

    partition: int
    start: int
    end: int
    records: list[Record]
    # On Kafka, the leader epoch in which the offset before `end` was appended.
    epoch: int = -1


class Position(NamedTuple):
    """Where an event stands in the log."""

    partition: int
    offset: int


# Unknown fields are refused: skipping them would hide typos, and nesting that no limit checks.
class Envelope(Struct, tag_field="type", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    v: Format
    time: Time


class Created(Envelope, tag="created"):
    """The log's first record: its identity, and how many partitions events are routed to."""

    id: Name
    partitions: Annotated[int, Meta(ge=1, le=1024)]
    frozen_at: Time | None = None
    shard: Partition | None = None
    shards: Annotated[int, Meta(ge=1, le=1024)] | None = None


class Purging(Envelope, tag="purging"):
    """Records before this one may be removed, so writes from before it cannot be retried."""


class Horizon(Envelope, tag="horizon"):
    """The `tombstones` that can lapse, between the purge at `before` and the last, may go."""

    before: Offset
    tombstones: Offset


class Upgraded(Envelope, tag="upgraded"):
    """Events of format `v` may follow in this partition. Older hosts stop here."""


class Skipped(Envelope, tag="skipped"):
    """An operator's word that the record at `offset` of this partition is to be set aside."""

    offset: Offset


class Scoped(Envelope):
    scope: Scope


class Remembered(Scoped, tag="remembered"):
    """Adds a memory, unless its exact scope has seen the id before.

    With `before`, a session shows it ahead of earlier messages: see query/transcripts.py.
    """

    id: Name
    content: Any = None
    binary: bytes | None = None
    kind: Name | None = None
    metadata: dict[str, Any] | None = None
    at: Time | None = None
    expires: Time | None = None
    vector: list[float] | None = None
    vector32: bytes | None = None
    key: Name | None = None
    sources: list[Source] = []
    retry_since: Offset | None = None
    before: list[Source] | None = None


class Retired(Scoped, tag="retired"):
    """Says that, from `at`, nothing is true of `key`. It has an id and sources, as a memory has."""

    id: Name
    key: Name
    kind: Name | None = None
    at: Time | None = None
    sources: list[Source] = []
    retry_since: Offset | None = None
    expires: Time | None = None


class Revised(Scoped, tag="revised"):
    """The whole of the memory first written at `target`, as it now stands.

    If it `withdraws`, what cites an earlier revision is withdrawn.
    """

    id: Name
    target: Offset
    revision: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    revision_id: Name
    at: Time
    content: Any = None
    binary: bytes | None = None
    kind: Name | None = None
    metadata: dict[str, Any] | None = None
    expires: Time | None = None
    vector: list[float] | None = None
    vector32: bytes | None = None
    key: Name | None = None
    sources: list[Source] = []
    before: list[Source] | None = None
    withdraws: bool = False


class Gap(Scoped, tag="gap"):
    """Stands for the forgotten assertion at `target`, so that a purge can remove its record.

    `repeats` is the offset of an earlier assertion that has the same content.
    """

    key: Name
    target: Offset
    at: Time
    expires: Time | None = None
    scheduled: bool = False
    repeats: Offset | None = None


class Cited(Scoped, tag="cited"):
    """The sources of a memory that has ended, kept for the sake of what was derived from it."""

    id: Name
    target: Offset
    sources: list[Source]
    kind: Name | None = None


class Improved(Scoped, tag="improved"):
    """Adds feedback to a memory, once for each `feedback_id`."""

    id: Name
    feedback_id: Name
    weight: Annotated[float, Meta(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]
    note: str | None = None
    at: Time | None = None
    target: Offset | None = None
    giver: Name | None = None


class Retracted(Scoped, tag="retracted"):
    """Takes back one piece of feedback, for good."""

    id: Name
    feedback_id: Name
    target: Offset | None = None


class Intent(Scoped, kw_only=True):
    """An event whose outcome is recorded, and which is applied once for each `intent` id."""

    intent: Annotated[str, Meta(min_length=1, max_length=64)]
    retry_since: Offset | None = None


class Forgotten(Intent, tag="forgotten"):
    """Drops a memory and bars its id. Void if the scope was cleared after offset `target`.

    With `gap`, each version of a fact that it ends or withdraws leaves a gap: see fold/gaps.py.
    """

    id: Name
    kind: Name | None = None
    target: Offset | None = None
    cause: Cause | None = None
    gap: bool = False


class Cleared(Intent, tag="cleared"):
    """Drops this partition's part of a scope: everything, or only the memories of one kind."""

    kind: Name | None = None
    cause: Cause | None = None
    gap: bool = False


class Keyed(Intent):
    key: Name


class KeyWrite(Keyed, kw_only=True):
    if_version: Offset | None = None
    expires: Time | None = None


class Set(KeyWrite, tag="set"):
    """Replaces a named value."""

    value: Any = None
    binary: bytes | None = None
    at: Time | None = None


class Patched(KeyWrite, tag="patched"):
    """Applies an RFC 7386 merge patch to a named value."""

    patch: Any


class Edited(KeyWrite, tag="edited"):
    """Changes one place inside a named value."""

    op: Literal["set", "increment", "append"]
    path: list[str | int]
    operand: Any


class Unset(Keyed, tag="unset"):
    """Drops a named key."""

    if_version: Offset | None = None


class Restated(Keyed, tag="restated"):
    """Says how a key stood before offset `as_of`, so that its earlier lives can be removed.

    Version 0 means absent. Void if any event has named or cleared the key since.
    """

    as_of: Offset
    version: Offset = 0
    born: Offset = 0
    value: Any = None
    binary: bytes | None = None
    at: Time | None = None
    expires: Time | None = None


MemoryEvent: TypeAlias = Remembered | Retired | Revised | Cited | Improved | Retracted | Forgotten
NamedEvent: TypeAlias = Set | Patched | Edited | Unset | Restated
ScopedEvent: TypeAlias = Cleared | Gap | MemoryEvent | NamedEvent
LogEvent: TypeAlias = Created | Purging | Horizon | Upgraded | Skipped
Event: TypeAlias = LogEvent | ScopedEvent
