"""Whose scope an operation of a store belongs in, when one graph serves all users."""

from itertools import takewhile
from uuid import UUID

from langchain_core.runnables import ensure_config
from langgraph.store.base import ListNamespacesOp, Op, SearchOp

from logmem_projections.errors import InvalidInput


class Users:
    def __init__(self, key: str | None, label: int | None) -> None:
        if key is not None and (label is not None or not isinstance(key, str)):
            raise InvalidInput("pass either user_key, as a string, or user_label")
        if label is not None and (type(label) is not int or label < 0):
            raise InvalidInput("user_label must be a place in a namespace, counted from 0")
        self._key, self._label = key, label

    def of(self, op: Op) -> str | None:
        """None for the handle's own scope. Only the caller's thread or task has the config."""
        if self._key is not None:
            user = ensure_config().get("configurable", {}).get(self._key)
            if isinstance(user, bool) or not isinstance(user, str | int | UUID):
                raise InvalidInput(
                    f'the run\'s config has no user under ["configurable"][{self._key!r}]; outside '
                    "a graph, use LogmemStore(mem.scope(user=...))"
                )
            return str(user)
        if self._label is None:
            return None
        labels = _fixed_labels(op)
        if len(labels) <= self._label:
            raise InvalidInput(
                f"this store takes the user from label {self._label} of a namespace, so every "
                "namespace and prefix must reach that label"
            )
        return labels[self._label]


def _fixed_labels(op: Op) -> tuple[str, ...]:
    if not isinstance(op, ListNamespacesOp):
        return op.namespace_prefix if isinstance(op, SearchOp) else op.namespace
    paths = [each.path for each in op.match_conditions or () if each.match_type == "prefix"]
    return max((tuple(takewhile("*".__ne__, path)) for path in paths), key=len, default=())
