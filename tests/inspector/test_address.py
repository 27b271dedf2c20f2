"""The address is the view, and nothing moves under the reader."""

import re

from playwright.async_api import expect

from logmem.server import tokens
from tests.inspector.support import SEARCH, card, follow, settled, sign_in, submit, texts

MARCH = "2025-03-01"


async def test_back_forward_and_reload_give_the_same_page(page, server, travels):
    await sign_in(page, server, await server.token(user="ana"))
    await submit(page, SEARCH, "lives")
    await submit(page, SEARCH, "nothing")
    await page.go_back()
    await expect(page.get_by_label(SEARCH)).to_have_value("lives")

    async def shows(time, text):
        await expect(page.get_by_label("As of")).to_have_value(time)
        await expect(page.locator(".past")).to_have_count(1 if time else 0)
        await expect(texts(page).first).to_have_text(text)

    await page.get_by_label("As of").fill(MARCH)
    await shows(MARCH, "Lives in Berlin")
    await page.go_back()
    await shows("", "Lives in Lisbon")
    await page.go_forward()
    await page.reload()
    await shows(MARCH, "Lives in Berlin")
    await follow(page, "versions of home")
    await expect(page.locator(".badge")).to_have_text(["Later", "True then"])
    for view in ("State", "Health"):
        await follow(page, view)
        await expect(page.locator(".past")).to_contain_text("does not apply")


async def test_nothing_moves_while_an_agent_writes(page, server, start_writer):
    ana = server.mem.scope(user="ana")
    ids = await ana.remember_many([*(f"note {number}" for number in range(20)), "long " * 900])
    await sign_in(page, server, await server.token(user="ana"))
    await page.get_by_role("button", name="Show all").click()
    await card(page, "note 7").get_by_text("Details").click()
    search = page.get_by_label(SEARCH)
    await search.press_sequentially("half a wo")
    await page.evaluate("scrollTo(0, 900)")
    await expect(page.locator(".live")).to_have_text("Live")
    place = await card(page, "note 5").bounding_box()

    writer = start_writer(ana)
    await ana.forget(ids[5])
    await expect(card(page, "note 5")).to_have_attribute("data-mark", "Forgotten since")
    offer = page.get_by_role("button", name=re.compile(r"Show \d\d+ new changes"))
    await expect(offer).to_be_visible()
    await expect(search).to_be_focused()
    await expect(search).to_have_value("half a wo")
    await expect(card(page, "note 7").locator("pre")).to_be_visible()
    assert await card(page, "note 5").bounding_box() == place

    writer.cancel()
    await offer.click()
    await expect(texts(page).first).to_contain_text("busy")
    await expect(card(page, "note 5")).to_have_count(0)
    await expect(search).to_have_value("half a wo")


async def test_an_empty_page_fills_and_a_revoked_token_clears_it(page, server):
    token, ana = await server.token("read", user="ana"), server.mem.scope(user="ana")
    await sign_in(page, server, token, "#user=ana")
    await expect(page.get_by_role("heading", name="No memories")).to_be_visible()
    await expect(page.locator(".live")).to_have_text("Live")
    await ana.remember("Prefers window seats")
    await expect(texts(page)).to_have_text(["Prefers window seats"])
    await expect(page.get_by_role("button", name="Forget")).to_have_count(0)

    await tokens.revoke(ana, token)
    await expect(page.get_by_role("alert")).to_contain_text("revoked")
    await expect(page.get_by_text("Prefers window seats")).to_have_count(0)
    await server.mem.scope(user="bob").remember("Prefers the aisle")
    await submit(page, "Token", await server.token(user="bob"))
    await expect(texts(page)).to_have_text(["Prefers the aisle"])


async def test_the_keyboard_alone_reaches_a_memory_and_forgets_it(page, server, travels):
    async def tab_to(target):
        for _ in range(60):
            if await target.evaluate("(node) => node === document.activeElement"):
                await page.keyboard.press("Enter")
                return await settled(page)
            await page.keyboard.press("Tab")
        raise AssertionError(f"Tab never reaches {target}")

    await sign_in(page, server, await server.token())
    await tab_to(page.get_by_role("link", name="bob", exact=True))
    await expect(texts(page)).to_have_text(["Bob lives in Oslo"])
    await tab_to(page.get_by_role("button", name="Forget"))
    await tab_to(page.get_by_role("dialog").get_by_role("button", name="Forget", disabled=False))
    await expect(page.get_by_role("heading", name="No memories")).to_be_visible()
    assert await page.evaluate("document.activeElement.tagName") != "BODY"
    unnamed = "input:not([aria-label]):not(label input), meter:not([aria-label])"
    assert await page.locator(unnamed).count() == 0
