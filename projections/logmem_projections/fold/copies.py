"""A purge's plan, put to use for a copy of the log that holds nothing dead."""

from datetime import datetime

from logmem_projections.fold.erasure import Plan
from logmem_projections.fold.projector import events_in, mentioning
from logmem_projections.format.events import RESERVED, Batch, Forgotten, KeyWrite, Remembered
from logmem_projections.rows import keys

# The offset of an item that is gone, and when it was written, if that is known.
Erased = list[tuple[int, datetime | None]]


def erased_in(plan: Plan, batch: Batch, kept: Batch, seen: set[bytes]) -> Erased:
    """The memories, named keys and tokens that a batch once held, and that its copy leaves out.

    `seen` carries their names from one batch to the next.
    """
    found: Erased = []
    partitions, alive = plan.projector.source.header.partitions, {r.offset for r in kept.records}
    dead = batch._replace(records=[each for each in batch.records if each.offset not in alive])
    with plan.projector.rows.read() as txn:
        for record, event in events_in(dead, partitions):
            if isinstance(event, Remembered):
                name = keys.tokens(event.scope).id_key(event.id)
            elif isinstance(event, KeyWrite) and _is_an_item(event.key):
                name = keys.named_key(keys.tokens(event.scope).named, event.key)
            else:
                continue
            if not txn.get(name) and name not in seen:
                seen.add(name)
                found.append((record.offset, event.time))
    # A tombstone still tells of a memory that a purge has removed.
    for _, event in events_in(mentioning(kept, "forgotten"), partitions):
        if isinstance(event, Forgotten) and event.target is not None:
            name = keys.tokens(event.scope).id_key(event.id)
            found += [(event.target, None)] * (name not in seen)
            seen.add(name)
    return found


def _is_an_item(key: str) -> bool:
    return not key.startswith(RESERVED) or key.startswith(RESERVED + "token/")
