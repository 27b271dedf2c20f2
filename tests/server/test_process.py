"""`logmem serve` and `logmem token`, as real processes."""

import asyncio
import json
import subprocess
import sys
from itertools import count

import aiohttp

import logmem
from logmem import admin
from logmem.integrations.langgraph import LogmemStore
from logmem.server import tokens
from tests.support import raw
from tests.support.servers import Http, next_event


async def cli(*words):
    command = [sys.executable, "-m", "logmem", *map(str, words)]
    return await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)


async def test_tokens_are_made_listed_and_revoked_beside_a_running_server(tmp_path, serve):
    path = tmp_path / "store"
    made = await cli("token", "create", "--path", path, "--user", "ana", "--ttl", "1d")
    [token] = made.stdout.splitlines()
    server = await serve(path).ready()
    async with aiohttp.ClientSession() as session:
        http = Http(session, server.url, token)
        await http.ok("POST", "/v1/memories?agent=zzagent", {"content": "zzsaid"})
        assert [(await http("GET", page)).status for page in ("/healthz", "/readyz")] == [200] * 2
        metrics = (await http("GET", "/metrics")).text
        assert 'logmem_http_requests_total{route="remember",status="200"} 1.0' in metrics
        listed = json.loads((await cli("token", "list", "--path", path, "--json")).stdout)
        assert (listed["user"], listed["rights"]) == ("ana", "write")
        assert (await cli("token", "revoke", listed["id"], "--path", path)).returncode == 0
        assert (await http("GET", "/v1/me")).status == 401
    await server.stop()
    assert "zz" not in server.output + metrics and token not in server.output


async def test_a_blocking_store_call_on_a_connected_handles_own_loop_is_served(tmp_path, serve):
    token = (await cli("token", "create", "--path", tmp_path / "store", "--user", "ana")).stdout
    server = await serve(tmp_path / "store").ready()
    async with logmem.connect(server.url, token=token) as mem:
        store = LogmemStore(mem)
        store.put(("n",), "k", {"a": 1})
        assert (await store.aget(("n",), "k")).value == {"a": 1}


async def test_sigterm_finishes_the_request_under_way_and_ends_streams(tmp_path, serve):
    async def slowly():
        yield b'{"content": '
        await rest.wait()
        yield b'"last words"}'

    rest = asyncio.Event()
    async with logmem.open(tmp_path / "store") as mem, aiohttp.ClientSession() as session:
        token, _ = await tokens.create(mem)
        server = await serve(tmp_path / "store").ready()
        http = Http(session, server.url, token)

        async def both_are_under_way():
            return "logmem_http_under_way 2.0" in (await http("GET", "/metrics")).text

        async with http.open("GET", "/v1/watch") as stream:
            writing = asyncio.create_task(http("POST", "/v1/memories", data=slowly()))
            await raw.eventually(both_are_under_way)
            stopping = asyncio.create_task(server.stop())
            assert (await next_event(stream))["data"]["code"] == "not_ready"
        rest.set()
        assert (await mem.get((await writing).json["id"])).content == "last words"
        await stopping


async def test_a_kill_loses_no_acknowledged_write_and_repeats_none(site, serve, sized):
    ids, sums, is_over = [], [], False

    async def remember(http):
        for number in count():
            if is_over:
                return
            try:
                reply = await http("POST", "/v1/memories", {"content": number})
                ids.extend([reply.json["id"]] if reply.status == 200 else [])
            except aiohttp.ClientError:
                await asyncio.sleep(0.1)

    async def increment(remote):
        while not is_over:
            sums.append(await remote.increment("n"))

    async def more_is_written():
        goal = len(ids) + 200, len(sums) + 50
        async with asyncio.timeout(60):
            while len(ids) < goal[0] or len(sums) < goal[1]:
                await asyncio.sleep(0.01)

    async with site.open() as mem:
        token, _ = await tokens.create(mem.scope(user="ana"))
    words = ["--rate", 0, *(["--log", site.log] if site.log else [])]
    server = await serve(site.path, *words).ready()
    async with (
        aiohttp.ClientSession() as session,
        logmem.connect(server.url, token=token, timeout=120) as remote,
        asyncio.TaskGroup() as writers,
    ):
        for _ in range(8):
            writers.create_task(remember(Http(session, server.url, token)))
            writers.create_task(increment(remote))
        for _ in range(sized(1, 10)):
            await more_is_written()
            server.kill()
            server = await serve(site.path, *words, "--listen", server.address).ready()
        await more_is_written()
        is_over = True
    server.kill()
    async with site.open() as mem:
        ana = mem.scope(user="ana")
        assert {item.id for item in await ana.recall(limit=None)} >= set(ids)
        assert sorted(sums) == [*range(1, await ana.fetch_named("n") + 1)]
        assert (await admin.verify(mem)).differing == 0
