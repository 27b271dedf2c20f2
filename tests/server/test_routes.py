import asyncio
import base64
from urllib.parse import quote

import pytest

import logmem
from tests.support.servers import next_event, served

MERGE_PATCH = "application/merge-patch+json"


def contents(page):
    return [item["content"] for item in page["items"]]


async def test_a_memory_is_remembered_found_revised_and_forgotten_on_either_log(site):
    async with served(site.open()) as server:
        ana = await server.http(user="ana")
        said = {"content": "Prefers window seats", "kind": "fact", "metadata": {"n": 2**70}}
        path = "/v1/memories/" + (await ana.ok("POST", "/v1/memories", said))["id"]
        item = await ana.ok("GET", path)
        assert item.items() >= {**said, "user": "ana"}.items()
        [hit] = (await ana.ok("POST", "/v1/recall", {"query": "seat", "explain": True}))["items"]
        assert sum(hit["explanation"].values()) == pytest.approx(hit["score"])

        await ana.ok("PATCH", path, {"content": "Prefers the aisle"})
        [kept] = await server.mem.scope(user="ana").recall()
        assert (kept.content, kept.metadata) == ("Prefers the aisle", said["metadata"])
        await ana.ok("DELETE", path)
        assert (await ana("GET", path)).problem == (404, "not_found")
        assert (await ana("DELETE", path)).problem == (404, "not_found")


@pytest.mark.parametrize("name", ["a/b", "a%2Fb", "ü ?#&+=", "x/feedback", "\r\n"])
async def test_any_name_survives_a_path_and_a_query(server, name):
    http, spelt = await server.http(), quote(name, "")
    await http.ok("POST", f"/v1/memories?user={spelt}", {"content": "x", "id": name})
    await http.ok("PUT", f"/v1/state/{spelt}?user={spelt}", 1)
    assert (await http.ok("GET", f"/v1/memories/{spelt}"))["user"] == name
    assert await server.mem.scope(user=name).fetch_named(name) == 1


async def test_bytes_go_as_base64_or_as_they_are(server, ana):
    spelt = base64.b64encode(b"\xff\0").decode()
    await ana.ok("POST", "/v1/memories", {"content_base64": spelt, "id": "m"})
    await ana.ok("PUT", "/v1/state/k", data=b"\xff\0", Content_Type="application/octet-stream")
    own = server.mem.scope(user="ana")
    assert (await own.get("m")).content == await own.fetch_named("k") == b"\xff\0"
    assert (await ana.ok("GET", "/v1/memories/m"))["content_base64"] == spelt
    assert (await ana.ok("GET", "/v1/state/k"))["value_base64"] == spelt
    assert (await ana.ok("GET", "/v1/history/k"))["changes"][0]["value_base64"] == spelt


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_pages_miss_nothing_when_times_tie_and_their_last_memory_goes(ana, oldest_first):
    items = [{"content": n, "at": "2025-01-01T00:00:00Z"} for n in range(25)]
    await ana.ok("POST", "/v1/batches", {"items": items})
    seen, asked = [], {"limit": 4, "oldest_first": oldest_first}
    while (page := await ana.ok("POST", "/v1/recall", asked))["next"]:
        seen += contents(page)
        await ana.ok("DELETE", f"/v1/memories/{page['items'][-1]['id']}")
        asked["cursor"] = page["next"]
    assert seen + contents(page) == sorted(range(25), reverse=not oldest_first)
    assert (await ana("POST", "/v1/recall", {"cursor": "AAAA"})).problem == (400, "invalid_input")


