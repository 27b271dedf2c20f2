"""From a complaint to its cause."""

import asyncio
from datetime import timedelta

import pytest
from playwright.async_api import expect

import logmem
from logmem import admin
from logmem.agents import PromptContext
from tests.inspector.support import SEARCH, card, follow, sign_in, submit, texts

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=2</script>&amp;/?#'


async def test_it_shows_the_true_reason_why_a_result_ranked(page, server, travels):
    await sign_in(page, server, await server.token())
    await follow(page, "ana")
    await submit(page, SEARCH, "Lisbon")
    reasons = card(page, "Lives in Lisbon").get_by_label("Why it ranked")
    await expect(reasons).to_contain_text("It holds the query's words")

    await submit(page, SEARCH, "Berlin")
    await expect(reasons).to_contain_text("Another version of this fact matches")
    await expect(reasons).not_to_contain_text("It holds")


async def test_a_fact_leads_to_its_message_and_back(page, server, travels):
    await travels.scope(conversation="c1").remember_many([f"later {n}" for n in range(60)])
    await sign_in(page, server, await server.token(user="ana"))
    await follow(page, "Facts", "versions of home")
    await expect(page.locator(".badge")).to_have_text(["True now", "Ended"])
    await follow(page, "in conversation c1")
    said = card(page, "I have just moved")
    await expect(said).to_be_focused()
    await expect(said).to_be_in_viewport()
    await said.get_by_text("Drawn from it").click()
    await expect(said.locator("blockquote")).to_contain_text("Lives in Lisbon")

    await follow(page, "Later messages")
    await expect(texts(page)).to_have_text([f"later {n}" for n in range(10, 50)])
    await follow(page, "Later messages", "Earlier messages")
    await expect(texts(page).last).to_have_text("later 49")


async def test_a_chat_leads_to_what_the_agent_was_given(page, server, travels, booking):
    forgotten = await travels.remember("Fears any flight to Porto")
    revised = await travels.remember("Took a flight to Porto once")
    await server.mem.scope(agent="desk").remember("Every flight to Porto is full")
    context = PromptContext(travels, search_memory=True, shared=[server.mem.scope(agent="desk")])
    await context.messages("Find me a flight to Porto", receipt="r1")
    await travels.forget(forgotten)
    await travels.revise(revised, "Took the train")

    await sign_in(page, server, await server.token())
    await submit(page, "Find a user", "AN")
    await expect(page.locator(".trail")).to_contain_text("user ana")
    await submit(page, "Find a conversation", "ook")
    await expect(page.locator(".speaker")).to_have_text(["user", "assistant", "tool", "assistant"])
    await expect(page.locator(".tool pre")).to_have_text(
        ['find_flights {"to": "Porto"}', "TP1940 at 09:10"]
    )
    await follow(page, "what the agent was given")
    await expect(page.locator("main")).to_contain_text("1 item, since forgotten")
    await expect(card(page, "Took the train")).to_contain_text("Revised since")
    await expect(card(page, "is full").get_by_label("Why it ranked")).to_be_visible()
    await expect(page.get_by_label("A receipt's id")).to_have_value("r1")

    await travels.recall("anything else", receipt="r1")
    await follow(page, "Receipts", "“anything else”")
    await expect(page.locator("main")).to_contain_text("this one replaced it")


async def test_it_tries_a_prompt_and_stores_nothing(page, server, travels, booking):
    count = await server.mem.count()
    await sign_in(page, server, await server.token("read"), "#view=prompt")
    await submit(page, "What the user says", "Where do I live?")
    await expect(page.get_by_role("alert")).to_contain_text("Choose a user")

    await follow(page, "ana", "booking")
    await submit(page, "What the user says", "Where do I live?")
    view = page.locator(".view")
    for text in ("Lives in Lisbon", "ten past nine", "of 4,096 tokens"):
        await expect(view).to_contain_text(text)
    await expect(view).not_to_contain_text("Oslo")
    await submit(page, "Token budget", "20")
    await expect(view).to_contain_text("of 20 tokens")
    await expect(view).not_to_contain_text("Lives in Lisbon")
    assert await server.mem.count() == count


