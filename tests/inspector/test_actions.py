"""An action changes the version that was shown, or nothing."""

import json

import pytest
from playwright.async_api import expect

from tests.inspector.support import act, card, confirming, follow, sign_in, texts


async def test_nothing_changes_without_a_confirmation(page, server, travels):
    await sign_in(page, server, await server.token(user="ana"))
    await act(page, "I have just", "Forget")
    await expect(page.get_by_role("dialog")).to_contain_text("Lives in Lisbon")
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


async def test_what_has_changed_since_it_was_shown_is_refused(page, server, travels):
    note = await travels.remember("Likes tea")
    await sign_in(page, server, await server.token(user="ana"))
    retire = await act(page, "Lives in Lisbon", "Retire")
    await travels.remember("Lives in Faro", key="home")
    await retire.click()
    await expect(page.get_by_role("alert")).to_contain_text("changed or gone")
    assert (await travels.versions("home"))[-1].valid_until is None
    await page.keyboard.press("Escape")

    revise = await act(page, "Likes tea", "Revise")
    await page.get_by_label("Text").fill("Likes green tea")
    await travels.revise(note, "Likes coffee")
    await revise.click()
    await expect(page.get_by_role("dialog").locator("blockquote")).to_have_text("Likes coffee")
    await expect(page.get_by_label("Text")).to_have_value("Likes green tea")
    assert (await travels.get(note)).content == "Likes coffee"
    await revise.click()
    await expect(card(page, "Likes green tea")).to_be_visible()


async def test_a_revision_alters_only_what_was_typed(page, server):
    mem = server.mem
    price, letter = await mem.remember_many([{"price": 10.0, "of": "tea"}, "Dear Ana,\r\nhello"])
    await sign_in(page, server, await server.token())
    for text, old, new in (("price", "tea", "coffee"), ("Dear Ana", "hello", "goodbye")):
        revise = await act(page, text, "Revise")
        area = page.locator("textarea")
        typed = (await area.input_value()).replace(old, new)
        await area.fill(" ")
        await revise.click()
        await expect(page.get_by_role("alert")).to_contain_text("It is blank")
        await area.fill(typed)
        await revise.click()
        await expect(card(page, new)).to_be_visible()
    assert repr((await mem.get(price)).content) == "{'price': 10.0, 'of': 'coffee'}"
    assert (await mem.get(letter)).content == "Dear Ana,\r\ngoodbye"


async def test_memories_that_share_an_id_are_each_acted_on_alone(page, server):
    ana = server.mem.scope(user="ana")
    for scope, text in ((ana, "wide"), (ana.scope(conversation="c"), "narrow")):
        await scope.remember(text, id="same")
    await sign_in(page, server, await server.token())
    await (await act(page, "wide", "Forget")).click()
    await expect(texts(page)).to_have_text(["narrow"])


async def test_a_user_is_exported_and_then_erased(page, server, travels):
    await sign_in(page, server, await server.token("admin"), "#user=ana")
    async with page.expect_download() as downloading:
        await page.get_by_role("button", name="Export this user").click()
    rows = (await (await downloading.value).path()).read_text().splitlines()
    exported = [json.loads(row).get("content") for row in rows]
    assert "Lives in Berlin" in exported
    assert "Bob lives in Oslo" not in exported

    await page.get_by_role("button", name="Erase this user").click()
    await expect(page.get_by_role("dialog")).to_contain_text("1 fact, with every earlier version")
    await confirming(page, "Erase").click()
    await expect(page.get_by_role("heading", name="No memories")).to_be_visible()
    assert [item.content for item in await server.mem.recall()] == ["Bob lives in Oslo"]


async def test_a_named_key_is_forgotten_only_as_it_was_shown(page, server, travels):
    await travels.set_named("plan", 1)
    await sign_in(page, server, await server.token(user="ana"))
    await follow(page, "State", "plan")
    await page.get_by_role("button", name="Forget this key").click()
    await travels.set_named("plan", 2)
    await confirming(page, "Forget").click()
    await expect(page.get_by_role("alert")).to_be_visible()
    assert await travels.fetch_named("plan") == 2

    await page.reload()
    await page.get_by_role("button", name="Forget this key").click()
    await confirming(page, "Forget").click()
    await expect(page.locator(".timeline li").first).to_contain_text("unset")
    await expect(page.locator(".diff")).to_have_count(0)
    assert await travels.fetch_named("plan") is None


async def test_forgetting_a_fact_first_lists_all_that_will_go(page, server, travels):
    await sign_in(page, server, await server.token(user="ana"), "#view=facts&key=home")
    await page.get_by_role("button", name="Forget this fact").click()
    going = page.get_by_role("dialog").locator("blockquote")
    await expect(going).to_have_count(3)
    assert "I have just moved to Lisbon" in await going.all_inner_texts()
    assert await travels.count() == 2
    await confirming(page, "Forget").click()
    await expect(page.get_by_role("heading", name="No versions")).to_be_visible()
    assert await travels.count() == 0


@pytest.mark.parametrize(("undo", "current"), [(False, []), (True, ["Lives in Berlin"])])
async def test_only_undoing_brings_back_an_earlier_version(page, server, travels, undo, current):
    await sign_in(page, server, await server.token(user="ana"))
    forget = await act(page, "Lives in Lisbon", "Forget")
    await page.get_by_label("It was a mistake").set_checked(undo)
    await forget.click()
    await expect(card(page, "Lives in Lisbon")).to_have_count(0)
    assert [item.content for item in await travels.recall(keyed=True)] == current
