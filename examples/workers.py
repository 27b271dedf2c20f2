"""Several processes share one store, and patch one key at once without losing an update.

Run it as: python examples/workers.py FOLDER
"""

import asyncio
import sys
from concurrent.futures import ProcessPoolExecutor

import logmem

WORKERS = 4
FARES_EACH = 50


async def check_fares(path: str, worker: int) -> None:
    async with logmem.open(path) as mem:
        search = mem.scope(agent="fares", conversation="spring")
        for number in range(FARES_EACH):
            flight, price = f"LM{worker}{number:02}", 90 + number
            await search.remember(f"Flight {flight} costs {price} euros", kind="fare")
            await search.update_named("prices", {flight: price})


def work(path: str, worker: int) -> None:
    asyncio.run(check_fares(path, worker))


async def report(path: str) -> None:
    async with logmem.open(path) as mem:
        search = mem.scope(agent="fares", conversation="spring")
        memories, prices = await search.count(), await search.fetch_named("prices")
    print(f"{WORKERS} workers wrote {memories} memories, and {len(prices)} fields of one key.")
    if len(prices) != WORKERS * FARES_EACH:
        sys.exit("An update is missing.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder = sys.argv[1]
    with ProcessPoolExecutor(WORKERS) as pool:
        list(pool.map(work, [folder] * WORKERS, range(1, WORKERS + 1)))
    asyncio.run(report(folder))
