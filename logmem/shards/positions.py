"""A watch's position on a sharded log: a place in each of the shards that it covers.

    LOG/SHARDS[/NUMBER-EPOCH...]:OFFSETS

SHARDS is one shard's number, or `all`. Only a shard whose epoch is not its first names it.
"""

import re
from typing import NamedTuple

from logmem_projections.errors import InvalidInput, LogMismatch
from logmem_projections.fold.projector import Cursors

_LOG_ID_LENGTH = 8
_OFFSETS = re.compile(r"\d{1,18}(\.\d{1,18})*", re.ASCII)
_NAME = re.compile(r"(\w+)/(all|\d{1,4})((?:/\d{1,4}-\w+)*)", re.ASCII)


class Place(NamedTuple):
    epoch: str
    cursors: Cursors

    @classmethod
    def of(cls, position: str) -> "Place":
        """Parse the position that one shard's watch gave."""
        name, _, offsets = position.rpartition(":")
        return cls(name.partition("-")[2], tuple(map(int, offsets.split("."))))


class Positions:
    def __init__(self, log_id: str, shards: int, partitions: int) -> None:
        self.start = Place("", (0,) * partitions)
        self._log = log_id[:_LOG_ID_LENGTH]
        self._shards = shards
        self._partitions = partitions

    def within_shard(self, place: Place) -> str:
        if not any(place.cursors):
            return "start"
        epoch = place.epoch and f"-{place.epoch}"
        return f"{self._log}{epoch}:{'.'.join(map(str, place.cursors))}"

    def joined(self, places: dict[int, Place]) -> str:
        """Join the shards' places, given in order of shard, into one position."""
        which = next(iter(places)) if len(places) == 1 else "all"
        epochs = "".join([f"/{n}-{place.epoch}" for n, place in places.items() if place.epoch])
        offsets = ".".join([str(offset) for place in places.values() for offset in place.cursors])
        return f"{self._log}/{which}{epochs}:{offsets}"

    def split(self, position: object, wanted: list[int]) -> dict[int, Place]:
        name, _, offsets = position.rpartition(":") if isinstance(position, str) else ("", "", "")
        if not name or not _OFFSETS.fullmatch(offsets):
            raise InvalidInput(
                f'after must be "start" or a change\'s position, not {position!r:.60}'
            )
        named, flat, size = _NAME.fullmatch(name), [*map(int, offsets.split("."))], self._partitions
        numbers = [int(named[2])] if named and named[2] != "all" else [*range(self._shards)]
        if named is None or named[1] != self._log or len(flat) != size * len(numbers):
            raise LogMismatch('that position is in another log; watch from "start", or from now')
        if not set(wanted) <= set(numbers):
            raise LogMismatch(
                "that position is of another user's shard; use one that a watch of this scope or "
                'a wider one gave, or "start"'
            )
        epochs = dict(re.findall(r"/(\d+)-(\w+)", named[3]))
        places = {
            number: Place(epochs.get(str(number), ""), tuple(flat[at * size : (at + 1) * size]))
            for at, number in enumerate(numbers)
        }
        return {number: places[number] for number in wanted}