async def test_it_shows_all_of_a_value_and_of_a_change(page, server, travels):
    letter = {"role": "user", "content": "a" * 900 + " yes", "nights": 2, "ref": 2**70 + 1}
    await travels.set_named("trip/1", letter)
    await travels.update_named("trip/1", {"nights": None, "content": "a" * 900 + " no"})
    await sign_in(page, server, await server.token(user="ana"))
    await follow(page, "State", "trip/1")
    newest = page.locator(".diff").first.locator("> *")
    await expect(newest).to_contain_text(['a yes"', 'a no"', "− nights: 2"])
    await expect(page.locator("pre")).to_contain_text(f'"ref": {2**70 + 1}')


async def test_keys_kinds_and_metadata_are_found_by_typing(page, server):
    for number in range(60):
        await server.mem.set_named(f"key-{number:02}", number)
        await server.mem.remember(f"fact {number}", key=f"key-{number:02}")
    await server.mem.remember("a note", kind="note", metadata={"room": 7})
    await server.mem.remember("another note", kind="note")
    await sign_in(page, server, await server.token())
    await submit(page, "Kind", "note")
    await expect(texts(page)).to_have_text(["another note", "a note"])
    await submit(page, "Metadata, as name=value or JSON", "room=7")
    await expect(texts(page)).to_have_text(["a note"])
    await follow(page, "Facts")
    await page.get_by_label("Find a key").press_sequentially("y-07")
    await expect(texts(page)).to_have_text(["fact 7"])
    await follow(page, "State")
    await page.get_by_label("Keys that begin with").press_sequentially("key-59")
    await expect(page.locator(".view li a")).to_have_text(["key-59"])
    await expect(page.get_by_label("Keys that begin with")).to_be_focused()


@pytest.mark.parametrize("name", [MARKUP, "שלום \u202eعالم 🙂"])
async def test_stored_text_stays_text_on_a_phone(page, server, name):
    scope = server.mem.scope(user=name, conversation=name)
    await scope.remember(name + "x" * 500, id=name, key=name, kind=name)
    await scope.remember({"role": "user", "name": name, "content": name})
    await scope.set_named(name, {name: name})
    await scope.recall(name, receipt=name)
    await page.set_viewport_size({"width": 340, "height": 700})
    await sign_in(page, server, await server.token("admin"))
    links = f"versions of {name}", "Memories", "Chat", "State", name, "Receipts", f"“{name}”"
    for link in (*links, "Health"):
        await follow(page, link)
        await expect(page.locator(".view")).to_contain_text(name)
        assert await page.evaluate("document.documentElement.scrollWidth") <= 340
        for field in await page.locator("main input").all():
            assert (await field.bounding_box())["width"] > 100
        assert await page.locator("body img, body script").count() == 0
    assert await page.title() == "logmem"


async def test_a_large_store_is_shown_a_page_at_a_time(page, server, sized):
    users, each = sized((1100, 60), (10_000, 90_000))
    for start in range(0, users, 100):
        scopes = [server.mem.scope(user=f"u{user:04}") for user in range(start, start + 100)]
        await asyncio.gather(*(scope.remember("hello") for scope in scopes))
    last = f"u{users - 1:04}"
    for start in range(0, each, 30):
        await server.mem.scope(user=last).remember_many([f"note {start + n}" for n in range(30)])
    await sign_in(page, server, await server.token())
    await expect(texts(page)).to_have_count(25)
    await page.get_by_role("button", name="More").click()
    await expect(page.get_by_role("link", name="u0020")).to_be_visible()
    await submit(page, "Find a user", last)
    await expect(page.locator(".trail")).to_contain_text(last)
    await expect(texts(page).first).to_have_text(f"note {each - 1}")
    await follow(page, "Next page")
    await expect(texts(page).first).to_have_text(f"note {each - 26}")
    assert await page.evaluate("scrollY") == 0


async def test_health_shows_retention_erasure_and_backups(page, server, travels, tmp_path):
    def row(name):
        return page.get_by_role("row", name=name).get_by_role("cell").last

    await sign_in(page, server, await server.token("admin"), "#view=health")
    await expect(row("Last backup")).to_have_text("Never")
    await expect(row("waits for erasure")).to_have_text("None")
    await expect(row("Left for consolidation")).to_have_text("No model")
    await server.mem.set_retention(logmem.Retention(kinds={"message": timedelta(days=90)}))
    await travels.forget_fact("home")
    await admin.backup(server.mem, tmp_path / "backup")
    await page.reload()
    await expect(row("message")).to_have_text("90 days")
    await expect(row("waits for erasure")).to_contain_text("second")
    await expect(row("Last backup").locator("time")).to_be_visible()
