import asyncio
import io
import json
import random
from itertools import count

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.types import INTERRUPT
from langgraph.types import Command

import logmem
from logmem.agents import checkpoints
from logmem.integrations.langgraph import LogmemSaver, LogmemStore
from logmem.transfer import export_to, import_file
from scripts.benchmarks import checkpoints as growth
from tests.integrations import graphs
from tests.integrations.graphs import thread
from tests.support.processes import race

NOISE = random.Random(0).randbytes(20_000)


async def save(saver, config, metadata=None, **values):
    return await saver.aput(config, generate_checkpoint(channel_values=values), metadata or {}, {})


async def values_in(saver, config):
    found = await saver.aget(config)
    return found and found["channel_values"]


def said(state):
    return [message.content for message in state["messages"]]


async def test_the_conformance_suite_passes_whole(mem):
    users = count()

    @checkpointer_test("logmem")
    async def saver():
        yield LogmemSaver(mem.scope(user=str(next(users)), conversation="c"))

    results = (await validate(saver)).results
    assert len(results) == 8
    assert [failure for each in results.values() for failure in each.failures] == []
    assert all(each.passed and each.tests_passed for each in results.values())


async def test_a_graph_interrupted_here_resumes_in_another_process(site, mem):
    paused = await graphs.booking(mem).ainvoke({"messages": "Book it"}, thread("trip"))
    assert paused["__interrupt__"][0].value == "Which seat?"

    [messages] = await race(site.elsewhere(), "tests.integrations.graphs:resume_booking", 1)

    assert messages == ["Book it", "Booked the window."]
    assert (await LogmemStore(mem).aget(("users", "ana"), "seat")).value == {"seat": "window"}


async def test_a_graph_runs_blocking_or_not_from_anywhere(either):
    graph, config = graphs.chat(LogmemSaver(either)), thread("t")
    await graph.ainvoke({"messages": "async"}, config)
    await asyncio.to_thread(graph.invoke, {"messages": "thread"}, config)
    await asyncio.to_thread(asyncio.run, graph.ainvoke({"messages": "other loop"}, config))
    graph.invoke({"messages": "blocking this loop"}, config)
    assert said((await graph.aget_state(config)).values)[::2] == [
        *("async", "thread", "other loop", "blocking this loop")
    ]


def test_history_and_forks_match_langgraphs_own_saver(blocking):
    def story(saver):
        graph, config = graphs.chat(saver, ["long " * 1000, "short"]), thread("t")
        for text in ("one", "two", "three"):
            graph.invoke({"messages": text}, config)
        graph.invoke({"messages": "fork"}, [*graph.get_state_history(config)][3].config)
        return [(said(s.values), s.next, s.metadata) for s in graph.get_state_history(config)]

    assert story(LogmemSaver(blocking)) == story(InMemorySaver())


def test_a_thread_copied_from_another_saver_carries_on(blocking):
    old, new = InMemorySaver(), LogmemSaver(blocking)
    graphs.chat(old).invoke({"messages": "one"}, thread("t"))
    latest = old.get_tuple(thread("t"))
    new.put(latest.parent_config, latest.checkpoint, latest.metadata, {})
    state = graphs.chat(new).invoke({"messages": "two"}, thread("t"))
    assert said(state) == ["one", "Noted.", "two", "Noted."]


@pytest.mark.parametrize("turns", range(1, 7))
def test_pruning_keeps_what_a_delta_channel_replays(blocking, turns):
    saver, config = LogmemSaver(blocking), thread("t")
    graph = graphs.note_taker(saver)
    for _ in range(turns):
        state = graph.invoke({"notes": ["in"]}, config)
    saver.prune(["t"])
    assert graph.get_state(config).values == state
    assert len(state["notes"]) == 2 * turns
    assert len([*saver.list(config)]) <= 8


async def test_awkward_names_stay_apart(embedded):
    saver = LogmemSaver(embedded)
    names = ["foo", "foobar", "foo.", "foo.bar", "john_doe", "john-doe", "", "#", "\0", "é" * 3000]
    configs = [
        {"configurable": {"thread_id": name, "checkpoint_ns": namespace}}
        for name in names
        for namespace in ("", "bar", "a:1|" * 500)
    ]
    for number, config in enumerate(configs):
        await save(saver, config, number=number)
    await saver.adelete_thread("foo")
    for number, config in enumerate(configs):
        assert await values_in(saver, config) == ({"number": number} if number > 2 else None)
    listed = [each.config["configurable"]["thread_id"] async for each in saver.alist(None)]
    assert listed == [name for name in reversed(names[1:]) for _ in range(3)]


