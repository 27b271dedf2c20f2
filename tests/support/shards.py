from itertools import count

from logmem_projections.format.events import Scope
from logmem_projections.format.routing import shard_of


def users_by_shard(shards):
    """One name for each."""
    names = (f"user-{number}" for number in count())
    return [
        next(n for n in names if shard_of(Scope("default", n), shards) == shard)
        for shard in range(shards)
    ]


def stored(folder):
    return sorted(
        int(path.name) for path in folder.glob("projection/shards/*[0-9]") if path.name.isdecimal()
    )