async def test_facts_receipts_and_feedback(ana):
    await ana.ok("POST", "/v1/memories?conversation=c", {"content": "I moved", "id": "said"})
    for city, month, sources in (("Berlin", 1, None), ("Lisbon", 6, ["said"])):
        fact = {"content": city, "id": city, "key": "home", "sources": sources}
        await ana.ok("POST", "/v1/memories", {**fact, "at": f"2025-0{month}-01T00:00:00Z"})
    march = {"as_of": "2025-03-01T00:00:00Z"}
    assert contents(await ana.ok("POST", "/v1/recall", march)) == ["Berlin"]
    now = await ana.ok("POST", "/v1/recall", {"keyed": True, "receipt": "r"})
    assert contents(now) == ["Lisbon"] and now["items"][0]["sources"] == ["said"]

    given = await ana.ok("POST", "/v1/memories/Lisbon/feedback", {"weight": 2, "note": "yes"})
    [feedback] = (await ana.ok("GET", "/v1/memories/Lisbon/feedback"))["feedback"]
    assert (feedback["id"], feedback["weight"]) == (given["id"], 2)
    await ana.ok("DELETE", f"/v1/memories/Lisbon/feedback/{given['id']}")
    assert (await ana.ok("GET", "/v1/memories/Lisbon"))["feedback"] == 0

    await ana.ok("PATCH", "/v1/memories/Lisbon", {"content": "Porto"})
    assert [i["revised"] for i in (await ana.ok("GET", "/v1/receipts/r"))["items"]] == [True]
    assert await ana.ok("POST", "/v1/facts/home/retire") == {"retired": True}
    assert contents(await ana.ok("GET", "/v1/facts/home/versions")) == ["Berlin", "Porto"]
    assert await ana.ok("POST", "/v1/count", {"keyed": True}) == {"count": 0}


async def test_an_etag_is_compare_and_set(ana):
    first = await ana("PUT", "/v1/state/a/b", {"x": 1, "y": 1}, If_None_Match="*")
    tag = first.headers["ETag"]
    assert tag == f'"{first.json["version"]}"'
    assert (await ana("GET", "/v1/state/a/b", If_None_Match=tag)).status == 304
    patched = await ana(
        "PATCH", "/v1/state/a/b", {"y": None}, If_Match=tag, Content_Type=MERGE_PATCH
    )
    assert patched.json["value"] == {"x": 1}
    for condition in ({"If_Match": tag}, {"If_Match": '"junk"'}, {"If_None_Match": "*"}):
        for method in ("PUT", "PATCH", "DELETE"):
            reply = await ana(method, "/v1/state/a/b", {}, **condition)
            assert reply.problem == (412, "precondition_failed")
    await ana.ok("PUT", "/v1/state/a/b", 2, If_Match=f"{tag}, {patched.headers['ETag']}")
    await ana.ok("DELETE", "/v1/state/a/b", If_Match="*")
    assert (await ana("PUT", "/v1/state/a/b", 3, If_Match="*")).status == 412
    reply = await ana("PATCH", "/v1/state/a/b", {}, Content_Type="text/plain")
    assert reply.problem == (415, "unsupported_media_type")


async def test_state_is_edited_listed_and_traced(ana):
    add = {"op": "increment", "path": ["n"], "value": 1}
    sums = await asyncio.gather(*(ana.ok("POST", "/v1/state/a", add) for _ in range(20)))
    assert sorted(each["result"] for each in sums) == [*range(1, 21)]
    await ana.ok("PUT", "/v1/state/b", {"n": 1})
    listed = await ana.ok("GET", "/v1/state?after=a")
    found = await ana.ok("POST", "/v1/find-state", {"where": {"n": {"$gt": 5}}})
    assert [entry["key"] for entry in listed["entries"] + found["entries"]] == ["b", "a"]
    changes = (await ana.ok("GET", "/v1/history/a?limit=2"))["changes"]
    assert [change["value"] for change in changes] == [{"n": 19}, {"n": 20}]
    assert changes[-1]["version"] == found["entries"][0]["version"]


