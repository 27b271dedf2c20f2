"""An agent loop on sessions, tasks, prompt context and the stores. It needs no API key.

Run it as: python examples/agent_loop.py [FOLDER]
With a folder, a second run carries on where the first stopped.
"""

import asyncio
import json
import sys
from collections import Counter
from dataclasses import dataclass

import logmem
from logmem.agents import (
    DocumentStore,
    KeyValueStore,
    PromptContext,
    StateStore,
    Tasks,
    count_tokens,
)


@dataclass
class Booking:
    city: str
    seat: str
    paid: bool = False


async def model(prompt: list[dict]) -> dict:
    """Stands in for a chat API: it calls the tool, and then reports the result."""
    if prompt[-1]["role"] == "tool":
        return {"role": "assistant", "content": prompt[-1]["content"]}
    seat = "window" if any("window" in (each["content"] or "") for each in prompt) else "middle"
    arguments = json.dumps({"city": prompt[-1]["content"].split()[-1], "seat": seat})
    function = {"name": "book", "arguments": arguments}
    call = {"id": f"call_{len(prompt)}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


async def book(user: logmem.Memory, city: str, seat: str) -> str:
    """The agent's one tool."""
    number = str(await user.increment("travel", ["bookings"]))
    bookings = DocumentStore(user, Booking)
    await bookings.put(number, Booking(city, seat))
    await bookings.put_field(number, "paid", True)
    await KeyValueStore(user, "recent", ttl=3600).put("city", city)
    return f"Booked a {seat} seat to {city}."


async def answer(user: logmem.Memory, session: logmem.Session, request: str) -> str:
    context = PromptContext(user, system="You book travel.", search_memory=True, min_score=0.1)
    await session.add_message(request)
    while True:
        reply = await model(await context.messages(session=session))
        if not reply.get("tool_calls"):
            await session.add_message(reply)
            return reply["content"]
        results = []
        for call in reply["tool_calls"]:
            result = await book(user, **json.loads(call["function"]["arguments"]))
            results.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        await session.add_messages([reply, *results])  # One step, so a crash cannot part them.


async def main(folder: list[str]) -> None:
    async with logmem.open(*folder) as mem:
        ana = mem.scope(user="ana")
        await ana.remember("Always wants a window seat", id="seat", kind="fact")
        session = await ana.latest_session() or await ana.create_session()
        tasks, states = Tasks(ana, max_tasks=100), StateStore(ana, ttl=86400)
        events = tasks.watch(follow=False)

        for city in ("Lisbon", "Porto"):
            await tasks.create(f"Book me a seat to {city}")
        while task := await tasks.claim("worker-1"):
            state = await states.load("travel", session.id, {"turn": 0})
            state["turn"] += 1
            print(f"Turn {state['turn']}: {task.input}")
            for experience in await tasks.similar(task.input, limit=1):
                print(f"  Like an earlier task: {experience.input} ({experience.lesson})")
            done = await tasks.complete(task, await answer(ana, session, task.input))
            await tasks.distil(done)
            await states.save("travel", session.id, state)
            print(f"  {done.output}")

        window = await session.window(max_tokens=80)
        print(
            f"The session has {await session.count()} messages, "
            f"and the last {len(window)} fit in {count_tokens(window)} tokens."
        )
        print("Paid bookings:", len(await DocumentStore(ana, Booking).find({"paid": True})))
        seen = Counter([event.type async for event in events])
        kinds = ("task_created", "task_completed", "memory_distilled")
        print("Events:", ", ".join(f"{seen[kind]} {kind}" for kind in kinds))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:2]))
