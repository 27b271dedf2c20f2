"""What worker processes do. See processes.py."""

import asyncio
import itertools
import json
import pkgutil
import select
import sys

import logmem
from logmem import admin


async def patch_fields(mem, worker, times):
    for number in range(times):
        entry = await mem.update_named("shared", {f"{worker}-{number}": number})
        assert entry.value[f"{worker}-{number}"] == number


async def claim(mem, worker):
    try:
        await mem.set_named("claim", worker, if_version=0)
    except logmem.Conflict:
        return False
    return True


async def count_up(mem, worker, how, times):
    steps = {
        "increment": lambda: mem.increment("game", ["score"]),
        "append_at": lambda: mem.append_at("game", ["score"], worker),
        "update_at": lambda: mem.update_at("game", ["score"], lambda n: n + 1, default=0),
    }
    return [await steps[how]() for _ in range(times)]


async def write_until_killed(mem, name):
    """Prints a line after each acknowledgement."""
    chat = mem.scope(user="ana", conversation=name)
    for number in itertools.count():
        await chat.remember(f"note {number}", id=str(number))
        print("remembered", number, flush=True)
        print("counted", await chat.increment("count"), flush=True)
        await chat.remember(f"secret {number}", id=f"secret-{number}")
        await chat.forget(f"secret-{number}")
        print("forgot", number, flush=True)


async def work_until_told(mem, worker):
    """Writes, and checks that it reads its writes, until another line arrives."""
    chat = mem.scope(user="ana", conversation=f"c{worker}")
    done = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        await chat.remember(done)
        assert (await chat.recall(limit=1))[0].content == done
        assert await chat.forget(await chat.remember("short-lived"))
        done += 1
        assert await chat.increment("done") == done
        await mem.increment("total")
        assert await chat.count(consistency="local") == done
    return done


async def maintain_until_killed(mem, operation):
    while True:
        await getattr(admin, operation)(mem)


async def main(job, path, log, shards, arguments):
    function = pkgutil.resolve_name(job) if ":" in job else globals()[job]
    async with logmem.open(path, log=log, shards=shards, timeout=60) as mem:
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        print(json.dumps(await function(mem, *arguments)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
