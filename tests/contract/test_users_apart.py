"""No prompt or adapter shows two users' data, and no call erases it, unless the caller says so.

Each seed fills a store in which users share agents, session ids, memory ids and keys. Every text
names its owner. Random calls are then made on random scopes, and each is either refused with
`ScopeError` or touches one user at most.
"""

import io
import json
import random
import re
from contextlib import suppress
from dataclasses import dataclass

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from mcp import Client

import logmem
from logmem.agents import (
    Consolidator,
    DocumentStore,
    KeyValueStore,
    PromptContext,
    Sessions,
    StateStore,
    Tasks,
)
from logmem.integrations.langgraph import LogmemSaver, LogmemStore
from logmem.integrations.mcp import server
from logmem.integrations.openai_agents import LogmemSession
from logmem.transfer import export_to

USERS = ("ana", "bo", "cy")
CHATS = ("c1", "c2", "c3")
IDS = ("m1", "m2")
QUERY = "passport"
THREAD = {"configurable": {"thread_id": "c1", "checkpoint_ns": ""}}


@dataclass
class Note:
    text: str


def owners_in(shown):
    return set(re.findall(r"of_(ana|bo|cy)_", str(shown)))


class World:
    def __init__(self, mem, seed):
        self.mem, self.dice, self.written = mem, random.Random(seed), 0

    def scope(self, **chances):
        names = {"user": USERS, "agent": ("desk",), "conversation": CHATS}
        chosen = [field for field, chance in chances.items() if self.dice.random() < chance]
        return self.mem.scope(**{field: self.dice.choice(names[field]) for field in chosen})

    def text(self, owner):
        self.written += 1
        return f"{QUERY} of_{owner.user}_{self.written}"

    async def write(self):
        owner, dice = self.scope(user=0.9, agent=0.5), self.dice
        chat, text = owner.session(dice.choice(CHATS)), self.text(owner)
        match dice.choice(["message", "message", "summarised", "fact", "task", "stores", "graph"]):
            case "message":
                await chat.add_message(text, id=dice.choice([None, *IDS]))
            case "summarised":  # A fact stays, and cites a message that has gone.
                await chat.add_message(text, id="gone")
                for said in await chat.memory.recall(kind="message", limit=1) if owner.user else ():
                    await owner.remember(self.text(owner), sources=[said])
                    await owner.forget(said, keep_derived=True)
            case "fact":
                await owner.remember(text, key="document", id=dice.choice([None, *IDS]))
            case "task":
                tasks = Tasks(owner)
                await tasks.distil(await tasks.complete(await tasks.create(text)))
            case "stores":
                await KeyValueStore(owner).put("k", text)
                await StateStore(owner).save("desk", "c1", text)
                await DocumentStore(owner, Note).put("k", Note(text))
            case "graph":
                await LogmemStore(owner).aput(("notes",), "k", {"text": text})
                await LogmemSaver(owner).aput(THREAD, empty_checkpoint(), {"text": text}, {})
                await owner.set_named("beside the checkpoint", self.text(owner))

    async def cache(self):
        """Each user's stored rows."""
        await export_to(self.mem, out := io.StringIO())
        rows = {(json.loads(line).get("user"), line) for line in out.getvalue().splitlines()}
        return {(user, line) for user, line in rows if user in USERS}


async def tool(mem, name, **arguments):
    async with Client(server(mem)) as client:
        result = await client.call_tool(name, arguments)
    return result.structured_content


def prompt(mem, **options):
    return PromptContext(mem, top=50, min_score=0, **options)


