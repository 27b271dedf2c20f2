"""The inspector, in a real Chromium."""

import asyncio
import os
import shutil
import sys
from datetime import UTC, datetime

import pytest
from playwright.async_api import async_playwright, expect

import logmem
from logmem.server import tokens
from tests.support.shards import users_by_shard

JANUARY, JUNE = (datetime(2025, month, 1, tzinfo=UTC) for month in (1, 6))
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>&amp;/?#'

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
async def travels(server):
    ana = server.mem.scope(user="ana")
    said = await ana.scope(conversation="c1").remember("I have just moved to Lisbon", at=JUNE)
    await ana.remember("Lives in Berlin", key="home", at=JANUARY)
    await ana.remember("Lives in Lisbon", key="home", at=JUNE, sources=[said])
    await server.mem.scope(user="bob").remember("Bob lives in Oslo")
    return ana


async def sign_in(page, server, token):
    await page.goto(f"{server.url}/ui")
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")


def texts(page):
    return page.locator(".head > .content")


async def follow(page, name):
    await page.get_by_role("link", name=name, exact=True).click()


async def act(page, text, verb):
    await page.locator("li.card", has_text=text).get_by_role("button", name=verb).click()
    return page.get_by_role("dialog").get_by_role("button", name=verb)


async def test_it_shows_why_a_result_ranked_and_what_was_true_when(page, server, travels):
    await sign_in(page, server, await server.token())
    await follow(page, "ana")
    await expect(texts(page)).to_have_count(2)
    await page.get_by_label("Search as your agent would").fill("where does she live?")
    await page.keyboard.press("Enter")
    await expect(texts(page)).to_have_text(["Lives in Lisbon"])
    await expect(page.get_by_label("Why it ranked")).to_contain_text("It holds the query's words")

    await follow(page, "versions of home")
    await expect(page.locator(".badge")).to_have_text(["True now", "Ended"])
    await expect(page.locator("blockquote")).to_contain_text("I have just moved to Lisbon")
    await page.get_by_label("As of").fill("2025-03-01T00:00:01")
    await expect(page.locator(".badge")).to_have_text(["Later", "True then"])
    await follow(page, "Memories")
    await expect(texts(page)).to_have_text(["Lives in Berlin"])
    await follow(page, "Back to now")
    await follow(page, "c1")
    await expect(texts(page)).to_have_text(["I have just moved to Lisbon"])


async def test_it_shows_differences_receipts_and_lag(page, server, travels):
    await travels.set_named("trip/1", {"to": "Rome", "nights": 2, "ref": 2**70 + 1})
    await travels.update_named("trip/1", {"nights": None, "to": "Porto"})
    [seen] = await travels.recall("lives", keyed=True, receipt="r1")
    await travels.revise(seen.id, "Lives in Lisboa")
    await sign_in(page, server, await server.token("admin"))
    for name in ("ana", "State", "trip/1"):
        await follow(page, name)
    newest = page.locator(".diff").first.locator("> *")
    await expect(newest).to_have_text(['− to: "Rome"', '+ to: "Porto"', "− nights: 2"])
    await expect(page.locator("pre")).to_contain_text(str(2**70 + 1))

    await follow(page, "Receipts")
    await page.get_by_label("A receipt's id").fill("r1")
    await page.keyboard.press("Enter")
    await expect(page.locator(".head")).to_contain_text("Lives in LisboaRevised since")
    await follow(page, "Health")
    await expect(page.get_by_role("cell", name="Caught up")).to_be_visible()


async def test_nothing_changes_without_a_confirmation(page, server, travels):
    await sign_in(page, server, await server.token(user="ana"))
    await act(page, "I have just", "Forget")
    await page.keyboard.press("Enter")  # On Cancel.
    revise = await act(page, "Lives in Lisbon", "Revise")
    await page.get_by_label("Text").fill("Lives in Porto")
    await revise.click()
    await (await act(page, "Lives in Porto", "Retire")).click()
    await expect(texts(page)).to_have_text(["I have just moved to Lisbon"])
    assert (await travels.versions("home"))[-1].content == "Lives in Porto"
    await (await act(page, "I have just", "Forget")).click()
    await expect(page.get_by_text("I have just")).to_have_count(0)
    assert [item.content for item in await travels.versions("home")] == ["Lives in Berlin"]


async def test_stored_text_stays_text_on_a_phone(page, server):
    scope = server.mem.scope(user=MARKUP, conversation=MARKUP)
    await scope.remember(MARKUP + "x" * 500, id=MARKUP, key=MARKUP, kind=MARKUP)
    await scope.set_named(MARKUP, {MARKUP: MARKUP})
    await page.set_viewport_size({"width": 340, "height": 700})
    await sign_in(page, server, await server.token())
    for name in (f"versions of {MARKUP}", "State", MARKUP):
        await page.locator("main").get_by_role("link", name=name, exact=True).click()
        await expect(page.locator(".view:not([aria-busy]) .content").first).to_contain_text("<img")
        assert await page.evaluate("document.documentElement.scrollWidth") <= 340
        assert await page.locator("body img, body script").count() == 0
    assert await page.title() == "logmem"


async def test_it_updates_live_and_keeps_the_keyboards_place(page, server):
    token, ana = await server.token("read", user="ana"), server.mem.scope(user="ana")
    await sign_in(page, server, token)
    await expect(page.get_by_role("heading", name="No memories")).to_be_visible()
    await expect(page.locator(".live")).to_have_text("Live")
    search = page.get_by_label("Search as your agent would")
    await search.press_sequentially("half a wo")
    await ana.remember("Prefers window seats")
    await expect(texts(page)).to_have_text(["Prefers window seats"])
    await expect(search).to_be_focused()
    await expect(search).to_have_value("half a wo")
    await expect(page.get_by_role("button", name="Forget")).to_have_count(0)

    await tokens.revoke(ana, token)
    await expect(page.get_by_role("alert")).to_contain_text("revoked")
    await expect(page.get_by_text("Prefers window seats")).to_have_count(0)


async def test_a_large_store_is_shown_a_page_at_a_time(page, server, sized):
    each = sized(100, 2500)
    for user in range(40):
        said = [f"note {user} {number}" for number in range(each)]
        await server.mem.scope(user=f"u{user:02}", conversation="c").remember_many(said)
    await sign_in(page, server, await server.token())
    await expect(texts(page)).to_have_count(25)
    await page.get_by_role("button", name="More").click()
    await follow(page, "u12")
    await expect(texts(page).first).to_have_text(f"note 12 {each - 1}")
    await follow(page, "Next page")
    await expect(texts(page).first).to_have_text(f"note 12 {each - 26}")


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
