"""Tokens and retention policies. They lie in logmem's own namespace, in a store's first log.

So every host agrees on them, and no `forget_all` of a user's scope or namespace reaches them.
"""

from contextlib import suppress
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from logmem_projections.errors import InvalidInput
from logmem_projections.format.events import RESERVED, Scope
from logmem_projections.format.values import check_name
from logmem_projections.query.base import Now, Query, Read
from logmem_projections.query.entries import FetchEntry, ListReserved
from logmem_projections.rows import keys
from logmem_projections.rows.types import unpack_named
from logmem_projections.storage.scans import Budget, Transaction, streams

_T = TypeVar("_T")
Rights: TypeAlias = Literal["read", "write", "admin"]

OWN = Scope(RESERVED)
TOKENS = RESERVED + "token/"
POLICY = RESERVED + "retention"
# A server trusts a check of a token for this long, and a revocation waits for as long. So no server
# takes a token once that has returned, and yet few requests wait for the log.
LEASE_SECONDS = 0.25
_AGES = ("idle_sessions", "checkpoints", "receipts")


class Grant(Struct, frozen=True):
    """What a token allows."""

    id: str
    scope: Scope
    rights: Rights
    name: str | None
    created: datetime
    expires: datetime | None


class Retention(Struct, frozen=True, kw_only=True, repr_omit_defaults=True):
    """How long a namespace keeps each sort of data. A field that is left out ends nothing."""

    kinds: dict[str, timedelta] = {}
    idle_sessions: timedelta | None = None
    checkpoints: timedelta | None = None
    receipts: timedelta | None = None


class StoreWide(Read[_T]):
    """A read about its scope that the store's first log answers, whichever shard has the scope."""

    hides_idle = False


class Tokens(StoreWide[list[Grant]]):
    """The live tokens of the scope and those below it, oldest first."""

    def run(self, txn: Transaction, now: Now, budget: Budget) -> list[Grant]:
        entries = ListReserved(OWN, TOKENS).run(txn, now, budget)
        grants = (msgspec.convert(entry.value, Grant) for entry in entries)
        return sorted((g for g in grants if self.scope.covers(g.scope)), key=attrgetter("created"))


class PolicyOf(StoreWide[Retention]):
    def run(self, txn: Transaction, now: Now, budget: Budget) -> Retention:
        entry = FetchEntry(home_of_policy(self.scope), POLICY).run(txn, now, budget)
        return _stored(entry and entry.value)


class Policies(Query[dict[str, Retention]]):
    """By namespace, those that end anything."""

    hides_idle = False

    def run(self, txn: Transaction, now: Now, budget: Budget) -> dict[str, Retention]:
        head, pattern = keys.NAMED + keys.token(RESERVED), (None, keys.ABSENT, keys.ABSENT)
        rows = (
            txn.get(keys.named_key(each, POLICY)) for each in streams(txn.cursor(), head, pattern)
        )
        found = {str(r.scope.user): _stored(r.value) for r in map(unpack_named, filter(None, rows))}
        return {name: policy for name, policy in found.items() if policy != Retention()}


def home_of_policy(scope: Scope) -> Scope:
    return Scope(RESERVED, scope.namespace)


def limit_for(policy: Retention, kind: str | None) -> str | None:
    """The entry of `kinds` that covers a memory of this kind."""
    names = (kind, "message") if kind and kind.startswith("message:") else (kind,)
    return next((name for name in names if name in policy.kinds), None)


def checked_policy(policy: object) -> Retention:
    if not isinstance(policy, Retention) or not isinstance(policy.kinds, dict):
        raise InvalidInput(
            'the policy must be like logmem.Retention(kinds={"message": timedelta(days=90)}), '
            f"not {policy!r:.80}"
        )
    ages = [
        (f"kinds[{check_name(kind, 'a kind')!r:.60}]", age) for kind, age in policy.kinds.items()
    ]
    ages += [(name, age) for name in _AGES if (age := getattr(policy, name)) is not None]
    for what, age in ages:
        if not isinstance(age, timedelta) or not timedelta(0) < age <= timedelta(days=10**6):
            raise InvalidInput(
                f"{what} must be a positive timedelta, such as timedelta(days=90), not "
                f"{age!r:.60}; leave it out to keep that data for good"
            )
    return policy


def in_seconds(policy: Retention) -> dict[str, Any]:
    """The policy as the log, the server and the command line spell it."""
    ages = {name: (age := getattr(policy, name)) and age.total_seconds() for name in _AGES}
    return {"kinds": {kind: age.total_seconds() for kind, age in policy.kinds.items()}, **ages}


def from_seconds(fields: dict[str, Any]) -> Retention:
    kinds = {kind: timedelta(seconds=age) for kind, age in fields.get("kinds", {}).items()}
    ages = {name: timedelta(seconds=fields[name]) for name in _AGES if fields.get(name) is not None}
    return checked_policy(Retention(kinds=kinds, **ages))


def _stored(value: Any) -> Retention:
    # Another program may have written anything there, and that must end nothing.
    with suppress(AttributeError, TypeError, ValueError, OverflowError):
        return from_seconds(value)
    return Retention()
