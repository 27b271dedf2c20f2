"""The checked arguments of `open`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from math import isfinite
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from logmem.logs.address import Address
from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput
from logmem_projections.fold.custom import Projection, check_projections
from logmem_projections.format.values import is_number

Consistency: TypeAlias = Literal["fresh", "local"]
OnDivergence: TypeAlias = Literal["refuse", "rebuild", "salvage"]
# Called with the events done so far, and their total.
Progress: TypeAlias = Callable[[int, int], object]


# Each open shard takes a few descriptors, and 64 GiB of address space for each database.
MOST_SHARDS = 256


def check_consistency(consistency: object) -> None:
    if consistency not in ("fresh", "local"):
        raise InvalidInput(f'consistency must be "fresh" or "local", not {consistency!r:.60}')


@dataclass(frozen=True, kw_only=True)
class Quota:
    """The most that one user may store. None sets no limit."""

    memories: int | None = None
    bytes: int | None = None

    def __post_init__(self) -> None:
        for limit in (self.memories, self.bytes):
            if limit is not None and (type(limit) is not int or limit < 0):
                raise InvalidInput(f"a quota must be a whole number, 0 or more, not {limit!r:.60}")


@dataclass(frozen=True)
class Options:
    path: Path | None
    address: Address | None = None
    security: dict[str, Any] = field(default_factory=dict, repr=False)
    timeout: float = 10.0
    consistency: Consistency = "fresh"
    embedder: Callable[..., Any] | None = None
    reranker: Callable[..., Any] | None = None
    languages: Sequence[str] | None = None
    search_metadata: Sequence[str] = ()
    projections: Sequence[Projection] = ()
    redactor: Callable[[str], str] | None = None
    quota: Quota | Callable[[str], Quota | None] | None = None
    create: bool = True
    fold: bool = True
    partitions: int | None = None
    progress: Progress | None = None
    on_divergence: OnDivergence = "refuse"
    shards: int | None = None
    disk_budget: int | None = None
    purge_after: timedelta | None = None
    # Not arguments of `open`. Without `sweeps`, a handle that only reads leaves the log as it is.
    sweeps: bool = True
    is_shard: bool = False

    def __post_init__(self) -> None:
        if not is_number(self.timeout) or not (0 < self.timeout < 1e9 and isfinite(self.timeout)):
            raise InvalidInput(
                f"timeout must be a positive number of seconds, not {self.timeout!r}"
            )
        check_consistency(self.consistency)
        if self.on_divergence not in get_args(OnDivergence):
            raise InvalidInput('on_divergence must be "refuse", "rebuild" or "salvage"')
        for name in ("embedder", "reranker", "redactor", "progress"):
            if (given := getattr(self, name)) is not None and not callable(given):
                raise InvalidInput(f"{name} must be a function, not {type(given).__name__}")
        for name, names in (
            ("languages", self.languages),
            ("search_metadata", self.search_metadata),
        ):
            listed = isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)
            if names is not None and not listed:
                raise InvalidInput(f"{name} must be a list of names, not {names!r:.60}")
        if self.languages is not None:
            from logmem_projections.search.terms import checked_languages

            if checked_languages(self.languages) != ("en",):
                require("stop_words", "languages")
                require("dateparser.data", "languages")
        if not (isinstance(self.quota, Quota | None) or callable(self.quota)):
            raise InvalidInput("quota must be a logmem.Quota, or a function from a user to one")
        if self.partitions is not None and (
            type(self.partitions) is not int or not 1 <= self.partitions <= 1024
        ):
            raise InvalidInput("partitions must be a whole number from 1 to 1,024")
        if self.path is None and not self.fold:
            raise InvalidInput("fold=False needs the path of a folder that a daemon folds into")
        check_projections(self.projections)
        self._check_sharding()

    def _check_sharding(self) -> None:
        budget = self.disk_budget
        if budget is not None and (type(budget) is not int or budget < 0):
            raise InvalidInput(f"disk_budget must be a whole number of bytes, not {budget!r:.60}")
        if self.shards is None:
            return
        if type(self.shards) is not int or not 1 <= self.shards <= MOST_SHARDS:
            raise InvalidInput(f"shards must be a whole number from 1 to {MOST_SHARDS}")
        if self.address is None:
            raise InvalidInput(
                "shards are topics, so they need log=kafka://...; is a variable unset?"
            )
        self.address.of_shard(self.shards - 1)
