"""Each store's way to do the same jobs, on the same data, as its own documentation advises.

The data: USERS users, each with one named value and one conversation of TURNS memories.
"""

import asyncio
from collections import Counter
from itertools import count, islice
from pathlib import Path
from typing import Any

import lmdb
import msgspec
import redis.asyncio as redis
from agents import SQLiteSession
from langgraph.store.base import BaseStore, PutOp

import logmem
from scripts.benchmarks.measuring import TASKS, VALUE

USERS = 100
TURNS = 100
DOCUMENT = {"text": VALUE}

_encode, _decode = msgspec.json.encode, msgspec.json.decode


class Logmem:
    def __init__(self, mem: logmem.Memory) -> None:
        self.mem = mem
        self.users = [mem.scope(user=f"u{n}") for n in range(USERS)]
        self.chats = [user.scope(conversation=f"c{n}") for n, user in enumerate(self.users)]
        self.patches: Counter[str] = Counter()

    async def load(self) -> None:
        await self.mem.set_named("hot", DOCUMENT)
        await asyncio.gather(*(user.set_named("profile", DOCUMENT) for user in self.users))
        await asyncio.gather(*(chat.remember_many([VALUE] * TURNS) for chat in self.chats))

    def fetch(self, n: int) -> Any:
        return self.users[n % USERS].fetch_named("profile")

    def last_ten(self, n: int) -> Any:
        return self.chats[n % USERS].recall(limit=10)

    def write(self, n: int) -> Any:
        return self.chats[n % USERS].remember(VALUE)

    async def patch(self, task: int) -> None:
        field = str(task)
        self.patches[field] += 1
        await self.mem.update_named("hot", {field: self.patches[field]})

    async def hot(self) -> Any:
        return await self.mem.fetch_named("hot")


class Redis:
    def __init__(self, url: str) -> None:
        self.client = redis.Redis.from_url(url, max_connections=2 * TASKS)
        self.patches: Counter[str] = Counter()

    async def load(self) -> None:
        async with self.client.pipeline() as pipeline:
            pipeline.set("hot", _encode(DOCUMENT))
            for n in range(USERS):
                pipeline.set(f"profile:{n}", _encode(DOCUMENT))
                pipeline.lpush(f"chat:{n}", *[_encode(VALUE)] * TURNS)
            await pipeline.execute()

    async def fetch(self, n: int) -> Any:
        return _decode(await self.client.get(f"profile:{n % USERS}"))

    async def last_ten(self, n: int) -> Any:
        return [_decode(row) for row in await self.client.lrange(f"chat:{n % USERS}", 0, 9)]

    def write(self, n: int) -> Any:
        return self.client.lpush(f"chat:{n % USERS}", _encode(VALUE))

    async def patch(self, task: int) -> None:
        field = str(task)
        self.patches[field] += 1

        async def merge(pipeline: Any) -> None:
            merged = _decode(await pipeline.get("hot")) | {field: self.patches[field]}
            pipeline.multi()
            pipeline.set("hot", _encode(merged))

        await self.client.transaction(merge, "hot")

    async def hot(self) -> Any:
        return _decode(await self.client.get("hot"))


class LangGraph:
    """Any `BaseStore`. The official ones batch concurrent calls by themselves."""

    def __init__(self, store: BaseStore) -> None:
        self.store = store
        self._keys = count(TURNS)

    async def load(self) -> None:
        for n in range(USERS):
            turns = [
                PutOp(("chats", f"u{n:03}"), str(k), {**DOCUMENT, "odd": k % 2})
                for k in range(TURNS)
            ]
            await self.store.abatch([PutOp(("users", f"u{n:03}"), "profile", DOCUMENT), *turns])

    def fetch(self, n: int) -> Any:
        return self.store.aget(("users", f"u{n % USERS:03}"), "profile")

    def last_ten(self, n: int) -> Any:
        return self.store.asearch(("chats", f"u{n % USERS:03}"), limit=10)

    def filtered(self, n: int) -> Any:
        return self.store.asearch(("chats", f"u{n % USERS:03}"), filter={"odd": 1}, limit=10)

    def write(self, n: int) -> Any:
        return self.store.aput(("chats", f"u{n % USERS:03}"), str(next(self._keys)), DOCUMENT)


class OpenAI:
    def __init__(self, path: Path) -> None:
        self.sessions = [SQLiteSession(f"c{n}", path) for n in range(USERS)]

    async def load(self) -> None:
        for session in self.sessions:
            await session.add_items([{"role": "user", "content": VALUE}] * TURNS)

    def last_ten(self, n: int) -> Any:
        return self.sessions[n % USERS].get_items(limit=10)

    def write(self, n: int) -> Any:
        return self.sessions[n % USERS].add_items([{"role": "user", "content": VALUE}])


class BareLmdb:
    """A floor: no log, scope, expiry, validation or freshness, and it blocks the event loop."""

    def __init__(self, path: Path) -> None:
        self.env = lmdb.open(str(path), map_size=2**34)
        self._turns = count(TURNS)

    async def load(self) -> None:
        with self.env.begin(write=True) as txn:
            for n in range(USERS):
                txn.put(b"p%d" % n, _encode(DOCUMENT))
                for turn in range(TURNS):
                    txn.put(b"c%d:%012d" % (n, turn), _encode({"id": turn, "content": VALUE}))

    async def fetch(self, n: int) -> Any:
        with self.env.begin() as txn:
            return _decode(txn.get(b"p%d" % (n % USERS)))

    async def last_ten(self, n: int) -> Any:
        with self.env.begin() as txn:
            cursor = txn.cursor()
            cursor.set_range(b"c%d;" % (n % USERS))
            cursor.prev()
            return [_decode(row) for row in islice(cursor.iterprev(keys=False), 10)]

    async def write(self, n: int) -> None:
        turn = next(self._turns)
        with self.env.begin(write=True) as txn:
            txn.put(b"c%d:%012d" % (n % USERS, turn), _encode({"id": turn, "content": VALUE}))
