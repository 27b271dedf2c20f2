"""Real worker processes. A job is an async function of `tests.support.jobs`, or `module:name`."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


@asynccontextmanager
async def started(site, job, *arguments):
    """The process opens the store, prints a line, and waits for one before it does its job."""
    order = json.dumps([job, str(site.path), site.log, site.shards or None, arguments])
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.support.jobs", order),
        cwd=ROOT,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=2**24,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def begin(*processes):
    for process in processes:
        assert await process.stdout.readline() == b"ready\n"
    for process in processes:
        process.stdin.write(b"go\n")


async def result_of(process):
    lines = (await process.stdout.read()).splitlines()
    assert await process.wait() == 0
    return json.loads(lines[-1])


async def race(site, job, workers, *arguments):
    """Run `job(mem, number, *arguments)` in that many processes at once. Returns their results.

    On Kafka, half of them have a folder of their own, as other hosts would.
    """
    async with AsyncExitStack() as stack:
        processes = [
            await stack.enter_async_context(
                started(site.elsewhere(f"host-{n}") if n % 2 else site, job, n, *arguments)
            )
            for n in range(workers)
        ]
        await begin(*processes)
        return [await result_of(process) for process in processes]
