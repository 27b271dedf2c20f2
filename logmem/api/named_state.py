"""Named state: whole values, merge patches and compare-and-set."""

from collections.abc import Callable
from typing import Any, TypeVar

from logmem.api import arguments
from logmem.api.arguments import Duration
from logmem.api.scoped import ScopedHandle
from logmem.engine.backend import History, Write, result_of
from logmem.engine.options import Consistency
from logmem.runtime.timing import one_deadline
from logmem_projections.errors import Conflict, InvalidInput
from logmem_projections.fold.effects import Change
from logmem_projections.fold.outcomes import Outcome, Verdict
from logmem_projections.format.edits import MISSING
from logmem_projections.format.events import Edited, Patched, Set, Unset
from logmem_projections.format.values import as_json, check_name
from logmem_projections.query.entries import FetchEntry, ListEntries
from logmem_projections.rows.types import Entry

_T = TypeVar("_T")


class NamedState(ScopedHandle):
    async def set_named(
        self, key: str, value: Any, *, if_version: int | None = None, ttl: Duration | None = None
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
        self, key: str, patch: Any, *, if_version: int | None = None, ttl: Duration | None = None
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
        return await self._decide(event, lambda outcome, value: entry_after(event, outcome, value))

    @one_deadline
    async def forget_named(self, key: str, *, if_version: int | None = None) -> bool:
        """Return whether it was there."""
        key = check_name(key, "key")
        time, intent = self._backend.clock.stamp()
        event = Unset(2, time, self._scope, key, if_version, intent=intent)

        def was_there(outcome: Outcome, _: Any) -> bool:
            if if_version and outcome.verdict == Verdict.EXPIRED:
                raise _conflict(event, 0)
            return outcome.verdict == Verdict.APPLIED

        return await self._decide(event, was_there)

    async def fetch_named(
        self, key: str, default: Any = None, *, consistency: Consistency | None = None
    ) -> Any:
        read = FetchEntry(self._scope, check_name(key, "key"))
        entry = await self._backend.read(read, consistency)
        return default if entry is None else entry.value

    async def fetch_entry(
        self, key: str, *, consistency: Consistency | None = None
    ) -> Entry | None:
        return await self._backend.read(
            FetchEntry(self._scope, check_name(key, "key")), consistency
        )

    async def list_named(
        self,
        prefix: str = "",
        *,
        limit: int | None = None,
        after: str | None = None,
        reverse: bool = False,
        consistency: Consistency | None = None,
    ) -> list[Entry]:
        """This exact scope's entries in key order. `after` is the last key of the page before."""
        return await self._entries(prefix, None, limit, after, reverse, consistency)

    async def find_named(
        self,
        where: dict[str, Any],
        *,
        prefix: str = "",
        limit: int | None = None,
        after: str | None = None,
        reverse: bool = False,
        consistency: Consistency | None = None,
    ) -> list[Entry]:
        """As `list_named`, for values that are objects which match `where`."""
        where = arguments.where_of(where)
        return await self._entries(prefix, where, limit, after, reverse, consistency)

    async def history(
        self, key: str, *, limit: int | None = None, consistency: Consistency | None = None
    ) -> list[Change]:
        """The key's changes, oldest first, or the last `limit`. This scans a partition's log."""
        arguments.check_count(limit, "limit")
        key = check_name(key, "key")
        return await self._backend.read(History(self._scope, key, limit), consistency)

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


def entry_after(event: Patched | Edited, outcome: Outcome, value: Any) -> Entry:
    return Entry(event.key, value, outcome.version, event.time, outcome.expires)


def _conflict(event: Set | Patched | Edited | Unset, version: int) -> Conflict:
    found = f"is at version {version}" if version else "is absent"
    wanted = f"at version {event.if_version}" if event.if_version else "absent"
    return Conflict(f"{event.key!r} {found}, not {wanted}; fetch it and try again")
