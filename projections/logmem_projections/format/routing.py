"""Which shard and partition own what. This is part of the format, and can never change."""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from typing import assert_never
from zlib import crc32

from logmem_projections.format.events import (
    RESERVED,
    Cleared,
    Event,
    Gap,
    LogEvent,
    MemoryEvent,
    NamedEvent,
    Remembered,
    Scope,
    Scoped,
)

DEFAULT_PARTITIONS = 8


def memory_partition(scope: Scope, partitions: int) -> int:
    return _memory_hash(scope) % partitions


def key_partition(scope: Scope, key: str, partitions: int) -> int:
    return crc32(_framed(key), _scope_hash(scope)) % partitions


def owner(event: Event, partitions: int) -> int | None:
    """The one partition that `event` may stand in, or None if it may stand in any."""
    if type(event) is Remembered or isinstance(event, MemoryEvent | Gap):
        return _memory_hash(event.scope) % partitions
    if isinstance(event, NamedEvent):
        return key_partition(event.scope, event.key, partitions)
    if isinstance(event, Cleared | LogEvent):
        return None
    assert_never(event)


def partitions_for(event: Event, partitions: int) -> Sequence[int]:
    """Where a writer puts `event`."""
    home = owner(event, partitions)
    # Named keys lie in every partition, but a conversation's memories in only one.
    if isinstance(event, Cleared) and event.kind and event.scope.conversation:
        home = memory_partition(event.scope, partitions)
    return range(partitions) if home is None else (home,)


def tenant_of(scope: Scope) -> Scope:
    """Its user, or else its agent, or else its conversation. One shard holds all of a tenant's."""
    if scope.user is not None:
        return Scope(scope.namespace, scope.user)
    return scope if scope.agent is None else Scope(scope.namespace, None, scope.agent)


def shard_of(scope: Scope, shards: int) -> int:
    """Where the data of this exact scope lies."""
    return _tenant_hash(scope) % shards


def reaches_every_shard(event: Event) -> bool:
    return isinstance(event, Cleared) and event.scope.user is None


def may_stand_in(event: Event, shard: int, shards: int) -> bool:
    return (
        not isinstance(event, Scoped)
        or _tenant_hash(event.scope) % shards == shard
        or event.scope.namespace == RESERVED
        or reaches_every_shard(event)
    )


def _framed(*names: str | None) -> bytes:
    encoded = [(name or "").encode() for name in names]
    return b"".join([b"%d:%b" % (len(name), name) for name in encoded])


@lru_cache(maxsize=16384)
def _scope_hash(scope: Scope) -> int:
    return crc32(_framed(scope.namespace, scope.user, scope.agent, scope.conversation))


@lru_cache(maxsize=16384)
def _memory_hash(scope: Scope) -> int:
    if scope.conversation is None:
        return _scope_hash(scope)
    return crc32(_framed(scope.namespace, scope.conversation))


@lru_cache(maxsize=16384)
def _tenant_hash(scope: Scope) -> int:
    """Not CRC-32, or a shard's users would crowd into some of its partitions."""
    tenant = tenant_of(scope)
    names = _framed(tenant.namespace, tenant.user, tenant.agent, tenant.conversation)
    return int.from_bytes(sha256(names).digest()[:4])
