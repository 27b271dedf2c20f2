"""Each public operation on a user with ten times the data, and with ten times the watchers."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter

import logmem
from logmem.agents import DocumentStore, KeyValueStore, PromptContext, Sessions, Tasks
from logmem.transfer import export_to
from scripts.benchmarks import shapes
from scripts.benchmarks.logs import each_log
from scripts.benchmarks.measuring import REPEATS, TASKS, VALUE, Report, Result, latencies
from scripts.benchmarks.shapes import FLAT, LINEAR, YEAR

USUAL = 2_000
NOTES = logmem.Retention(kinds={"note": YEAR})


@dataclass
class Trip:
    city: str


class User:
    """Has `size` memories and as many messages, and a tenth as many of everything else."""

    def __init__(self, mem: logmem.Memory, size: int) -> None:
        self.mem, self.size = mem, size
        self.own = mem.scope(user="ana")
        self.session = self.own.session("long")
        self.tasks = Tasks(self.own)
        self.store = KeyValueStore(self.own, "fares")
        self.documents = DocumentStore(self.own, Trip)

    async def load(self) -> None:
        own, tenth = self.own, range(self.size // 10)
        for _ in range(10):
            await self.session.add_messages([{"role": "user", "content": VALUE}] * len(tenth))
        texts = [f"{VALUE} topic{n // 20}" for n in range(self.size)]
        self.id, *_ = await own.remember_many(texts, kind="note", metadata={"a": 1})
        self.rated = await own.remember(VALUE)
        await own.improve(self.rated)
        await own.recall(receipt="request")

        async def one_of_each(n: int) -> None:
            await own.remember(f"fact {n}", key=f"k{n}")
            await own.recall(limit=1, receipt=f"request{n}")
            await self.store.put(f"k{n}", {"n": n})
            await self.documents.put(f"k{n}", Trip("Porto"))
            await own.session(f"c{n}").add_message("Hello")
            await self.mem.scope(user=f"u{n}").remember(VALUE)
            await self.tasks.complete(await self.tasks.create(n))

        for first in tenth[::100]:
            await asyncio.gather(*map(one_of_each, tenth[first : first + 100]))
        await own.set_named("profile", {"n": 0})

    async def remember_and_forget(self) -> None:
        await self.own.forget(await self.own.remember(VALUE))

    async def forget_a_conversation(self) -> None:
        chat = self.own.scope(conversation="brief")
        await chat.remember(VALUE)
        await chat.forget_all()

    async def set_and_forget(self) -> None:
        await self.own.set_named("brief", 1)
        await self.own.forget_named("brief")

    async def assert_and_retire(self, n: int) -> None:
        await self.own.remember(VALUE, key=f"brief{n}")
        await self.own.retire(f"brief{n}")

    async def assert_and_forget(self) -> None:
        await self.own.remember(VALUE, key="brief")
        await self.own.forget_fact("brief")

    async def do_a_task(self) -> None:
        await self.tasks.create("brief")
        await self.tasks.complete(await self.tasks.claim("worker"))


Call = Callable[[User, int], Awaitable[object]]

# What each result needs: the same work at any size, or a look at everything. Writes come last.
CALLS: dict[str, tuple[int, Call]] = {
    "recall": (FLAT, lambda u, _: u.own.recall()),
    "recall, a kind": (FLAT, lambda u, _: u.own.recall(kind="note")),
    "recall, a common filter": (FLAT, lambda u, _: u.own.recall(kind="note", where={"a": 1})),
    "recall, a filter that none match": (LINEAR, lambda u, _: u.own.recall(where={"a": 2})),
    "recall, as_of": (FLAT, lambda u, _: u.own.recall(as_of=datetime.now(UTC))),
    "recall, keyed": (FLAT, lambda u, _: u.own.recall(keyed=True)),
    "recall, a rare word": (FLAT, lambda u, _: u.own.recall("topic7")),
    "recall, a word that all have": (LINEAR, lambda u, _: u.own.recall("window")),
    "get": (FLAT, lambda u, _: u.own.get(u.id)),
    "count": (LINEAR, lambda u, _: u.own.count()),
    "versions": (FLAT, lambda u, _: u.own.versions("k7")),
    "receipt": (FLAT, lambda u, _: u.own.receipt("request")),
    # Receipts are stored by id, so the newest are found by reading them all.
    "list_receipts": (LINEAR, lambda u, _: u.own.list_receipts(limit=10)),
    "list_feedback": (FLAT, lambda u, _: u.own.list_feedback(u.rated)),
    "list_scopes, users": (FLAT, lambda u, _: u.mem.list_scopes("user")),
    "list_scopes, conversations": (FLAT, lambda u, _: u.own.list_scopes("conversation")),
    "usage": (LINEAR, lambda u, _: u.mem.usage()),
    "fetch_named": (FLAT, lambda u, _: u.own.fetch_named("profile")),
    "list_named": (FLAT, lambda u, _: u.own.list_named(limit=10)),
    "find_named": (LINEAR, lambda u, _: u.own.find_named({"n": -1})),
    "history": (FLAT, lambda u, _: u.own.history("profile")),
    "export_to": (LINEAR, lambda u, _: export_to(u.own, io.StringIO())),
    "list_sessions": (FLAT, lambda u, _: u.own.list_sessions(limit=10)),
    "Session.messages": (FLAT, lambda u, _: u.session.messages(10)),
    "Session.window": (FLAT, lambda u, _: u.session.window(1000)),
    "Session.count": (LINEAR, lambda u, _: u.session.count()),
    "Sessions.latest": (FLAT, lambda u, _: Sessions(u.own).latest()),
    "PromptContext.profile": (FLAT, lambda u, _: PromptContext(u.own).profile(200)),
    "PromptContext.text, search_memory": (FLAT, lambda u, _: shapes.prompt_for(u.own, "long")),
    "set_retention, dry run": (FLAT, lambda u, _: u.mem.set_retention(NOTES, dry_run=True)),
    "KeyValueStore.get": (FLAT, lambda u, _: u.store.get("k7")),
    "KeyValueStore.keys": (LINEAR, lambda u, _: u.store.keys()),
    "DocumentStore.find": (LINEAR, lambda u, _: u.documents.find({"city": "Faro"})),
    "Tasks.claim, none open": (FLAT, lambda u, _: u.tasks.claim("worker")),
    "Tasks.find": (FLAT, lambda u, _: u.tasks.find(status="completed", limit=10)),
    "forget_where": (LINEAR, lambda u, _: u.own.forget_where({"a": 2})),
    "remember, forget": (FLAT, lambda u, _: u.remember_and_forget()),
    "remember with a key, retire": (FLAT, lambda u, n: u.assert_and_retire(n)),
    "remember with a key, forget_fact": (FLAT, lambda u, _: u.assert_and_forget()),
    "revise": (FLAT, lambda u, n: u.own.revise(u.id, f"text {n}")),
    "improve": (FLAT, lambda u, _: u.own.improve(u.id)),
    "forget_all, a conversation": (FLAT, lambda u, _: u.forget_a_conversation()),
    "set_named, forget_named": (FLAT, lambda u, _: u.set_and_forget()),
    "update_named": (FLAT, lambda u, n: u.own.update_named("profile", {"n": n})),
    "increment": (FLAT, lambda u, _: u.own.increment("profile", ["n"])),
    "Session.add_message": (FLAT, lambda u, _: u.session.add_message(VALUE)),
    "Tasks.create, claim, complete": (FLAT, lambda u, _: u.do_a_task()),
}


async def run(report: Report, folder: Path, memories: int) -> None:
    for name, log in each_log(folder):
        async with AsyncExitStack() as stack:
            users = {}
            for size in (USUAL, 10 * USUAL):
                path, topic = folder / f"{name}-{size}", log and f"{log}-{size}"
                mem = await stack.enter_async_context(logmem.open(path, log=topic, timeout=120))
                users[str(size)] = User(mem, size)
                await users[str(size)].load()
            print(f"\n{name}: with {USUAL:,} memories, and with ten times as many")
            for what, (target, call) in CALLS.items():
                calls = {size: lambda n, u=user, f=call: f(u, n) for size, user in users.items()}
                usual, large = (await latencies(calls, 0.03, settling=False)).values()
                what += f" ({usual.figure:,.0f} µs, {large.figure:,.0f} µs)"
                report.within(
                    f"{name}, at ten times the size: {what}", large.cost / usual.cost, target
                )
            await _patches(report, name, mem)
            await _watchers(report, name, mem)
    await shapes.run(report, folder, memories)


async def _patches(report: Report, log: str, mem: logmem.Memory) -> None:
    sizes = {"10 KB": 100, "100 KB": 1000}
    for key, fields in sizes.items():
        await mem.set_named(key, {f"field{n}": VALUE[:90] for n in range(fields)})

    async def round_of(key: str, n: int) -> None:
        await asyncio.gather(*(mem.update_named(key, {str(task): n}) for task in range(TASKS)))

    results = await latencies({key: lambda n, key=key: round_of(key, n) for key in sizes}, 0.2)
    small, large = report.table(f"{log}: 64 patches at once of one value", results).values()
    report.within(f"{log}, patches of a value ten times as large", large.cost / small.cost, 12)


async def _watchers(report: Report, log: str, mem: logmem.Memory) -> None:
    """The writes go to 20 users. Each has a watcher, and so have others who write nothing."""
    results = {f"{watchers} watchers": Result("/s") for watchers in (20, 200)}
    users, writes = [mem.scope(user=f"watched{n}") for n in range(200)], 100

    async def write(user: logmem.Memory) -> None:
        for _ in range(writes):
            await user.remember(VALUE * 10)

    async def see(changes) -> None:
        for _ in range(writes):
            await anext(changes)

    for _ in range(REPEATS):
        for watchers, result in zip((20, 200), results.values(), strict=True):
            streams = [user.watch() for user in users[:watchers]]
            seeing = [asyncio.ensure_future(see(stream)) for stream in streams]
            await asyncio.sleep(0.2)
            began = perf_counter()
            await asyncio.gather(*map(write, users[:20]), *seeing[:20])
            result.runs.append(20 * writes / (perf_counter() - began))
            for task in seeing:
                task.cancel()
            await asyncio.wait(seeing)
            for stream in streams:
                await stream.aclose()
    few, many = report.table(f"{log}: writes of 2 KB, until seen", results).values()
    report.within(f"{log}, ten times the watchers", many.cost / few.cost, 2)
