"""The inspector as it is deployed: by `logmem ui`, on shards, and behind a proxy."""

import asyncio
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

import logmem
from tests.inspector.support import CHAT, act, card, follow, sign_in, texts
from tests.support.servers import served
from tests.support.shards import users_by_shard
from tests.support.sites import PATIENCE

PREFIX = b"/tools/memory"


@pytest.fixture
async def proxy(server):
    """Serves only below PREFIX. While `flowing` is clear, it passes nothing on."""
    flowing, pipes = asyncio.Event(), set()
    flowing.set()

    async def pipe(reader, writer, rewrite=bytes):
        pipes.add(asyncio.current_task())
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(65536):
                await flowing.wait()
                writer.write(rewrite(data))

    def without_prefix(data):
        method, _, rest = data.partition(b" ")
        if method not in (b"GET", b"POST", b"PATCH", b"DELETE"):
            return data
        is_below = rest.startswith(PREFIX + b"/")
        return method + b" " + (rest.removeprefix(PREFIX) if is_below else b"/outside" + rest)

    async def connect(reader, writer):
        back, forth = await asyncio.open_connection("127.0.0.1", int(server.url.split(":")[-1]))
        with suppress(asyncio.CancelledError):
            await asyncio.gather(pipe(reader, forth, without_prefix), pipe(back, writer))

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    port = listener.sockets[0].getsockname()[1]
    yield SimpleNamespace(url=f"http://127.0.0.1:{port}{PREFIX.decode()}", flowing=flowing)
    listener.close()
    for each in pipes:
        each.cancel()
    await asyncio.gather(*pipes, return_exceptions=True)


async def test_it_works_under_a_path_prefix_and_says_when_the_server_hangs(
    page, server, travels, proxy
):
    await sign_in(page, proxy, await server.token(user="ana"))
    await expect(page.locator(".live")).to_have_text("Live")
    await (await act(page, "Lives in Lisbon", "Retire")).click()
    await expect(texts(page)).to_have_text(["I have just moved to Lisbon"])

    proxy.flowing.clear()
    await expect(page.locator(".live")).to_have_text("The server does not answer")
    proxy.flowing.set()
    await expect(page.locator(".live")).to_have_text("Live")


async def test_it_works_on_a_sharded_log_while_an_agent_writes(
    page, tmp_path, kafka_url, start_writer
):
    opening = logmem.open(tmp_path / "store", log=kafka_url, shards=3, timeout=PATIENCE)
    async with served(opening) as server:
        *_, ana, busy = (server.mem.scope(user=name) for name in users_by_shard(3))
        [said, *_] = await ana.session("booking").add_messages(CHAT)
        await ana.remember("Wants to visit Porto", key="wish", sources=[said])
        await ana.recall(CHAT[0]["content"], receipt="r1")
        writer = start_writer(busy)
        await sign_in(page, server, await server.token())
        await expect(page.get_by_role("button", name="new changes")).to_be_visible()
        await follow(page, ana.user, "booking", "what the agent was given")
        await expect(card(page, "Wants to visit Porto")).to_be_visible()
        forget = await act(page, "Find me a flight", "Forget")
        await expect(page.get_by_role("dialog")).to_contain_text("Wants to visit Porto")
        await forget.click()
        await expect(page.locator("main")).to_contain_text("2 items")
        writer.cancel()


@pytest.mark.parametrize(("words", "shown"), [([], [2, 1, 0]), (["--shard", "1"], [1])])
async def test_it_shows_one_shard_or_all(page, tmp_path, kafka_url, words, shown):
    async with logmem.open(log=kafka_url, shards=3) as mem:
        for number, user in enumerate(users_by_shard(3)):
            await mem.scope(user=user).remember(f"in shard {number}")
    words = ["ui", "--path", str(tmp_path / "store"), "--log", kafka_url, "--no-browser", *words]
    ui = await asyncio.create_subprocess_exec(sys.executable, "-m", "logmem", *words, stdout=-1)
    try:
        await page.goto((await ui.stdout.readline()).decode().strip())
        await expect(texts(page)).to_have_text([f"in shard {number}" for number in shown])
        await follow(page, "Health")
        rows = page.locator("table", has_text="Shards here").locator("td:first-child")
        await expect(rows).to_have_text([*map(str, sorted(shown))])
    finally:
        ui.terminate()
    assert await ui.wait() == 0


async def test_the_link_of_logmem_ui_works_once(page, tmp_path):
    async with logmem.open(tmp_path / "store") as mem:
        await mem.remember("Prefers window seats")
    words = "-m", "logmem", "ui", "--path", str(tmp_path / "store"), "--no-browser"
    ui = await asyncio.create_subprocess_exec(sys.executable, *words, stdout=-1)
    try:
        link = (await ui.stdout.readline()).decode().strip()
        await page.goto(link)
        await expect(texts(page)).to_have_text(["Prefers window seats"])
        assert "code" not in page.url
        other = await page.context.browser.new_page()
        await other.goto(link)
        await expect(other.get_by_role("alert")).to_contain_text("link has been used")
        assert (await other.request.get(link.replace("/ui", "/v1/me"))).status == 401
    finally:
        ui.terminate()
    assert await ui.wait() == 0
    await follow(page, "Facts")
    await expect(page.locator("main").get_by_role("alert")).to_contain_text("cannot be reached")
