"""Every public call returns or raises within its timeout, however slow or stuck the log is.

The clock is simulated, so this measures no speed.
"""

import asyncio
import inspect
import random
from contextlib import suppress

import pytest

import logmem
from logmem.engine import opening
from logmem.engine.options import Options
from logmem.logs import address
from logmem.runtime.timing import Clock, deadline_in, seconds_until
from logmem_projections.format.events import Scope
from tests.simulation import machine
from tests.simulation.topic import Link, Topic
from tests.simulation.world import Host, Life

TIMEOUT = 10.0
CALLS = {
    "append_at": lambda m: m.append_at("k", ["list"], 1),
    "count": lambda m: m.count(),
    "create_session": lambda m: m.create_session(),
    "fetch_at": lambda m: m.fetch_at("k", ["n"]),
    "fetch_entry": lambda m: m.fetch_entry("k"),
    "fetch_named": lambda m: m.fetch_named("k"),
    "find_named": lambda m: m.find_named({"n": 1}),
    "forget": lambda m: m.forget("a"),
    "forget_all": lambda m: m.forget_all(),
    "forget_fact": lambda m: m.forget_fact("home"),
    "forget_named": lambda m: m.forget_named("k"),
    "forget_where": lambda m: m.forget_where({"n": 1}),
    "get": lambda m: m.get("a"),
    "get_session": lambda m: m.get_session("c"),
    "history": lambda m: m.history("k"),
    "improve": lambda m: m.improve("a"),
    "increment": lambda m: m.increment("k", ["n"]),
    "latest_session": lambda m: m.latest_session(),
    "list_feedback": lambda m: m.list_feedback("a"),
    "list_named": lambda m: m.list_named(),
    "list_scopes": lambda m: m.list_scopes("user"),
    "list_sessions": lambda m: m.list_sessions(),
    "recall": lambda m: m.recall("pear", receipt="r"),
    "list_receipts": lambda m: m.list_receipts(),
    "receipt": lambda m: m.receipt("r"),
    "remember": lambda m: m.remember("x", key="home", sources=["a"]),
    "remember_many": lambda m: m.remember_many([logmem.NewMemory("x", sources=["a"])] * 3),
    "retention": lambda m: m.retention(),
    "retire": lambda m: m.retire("home", sources=["a"]),
    "revise": lambda m: m.revise("a", "new"),
    "set_at": lambda m: m.set_at("k", ["n"], 2),
    "set_named": lambda m: m.set_named("k", 1, if_version=0),
    "set_retention": lambda m: whole(m).set_retention(logmem.Retention()),
    "update_at": lambda m: m.update_at("k", ["n"], lambda n: n + 1),
    "update_named": lambda m: m.update_named("k", {"n": 2}),
    "usage": lambda m: m.usage(),
    "versions": lambda m: m.versions("home"),
    "withdraw_feedback": lambda m: m.withdraw_feedback("a", "f"),
    "close": lambda m: m.close(),
}


def whole(mem):
    return logmem.Memory(mem._backend, Scope("default"))


def test_no_public_method_is_left_out():
    methods = inspect.getmembers(logmem.Memory, inspect.iscoroutinefunction)
    assert {name for name, _ in methods if not name.startswith("_")} == set(CALLS)


class SlowLink(Link):
    delay = 0.0

    async def _travel(self, deadline):
        left = seconds_until(deadline)
        await asyncio.sleep(min(self.delay, left))
        if self.delay > left:
            raise logmem.Unavailable("the broker did not answer")


async def seconds_taken(call, delay, folder):
    machine.process.set(Life(chance := random.Random(0)))
    topic = Topic(chance, 2, False)
    topic.faulty, topic.header.v = False, 3
    link = SlowLink(topic, Host(folder, 0))

    async def connect(*_):
        return link

    options = Options(folder, address.parse(Link.location), timeout=TIMEOUT, quota=logmem.Quota())
    ana = logmem.Memory(await opening.start(options, Clock(), connect), Scope("default", "ana"))
    async with ana:
        await ana.remember("pear", id="a", metadata={"n": 1})
        await ana.session("c").add_message("hello")
        await ana.update_named("k", {"n": 1})
        link.delay, began = delay, deadline_in(0)
        with suppress(logmem.Unavailable, logmem.OutcomeUnknown, logmem.Conflict):
            await call(ana)
        link.delay = 0
        return deadline_in(0) - began


@pytest.mark.parametrize("name", CALLS)
def test_a_call_ends_within_its_timeout(name, tmp_path):
    # Each step alone fits in the timeout, except with the last delay, but two or three do not.
    for delay in (0.2 * TIMEOUT, 0.4 * TIMEOUT, 9 * TIMEOUT):
        with (
            machine.simulated_threads(),
            asyncio.Runner(loop_factory=machine.VirtualLoop) as runner,
        ):
            taken = runner.run(seconds_taken(CALLS[name], delay, tmp_path / str(delay)))
        assert taken <= TIMEOUT + 0.1, delay