async def test_sessions_are_the_librarys_own(server, ana):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    await ana.ok("POST", "/v1/sessions/s/messages", {"messages": messages})
    assert await server.mem.scope(user="ana").session("s").messages() == messages
    assert (await ana.ok("GET", "/v1/sessions/s/messages?max_tokens=99"))["messages"] == messages
    await ana.ok("PUT", "/v1/sessions/s/messages", {"messages": messages[:1]})
    assert (await ana.ok("GET", "/v1/sessions/s/messages"))["messages"] == messages[:1]
    new = await ana.ok("POST", "/v1/sessions")
    assert (await ana.ok("GET", "/v1/sessions?limit=1"))["sessions"] == [new]
    await ana.ok("DELETE", "/v1/sessions/s")
    assert (await ana("GET", "/v1/sessions/s")).status == 404


async def test_scopes_are_listed_measured_and_cleared(server):
    http = await server.http()
    for user in ("ana", "bo", "cy"):
        await server.mem.scope(user=user).remember_many(["x", "y"], metadata={"of": user})
    assert await http.ok("GET", "/v1/scopes/user?after=ana&limit=1") == {"names": ["bo"]}
    assert await http.ok("POST", "/v1/forget-where", {"where": {"of": "bo"}}) == {"count": 2}
    await http.ok("POST", "/v1/forget-all?user=cy")
    assert (await http("POST", "/v1/forget-all")).status in (400, 403)
    [usage] = (await http.ok("GET", "/v1/usage"))["users"]
    assert (usage["user"], usage["memories"]) == ("ana", 2)


async def test_a_watch_resumes_after_its_last_event(server, ana):
    own = server.mem.scope(user="ana")
    async with ana.open("GET", "/v1/watch") as stream:
        assert stream.content_type == "text/event-stream"
        await server.mem.scope(user="bo").remember("not hers")
        await own.remember("one\n\ndata: two")
        first = await next_event(stream)
    assert first["data"]["data"]["content"] == "one\n\ndata: two"
    await own.set_named("k", 1)
    async with ana.open("GET", "/v1/watch?follow=false", Last_Event_ID=first["id"]) as stream:
        assert (await next_event(stream))["data"]["key"] == "k"
        assert await next_event(stream) is None


async def test_versions_and_positions_of_another_log_are_refused(ana, tmp_path):
    tag = (await ana("PUT", "/v1/state/k", 1)).headers["ETag"]
    async with ana.open("GET", "/v1/watch?after=start") as stream:
        position = (await next_event(stream))["id"]
    async with served(logmem.open(tmp_path / "other")) as other:
        there = await other.http(user="ana")
        await there.ok("PUT", "/v1/state/k", 1)
        assert (await there("PUT", "/v1/state/k", 2, If_Match=tag)).status == 412
        reply = await there("GET", "/v1/watch", Last_Event_ID=position)
        assert reply.problem == (409, "log_mismatch")


@pytest.mark.parametrize(
    ("method", "path", "body", "said"),
    [
        ("POST", "/v1/memories", b'{"contents": "x"}', "contents"),
        ("POST", "/v1/memories", b"{}", "content"),
        ("POST", "/v1/memories", b'{"content": "\xff"}', "UTF-8"),
        ("POST", "/v1/memories?usr=bo", b'{"content": 1}', "usr"),
        ("POST", "/v1/recall?agent=", b"{}", "agent"),
        ("POST", "/v1/recall?agent=a&agent=b", b"{}", "twice"),
        ("POST", "/v1/recall", b'{"limit": 1001}', "1000"),
        ("POST", "/v1/recall", b'{"where": {"n": {"$gtee": 1}}}', "$gtee"),
        ("GET", "/v1/state/%FF", None, "utf-8"),
    ],
)
async def test_a_bad_request_is_told_what_is_wrong(ana, method, path, body, said):
    reply = await ana(method, path, data=body)
    assert reply.problem == (400, "invalid_input") and said in reply.json["detail"]


async def test_a_wrong_path_or_method_is_a_problem_too(ana):
    assert (await ana("GET", "/v2")).problem == (404, "not_found")
    reply = await ana("GET", "/v1/recall")
    assert (reply.problem, reply.headers["Allow"]) == ((405, "method_not_allowed"), "POST")
