"""What an operator does on the page, and some data to do it with."""

from datetime import UTC, datetime

JANUARY, JUNE = (datetime(2025, month, 1, tzinfo=UTC) for month in (1, 6))
SEARCH = "Search as your agent would"
CALL = {"id": "t1", "function": {"name": "find_flights", "arguments": '{"to": "Porto"}'}}
CHAT = [
    {"role": "user", "content": "Find me a flight to Porto"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "t1", "content": "TP1940 at 09:10"},
    {"role": "assistant", "content": "There is one at ten past nine."},
]


async def sign_in(page, server, token, address=""):
    await page.goto(f"{server.url}/ui{address}")
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")


def texts(page):
    return page.locator(".view .head .content")


def card(page, text):
    return page.locator("li.card", has=page.locator(".head", has_text=text))


async def follow(page, *names):
    """Each link is clicked only once the page before it has been drawn."""
    for name in names:
        await page.get_by_role("link", name=name, exact=True).first.click()
        await settled(page)


async def settled(page):
    await page.evaluate("new Promise((done) => setTimeout(done, 20))")
    await page.locator(".view:not([aria-busy])").wait_for(state="attached")


async def submit(page, label, text):
    await page.get_by_label(label, exact=True).fill(text)
    await page.keyboard.press("Enter")
    await settled(page)


async def act(page, text, verb):
    """Opens the action's dialog, and returns the button that confirms it."""
    await card(page, text).get_by_role("button", name=verb).click()
    return confirming(page, verb)


def confirming(page, verb):
    return page.get_by_role("dialog").get_by_role("button", name=verb)
