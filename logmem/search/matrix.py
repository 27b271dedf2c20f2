"""One corpus's vectors in memory, and each document's likeness to a query."""

import logging
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from logmem.runtime.extras import MissingExtra, require
from logmem_projections.errors import InvalidInput
from logmem_projections.search.index import Index, grown
from logmem_projections.search.segment import Floats, Numbers

Vectors: TypeAlias = NDArray[np.float32]

# Up to this many numbers, a search compares them all as floats. Beyond, it compares them as bytes,
# which are a quarter as much to read, and then only the nearest as floats.
EXACT_UP_TO = 2_000_000
_RESCORED = 512
_ROUNDED_AT_ONCE = 4096

# Unrelated texts have a cosine near 0.1 in some models and 0.7 in others, so likeness counts from
# the scope's mean. In a small scope, that mean leans on an assumed one.
_ASSUMED_MEAN = 0.1
_ASSUMED_MEMORIES = 8
# The nearest of many passages is near by chance alone, so those after the first count for less.
LATER_PASSAGES = 0.9
# Keeps the order of what lies below the mean.
_TAIL = 0.02

logger = logging.getLogger("logmem.search")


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
    """A row for each passage. An entry is one document's run of rows. Rows are only ever added."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.rows = self._entries = self._rounded = 0
        self._floats: Vectors = np.zeros(0, np.float32)
        self._bytes = np.zeros(0, np.int8)
        self._scales: Vectors = np.zeros(0, np.float32)
        self._numbers: Numbers = np.zeros(0, np.int64)
        self._starts: Numbers = np.zeros(0, np.int64)
        self._entry_of: Numbers = np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return sum([held.nbytes for held in vars(self).values() if isinstance(held, np.ndarray)])

    def add(self, documents: Sequence[tuple[int, Vectors]]) -> None:
        """Each is a document's number, and its vectors. One of all zeros has no meaning."""
        if not (documents := [each for each in documents if each[1].any()]):
            return
        numbers = np.array([number for number, _ in documents])
        sizes = np.array([len(vectors) for _, vectors in documents])
        floats = np.concatenate([vectors for _, vectors in documents]).ravel()
        self._floats = _extended(self._floats, self.rows * self.width, floats)
        self._numbers = _extended(self._numbers, self._entries, numbers)
        self._starts = _extended(self._starts, self._entries, self.rows + sizes.cumsum() - sizes)
        if numbers.max() >= len(self._entry_of):
            self._entry_of = grown(self._entry_of, int(numbers.max()) + 1)
        self._entry_of[numbers] = np.arange(len(numbers)) + self._entries + 1
        self.rows += int(sizes.sum())
        self._entries += len(numbers)

    def has_any(self, index: Index) -> bool:
        return bool(index.live.take(self._numbers[: self._entries]).any())

    def round_more(self) -> bool:
        """Make the bytes for some rows that need them. False if there were none."""
        start, end = self._rounded, min(self._rounded + _ROUNDED_AT_ONCE, self.rows)
        if start == end or self.rows * self.width <= EXACT_UP_TO or _simd() is None:
            return False
        rounded, scales = _rounded(self._vectors()[start:end])
        self._bytes = _extended(self._bytes, start * self.width, rounded.ravel())
        self._scales = _extended(self._scales, start, scales)
        self._rounded = end
        return end < self.rows

    def cosines(self, index: Index, query: Vectors) -> tuple[Numbers, Vectors, Vectors]:
        """The live documents, and the cosines of their first passages and of their nearest."""
        numbers, first = self._numbers[: self._entries], self._cosines(query)
        nearest = first
        if self.rows > self._entries:
            starts = self._starts[: self._entries]
            first, nearest = first.take(starts), np.maximum.reduceat(first, starts)
        if not index.dead:
            return numbers, first, nearest
        live = index.live.take(numbers)
        return numbers[live], first[live], nearest[live]

    def likeness(self, index: Index, query: Vectors) -> tuple[Floats, float]:
        """From 0 to 1, by document number, and the mean cosine that it counts from.

        It is 0 only for those that have no vector.
        """
        numbers, first, nearest = self.cosines(index, query)
        total = float(first.sum(dtype=np.float64)) + _ASSUMED_MEAN * _ASSUMED_MEMORIES
        mean = max(total / (len(first) + _ASSUMED_MEMORIES), 0)
        cosines = first.astype(np.float64)
        if self.rows > self._entries:
            cosines = np.maximum(cosines, mean + LATER_PASSAGES * (nearest - mean))
        above = np.maximum(cosines - mean, 0) * ((1 - _TAIL) / (1 - mean))
        likeness = np.zeros(index.size)
        likeness[numbers] = above + (cosines + 1.001) * (_TAIL / 2)
        return likeness, mean

    def nearness(self, mean: float, number: int, others: Numbers) -> Floats:
        """As `likeness`, from one document's first passage to those of `others`."""
        if not self._entries:
            return np.zeros(len(others))
        entries = self._entry_of.take(np.append(number, others), mode="clip")
        entries *= np.append(number, others) < len(self._entry_of)
        if not entries[0]:
            return np.zeros(len(others))
        vectors = self._vectors().take(self._starts.take(entries - 1, mode="clip"), axis=0)
        cosines = _dot(vectors[1:], vectors[0]).astype(np.float64)
        cosines *= (embedded := entries[1:] > 0)
        # One person's turns are all somewhat alike, so nearness counts from their own mean.
        mean = (cosines.sum() + mean * _ASSUMED_MEMORIES) / (embedded.sum() + _ASSUMED_MEMORIES)
        near: Floats = np.maximum(cosines - mean, 0) / (1 - mean) * embedded
        return near

    def nearest_passage(self, number: int, query: Vectors) -> int | None:
        entry = int(self._entry_of[number]) - 1 if number < len(self._entry_of) else -1
        if entry < 0:
            return None
        end = self._starts[entry + 1] if entry + 1 < self._entries else self.rows
        return int(np.argmax(self._vectors()[self._starts[entry] : end] @ query))

    def _vectors(self) -> Vectors:
        return self._floats[: self.rows * self.width].reshape(self.rows, self.width)

    def _cosines(self, query: Vectors) -> Vectors:
        simd, rows = _simd() if self._rounded else None, self.rows
        if simd is None or self._rounded < rows or rows <= _RESCORED:
            return _dot(self._vectors(), query)
        rounded, scale = _rounded(query[None])
        held = self._bytes[: rows * self.width].reshape(rows, self.width)
        products = np.asarray(simd.cdist(rounded, held, "dot", out_dtype="float32"))[0]
        cosines: Vectors = products * self._scales[:rows] * scale
        nearest = (cosines >= np.partition(cosines, -_RESCORED)[-_RESCORED]).nonzero()[0]
        cosines[nearest] = _dot(self._vectors()[nearest], query)
        return cosines


def _dot(vectors: Vectors, query: Vectors) -> Vectors:
    """Row by row, and not as a matrix product, so that equal vectors tie wherever they lie."""
    products: Vectors = np.einsum("ij,j->i", vectors, query)
    return products


def _rounded(vectors: Vectors) -> tuple[NDArray[np.int8], Vectors]:
    scales = np.maximum(np.abs(vectors).max(axis=1), np.float32(1e-30)) / np.float32(127)
    return np.rint(vectors / scales[:, None]).astype(np.int8), scales


def _extended(array: NDArray[Any], used: int, more: NDArray[Any]) -> NDArray[Any]:
    if used + len(more) > len(array):
        array = grown(array, used + len(more))
    array[used : used + len(more)] = more
    return array


@cache
def _simd() -> ModuleType | None:
    try:
        return require("simsimd", "vectors")
    except MissingExtra as error:
        logger.warning("large scopes are searched more slowly: %s", error)
        return None
