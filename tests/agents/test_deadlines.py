"""The layers' calls keep to one timeout, however many steps they take. The clock is simulated."""

import asyncio
import inspect
from dataclasses import dataclass

import pytest

from logmem.agents import DocumentStore, PromptContext, Session, Sessions, Tasks, checkpoints
from logmem.integrations.openai_agents import LogmemSession
from tests.simulation import machine
from tests.simulation.test_deadlines import TIMEOUT, seconds_taken


@dataclass
class Trip:
    nights: int = 1


def limited(mem):
    return Sessions(mem, idle_ttl=3600, max_sessions=1)


ROW = checkpoints.Row(checkpoints.Place("t", "", "2"), "1", ("json", b""), ("json", b""))
CALLS = {
    "Sessions.create": lambda m, t: limited(m).create(),
    "Sessions.get": lambda m, t: limited(m).get("c"),
    "Sessions.find": lambda m, t: limited(m).find(),
    "Sessions.latest": lambda m, t: limited(m).latest(),
    "Session.add_message": lambda m, t: limited(m).session("d").add_message("x", id="x"),
    "Session.add_messages": lambda m, t: limited(m).session("d").add_messages(["x"]),
    "Session.replace": lambda m, t: limited(m).session("c").replace(["x"], read=["hello"]),
    **{
        f"Session.{name}": lambda m, t, name=name: getattr(limited(m).session("c"), name)()
        for name in ("clear", "count", "delete", "exists", "messages", "window")
    },
    "Tasks.create": lambda m, t: Tasks(m, max_tasks=9).create("first", id=t.id),
    "Tasks.claim": lambda m, t: Tasks(m).claim(),
    "Tasks.fail": lambda m, t: Tasks(m).fail(t, "no"),
    "Tasks.get": lambda m, t: Tasks(m).get(t.id),
    **{
        f"Tasks.{name}": lambda m, t, name=name: getattr(Tasks(m), name)(t)
        for name in ("complete", "delete", "release", "renew", "reopen", "similar")
    },
    "PromptContext.messages": lambda m, t: PromptContext(m, profile_tokens=99).messages(
        session=limited(m).session("c")
    ),
    "DocumentStore.put_field": lambda m, t: DocumentStore(m, Trip).put_field("t", "nights", 2),
    "LogmemSession.pop_item": lambda m, t: LogmemSession("c", m).pop_item(),
    "checkpoints.put": lambda m, t: checkpoints.put(m, ROW, {"a": ("bytes", bytes(9000))}),
}
# These go through any amount of data, or wait for the user's function.
STEP_BY_STEP = {"Sessions.sweep", "Tasks.find", "Tasks.distil"}


def test_no_call_on_sessions_or_tasks_is_left_out():
    names = {
        f"{owner.__name__}.{name}"
        for owner in (Session, Sessions, Tasks)
        for name, _ in inspect.getmembers(owner, inspect.iscoroutinefunction)
        if not name.startswith("_")
    }
    assert names - CALLS.keys() == STEP_BY_STEP


@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_within_its_timeout(name, tmp_path):
    taken = []

    async def call(mem):
        link = mem._backend.log
        delay, link.delay = link.delay, 0
        await DocumentStore(mem, Trip).put("t", Trip())
        for input in ("first", "second"):
            await Tasks(mem).create(input)
        task = await Tasks(mem).claim()
        link.delay, began = delay, asyncio.get_running_loop().time()
        try:
            await CALLS[name](mem, task)
        finally:
            taken.append(asyncio.get_running_loop().time() - began)

    for delay in (0.2 * TIMEOUT, 0.4 * TIMEOUT, 9 * TIMEOUT):
        with (
            machine.simulated_threads(),
            asyncio.Runner(loop_factory=machine.VirtualLoop) as runner,
        ):
            runner.run(seconds_taken(call, delay, tmp_path / str(delay)))
    assert len(taken) == 3 and 0 < max(taken) <= TIMEOUT + 0.1
