"""Which reads one partition can answer. A memory's sources lie within its own conversation."""

from typing import Any

from logmem_projections.format.routing import key_partition, memory_partition
from logmem_projections.query.base import Query
from logmem_projections.query.entries import FetchEntry
from logmem_projections.query.lookups import Get, GetExact, ListFeedback, ToForget
from logmem_projections.query.recall import Count, Recent, Selection


def only_partition(query: Query[Any], partitions: int) -> int | None:
    if isinstance(query, FetchEntry):
        return key_partition(query.scope, query.key, partitions)
    if isinstance(query, Selection) and query.shared:
        return None
    if isinstance(query, Recent | Count | Get | GetExact | ListFeedback | ToForget):
        return memory_partition(query.scope, partitions) if query.scope.conversation else None
    return None
