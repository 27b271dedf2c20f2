"""Reading a user's own projection, which each shard folds for itself."""

from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from logmem.engine.options import Consistency
from logmem.shards.parts import Parts
from logmem_projections.errors import InvalidInput
from logmem_projections.query.base import Read
from logmem_projections.query.views import ViewValue


async def read(parts: Parts, name: str, query: Read[Any], consistency: Consistency | None) -> Any:
    control = parts.holdings.control
    declared = next(each for each in control.options.projections if each.name == name)

    def merged(key: str, values: list[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        if not callable(merge := getattr(declared, "merge", None)):
            raise InvalidInput(
                f"several shards hold the row {key!r:.80} of projection {name}; put the user in "
                "its keys, or give it a merge(key, values) method"
            )
        return merge(key, values)

    # The default may be any object, so a text that no row holds stands for it.
    absent = control.clock.nonce()
    asked = replace(query, default=absent) if isinstance(query, ViewValue) else query
    found = await parts.on_each(
        parts.shown, lambda _, part: part.read_projection(name, asked, consistency)
    )
    if isinstance(query, ViewValue):
        values = [value for value in found if value != absent]
        return merged(query.key, values) if values else query.default
    rows = groupby(sorted(chain.from_iterable(found), key=itemgetter(0)), itemgetter(0))
    return [(key, merged(key, [value for _, value in run])) for key, run in rows]
