"""The server beside an empty handler on the same stack, under load from wrk in another process."""

import asyncio
import gc
import json
import multiprocessing
import re
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import logmem
from logmem.server import tokens
from scripts.benchmarks.measuring import REPEATS, TASKS, VALUE, Report, Result

SECONDS = 2


async def run(report: Report, folder: Path) -> None:
    async with logmem.open(folder / "store") as mem:
        chat = mem.scope(user="ana", conversation="c1")
        await chat.set_named("profile", VALUE)
        await chat.remember_many([VALUE] * 1000)
        token, _ = await tokens.create(chat)
    port = free_port()
    empty = multiprocessing.get_context("spawn").Process(target=_serve_nothing, args=[port])
    empty.start()
    try:
        async with serving("--path", folder / "store") as url:
            loads = {
                "An empty handler": (f"http://127.0.0.1:{port}/", None),
                "Fetch": (f"{url}/v1/state/profile", None),
                "Last 10": (f"{url}/v1/recall", {"limit": 10}),
                "Writes": (f"{url}/v1/memories", {"content": VALUE}),
            }
            results = {name: Result("/s") for name in loads}
            for repeat in range(REPEATS + 1):
                for name, (target, body) in loads.items():
                    rate = await _requests_a_second(target, token, body, folder / "request.lua")
                    results[name].runs += [rate] if repeat else []
    finally:
        empty.kill()
    nothing, fetch, recall, writes = report.table(f"HTTP, {TASKS} connections", results).values()
    report.faster("HTTP fetch, of an empty handler", fetch, nothing, 0.6)
    report.faster("HTTP last 10, of an empty handler", recall, nothing, 0.6)
    report.faster("HTTP writes, of an empty handler", writes, nothing, 0.4)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as bound:
        return bound.getsockname()[1]


@asynccontextmanager
async def serving(*words: object) -> AsyncIterator[str]:
    port = free_port()
    own = "serve", "--listen", port, "--rate", 0, "--verbosity", "error"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "logmem", *map(str, (*own, *words))
    )
    try:
        await until_ready(url := f"http://127.0.0.1:{port}")
        yield url
    finally:
        process.terminate()
        await process.wait()


async def until_ready(url: str) -> None:
    async with asyncio.timeout(60), aiohttp.ClientSession(raise_for_status=True) as session:
        while True:
            try:
                async with session.get(f"{url}/readyz"):
                    return
            except aiohttp.ClientError:
                await asyncio.sleep(0.1)


async def _requests_a_second(url: str, token: str, body: object, script: Path) -> float:
    script.write_text(f"wrk.method = 'POST'\nwrk.body = [[{json.dumps(body)}]]" if body else "")
    load = "-t1", f"-c{TASKS}", f"-d{SECONDS}s", "-s", str(script)
    wrk = await asyncio.create_subprocess_exec(
        "wrk", *load, "-H", f"Authorization: Bearer {token}", url, stdout=-1
    )
    output = (await wrk.communicate())[0].decode()
    assert "Non-2xx" not in output, output
    await asyncio.sleep(0.2)
    return float(re.search(r"Requests/sec: +([\d.]+)", output)[1])


def _serve_nothing(port: int) -> None:
    async def nothing(request: Request) -> Response:
        return Response(b"{}", media_type="application/json")

    gc.freeze()  # As `logmem serve` does.
    gc.set_threshold(20_000)
    uvicorn.run(
        Starlette(routes=[Route("/", nothing)]),
        port=port,
        loop="uvloop",
        http="httptools",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
