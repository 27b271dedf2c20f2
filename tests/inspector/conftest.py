"""The inspector's tests drive a real Chromium."""

import asyncio
import os
import shutil
from itertools import count

import pytest
from playwright.async_api import async_playwright, expect

import logmem
from tests.inspector.support import CHAT, JANUARY, JUNE
from tests.support.servers import served
from tests.support.sites import PATIENCE

expect.set_options(timeout=30_000)


@pytest.fixture
async def page():
    """Fails the test if the page throws, breaks its policy, or asks another host for anything."""
    if not (chromium := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        page, faults = await browser.new_page(timezone_id="UTC", locale="en-GB"), []
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        page.on("request", lambda it: "//127.0.0.1:" in it.url or faults.append(it.url))
        yield page
        await browser.close()
    assert faults == []


@pytest.fixture
async def server(tmp_path):
    async with served(logmem.open(tmp_path / "store", timeout=PATIENCE)) as running:
        yield running


@pytest.fixture
async def travels(server):
    ana = server.mem.scope(user="ana")
    said = await ana.scope(conversation="c1").remember("I have just moved to Lisbon", at=JUNE)
    await ana.remember("Lives in Berlin", key="home", at=JANUARY)
    await ana.remember("Lives in Lisbon", key="home", at=JUNE, sources=[said])
    await server.mem.scope(user="bob").remember("Bob lives in Oslo")
    return ana


@pytest.fixture
async def booking(travels):
    """A chat that uses a tool."""
    await travels.session("booking").add_messages(CHAT)
    return travels.session("booking")


@pytest.fixture
async def start_writer():
    """Starts an agent that writes to a scope until the test ends."""
    writers = []

    async def write(scope):
        for number in count():
            await scope.remember(f"busy {number}")
            await scope.set_named("busy", number)
            await asyncio.sleep(0.05)

    yield lambda scope: writers.append(asyncio.create_task(write(scope))) or writers[-1]
    for writer in writers:
        writer.cancel()
    await asyncio.gather(*writers, return_exceptions=True)
