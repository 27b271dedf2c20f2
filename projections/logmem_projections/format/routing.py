"""Which partition owns what. This is part of the format: changing it would reorder stored logs."""

from functools import lru_cache
from zlib import crc32

from logmem_projections.format.events import Event, Forgotten, Improved, Keyed, Remembered, Scope

DEFAULT_PARTITIONS = 8

_MEMORY_EVENTS = (Remembered, Improved, Forgotten)


def memory_partition(scope: Scope, partitions: int) -> int:
    return _memory_hash(scope) % partitions


def key_partition(scope: Scope, key: str, partitions: int) -> int:
    return crc32(_framed(key), _scope_hash(scope)) % partitions


def owner(event: Event, partitions: int) -> int | None:
    """The one partition that `event` may stand in, or None if it may stand in any."""
    if isinstance(event, _MEMORY_EVENTS):
        return _memory_hash(event.scope) % partitions
    if isinstance(event, Keyed):
        return key_partition(event.scope, event.key, partitions)
    return None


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
