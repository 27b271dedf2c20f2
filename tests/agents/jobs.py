"""What worker processes do with the layers."""

import asyncio
import dataclasses

from logmem.agents import DocumentStore, Tasks

Tally = dataclasses.make_dataclass("Tally", [(f"w{n}", int, 0) for n in range(4)])


async def drain(mem, worker):
    tasks, claimed = Tasks(mem.scope(agent="queue")), []
    while task := await tasks.claim(f"worker-{worker}", lease=600):
        claimed.append(task.input)
        await tasks.complete(task, task.input * 2)
    return claimed


async def claim_and_hang(mem):
    task = await Tasks(mem).claim("doomed", lease=600)
    print(task.id, flush=True)
    await asyncio.Event().wait()


async def live_one_task(mem):
    tasks = Tasks(mem.scope(user="ana"))
    task = await tasks.create("book a flight")
    await tasks.distil(await tasks.complete(await tasks.claim(), "booked"))
    return task.id


async def add_pairs(mem, worker, times):
    session = mem.scope(user="ana").session("shared")
    for number in range(times):
        await session.add_messages([f"{worker} {number} ask", f"{worker} {number} answer"])


async def put_own_field(mem, worker, times):
    tallies = DocumentStore(mem, Tally)
    for number in range(1, times + 1):
        await tallies.put_field("t", f"w{worker}", number)
        assert await tallies.get_field("t", f"w{worker}") == number