async def test_it_stays_in_its_scope_and_goes_with_it(mem):
    ana, bob = (mem.scope(user=user, conversation="c") for user in ("ana", "bob"))
    for scope in (ana, bob):
        await save(LogmemSaver(scope), thread("t"), {"run_id": scope.user}, data=NOISE)
    assert await LogmemSaver(mem).aget(thread("t")) is None
    await LogmemSaver(ana).adelete_for_runs(["bob"])
    await ana.forget_all()
    assert await ana.list_named() == []
    assert await values_in(LogmemSaver(bob), thread("t")) == {"data": NOISE}


async def test_deleting_takes_only_the_chunks_that_nothing_else_needs(embedded):
    saver = LogmemSaver(embedded)
    first = await save(saver, thread("t"), {"run_id": "1"}, kept=NOISE, dropped=NOISE[::-1])
    await saver.aput_writes(first, [("big", NOISE[1:])], "task")
    await save(saver, first, {"run_id": "2"}, kept=NOISE)
    await saver.acopy_thread("t", "copy")

    await saver.aprune(["t"])
    await saver.adelete_for_runs(["1"])

    for name in ("t", "copy"):
        assert await values_in(saver, thread(name)) == {"kept": NOISE}
    stored = sum(len(entry.value) for entry in await embedded.list_named())
    assert stored < 2.1 * len(NOISE)
    await saver.aprune(["t", "copy"], strategy="delete")
    assert await embedded.list_named() == []


@pytest.mark.parametrize("deleted", ["1", "2"])
async def test_a_checkpoint_shares_the_chunks_of_the_writes_that_made_it(embedded, deleted):
    saver = LogmemSaver(embedded)
    first = await save(saver, thread("t"), {"run_id": "1"})
    await asyncio.gather(
        saver.aput_writes(first, [("data", NOISE)], "task"),
        save(saver, first, {"run_id": "2"}, data=NOISE),
    )
    assert sum(len(entry.value) for entry in await embedded.list_named()) < 1.1 * len(NOISE)

    await saver.adelete_for_runs([deleted])
    if deleted == "1":
        assert await values_in(saver, thread("t")) == {"data": NOISE}
    else:
        assert (await saver.aget_tuple(first)).pending_writes == [("task", "data", NOISE)]


async def test_a_checkpoint_cut_short_at_any_write_is_whole_or_absent(embedded, monkeypatch):
    saver, set_named = LogmemSaver(embedded), logmem.Memory.set_named
    first = await save(saver, thread("t"), data=b"old")
    for allowed in count():
        writes = count()

        async def crashing(*arguments, writes=writes, allowed=allowed):
            if next(writes) >= allowed:
                raise logmem.Unavailable("the power went")
            return await set_named(*arguments)

        monkeypatch.setattr(logmem.Memory, "set_named", crashing)
        try:
            await save(saver, first, data=NOISE)
            break
        except (logmem.Unavailable, logmem.OutcomeUnknown):
            assert await values_in(saver, thread("t")) == {"data": b"old"}
    assert allowed > 2
    assert await values_in(saver, thread("t")) == {"data": NOISE}


async def test_pruning_during_a_run_loses_no_checkpoint(mem):
    saver = LogmemSaver(mem)
    config = await save(saver, thread("t"), data=NOISE)
    for step in range(30):
        data = NOISE[:: (-1) ** (step // 2)] + b"%d" % step
        config, _ = await asyncio.gather(save(saver, config, data=data), saver.aprune(["t"]))
        assert await values_in(saver, thread("t")) == {"data": data}


async def test_a_reader_that_a_prune_overtakes_gets_the_newer_checkpoint(embedded, monkeypatch):
    saver, load = LogmemSaver(embedded), checkpoints.load
    first = await save(saver, thread("t"), data=NOISE)

    async def overtaken(*arguments):
        monkeypatch.setattr(checkpoints, "load", load)
        await save(saver, first, data=b"newer")
        await saver.aprune(["t"])
        return await load(*arguments)

    monkeypatch.setattr(checkpoints, "load", overtaken)
    assert await values_in(saver, thread("t")) == {"data": b"newer"}


async def test_a_state_may_be_larger_than_an_event(mem):
    saver, data = LogmemSaver(mem), random.Random(0).randbytes(9 * 2**20)
    await save(saver, thread("t"), data=data)
    assert await values_in(saver, thread("t")) == {"data": data}


async def test_writes_come_in_order_and_only_special_ones_are_replaced(embedded):
    saver = LogmemSaver(embedded)
    config = await save(saver, thread("t"))
    await saver.aput_writes(config, [("x", 1), (INTERRUPT, "first")], "a", "path 2")
    await saver.aput_writes(config, [("x", 2), (INTERRUPT, "second")], "a", "path 2")
    await saver.aput_writes(config, [("x", 3)], "b", "path 1")
    assert (await saver.aget_tuple(config)).pending_writes == [
        *(("b", "x", 3), ("a", INTERRUPT, "second"), ("a", "x", 1))
    ]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda saver: saver.prune("thread"), "list of ids"),
        (lambda saver: saver.delete_for_runs("run"), "list of ids"),
        (lambda saver: saver.prune(["t"], strategy="oldest"), "strategy"),
        (lambda saver: saver.get(thread(None)), "no thread_id"),
        (lambda saver: LogmemSaver(logmem.open()), "await logmem.open"),
    ],
)
def test_bad_calls_name_their_cause(blocking, call, cause):
    with pytest.raises(logmem.InvalidInput, match=cause):
        call(LogmemSaver(blocking))


