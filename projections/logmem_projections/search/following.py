"""What a scope's index has yet to take from the core projection."""

from collections.abc import Iterable
from itertools import islice, product
from typing import NamedTuple

from logmem_projections.fold import index_feed
from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Scope
from logmem_projections.query import recall
from logmem_projections.rows import keys
from logmem_projections.rows.keys import ABSENT, DIGEST_BYTES, HASHED, OFFSET
from logmem_projections.search import layout
from logmem_projections.search.layout import NUMBER, Head
from logmem_projections.storage.scans import Budget, Transaction, rows_under

# Comparing one memory costs about as much as passing over this many changes.
_CHANGES_PER_MEMORY = 4
_ALWAYS_CHEAP = 256


class Plan(NamedTuple):
    """The memories to look at again, to bring an index at `revision` level with `cursors`."""

    scope: Scope
    revision: bytes
    cursors: Cursors
    stale: list[bytes]
    done: int = 0


def stale_keys(
    core: Transaction,
    txn: Transaction,
    index: bytes,
    head: Head,
    cursors: Cursors,
    now: int,
    budget: Budget,
) -> list[bytes]:
    """The memories to look at again, each conversation's in log order.

    Costs the lesser of what was written since the head's cursors and the scope's own size.
    """
    stale: set[bytes] | None = None
    if head.cursors is not None:
        behind = sum(cursors) - sum(head.cursors)
        if behind <= _ALWAYS_CHEAP + _CHANGES_PER_MEMORY * head.live:
            budget.spend(max(behind, 0))
            stale = _changed(core, head.scope, head.cursors, cursors)
    if stale is None:
        stale = _differing(core, txn, index, head.scope, budget)
    if head.next_expiry is not None and head.next_expiry <= now:
        prefix = layout.EXPIRING + index
        for key, _ in rows_under(txn, prefix):
            if OFFSET.unpack_from(key, len(prefix))[0] > now:
                break
            budget.spend(1)
            stale.add(layout.memory_key(txn, index, *NUMBER.unpack(key[-NUMBER.size :])))
    return sorted(stale, key=lambda key: key[-OFFSET.size :])


def scopes_holding(changed: Iterable[bytes]) -> set[tuple[bytes, ...]]:
    """The tokens of every scope that covers one of these MEMORIES keys."""
    owners = map(_owner, {key[: -OFFSET.size] for key in changed})
    return {
        wider
        for namespace, *names in owners
        for wider in product([namespace], *[{ABSENT, name} for name in names])
    }


def _covers(scope: Scope, owner: tuple[bytes, ...]) -> bool:
    wanted = keys.tokens(scope)[:4]
    return all(name in (ABSENT, held) for name, held in zip(wanted, owner, strict=True))


def _changed(core: Transaction, scope: Scope, seen: Cursors, cursors: Cursors) -> set[bytes] | None:
    names = keys.tokens(scope)
    user, agent, conversation = names.wanted()
    changed = index_feed.between(
        core, seen, cursors, user or conversation or agent or names.namespace
    )
    return changed and {key for key in changed if _covers(scope, _owner(key))}


def _differing(
    core: Transaction, txn: Transaction, index: bytes, scope: Scope, budget: Budget
) -> set[bytes]:
    """Keys that only one side has, and those with feedback, which may have grown."""
    held = set(islice(recall.memory_keys(core, scope), budget.left + 1))
    budget.spend(len(held))
    prefix = layout.SLOTS + index
    rows = islice(rows_under(txn, prefix), budget.left + 1)
    indexed = {key[len(prefix) :] for key, _ in rows}
    budget.spend(len(indexed))
    stale = held ^ indexed
    for stream in {key[: -OFFSET.size] for key in indexed}:
        for key, _ in rows_under(core, keys.FEEDBACK + stream):
            budget.spend(1)
            stale.add(key[len(keys.FEEDBACK) :][: len(stream) + OFFSET.size])
    return stale


def _owner(key: bytes) -> tuple[bytes, ...]:
    names = []
    start = len(keys.MEMORIES)
    for _ in range(4):
        end = start + 1 + (DIGEST_BYTES if key[start] == HASHED else key[start])
        names.append(key[start:end])
        start = end
    namespace, conversation, user, agent = names
    return namespace, user, agent, conversation
