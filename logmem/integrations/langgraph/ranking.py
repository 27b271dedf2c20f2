"""Scoring a namespace's items for a query: by their stored vectors, or else by keywords."""

from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np
from langgraph.store.base import get_text_at_path

from logmem_projections.errors import InvalidInput
from logmem_projections.search.query import parse
from logmem_projections.search.terms import terms_of
from logmem_projections.search.text import text_of

_FLOAT = "<f4"
# BM25's usual constants.
_K1, _B = 1.2, 0.75


def texts_at(value: dict[str, Any], paths: Sequence[str]) -> list[str]:
    return [text for path in paths for text in get_text_at_path(value, path)]


def packed(vector: Sequence[float]) -> str:
    return b64encode(_unit(vector).tobytes()).decode()


def by_meaning(query: Sequence[float], rows: Sequence[dict[str, Any]]) -> list[float | None]:
    """The cosine of each row's nearest vector. Those of another length are another model's."""
    wanted = _unit(query)

    def nearest(row: dict[str, Any]) -> float | None:
        vectors = [np.frombuffer(b64decode(each), _FLOAT) for each in row.get("vectors", ())]
        return max((float(v @ wanted) for v in vectors if len(v) == len(wanted)), default=None)

    return [*map(nearest, rows)]


def by_keywords(query: str, rows: Sequence[dict[str, Any]]) -> list[float | None]:
    """BM25 among these rows, as a share of the most that the query could score."""
    weights = parse(query).weights
    documents = [terms_of(_text(row)) for row in rows]
    counts = [Counter(term for term in terms if term in weights) for terms in documents]
    holders = Counter(term for found in counts for term in found)
    worth = {
        term: weight * log(1 + (len(rows) - holders[term] + 0.5) / (holders[term] + 0.5))
        for term, weight in weights.items()
    }
    most, words = sum(worth.values()), sum(map(len, documents))

    def score(terms: list[str], found: Counter[str]) -> float | None:
        if not found:
            return None
        damping = _K1 * (1 - _B + _B * len(terms) * len(rows) / words)
        return sum(worth[term] * n / (n + damping) for term, n in found.items()) / most

    return [*map(score, documents, counts)]


def _text(row: dict[str, Any]) -> str:
    value = row["value"]
    return text_of(
        [value if path == "$" else texts_at(value, [path]) for path in row.get("index", ["$"])]
    )


def _unit(vector: Sequence[float]) -> Any:
    numbers = np.asarray(vector, _FLOAT)
    if numbers.ndim != 1 or not np.isfinite(numbers).all():
        raise InvalidInput("the embedder must return one list of finite numbers for each text")
    return numbers / (np.linalg.norm(numbers) or 1)
