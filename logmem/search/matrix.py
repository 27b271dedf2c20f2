"""One scope's vectors in memory, by slot, and their likeness to a query."""

from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from logmem.runtime.extras import require
from logmem_projections.errors import InvalidInput
from logmem_projections.search.layout import Table

Vectors: TypeAlias = NDArray[np.float32]
Slots: TypeAlias = NDArray[np.intp]

# Up to here a search compares every vector. Beyond, it asks a graph once that is built.
EXACT_UP_TO = 100_000
_GRAPH_STEP = 128
_GRAPH_CANDIDATES = 512

# Unrelated texts have a cosine near 0.1 in some models and 0.7 in others, so likeness counts from
# the scope's mean. In a small scope, that mean leans on an assumed one.
_ASSUMED_MEAN = 0.1
_ASSUMED_MEMORIES = 8
# Keeps the order of what lies below the mean.
_TAIL = 0.02
# Equal vectors can differ by this much in a matrix product.
_ROUNDING = 1e-6


def unit_vectors(rows: Any, what: str) -> Vectors:
    try:
        vectors = np.array(rows if hasattr(rows, "__len__") else list(rows), dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or not vectors.size or not np.isfinite(vectors).all():
        raise InvalidInput(f"{what} is not usable; a vector is a list of finite numbers")
    # Scaling first keeps the squares of very large and very small numbers in range.
    vectors /= np.maximum(np.abs(vectors).max(axis=1, keepdims=True), np.finfo(float).tiny)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1)
    return vectors.astype(np.float32)


class Matrix:
    """Only one thread may use it.

    Slots are used again, so each row records the log position of the memory that it is for.
    """

    def __init__(self, width: int) -> None:
        self.vectors: Vectors = np.zeros((0, width), np.float32)
        self.places = np.zeros(0, np.int64)
        self.filled = np.zeros(0, np.bool_)
        self.total = np.zeros(width, np.float64)
        # The length of each vector that was left out because it does not fit.
        self._misfits: dict[int, int] = {}
        self._in_graph = np.zeros(0, np.bool_)
        self._graph: Any = None

    def make_room(self, size: int) -> None:
        if size > len(self.places):
            room = size + size // 4 - len(self.places)
            self.vectors = np.pad(self.vectors, ((0, room), (0, 0)))
            self.places = np.pad(self.places, (0, room))
            self.filled = np.pad(self.filled, (0, room))
            self._in_graph = np.pad(self._in_graph, (0, room))

    def outdated(self, table: Table) -> list[int]:
        """The slots whose memory has changed since they were put."""
        size = len(table.place)
        self.make_room(size)
        for slot in np.flatnonzero(self.places[size:]).tolist():
            self.put(size + slot, 0, None)  # The index was rebuilt, with fewer slots.
        return list(np.flatnonzero(self.places[:size] != np.asarray(table.place)).tolist())

    def put(self, slot: int, place: int, vector: Vectors | None) -> None:
        """None for a memory that has no vector, and for a free slot."""
        self._misfits.pop(slot, None)
        if vector is not None and len(vector) != len(self.total):
            self._misfits[slot], vector = len(vector), None
        self.total -= self.vectors[slot]
        self.vectors[slot] = 0 if vector is None else vector
        self.total += self.vectors[slot]
        self.places[slot] = place
        self.filled[slot] = vector is not None and vector.any()
        self._in_graph[slot] = False

    def widths(self) -> set[int]:
        """The lengths of the vectors that were put, whether or not they fit."""
        return {*self._misfits.values(), *([len(self.total)] if self.filled.any() else [])}

    def wants_graph(self) -> bool:
        return int(self.filled.sum()) > EXACT_UP_TO and len(self._outside_graph()) >= _GRAPH_STEP

    def grow_graph(self) -> None:
        if self._graph is None:
            usearch = require("usearch.index", "vectors")
            self._graph = usearch.Index(ndim=self.vectors.shape[1], metric="cos", dtype="i8")
            self._graph.expansion_search = _GRAPH_CANDIDATES
        slots = self._outside_graph()[:_GRAPH_STEP]
        self._graph.remove(slots)
        self._graph.add(slots, self.vectors[slots], threads=1)
        self._in_graph[slots] = True

    def candidates(self, query: Vectors, count: int) -> Slots | None:
        """Slots among which the `count` nearest should be, or None to compare them all."""
        if self._graph is None or count > _GRAPH_CANDIDATES:
            return None
        outside = self._outside_graph()
        if len(outside) > EXACT_UP_TO // 10:
            return None
        hits = self._graph.search(query, _GRAPH_CANDIDATES).keys.astype(np.intp)
        return np.union1d(hits, outside)

    def _outside_graph(self) -> Slots:
        return np.flatnonzero(self.filled & ~self._in_graph)


class Likeness:
    """The `Meaning` of one query."""

    def __init__(self, matrix: Matrix, table: Table, query: Vectors) -> None:
        self._matrix = matrix
        self._query = query
        size = min(len(matrix.places), len(table.place))
        self._usable = np.zeros(max(len(matrix.places), len(table.place)), np.bool_)
        current = matrix.places[:size] == np.asarray(table.place)[:size]
        self._usable[:size] = matrix.filled[:size] & current
        total = float(matrix.total @ query) + _ASSUMED_MEAN * _ASSUMED_MEMORIES
        self._mean = max(total / (int(matrix.filled.sum()) + _ASSUMED_MEMORIES), 0)
        self._compared: tuple[Slots, Vectors] | None = None
        self._exact = False

    def nearest(self, count: int) -> dict[int, float]:
        if self._compared is None or (count > _GRAPH_CANDIDATES and not self._exact):
            self._compared = self._compare(count)
        slots, cosines = self._compared
        if len(slots) > count:
            best = cosines >= np.partition(cosines, -count)[-count] - _ROUNDING
            slots, cosines = slots[best], cosines[best]
        return dict(self._scaled(slots, cosines))

    def of(self, slots: Collection[int]) -> dict[int, float]:
        wanted = np.fromiter(slots, np.intp, len(slots))
        wanted = wanted[self._usable[wanted]]
        # Row by row, so that equal vectors get equal scores wherever they lie.
        cosines = (self._matrix.vectors[wanted] * self._query).sum(axis=1)
        return dict(self._scaled(wanted, cosines))

    def _compare(self, count: int) -> tuple[Slots, Vectors]:
        slots = self._matrix.candidates(self._query, count)
        if slots is not None and len(slots := slots[self._usable[slots]]) >= count:
            return slots, self._matrix.vectors[slots] @ self._query
        self._exact = True
        slots = np.flatnonzero(self._usable)
        end = slots[-1] + 1 if len(slots) else 0
        return slots, (self._matrix.vectors[:end] @ self._query)[slots]

    def _scaled(self, slots: Slots, cosines: Vectors) -> Iterable[tuple[int, float]]:
        exact = cosines.astype(np.float64)
        above = np.clip((exact - self._mean) / (1 - self._mean), 0, 1)
        likeness = (1 - _TAIL) * above + _TAIL * np.clip((1 + exact) / 2, 0, 1)
        return zip(slots.tolist(), likeness.tolist(), strict=True)
