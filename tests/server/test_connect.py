import asyncio
import random
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

import logmem
import logmem.sync
from logmem import admin
from logmem.client import errors
from logmem.server.access import Limits
from logmem.server.problems import problem_of
from tests.support import raw
from tests.support.servers import served


@asynccontextmanager
async def proxy(server, fate):
    """`fate()` is "pass", or where the call is lost: "request", "answer" or "gateway"."""

    async def relay(request):
        body, lost = await request.read(), fate()
        if lost != "request":
            headers = {"Authorization": request.headers["Authorization"]}
            async with server.session.post(
                server.url + request.raw_path, data=body, headers=headers
            ) as sent:
                answer = web.Response(
                    body=await sent.read(), status=sent.status, content_type=sent.content_type
                )
            if lost == "pass":
                return answer
        if lost != "gateway":
            request.transport.abort()
        return web.Response(status=502, text="<h1>Bad Gateway</h1>")

    runner = web.ServerRunner(web.Server(relay))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_lost_requests_and_answers_apply_each_write_once(site):
    rng = random.Random(1)

    async def work(mem, worker):
        own, sums = mem.scope(agent=str(worker)), []
        for turn in range(6):
            sums.append(await mem.increment("n"))
            memory = await own.remember(turn)
            await own.improve(memory)
            await own.revise(memory, -turn)
            await own.session("s").add_messages([f"turn {turn}"])
            await own.set_named(f"claim {turn}", worker, if_version=0)
            assert await own.forget(await own.remember("passing"))
        return sums

    def fate():
        return rng.choice(["pass"] * 6 + ["request", "answer", "gateway"])

    async with served(site.open()) as server, proxy(server, fate) as url:
        async with logmem.connect(url, token=await server.token(user="ana"), timeout=60) as mem:
            sums = await asyncio.gather(*(work(mem, worker) for worker in range(8)))
        assert sorted(n for some in sums for n in some) == [*range(1, 49)]
        found = await server.mem.recall(limit=None)
        numbers = [(i.content, i.feedback, i.revision) for i in found if not i.conversation]
        assert sorted(numbers) == sorted([(-turn, 1, 1) for turn in range(6)] * 8)
        assert len(found) == 96 and (await admin.verify(server.mem)).differing == 0


async def test_a_write_that_outlasts_its_timeout_can_be_retried_later(server):
    fates = ["pass"]
    async with (
        proxy(server, lambda: fates[-1]) as url,
        logmem.connect(url, token=await server.token(), timeout=60) as mem,
    ):
        await mem.increment("n")
        fates.append("answer")
        with raw.with_time_left(mem, 3):
            doubt, outage = await asyncio.gather(
                mem.increment("n"), mem.count(), return_exceptions=True
            )
        assert (type(doubt), type(outage)) == (logmem.OutcomeUnknown, logmem.Unavailable)
        fates.append("pass")
        assert await doubt.retry() == await doubt.retry() == await mem.fetch_named("n") == 2


async def test_a_watch_and_a_version_outlive_the_server(tmp_path):
    async with served(logmem.open(tmp_path)) as first:
        mem = await logmem.connect(first.url, token=await first.token(user="ana"))
        changes = mem.watch()
        entry = await mem.set_named("k", 1)
        assert (await anext(changes)).version == entry.version
    async with logmem.open(tmp_path) as direct:
        await direct.scope(user="ana").remember("meanwhile")
    async with served(logmem.open(tmp_path), int(first.url.rpartition(":")[2])), mem:
        assert (await anext(changes)).data["content"] == "meanwhile"
        assert (await mem.set_named("k", 2, if_version=entry.version)).value == 2


async def test_it_goes_to_the_next_address_and_waits_out_a_rate(tmp_path):
    async with served(logmem.open(tmp_path / "a")) as gone:
        pass
    async with served(logmem.open(tmp_path / "b"), limits=Limits(rate=5)) as server:
        token = await server.token()
        async with logmem.connect([gone.url, server.url], token=token, timeout=60) as mem:
            assert [await mem.increment("n") for _ in range(52)] == [*range(1, 53)]
    with pytest.raises(logmem.Unavailable, match=r"cannot reach.*logmem serve"):
        await logmem.connect(gone.url, token=token, timeout=0.2)


async def test_the_blocking_handle_has_the_layers_too(server):
    def program(token):
        with logmem.sync.connect(server.url, token=token) as mem:
            assert mem.user == "ana"
            changes = mem.watch()
            mem.session("s").add_messages(["hello"])
            assert next(changes).conversation == "s"
            with pytest.raises(logmem.Conflict):
                mem.set_named("k", 1, if_version=7)
            with pytest.raises(logmem.InvalidInput, match="server's host"):
                logmem.sync.admin.purge(mem)
            return mem.session("s").messages()

    messages = await asyncio.to_thread(program, await server.token(user="ana"))
    assert messages == await server.mem.scope(user="ana").session("s").messages() != []


async def test_a_clients_own_redactor_keeps_text_from_the_server(server):
    async with logmem.connect(server.url, token=await server.token(), redactor=str.upper) as mem:
        await mem.remember("quiet")
    assert (await server.mem.recall())[0].content == "QUIET"


@pytest.mark.parametrize("kind", errors.ERRORS)
def test_an_error_comes_back_as_its_class(kind):
    assert isinstance(errors.error_of(problem_of(kind("why"), "route")), kind)


def test_the_servers_own_failures_are_not_told():
    for error in (KeyError("zzsecret"), logmem.Unavailable("zzbroker"), logmem.Corrupt("/zzpath")):
        assert "zz" not in problem_of(error, "route").detail


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("host:8420", "t"),
        ("http://me:zzpass@host", "t"),
        ([], "t"),
        ("http://h", None),
        ("http://h", "a\r\nb"),
    ],
)
def test_wrong_arguments_are_refused_and_not_quoted(url, token):
    with pytest.raises(logmem.InvalidInput) as raised:
        logmem.connect(url, token=token)
    assert "zzpass" not in str(raised.value)
