"""What a ranked recall asks for. search/ answers it."""

from datetime import timedelta

from logmem_projections.format.events import Scope
from logmem_projections.query.base import Read
from logmem_projections.query.filters import Filter
from logmem_projections.rows.types import Item


class Search(Read[list[Item]]):
    """`shared` scopes add their own memories to the ranking, and not those of scopes below."""

    query: str | None
    filter: Filter
    limit: int | None
    vector: list[float] | None = None
    min_score: float | None = None
    half_life: timedelta | None = None
    explain: bool = False
    timezone: str = "UTC"
    distinct: bool = False
    shared: tuple[Scope, ...] = ()
