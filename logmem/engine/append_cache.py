"""A handle's own latest appends, kept so that folding them needs no read of the log."""

from itertools import count

from logmem_projections.fold.projector import Cursors
from logmem_projections.format.events import Batch, Record

_MOST_BYTES = 2 * 1024 * 1024


class AppendCache:
    """Keeps this handle's latest appends, so that the follower need not read them back.

    It holds one run of consecutive records for each partition. Whatever it drops is still in the
    log.
    """

    def __init__(self) -> None:
        self._runs: dict[int, tuple[int, list[bytes]]] = {}
        self._epochs: dict[int, int] = {}
        self._bytes = 0

    def add(self, partition: int, start: int, values: list[bytes], epoch: int) -> None:
        # Without the leader's epoch, the folder could not say where a later loss began.
        self._epochs[partition] = epoch
        self._bytes += sum(map(len, values))
        run = self._runs.get(partition)
        if self._bytes > _MOST_BYTES:
            self._runs, self._bytes = {}, 0
        elif run and run[0] + len(run[1]) == start:
            run[1].extend(values)
        else:
            self._runs[partition] = (start, list(values))

    def take(self, cursors: Cursors) -> list[Batch]:
        """Return the batches that continue from `cursors`, and drop the rest."""
        runs, self._runs, self._bytes = self._runs, {}, 0
        epochs = self._epochs
        return [
            Batch(p, at, end, [*map(Record, count(at), values[at - start :])], epochs[p])
            for p, (start, values) in runs.items()
            if start <= (at := cursors[p]) < (end := start + len(values))
        ]
