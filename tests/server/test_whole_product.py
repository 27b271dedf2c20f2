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
    "PromptContext.memories": "get_receipt",
    "retention": "get_retention",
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


async def test_a_prompts_receipt_needs_the_right_to_write(server, ana):
    await ana.ok("POST", "/v1/memories", {"content": "Wants a window seat"})
    body = {"input": "seat?", "search_memory": True, "receipt": "r"}
    reader = await server.http("read", user="ana")
    assert (await reader("POST", "/v1/prompt", body)).problem == (403, "forbidden")
    await ana.ok("POST", "/v1/prompt", body)
    assert len((await reader.ok("GET", "/v1/receipts/r"))["items"]) == 1


async def test_a_condition_names_a_memorys_revision_and_its_exact_scope(ana):
    await ana.ok("POST", "/v1/memories?agent=a", {"content": "first", "id": "é", "key": "k"})
    path, stale = "/v1/memories/%C3%A9", (412, "precondition_failed")
    assert (await ana("DELETE", path, If_Match='"%C3%A9:0"')).problem == stale
    revision = (await ana.ok("GET", path))["revision"]
    tag = f'"%C3%A9:{revision}"'
    await ana.ok("PATCH", f"{path}?agent=a", {"content": "second"}, If_Match=tag)
    assert (await ana("DELETE", f"{path}?agent=a", If_Match=tag)).problem == stale
    assert (await ana("POST", "/v1/facts/k/retire?agent=a", If_Match=tag)).problem == stale
    assert (await ana.ok("GET", path))["content"] == "second"


async def test_related_memories_reach_no_further_than_the_token(server):
    ana = server.mem.scope(user="ana")
    await ana.scope(conversation="c").remember("I moved", id="said")
    await ana.remember("Has moved", sources=["said"])
    path = "/v1/memories/said/related?conversation=c&wide=true"
    wide, narrow = await server.http(user="ana"), await server.http(user="ana", conversation="c")
    assert [item["content"] for item in (await wide.ok("GET", path))["derived"]] == ["Has moved"]
    assert (await narrow.ok("GET", path))["derived"] == []
