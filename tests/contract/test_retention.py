"""One stored policy ends what is too old, and nothing else."""

import io
import json
from datetime import UTC, datetime, timedelta

import pytest

import logmem
from logmem import Overdue, Retention, admin
from logmem.engine import sweeper
from logmem.integrations.langgraph import LogmemSaver
from logmem.transfer import import_file
from logmem_projections.query import retention
from tests.agents.shapes import user
from tests.contract.test_facts import said
from tests.integrations import graphs
from tests.support import raw

DAY = timedelta(days=1)


def ago(days):
    return datetime.now(UTC) - days * DAY


async def test_old_messages_end_and_the_facts_drawn_from_them_stay(site, monkeypatch):
    monkeypatch.setattr(retention, "_FINDS_PER_PAGE", 3)
    policy = Retention(kinds={"message": 90 * DAY, "fact": 365 * DAY})
    async with site.open() as mem:
        ana, chat = mem.scope(user="ana"), mem.scope(user="ana", conversation="c1")
        old = await ana.session("c1").add_messages(["zzold"] * 7, at=ago(91))
        await chat.remember("zzold", kind="message:" + "long" * 20, at=ago(91))
        await ana.session("c1").add_message("young", at=ago(89))
        await ana.remember("drawn", kind="fact", sources=old[:1])
        await ana.remember("Berlin", key="home", at=ago(900))
        await ana.remember_many(
            [logmem.NewMemory(f"zzold {n}", key="home", at=ago(800 - n)) for n in range(2)],
            kind="fact",
        )
        await ana.remember("Smokes", key="habit", at=ago(900))
        await ana.retire("habit", at=ago(800))
        assert await mem.retention() == Retention()
        ends = Overdue({"message": 8, "fact": 2}, 0, 0, 0)
        assert await mem.set_retention(policy, dry_run=True) == ends
        assert await mem.retention() == Retention()
        assert await mem.set_retention(policy) == ends
        await mem.scope(user="bo").forget_all()
        await admin.purge(mem)
        assert await said(ana) == ["drawn", user("young")]
        assert raw.files_holding("zzold", site.path) == []
        assert (await admin.verify(mem)).differences == []
    async with site.elsewhere().open() as other:
        assert await other.retention() == policy
        await other.set_retention(Retention(receipts=DAY))
        assert await other.retention() == Retention(receipts=DAY)


async def test_a_walk_resumes_among_memories_of_one_moment(mem, monkeypatch):
    monkeypatch.setattr(retention, "_FINDS_PER_PAGE", 3)
    moment = ago(91)
    for name in ("ana", "bo", "c" * 40):
        for kind in ("note", "todo"):
            old = [logmem.NewMemory("old", at=moment)] * 7
            await mem.scope(user=name).remember_many(old, kind=kind)
    ends = await mem.set_retention(Retention(kinds={"note": 90 * DAY, "todo": 90 * DAY}))
    await admin.purge(mem)
    assert (ends.kinds, await mem.count()) == ({"note": 21, "todo": 21}, 0)


async def test_an_open_handle_enforces_it_unasked(site, clock, monkeypatch):
    monkeypatch.setattr(sweeper, "_SECONDS_BETWEEN", (0.05, 0.1))
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        await mem.set_retention(Retention(idle_sessions=10 * DAY, receipts=10 * DAY))
        for name in ("idle", "busy"):
            await ana.session(name).add_message(name)
        await ana.scope(conversation="idle").remember("no message")
        await ana.recall(receipt="old")
        clock.advance(6 * 86400)
        await ana.scope(agent="a").session("busy").add_message("again")
        await ana.recall(receipt="young")
        assert not await mem.set_retention(await mem.retention(), dry_run=True)
        clock.advance(6 * 86400)

        async def ended():
            return not (await ana.session("idle").exists() or await ana.receipt("old"))

        await raw.eventually(ended)
        assert await said(ana) == [user("again"), "no message", user("busy")]
        assert await ana.receipt("young")


@pytest.mark.local
@pytest.mark.unsharded
async def test_a_policy_belongs_to_its_namespace(site):
    async with site.open() as mem, site.open(namespace="other") as other:
        for each in (mem, other):
            await each.remember("old", kind="note", at=ago(2))
        await mem.set_retention(Retention(kinds={"note": DAY}))
        await admin.purge(other)
        assert (await mem.count(), await other.count(), await other.retention()) == (
            0,
            1,
            Retention(),
        )
        await mem.forget_all(everything=True)
        assert (await mem.retention()).kinds == {"note": DAY}


@pytest.mark.parametrize("noted", [True, False], ids=["this release's", "an earlier release's"])
async def test_old_checkpoints_are_pruned_and_only_idling_ends_a_thread(
    embedded, clock, monkeypatch, noted
):
    if not noted:
        monkeypatch.setattr("logmem.integrations.langgraph.saver.deltas_in", lambda *_: None)
    saver, config = LogmemSaver(embedded), graphs.thread("t")
    graph = graphs.note_taker(saver)

    async def count():
        return len([each async for each in saver.alist(config)])

    for turn in range(9):
        state = await graph.ainvoke({"notes": ["in" * 3000]}, config)
        clock.advance(3 * 86400 * (turn == 6))
    history, before = [each async for each in graph.aget_state_history(config)][:6], await count()
    ends = await embedded.set_retention(Retention(checkpoints=2 * DAY))
    await admin.purge(embedded)
    assert 6 <= await count() == before - ends.checkpoints < before
    assert [(await graph.aget_state(each.config)).values for each in history] == [
        each.values for each in history
    ]
    clock.advance(30 * 86400)
    await admin.purge(embedded)
    assert (await graph.aget_state(config)).values == state
    assert (await embedded.set_retention(Retention(idle_sessions=20 * DAY))).idle_sessions == 1
    await admin.purge(embedded)
    assert await embedded.list_named() == []


async def test_an_import_says_how_much_the_policy_will_end(mem):
    await mem.set_retention(Retention(kinds={"note": 5 * DAY}, idle_sessions=5 * DAY))
    rows = [{"content": "x", "kind": "note", "at": ago(days).isoformat()} for days in (1, 9)]
    rows += [
        {"content": "x", "role": "user", "conversation": name, "at": ago(days).isoformat()}
        for name, days in (("idle", 8), ("idle", 9), ("busy", 9), ("busy", 1))
    ]
    assert (
        await import_file(mem, io.BytesIO("\n".join(map(json.dumps, rows)).encode()))
    ).overdue == 3
    await admin.purge(mem)
    assert await mem.count() == 3


@pytest.mark.parametrize(
    "bad",
    [
        {"message": DAY},
        Retention(kinds={"message": 90}),
        Retention(receipts=-DAY),
        Retention(kinds={"": DAY}),
    ],
)
async def test_a_bad_policy_is_refused(embedded, bad):
    with pytest.raises(logmem.InvalidInput, match=r"timedelta|kind"):
        await embedded.set_retention(bad)
    with pytest.raises(logmem.ScopeError, match="whole namespace"):
        await embedded.scope(user="ana").set_retention(Retention())
