import inspect
import io
from functools import partial

import logmem
from logmem.agents import Consolidator, PromptContext
from logmem.server.routing import ROUTES
from logmem.transfer import import_file
from tests.agents.models import moves
from tests.support.servers import served

# For each call whose route has another name: that route.
BY_ANOTHER_NAME = {
    "get": "get_memory",
    "receipt": "get_receipt",
    "fetch_named": "fetch_entry",
    "fetch_at": "fetch_entry",
    **dict.fromkeys(("set_at", "increment", "append_at"), "edit_named"),
    "projection": "read_projection",
    "latest_session": "list_sessions",
    "Session.add_message": "add_messages",
    "Session.add_messages": "add_messages",
    **dict.fromkeys(("Session.replace", "Session.clear"), "replace_messages"),
    **dict.fromkeys(("Session.messages", "Session.window"), "list_messages"),
    "Session.count": "count",
    "Session.delete": "delete_session",
    "Session.exists": "get_session",
    **dict.fromkeys(("PromptContext.messages", "PromptContext.text"), "prompt"),
    "PromptContext.profile": "profile",
    "Consolidator.run": "consolidate",
}
# These take a function, or are about the handle itself.
LOCAL_ONLY = {"update_at", "scope", "session", "stats", "close"}


def test_every_call_has_a_route_or_is_local_only():
    routes = {route.name for route in ROUTES}
    for owner in (logmem.Memory, logmem.Session, PromptContext, Consolidator):
        prefix = "" if owner is logmem.Memory else f"{owner.__name__}."
        for name, _ in inspect.getmembers(owner, inspect.isfunction):
            if not name.startswith("_") and prefix + name not in LOCAL_ONLY:
                assert BY_ANOTHER_NAME.get(prefix + name, name) in routes, prefix + name


async def test_an_agent_turn_from_chat_to_facts_prompt_and_export(tmp_path, embedded):
    model = partial(Consolidator, model=moves)
    async with served(logmem.open(tmp_path), consolidator_for=model) as server:
        ana, bo = await server.http(user="ana"), await server.http(user="bo")
        for http, city in ((ana, "Lisbon"), (bo, "Oslo")):
            await http.ok("POST", "/v1/sessions/old/messages", {"messages": [f"I live in {city}"]})
        trial = await ana.ok("POST", "/v1/consolidate", {"dry_run": True})
        assert [each["text"] for each in trial["decisions"]] == ["Lives in Lisbon"]
        assert [(await ana.ok("POST", "/v1/consolidate"))["added"] for _ in range(2)] == [1, 0]
        assert "Lives in Lisbon" in (await ana.ok("GET", "/v1/profile?max_tokens=200"))["text"]
        assert await bo.ok("GET", "/v1/profile") == {"text": ""}

        asked = {"input": "Where do I live?", "session": "new", "search_memory": True}
        prompt = await (await server.http("read", user="ana")).ok("POST", "/v1/prompt", asked)
        context = PromptContext(server.mem.scope(user="ana"), search_memory=True)
        assert prompt["messages"] == await context.messages("Where do I live?", session="new")
        assert "Lisbon" in prompt["text"] and "Oslo" not in prompt["text"]
        assert (await (await server.http())("POST", "/v1/prompt", asked)).status == 403

        exported = await ana("GET", "/v1/export")
        await import_file(embedded, io.BytesIO(exported.text.encode()))
        assert await embedded.list_scopes("user") == ["ana"] and await embedded.count() == 2


async def test_consolidating_needs_a_model_and_the_right_to_write(server, ana):
    assert "--model" in (await ana("POST", "/v1/consolidate")).json["detail"]
    assert (await (await server.http("read"))("POST", "/v1/consolidate")).status == 403


async def test_receipts_are_listed(ana):
    await ana.ok("POST", "/v1/recall", {"query": "tea", "receipt": "r"})
    [found] = (await ana.ok("GET", "/v1/receipts?since=2020-01-01T00:00:00Z"))["items"]
    assert (found["id"], found["query"]) == ("r", "tea")
