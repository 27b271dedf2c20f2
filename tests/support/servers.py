"""Servers for tests: in the test's own event loop, or as real processes."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
from yarl import URL

import logmem
from logmem.api.opening import Awaited
from logmem.client.endpoint import Endpoint
from logmem.client.remote import Remote
from logmem.daemon.health import Health
from logmem.daemon.metrics import Metrics
from logmem.daemon.service import until_one_ends
from logmem.daemon.sharded import Sharded
from logmem.server import tokens
from logmem.server.front import Server
from logmem.shards.group import Joining
from tests.support.raw import eventually
from tests.support.sites import ShardedSite, Site


class Reply(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def problem(self):
        assert self.headers["Content-Type"] == "application/problem+json", self.text
        return self.status, self.json["code"]


@dataclass
class Http:
    """Plain requests with one token. A path goes as it is written."""

    session: aiohttp.ClientSession
    url: str
    token: str | None

    def open(self, method, path, body=..., *, data=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if self.token is not None:
            headers.setdefault("Authorization", f"Bearer {self.token}")
        if body is not ...:
            data = json.dumps(body).encode()
        if data is not None:
            headers.setdefault("Content-Type", "application/json")
        url = URL(self.url + path, encoded=True)
        return self.session.request(method, url, data=data, headers=headers)

    async def __call__(self, method, path, body=..., **options):
        async with self.open(method, path, body, **options) as response:
            text = (await response.read()).decode("utf-8", "backslashreplace")
            return Reply(response.status, response.headers, text)

    async def ok(self, method, path, body=..., **options):
        reply = await self(method, path, body, **options)
        assert reply.status == 200, reply.text
        return reply.json


async def next_event(response):
    """The fields of the next server-sent event that has data, or None at the stream's end."""
    fields = {}
    while line := (await response.content.readline()).decode():
        name, _, value = line.rstrip("\n").partition(": ")
        if name:
            fields[name] = json.loads(value) if name == "data" else value
        elif "data" in fields:
            return fields
    return None


@dataclass
class Served:
    """`mem` is the server's own handle."""

    mem: logmem.Memory
    url: str
    session: aiohttp.ClientSession

    async def token(self, rights="write", ttl=None, **names):
        return (await tokens.create(self.mem.scope(**names), rights=rights, ttl=ttl))[0]

    async def http(self, rights="write", ttl=None, **names):
        return self.holding(await self.token(rights, ttl, **names))

    def holding(self, token):
        return Http(self.session, self.url, token)


@asynccontextmanager
async def served(opening, port=0, **settings):
    health = Health()
    async with opening as mem, aiohttp.ClientSession() as session:
        server = Server(("127.0.0.1", port), **settings)
        async with server.listening(health, Metrics(health)) as address:
            attending = asyncio.create_task(server.attend(mem))
            await server.is_serving.wait()
            try:
                yield Served(mem, f"http://{address}", session)
            finally:
                attending.cancel()
                await asyncio.wait([attending])


class _WithItsServer(Remote):
    """What an operator or a failing disk would do on the server's host reaches its engine."""

    @property
    def local(self):
        return self.engine

    def __getattr__(self, name):
        return getattr(self.engine, name)

    async def close(self):
        await super().close()
        if not self.lifecycle.is_inherited:
            await self.stack.aclose()


class _Connected(Awaited):
    def __init__(self, opening):
        super().__init__()
        self._opening = opening

    async def _open(self):
        async with AsyncExitStack() as stack:
            server = await stack.enter_async_context(served(self._opening))
            options = self._opening.options
            endpoint = Endpoint((server.url,), await server.token("admin"), options.timeout)
            remote = await _WithItsServer.connect(endpoint)
            remote.engine, remote.stack = server.mem._backend, stack.pop_all()
        return logmem.Memory(remote, remote.scope)


class ServedSite(Site):
    """Each handle is `connect`'s, on a server of its own that opened the folder."""

    shows_offsets = False

    def open(self, **options):
        return _Connected(super().open(**options))


@dataclass
class Grouped(Served):
    sharded: Sharded


@asynccontextmanager
async def grouped(opening, copies=1, snapshot=None, group=None, **settings):
    """One server of the log's group, which holds its shards by the time it is given out."""
    health = Health()
    async with opening as mem, aiohttp.ClientSession() as session:
        server = Server(("127.0.0.1", 0), **settings)
        async with server.listening(health, Metrics(health)) as address:
            url = f"http://{address}"
            joining = Joining(group or opening.options.address.topic, url, copies)
            sharded = Sharded(mem._backend, joining, snapshot)
            jobs = asyncio.create_task(until_one_ends(server.attend(mem, sharded), *sharded.jobs()))
            try:
                while sharded.hindrance or not server.is_serving.is_set():
                    if jobs.done():
                        jobs.result()
                    await asyncio.sleep(0.005)
                yield Grouped(mem, url, session, sharded)
            finally:
                jobs.cancel()
                await asyncio.wait([jobs])


async def settled(*servers):
    """Until each holds just what one placement, of just these servers, gives it."""

    async def is_settled():
        return all(
            (placement := each.sharded.group.placement).staying == sorted(s.url for s in servers)
            and placement.holders == [*map(sorted, placement.answering)]
            and each.mem._backend.cache.engines().keys() == each.mem._backend.cache.kept
            for each in servers
        )

    await eventually(is_settled)


class _ConnectedToAGroup(Awaited):
    def __init__(self, site, options):
        super().__init__()
        self._site, self._options = site, options

    async def _open(self):
        async with AsyncExitStack() as stack:
            folders = [self._site.path, self._site.path.with_name(f"{self._site.path.name}-peer")]
            opened = [ShardedSite(each, self._site.log).open(**self._options) for each in folders]
            name = uuid.uuid4().hex
            pair = [await stack.enter_async_context(grouped(each, group=name)) for each in opened]
            await settled(*pair)
            endpoint = Endpoint(
                (pair[0].url,), await pair[0].token("admin"), opened[0].options.timeout
            )
            remote = await _WithItsServer.connect(endpoint)
            remote.engine, remote.stack = pair[0].mem._backend, stack.pop_all()
        return logmem.Memory(remote, remote.scope)


class GroupedSite(Site):
    """Each handle is `connect`'s, on one of two servers that have half of the shards each."""

    shows_offsets = False
    shards = ShardedSite.shards

    def open(self, **options):
        return _ConnectedToAGroup(self, options)


class Process:
    """`logmem serve`, on a free port unless the words name one."""

    def __init__(self, path, *words):
        self._output = path.with_name(f"{path.name}.log")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LOGMEM_")}
        command = [sys.executable, "-m", "logmem", "serve", "--path", path, "--listen", 0, *words]
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, command)], env=environment, stdout=output, stderr=output
            )

    @property
    def output(self):
        return self._output.read_text()

    async def logs(self, message):
        async with asyncio.timeout(120):
            while True:
                lines = [line for line in self.output.split("\n")[:-1] if line.startswith("{")]
                for entry in map(json.loads, lines):
                    if entry["message"] == message:
                        return entry
                assert self.process.poll() is None, self.output
                await asyncio.sleep(0.05)

    async def ready(self):
        self.address = (await self.logs("listening"))["address"]
        self.url = f"http://{self.address}"
        async with asyncio.timeout(120), aiohttp.ClientSession() as session:
            while (await Http(session, self.url, None)("GET", "/readyz")).status != 200:
                await asyncio.sleep(0.05)
        return self

    async def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(self.process.wait, 60) == 0, self.output

    def kill(self):
        self.process.kill()
        self.process.wait()
