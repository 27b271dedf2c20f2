"""Calls under load, each recorded with its times, and a check that they could have happened."""

import asyncio
import bisect
import itertools
import math
from dataclasses import dataclass
from typing import Any

import logmem
from tests.support import raw


@dataclass
class Call:
    what: str
    began: float
    ended: float = math.inf
    result: Any = None
    error: Exception | None = None


class History:
    def __init__(self):
        self.calls = []
        self.longest = 0
        self.stopping = False
        self._numbers = itertools.count()
        self._now = asyncio.get_running_loop().time

    async def keep_calling(self, mem, pause=0.01):
        while not self.stopping:
            name = str(next(self._numbers))
            await self.record(f"remember {name}", mem.scope(conversation=name).remember(name))
            await self.record("increment", mem.increment("n"))
            await self.record("read", mem.fetch_named("n", 0))
            await asyncio.sleep(pause)

    async def record(self, what, running):
        self.calls.append(call := Call(what, self._now()))
        try:
            call.result, call.ended = await running, self._now()
        except (logmem.Unavailable, logmem.OutcomeUnknown) as error:
            call.error = error
        self.longest = max(self.longest, self._now() - call.began)
        return call

    async def progress(self, increments=50):
        """Wait for a good run of calls that began after now."""
        first = len(self.calls)

        async def flowing():
            return (
                sum(c.ended < math.inf for c in self.calls[first:] if c.what == "increment")
                > increments
            )

        await raw.eventually(flowing, 120)

    async def settle_doubts(self):
        for call in self.calls:
            if isinstance(call.error, logmem.OutcomeUnknown):
                call.result, call.ended = await call.error.retry(), self._now()

    def check(self, total, contents):
        done = [call for call in self.calls if call.ended < math.inf]
        remembered = [call.what.split()[1] for call in done if call.what.startswith("remember")]
        assert sorted(contents) == sorted(remembered)
        increments = sorted((c for c in done if c.what == "increment"), key=lambda c: c.result)
        assert [call.result for call in increments] == list(range(1, total + 1))
        # Linearizable: each call sees at least what any call that ended before it saw.
        counted = sorted(
            (c for c in done if c.what in ("increment", "read")), key=lambda c: c.ended
        )
        ends = [call.ended for call in counted]
        floors = [0, *itertools.accumulate((call.result for call in counted), max)]
        for call in counted:
            floor = floors[bisect.bisect_left(ends, call.began)]
            assert call.result >= floor + (call.what == "increment")
            assert call.result == 0 or increments[call.result - 1].began <= call.ended
