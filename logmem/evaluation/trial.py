"""Trying a user's model on a labelled set: what it cost, and whether it did well enough."""

import time
from typing import Any

from logmem.agents import Consolidator
from logmem.api.memory import Memory
from logmem_projections.errors import InvalidInput, Unavailable

# These are a rule of thumb for the sample, where they allow two slips of each sort.
_LEAST_HELD, _MOST_STALE = 0.85, 0.2
GOOD_ENOUGH = (
    f"That takes has_fact of {_LEAST_HELD} or more, stale_fact of {_MOST_STALE} or less, "
    "and no failure."
)
# A local model on a CPU can take minutes over one call.
_PATIENCE_SECONDS = 900


class ModelTrial:
    def __init__(self, model: Any, steering: dict[str, Any]) -> None:
        self._model, self._steering = model, steering
        self.calls = self.tokens = 0
        self.seconds = 0.0
        self.error: str | None = None
        self._waiting: dict[str | None, int] = {}

    @property
    def waiting(self) -> int:
        """How many conversations the model has failed on."""
        return sum(self._waiting.values())

    async def consolidate(self, scope: Memory) -> None:
        if scope.user is None:
            raise InvalidInput('facts belong to a user, so give each line of the set a "user"')
        began = time.monotonic()
        done = await Consolidator(
            scope, self._model, timeout=_PATIENCE_SECONDS, **self._steering
        ).run()
        if done.error and not (done.tokens or self.tokens):
            raise Unavailable(f"the model gave no answer; {done.error}")
        self.seconds += time.monotonic() - began
        self.calls += done.calls
        self.tokens += done.tokens
        self._waiting[scope.user], self.error = done.waiting, done.error or self.error

    def is_good_enough(self, figures: dict[str, float]) -> bool:
        is_right = figures["has_fact"] >= _LEAST_HELD and figures["stale_fact"] <= _MOST_STALE
        return is_right and not self.waiting
