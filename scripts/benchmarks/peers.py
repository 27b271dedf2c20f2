"""The embedded log beside Redis, LangGraph's stores and OpenAI's session."""

from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from langgraph.store.postgres.aio import AsyncPostgresStore
from langgraph.store.sqlite.aio import AsyncSqliteStore

import logmem
from logmem.integrations.langgraph import LogmemStore
from scripts.benchmarks import contenders, servers
from scripts.benchmarks.measuring import Operation, Report, Result, Results, latencies, rates

OURS, FLOOR, REDIS = "logmem", "bare LMDB and msgspec", "Redis"
OUR_STORE, SQLITE_STORE = "LogmemStore", "LangGraph SQLite store"
FETCH, LAST_TEN = "Fetch a named value", "Recall the last 10"
MANY_WRITES, ONE_WRITE = "Durable writes from 64 tasks", "One durable write at a time"


async def run(report: Report, folder: Path) -> None:
    async with AsyncExitStack() as stack:
        everyone = await _contenders(stack, folder)

        def doing(job: str, *but: str) -> dict[str, Operation]:
            able = {name: each for name, each in everyone.items() if hasattr(each, job)}
            return {name: getattr(each, job) for name, each in able.items() if name not in but}

        for each in everyone.values():
            await each.load()
        for name, last_ten in doing("last_ten").items():
            assert len(await last_ten(1)) == 10, name

        fetch = report.table(FETCH, await latencies(doing("fetch")))
        report.faster("fetch_named, times Redis", fetch[OURS], fetch[REDIS], 44)
        report.within("fetch_named, times the floor", fetch[OURS].cost / fetch[FLOOR].cost, 4)
        ten = report.table(LAST_TEN, await latencies(doing("last_ten")))
        report.faster("the last 10, times Redis", ten[OURS], ten[REDIS], 12)
        report.within("the last 10, times the floor", ten[OURS].cost / ten[FLOOR].cost, 4)
        found = report.table("Search a store with a filter", await latencies(doing("filtered")))
        one = report.table(ONE_WRITE, await latencies(doing("write"), 0.5))
        report.faster("one write, times the best peer", one[OURS], _best_peer(one), 1.2)
        for call, results in (("get", fetch), ("search", ten), ("filter", found), ("put", one)):
            what = f"LogmemStore {call}, times the SQLite store"
            report.faster(what, results[OUR_STORE], results[SQLITE_STORE], 1)

        until_readable = {name: everyone[name].fetch for name in (OURS, OUR_STORE)}
        many = report.table(MANY_WRITES, await rates(doing("write", FLOOR), until_readable))
        report.faster("64 writers, times the best peer", many[OURS], _best_peer(many), 2.5)
        hot = report.table("Patches to one key from 64 tasks", await rates(doing("patch"), {}))
        report.faster("hot key, times a Redis WATCH loop", hot[OURS], hot[REDIS], 5)
        for each in (everyone[OURS], everyone[REDIS]):
            assert await each.hot() == contenders.DOCUMENT | each.patches, "a patch was lost"


def _best_peer(results: Results) -> Result:
    peers = [result for name, result in results.items() if name not in (OURS, OUR_STORE, FLOOR)]
    return min(peers, key=lambda result: result.cost)


async def _contenders(stack: AsyncExitStack, folder: Path) -> dict[str, Any]:
    enter = stack.enter_async_context
    redis = contenders.Redis(stack.enter_context(servers.redis(folder)))
    stack.push_async_callback(redis.client.aclose)
    url = stack.enter_context(servers.postgres(folder))
    postgres = await enter(AsyncPostgresStore.from_conn_string(url, pool_config={"max_size": 16}))
    sqlite = await enter(AsyncSqliteStore.from_conn_string(str(folder / "store.db")))
    # Its fastest mode that still syncs each commit. Its default journal is slower.
    await sqlite.conn.executescript("pragma journal_mode = wal; pragma synchronous = full")
    for store in (postgres, sqlite):
        await store.setup()
    return {
        OURS: contenders.Logmem(await enter(logmem.open(folder / "logmem"))),
        OUR_STORE: contenders.LangGraph(LogmemStore(await enter(logmem.open(folder / "adapter")))),
        REDIS: redis,
        SQLITE_STORE: contenders.LangGraph(sqlite),
        "LangGraph Postgres store": contenders.LangGraph(postgres),
        "OpenAI SQLiteSession": contenders.OpenAI(folder / "sessions.db"),
        FLOOR: contenders.BareLmdb(folder / "bare"),
    }
