"""In each framework an agent gets its user's memory, in a block that is not stored."""

import pytest
from agents import Agent, RunConfig, Runner
from agents.testing import ScriptedModel, assistant_message
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from logmem.integrations.langgraph import LogmemSaver, memory_prompt
from logmem.integrations.openai_agents import LogmemSession
from logmem.integrations.pydantic_ai import LogmemCapability


async def with_langgraph(mem, user, chat, text):
    sent = []
    model = RunnableLambda(lambda messages: sent.extend(messages) or {"messages": ("ai", "Noted.")})
    builder = StateGraph(MessagesState).add_node(
        "reply", memory_prompt(mem, user_key="user") | model
    )
    saver = LogmemSaver(mem, user_key="user", messages_key="messages")
    graph = builder.add_edge(START, "reply").compile(checkpointer=saver)
    state = await graph.ainvoke(
        {"messages": text}, {"configurable": {"thread_id": chat, "user": user}}
    )
    assert len(state["messages"]) == 2
    return sent


async def with_openai_agents(mem, user, chat, text):
    session, sent = LogmemSession(chat, mem.scope(user=user)), []
    add_memory = session.with_memory()

    async def noting(call):
        sent.append(await add_memory(call))
        return sent[-1]

    agent = Agent("desk", model=ScriptedModel([[assistant_message("Noted.")]]))
    config = RunConfig(call_model_input_filter=noting, tracing_disabled=True)
    await Runner.run(agent, text, session=session, run_config=config)
    return sent


async def with_pydantic_ai(mem, user, chat, text):
    sent = []

    def model(messages, _):
        sent.extend(messages)
        return ModelResponse([TextPart("Noted.")])

    capability = LogmemCapability(mem.scope(user=user))
    await PydanticAgent(FunctionModel(model)).run(
        text, conversation_id=chat, capabilities=[capability]
    )
    return sent


@pytest.mark.parametrize("turn", [with_langgraph, with_openai_agents, with_pydantic_ai])
async def test_a_later_chat_knows_an_earlier_one(embedded, turn):
    await embedded.scope(user="ana").remember("Keeps bees", key="hobby")
    await turn(embedded, "bo", "first", "I live in Oslo")
    await turn(embedded, "ana", "first", "I live in Lisbon")
    sent = str(await turn(embedded, "ana", "second", "Where do I live?"))
    assert "Lisbon" in sent and "Keeps bees" in sent and "Oslo" not in sent
    ana = embedded.scope(user="ana")
    assert await ana.session("first").count() == await ana.session("second").count() == 2
    stored = [await ana.session("second").messages(), await ana.list_named()]
    assert "bees" not in str(stored) and "Where do I live?" in str(stored)
