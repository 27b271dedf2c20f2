"""Letting the user's reranker score the best candidates."""

from typing import Any

from logmem_projections.errors import InvalidInput
from logmem_projections.rows.types import Item

_LEAST_CANDIDATES = 50
_CANDIDATES_PER_RESULT = 2


def candidates_for(limit: int | None) -> int | None:
    return limit and max(_LEAST_CANDIDATES, _CANDIDATES_PER_RESULT * limit)


def reranked(items: list[Item], answer: Any) -> list[Item]:
    """Best first by the reranker's scores. Equals keep their order."""
    scores = _checked(answer, len(items))
    for item, score in zip(items, scores, strict=True):
        if item.explanation is not None:
            item.explanation["reranker"] = score - (item.score or 0.0)
        item.score = score
    return sorted(items, key=lambda item: -(item.score or 0.0))


def _checked(answer: Any, count: int) -> list[float]:
    try:
        scores = [float(score) for score in answer]
    except (TypeError, ValueError, OverflowError):
        scores = []
    if len(scores) != count:
        raise InvalidInput(f"the reranker must return one number for each of the {count} items")
    if not all(0 <= score <= 1 for score in scores):
        raise InvalidInput(
            "the reranker returned a score outside 0 to 1; pass a model's logits through a sigmoid"
        )
    return scores
