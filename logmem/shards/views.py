"""Reading a user's own projection, which each shard folds for itself."""

from itertools import chain, groupby
from operator import itemgetter
from typing import Any

from logmem.engine.backend import no_such_projection
from logmem.engine.options import Consistency
from logmem.shards.parts import Parts
from logmem_projections.errors import InvalidInput
from logmem_projections.query.views import ViewRead


async def read(
    parts: Parts, query: ViewRead, consistency: Consistency | None
) -> list[tuple[str, Any]]:
    name, projections = query.projection, parts.cache.control.options.projections
    if (declared := next((each for each in projections if each.name == name), None)) is None:
        raise no_such_projection(name)

    def merged(key: str, values: list[Any]) -> Any:
        if len(values) == 1:
            return values[0]
        if not callable(merge := getattr(declared, "merge", None)):
            raise InvalidInput(
                f"several shards hold the row {key!r:.80} of projection {name}; put the user in "
                "its keys, or give it a merge(key, values) method"
            )
        return merge(key, values)

    found = await parts.on_each(parts.cache.shown, lambda _, shard: shard.read(query, consistency))
    rows = groupby(sorted(chain.from_iterable(found), key=itemgetter(0)), itemgetter(0))
    return [(key, merged(key, [value for _, value in run])) for key, run in rows]
