"""Small LangGraph agents with scripted models, and the jobs that run them in other processes."""

from typing import Annotated, TypedDict

from langchain_core.language_models import FakeListChatModel
from langgraph.channels import DeltaChannel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import BaseStore
from langgraph.types import Command, interrupt

from logmem.integrations.langgraph import LogmemSaver, LogmemStore


def thread(name):
    return {"configurable": {"thread_id": name}}


def chat(saver, replies=("Noted.",)):
    model = FakeListChatModel(responses=list(replies))
    graph = StateGraph(MessagesState)
    graph.add_node("reply", lambda state: {"messages": model.invoke(state["messages"])})
    return graph.add_edge(START, "reply").compile(checkpointer=saver)


def booking(mem, **options):
    """Asks before it books, from inside a subgraph, and keeps the answer in the store."""

    def confirm(state: MessagesState, *, store: BaseStore):
        seat = interrupt("Which seat?")
        store.put(("users", "ana"), "seat", {"seat": seat})
        return {"messages": ("ai", f"Booked the {seat}.")}

    inner = StateGraph(MessagesState).add_node(confirm).add_edge(START, "confirm").compile()
    graph = StateGraph(MessagesState).add_node("book", inner).add_edge(START, "book")
    return graph.compile(checkpointer=LogmemSaver(mem, **options), store=LogmemStore(mem))


def _extended(notes, batches):
    return [*notes, *(note for batch in batches for note in batch)]


class Notes(TypedDict):
    notes: Annotated[list, DeltaChannel(_extended, snapshot_frequency=5)]


def note_taker(saver):
    graph = StateGraph(Notes).add_node("note", lambda state: {"notes": [len(state["notes"])]})
    return graph.add_edge(START, "note").compile(checkpointer=saver)


async def resume_booking(mem, number):
    state = await booking(mem).ainvoke(Command(resume="window"), thread("trip"))
    return [message.content for message in state["messages"]]