def reads(world, mem):
    dice = world.dice
    chat, name = mem.conversation or dice.choice(CHATS), dice.choice(IDS)
    session = dice.choice([None, chat, world.scope(user=0.3, agent=0.3).session(chat)])
    full = {"search_memory": True, "profile_tokens": 900}
    return {
        "history": lambda: prompt(mem).messages(QUERY, session=session),
        "search": lambda: prompt(mem, search_memory=True).text(QUERY, session=session),
        "everything": lambda: prompt(mem, **full).messages(QUERY, session=session),
        "shared": lambda: prompt(mem, **full, shared=[world.mem]).text(QUERY, session=session),
        "profile": lambda: prompt(mem, shared=[world.mem]).profile(),
        "similar": lambda: Tasks(mem).similar(QUERY, limit=50),
        "tasks": lambda: Tasks(mem).find(),
        "values": lambda: KeyValueStore(mem).items(),
        "state": lambda: StateStore(mem).load("desk", "c1"),
        "documents": lambda: DocumentStore(mem, Note).find(),
        "store search": lambda: LogmemStore(mem).asearch((), query=QUERY),
        "saver": lambda: LogmemSaver(mem).aget_tuple(THREAD),
        "get_items": lambda: LogmemSession(chat, mem).get_items(),
        "mcp search": lambda: tool(mem, "recall", query=QUERY, limit=50),
        "mcp newest": lambda: tool(mem, "recall", limit=50),
        "mcp get": lambda: tool(mem, "get", id=name),
        "mcp versions": lambda: tool(mem, "versions", key="document"),
        "mcp state": lambda: tool(mem, "list_named"),
    }


def erasures(world, mem):
    chat, name = mem.conversation or world.dice.choice(CHATS), world.dice.choice(IDS)
    session, items = mem.session(chat), LogmemSession(chat, mem)

    async def summarise():
        await session.replace(["summary"], read=await session.messages())

    return {
        "delete": session.delete,
        "clear": session.clear,
        "replace": lambda: session.replace(["summary"]),
        "summarise": summarise,
        "cap": lambda: Sessions(mem, max_sessions=1).session(chat).add_message("hello"),
        "forget": lambda: mem.forget(name),
        "forget a source": lambda: mem.forget("gone"),
        "revise": lambda: mem.revise(name, "corrected"),
        "retire": lambda: mem.retire("document"),
        "values": KeyValueStore(mem).clear,
        "state": StateStore(mem).clear,
        "documents": DocumentStore(mem, Note).clear,
        "store": lambda: LogmemStore(mem).adelete(("notes",), "k"),
        "thread": lambda: LogmemSaver(mem).adelete_thread("c1"),
        "clear_session": items.clear_session,
        "pop_item": items.pop_item,
        "compaction": lambda: items._atomic_replace_items([{"role": "user", "content": "summary"}]),
        "mcp forget": lambda: tool(mem, "forget", id=name),
    }


@pytest.fixture(params=range(3), ids="seed {}".format)
async def world(mem, request):
    made = World(mem, request.param)
    for _ in range(40):
        await made.write()
    return made


async def test_no_prompt_or_adapter_shows_two_users_data(world, sized):
    answered = set()
    for _ in range(sized(10, 100)):
        mem = world.scope(user=0.4, agent=0.4, conversation=0.2)
        for name, read in reads(world, mem).items():
            with suppress(logmem.ScopeError):
                owners = owners_in(await read())
                assert len(owners | {mem.user} - {None}) <= 1, (name, mem, owners)
                answered |= {name} if owners else set()
    assert {"search", "everything", "mcp search"} <= answered


async def test_no_call_erases_two_users_data(world, sized):
    erased = set()
    for _ in range(sized(3, 30)):
        mem = world.scope(user=0.2, agent=0.4, conversation=0.2)
        for name, erase in erasures(world, mem).items():
            await world.write()
            before = await world.cache()
            with suppress(logmem.ScopeError, logmem.NotFound):
                await erase()
            losers = {user for user, _ in before - await world.cache()}
            assert len(losers | {mem.user} - {None}) <= 1, (name, mem, losers)
            erased |= losers
    assert erased


async def test_consolidation_shows_a_model_one_user_at_a_time(world):
    async def model(prompt):
        asked.append(owners := owners_in(prompt))
        fact = {"action": "add", "key": "seen", "text": " ".join(f"of_{o}_" for o in owners) or "-"}
        return json.dumps({"decisions": [fact]})

    asked = []
    await Consolidator(world.mem, model).run()
    assert len(set().union(*asked)) > 1 and max(map(len, asked)) == 1
    for fact in await world.mem.recall(kind="fact", limit=None):
        assert owners_in(fact.content) == {fact.user}
