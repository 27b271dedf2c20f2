"""Reading and changing one place inside a named value. A path is a list of keys and indexes."""

import asyncio
import inspect
import random
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, cast

from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.named_state import NamedState, entry_after
from logmem.engine.options import Consistency
from logmem.runtime.timing import call_began, call_begun_at, deadline_in, seconds_until
from logmem_projections.errors import Conflict, InvalidInput
from logmem_projections.format import edits
from logmem_projections.format.edits import MISSING, Path
from logmem_projections.format.events import Edited
from logmem_projections.format.values import as_json, check_name, check_path
from logmem_projections.rows.types import Entry

_FIRST_BACKOFF = 0.002
_LONGEST_BACKOFF = 0.05


class Paths(NamedState):
    async def fetch_at(
        self, key: str, path: Path, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        steps = check_path(path)
        found = edits.value_at(await self.fetch_named(key, MISSING, consistency=consistency), steps)
        return default if found is MISSING else found

    async def set_at(
        self,
        key: str,
        path: Path,
        value: Any,
        *,
        if_version: int | None = None,
        ttl: Duration | None = None,
    ) -> Entry:
        """Objects on the way are created. Returns the whole entry as it stood right after."""
        event = self._edited(key, "set", path, value, if_version, ttl)
        return await self._decide(event, lambda outcome, whole: entry_after(event, outcome, whole))

    async def increment(
        self, key: str, path: Path = (), amount: float = 1, *, ttl: Duration | None = None
    ) -> Any:
        """Return the new number. A missing one counts as 0."""
        event = self._edited(key, "increment", path, amount, None, ttl)
        return await self._decide(event, lambda _, number: number)

    async def append_at(
        self, key: str, path: Path, value: Any, *, ttl: Duration | None = None
    ) -> int:
        """Return the list's new length. A missing list counts as empty."""
        event = self._edited(key, "append", path, value, None, ttl)
        return await self._decide(event, lambda _, length: cast(int, length))

    async def update_at(
        self,
        key: str,
        path: Path,
        function: Callable[[Any], Any],
        *,
        default: Any = None,
        ttl: Duration | None = None,
    ) -> Any:
        """Store `function(old)` and return it. `old` is `default` if there is none.

        The function may be async. It runs again whenever another writer got in first, until the
        handle's timeout brings `Conflict`.
        """
        steps = check_path(path)
        if not callable(function):
            raise InvalidInput("update_at needs a function of the old value; or use set_at")
        began, backoff = call_began(), _FIRST_BACKOFF
        deadline = began + self._backend.timeout
        while True:
            with call_begun_at(began):
                entry = await self.fetch_entry(key, consistency="fresh")
            called = deadline_in(0)
            old = edits.value_at(MISSING if entry is None else entry.value, steps)
            new = function(deepcopy(default) if old is MISSING else old)
            new = await new if inspect.isawaitable(new) else new
            began -= seconds_until(called)  # The function's own time is not the store's.
            event = self._edited(key, "set", steps, new, entry.version if entry else 0, ttl)
            try:
                with call_begun_at(began):
                    return await self._decide(event, lambda _, whole: edits.value_at(whole, steps))
            except Conflict:
                # Another round needs time for its write, or it would end in another error.
                if seconds_until(deadline) < backoff + self._backend.timeout / 10:
                    raise Conflict(
                        f"other writers kept changing {key!r} until the timeout; increment, "
                        "append_at and update_named never conflict, so prefer them"
                    ) from None
            await asyncio.sleep(random.uniform(0, backoff))
            backoff = min(backoff * 2, _LONGEST_BACKOFF)

    def _edited(
        self,
        key: str,
        op: Literal["set", "increment", "append"],
        path: Path,
        operand: Any,
        if_version: int | None,
        ttl: Duration | None,
    ) -> Edited:
        steps = check_path(path)
        operand = (
            arguments.plain_number(operand) if op == "increment" else as_json(operand, "value")
        )
        edits.check_operand(op, steps, operand)
        time, intent = self._backend.clock.stamp()
        return Edited(
            1,
            time,
            self._scope,
            check_name(key, "key"),
            op,
            steps,
            self._backend.redact(operand),
            intent=intent,
            if_version=if_version,
            expires=arguments.expiry(time, ttl),
        )
