"""Named state: whole values, merge patches, compare-and-set, and edits at a path in a value.

A path is a list of keys and indexes.
"""

import asyncio
import inspect
import random
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Literal, TypeVar, cast

from logmem.api import arguments
from logmem.api.arguments import Duration, Limit, Name, Version, Where
from logmem.api.scoped import ScopedHandle
from logmem.engine.backend import History, Write, result_of
from logmem.engine.options import Consistency
from logmem.runtime.timing import (
    call_began,
    call_begun_at,
    deadline_in,
    one_deadline,
    seconds_until,
)
from logmem_projections.errors import Conflict, InvalidInput
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.format import edits
from logmem_projections.format.edits import MISSING, Path
from logmem_projections.format.events import Edited, Patched, Set, Unset
from logmem_projections.format.values import as_json, check_name, check_path
from logmem_projections.query.entries import FetchEntry, ListEntries
from logmem_projections.rows.types import Entry

_T = TypeVar("_T")

_FIRST_BACKOFF = 0.002
_LONGEST_BACKOFF = 0.05


class NamedState(ScopedHandle):
    async def set_named(
        self,
        key: Name,
        value: Any,
        *,
        if_version: Version | None = None,
        ttl: Duration | None = None,
    ) -> Entry:
        """Replace the value and its ttl. `if_version=0` means only if the key is absent."""
        key = check_name(key, "key")
        json, binary = arguments.payload(value, "value", self._backend.redact)
        time, intent = self._backend.clock.stamp()
        expires = arguments.expiry(time, ttl)
        stored = json if binary is None else binary
        event = Set(
            1,
            time,
            self._scope,
            key,
            json,
            binary,
            intent=intent,
            if_version=if_version,
            expires=expires,
        )
        return await self._decide(
            event,
            # There is an answer where a server's redactor changed the value, or it is forgotten.
            lambda outcome, answer: Entry(
                key, stored if answer is MISSING else answer, outcome.version, time, expires
            ),
            certain=if_version is None,
        )

    async def update_named(
        self,
        key: Name,
        patch: Any,
        *,
        if_version: Version | None = None,
        ttl: Duration | None = None,
    ) -> Entry:
        """Apply an RFC 7386 merge patch, and return the entry as it stood right after it."""
        key = check_name(key, "key")
        if isinstance(patch, bytes):
            raise InvalidInput("a merge patch is JSON, not bytes; use set_named to store bytes")
        patch = self._backend.redact(as_json(patch, "patch"))
        time, intent = self._backend.clock.stamp()
        expires = arguments.expiry(time, ttl)
        event = Patched(
            1, time, self._scope, key, patch, intent=intent, if_version=if_version, expires=expires
        )
        return await self._decide(event, lambda outcome, value: _entry_after(event, outcome, value))

    @one_deadline
    async def forget_named(self, key: Name, *, if_version: Version | None = None) -> bool:
        """Remove the key, and return whether it was there."""
        key = check_name(key, "key")
        time, intent = self._backend.clock.stamp()
        event = Unset(2, time, self._scope, key, if_version, intent=intent)

        def was_there(outcome: Outcome, _: Any) -> bool:
            if if_version and outcome.verdict == Verdict.EXPIRED:
                raise _conflict(event, 0)
            return outcome.verdict == Verdict.APPLIED

        return await self._decide(event, was_there)

    async def fetch_named(
        self, key: Name, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        read = FetchEntry(self._scope, check_name(key, "key"))
        entry = await self._backend.read(read, consistency)
        return default if entry is None else entry.value

    async def fetch_entry(
        self, key: Name, *, consistency: Consistency | None = None
    ) -> Entry | None:
        """The entry of this exact scope's key."""
        return await self._backend.read(
            FetchEntry(self._scope, check_name(key, "key")), consistency
        )

    async def list_named(
        self,
        prefix: str = "",
        *,
        limit: Limit | None = None,
        after: Name | None = None,
        reverse: bool = False,
        consistency: Consistency | None = None,
    ) -> list[Entry]:
        """This exact scope's entries in key order."""
        return await self._entries(prefix, None, limit, after, reverse, consistency)

    async def find_named(
        self,
        where: Where,
        *,
        prefix: str = "",
        limit: Limit | None = None,
        after: Name | None = None,
        reverse: bool = False,
        consistency: Consistency | None = None,
    ) -> list[Entry]:
        """This exact scope's entries whose values are objects that match `where`."""
        where = arguments.where_of(where)
        return await self._entries(prefix, where, limit, after, reverse, consistency)

    async def history(
        self, key: Name, *, limit: Limit | None = None, consistency: Consistency | None = None
    ) -> list[Change]:
        """The key's changes, oldest first, or the last `limit`. This scans a partition's log."""
        arguments.check_count(limit, "limit")
        key = check_name(key, "key")
        return await self._backend.read(History(self._scope, key, limit), consistency)

    async def fetch_at(
        self, key: Name, path: Path, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        steps = check_path(path)
        found = edits.value_at(await self.fetch_named(key, MISSING, consistency=consistency), steps)
        return default if found is MISSING else found

    async def set_at(
        self,
        key: Name,
        path: Path,
        value: Any,
        *,
        if_version: Version | None = None,
        ttl: Duration | None = None,
    ) -> Entry:
        """Objects on the way are created. Returns the whole entry as it stood right after."""
        event = self._edited(key, "set", path, value, if_version, ttl)
        return await self._decide(event, lambda outcome, whole: _entry_after(event, outcome, whole))

    async def increment(
        self, key: Name, path: Path = (), amount: float = 1, *, ttl: Duration | None = None
    ) -> Any:
        """Return the new number. A missing one counts as 0."""
        event = self._edited(key, "increment", path, amount, None, ttl)
        return await self._decide(event, lambda _, number: number)

    async def append_at(
        self, key: Name, path: Path, value: Any, *, ttl: Duration | None = None
    ) -> int:
        """Return the list's new length. A missing list counts as empty."""
        event = self._edited(key, "append", path, value, None, ttl)
        return await self._decide(event, lambda _, length: cast(int, length))

    async def update_at(
        self,
        key: Name,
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

    async def _entries(
        self,
        prefix: str,
        where: dict[str, Any] | None,
        limit: int | None,
        after: str | None,
        reverse: bool,
        consistency: Consistency | None,
    ) -> list[Entry]:
        prefix = "" if prefix == "" else check_name(prefix, "prefix")
        after = None if after is None else check_name(after, "after")
        arguments.check_count(limit, "limit")
        read = ListEntries(self._scope, prefix, after, where, limit, bool(reverse))
        return await self._backend.read(read, consistency)

    async def _decide(
        self,
        event: Set | Patched | Edited | Unset,
        result: Callable[[Outcome, Any], _T],
        *,
        certain: bool = False,
    ) -> _T:
        arguments.check_count(event.if_version, "if_version")

        def interpret(outcome: Outcome, answer: Any) -> _T:
            if outcome.verdict == Verdict.CONFLICT:
                raise _conflict(event, outcome.version)
            if outcome.verdict == Verdict.REFUSED:
                raise InvalidInput(f"cannot change {event.key!r}: {outcome.reason}")
            return result(outcome, answer)

        write = Write([event], decides=True, certain=certain)
        return await result_of(self._backend.write(write), interpret)


def _entry_after(event: Patched | Edited, outcome: Outcome, value: Any) -> Entry:
    return Entry(event.key, value, outcome.version, event.time, outcome.expires)


def _conflict(event: Set | Patched | Edited | Unset, version: int) -> Conflict:
    found = f"is at version {version}" if version else "is absent"
    wanted = f"at version {event.if_version}" if event.if_version else "absent"
    return Conflict(f"{event.key!r} {found}, not {wanted}; fetch it and try again")
