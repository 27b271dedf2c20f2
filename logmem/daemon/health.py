"""What the daemon last saw. The event loop writes it, and the endpoints' threads only read it."""

import time
from collections.abc import Callable
from http import HTTPStatus

from logmem.admin import Status
from logmem_projections.fold.projector import reached

# Long enough that no pause of a busy host gets a working daemon killed.
STALLED_SECONDS = 60


class Health:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._beat = clock()
        self._observed = clock()
        self.status: Status | None = None
        # On a sharded log, `status` is the control log's, and these are the open shards'.
        self.shards: list[Status] = []
        self.broken_shards = 0
        self.rebalances = 0
        self.not_ready: str | None = "starting"
        self.folded = 0
        self.fold_rate = 0.0
        self.purged_events = 0
        self.unconsolidated = self.model_calls = self.model_tokens = 0
        self.last_purge = 0.0
        self.failures = dict.fromkeys(("open", "status", "index", "purge", "consolidate"), 0)

    def beat(self) -> None:
        self._beat = self._clock()

    def observe(self, status: Status, folded: int, following_error: str | None) -> None:
        now = self._clock()
        if self.status is not None and now > self._observed:
            self.fold_rate = (folded - self.folded) / (now - self._observed)
        self.not_ready = _hindrance(status, self.status, following_error)
        self.status, self.folded, self._observed = status, folded, now

    def liveness(self) -> tuple[HTTPStatus, str]:
        """A broker that is down is no reason to restart the daemon."""
        stalled = self._clock() - self._beat > STALLED_SECONDS
        return _verdict("the event loop has stalled" if stalled else None, "ok")

    def readiness(self) -> tuple[HTTPStatus, str]:
        return _verdict(self.not_ready, "ready")


def _hindrance(status: Status, earlier: Status | None, following_error: str | None) -> str | None:
    if status.ends is None:
        return "the log is unreachable"
    # Under steady writes the lag is never nil, so the mark is where the log ended a moment ago.
    mark = earlier.ends if earlier and earlier.ends else status.ends
    core, *others = status.projections
    # A halted projection stops only itself, so it must not take the host out of service.
    needed = [core, *(each for each in others if not each.halted)]
    if all(reached(each.cursors, mark) for each in needed):
        return None
    return "catching up" if following_error is None else "following the log is held up"


def _verdict(problem: str | None, otherwise: str) -> tuple[HTTPStatus, str]:
    code = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
    return code, f"{problem or otherwise}\n"