def test_a_chat_takes_less_room_than_in_sqlite(tmp_path):
    sizes = growth.measure(growth.WORKLOADS["chat"], [40], tmp_path)[40]
    assert sizes.log + sizes.projection < sizes.sqlite


def of(user):
    return {"configurable": {"thread_id": "trip", "user_id": user}}


async def test_one_graph_keeps_each_users_threads_in_that_users_scope(mem):
    graph = graphs.booking(mem, user_key="user_id")
    for user in ("ana", "bo"):
        await graph.ainvoke({"messages": f"I am {user}"}, of(user))
    [task] = (await graph.aget_state(of("ana"), subgraphs=True)).tasks
    assert said(task.state.values) == ["I am ana"]
    [task] = (await graph.aget_state(of("bo"))).tasks
    assert said((await graph.aget_state(task.state)).values) == ["I am bo"]
    edited = await graph.aupdate_state(of("bo"), {"messages": "and hurry"}, as_node="book")
    assert said((await graph.aget_state(edited)).values) == ["I am bo", "and hurry"]
    done = await graph.ainvoke(Command(resume="aisle"), of("ana"))
    assert said(done) == ["I am ana", "Booked the aisle."]
    for call in (graph.ainvoke({}, thread("trip")), graph.checkpointer.adelete_thread("trip")):
        with pytest.raises(logmem.InvalidInput, match="names no user"):
            await call
    await mem.scope(user="ana").forget_all()
    assert [state async for state in graph.aget_state_history(of("ana"))] == []
    assert (await graph.aget_state(of("bo"))).values
    await graph.checkpointer.for_user("bo").adelete_thread("trip")
    assert await mem.scope(user="bo").list_named() == []


async def test_an_export_shows_the_conversation_and_still_imports(embedded):
    long = "My address is " + NOISE.hex()
    graph, out = graphs.chat(LogmemSaver(embedded, user_key="user_id")), io.StringIO()
    for text in (long, "Thanks"):
        await graph.ainvoke({"messages": text}, of("ana"))
    await embedded.set_named("langgraph.checkpoint.mine", b"not a checkpoint")
    await export_to(embedded, out)
    shown = [json.loads(line).get("readable", {}) for line in out.getvalue().splitlines()]
    [[state]] = [each["state"] for each in shown if each.get("thread") == "trip"]
    assert [message["content"] for message in state["value"]] == [
        long,
        "Noted.",
        "Thanks",
        "Noted.",
    ]
    assert sum("My address" in str(each.get("writes")) for each in shown) == 1
    async with logmem.open() as other:
        await import_file(other, io.BytesIO(out.getvalue().encode()))
        assert (
            len((await values_in(LogmemSaver(other.scope(user="ana")), thread("trip")))["messages"])
            == 4
        )


async def test_a_checkpoint_of_a_long_thread_writes_about_as_much_as_one_of_a_short_thread(
    embedded,
):
    async def bytes_added(size):
        scope, data = embedded.scope(user=str(size)), random.Random(0).randbytes(size)
        saver = LogmemSaver(scope)
        config = await save(saver, thread("t"), data=data[:-100])
        before = {entry.key for entry in await scope.list_named()}
        assert await values_in(saver, await save(saver, config, data=data)) == {"data": data}
        return sum(
            len(entry.value) for entry in await scope.list_named() if entry.key not in before
        )

    assert await bytes_added(2048 * 1000 + 500) < 2 * await bytes_added(2048 * 100 + 500)
