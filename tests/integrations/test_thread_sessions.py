"""A LangGraph thread's chat as its user's session."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph

from logmem.api.forgetting import threads_holding
from logmem.integrations.langgraph import LogmemSaver

CONFIG = {"configurable": {"thread_id": "trip", "user": "ana"}}


@pytest.fixture
def saver(mem):
    return LogmemSaver(mem, user_key="user", messages_key="messages")


@pytest.fixture
def graph(saver):
    builder = StateGraph(MessagesState).add_node("reply", lambda _: {"messages": ("ai", "Ok")})
    return builder.add_edge(START, "reply").compile(checkpointer=saver)


@pytest.fixture
def ana(mem):
    return mem.scope(user="ana")


async def said(ana, thread="trip"):
    return [message["content"] for message in await ana.session(thread).messages()]


async def test_each_message_is_stored_once_and_never_again_once_it_is_gone(graph, saver, ana):
    for text in ("I live in Lisbon", "Hello"):
        await graph.ainvoke({"messages": text}, CONFIG)
    assert await said(ana) == ["I live in Lisbon", "Ok", "Hello", "Ok"]
    await ana.forget((await ana.recall("Lisbon"))[0])
    await ana.forget_all(kind="message")
    await graph.ainvoke({"messages": "Again"}, CONFIG)
    await saver.for_user("ana").acopy_thread("trip", "copy")
    await graph.ainvoke(
        {"messages": "Copied"}, {"configurable": {"thread_id": "copy", "user": "ana"}}
    )
    assert (await said(ana), await said(ana, "copy")) == (["Again", "Ok"], ["Copied", "Ok"])


async def test_an_edit_revises_a_removal_keeps_and_a_fork_appends(graph, ana):
    first, reply = (await graph.ainvoke({"messages": "Lisbon"}, CONFIG))["messages"]
    fork = (await graph.aget_state(CONFIG)).config
    await graph.aupdate_state(CONFIG, {"messages": RemoveMessage(reply.id)})
    await graph.ainvoke({"messages": "Another way"}, fork)
    await graph.aupdate_state(CONFIG, {"messages": HumanMessage("Porto", id=first.id)})
    assert await said(ana) == ["Porto", "Ok", "Another way", "Ok"]


async def test_deleting_the_thread_deletes_its_session(graph, saver, ana):
    await graph.ainvoke({"messages": "Lisbon"}, CONFIG)
    await saver.for_user("ana").adelete_thread("trip")
    assert (await ana.count(), await ana.list_named()) == (0, [])


async def test_forgetting_a_fact_names_the_threads_that_hold_its_text(graph, ana, caplog):
    await graph.ainvoke({"messages": "I live in Lisbon"}, CONFIG)
    await ana.remember("Lives in Lisbon", key="home", sources=await ana.recall("Lisbon", limit=1))
    assert threads_holding(await ana.forget_fact("home")) == ["trip"]
    assert "threads, until their sessions end: ['trip']" in caplog.text


@pytest.mark.parametrize("names", [{}, {"agent": "desk"}, {"conversation": "trip"}])
@pytest.mark.parametrize("is_emptied", [False, True])
async def test_deleting_a_session_deletes_its_thread_and_no_other(mem, ana, names, is_emptied):
    saver = LogmemSaver(mem.scope(**names), user_key="user", messages_key="messages")
    builder = StateGraph(MessagesState).add_node("reply", lambda _: {"messages": ("ai", "Ok")})
    graph = builder.add_edge(START, "reply").compile(checkpointer=saver)
    bos = {"configurable": {"thread_id": "trip", "user": "bo"}}
    for config in (CONFIG, bos):
        await graph.ainvoke({"messages": "I live in Lisbon"}, config)
    if is_emptied:
        await ana.forget_all(kind="message")
    await ana.session("trip").delete()
    assert await ana.scope(**names).list_named() == []
    assert len((await graph.aget_state(bos)).values["messages"]) == 2
    await graph.ainvoke({"messages": "Afresh"}, CONFIG)
    assert await said(ana) == ["Afresh", "Ok"]
