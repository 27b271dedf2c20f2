"""Making many writes at once, so that they share commits."""

import asyncio
from collections.abc import Awaitable, Iterable
from itertools import islice

from logmem import OutcomeUnknown

_AT_ONCE = 500


async def together(writes: Iterable[Awaitable[object]]) -> None:
    """Returns or raises only once none is under way. `writes` should be lazy."""
    waiting = iter(writes)
    landed = False
    while group := list(islice(waiting, _AT_ONCE)):
        results = await asyncio.gather(*group, return_exceptions=True)
        failures = [result for result in results if isinstance(result, BaseException)]
        landed = landed or len(failures) < len(results)
        if failures and (landed or any(isinstance(each, OutcomeUnknown) for each in failures)):
            # The first error alone would promise that nothing was written, or retry only itself.
            cause = str(failures[0]).partition(". `await")[0]
            raise OutcomeUnknown(
                f"only part of this call may have landed, and it is safe to repeat: {cause}"
            ) from failures[0]
        if failures:
            raise failures[0]
