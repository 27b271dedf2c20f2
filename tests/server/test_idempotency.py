import asyncio

import pytest

from logmem.server import idempotency
from tests.support import raw
from tests.support.servers import served
from tests.support.sites import Site

ADD = {"op": "increment", "value": 1}
WRITES = [
    ("POST", "/v1/memories", {"content": "x"}),
    ("POST", "/v1/batches", {"items": [{"content": "a"}, {"content": "b"}]}),
    ("POST", "/v1/memories/m/feedback", {"weight": 2}),
    ("PATCH", "/v1/memories/m", {"content": "revised"}),
    ("POST", "/v1/state/n", ADD),
    ("POST", "/v1/state/list", {"op": "append", "value": "x"}),
    ("PUT", "/v1/state/k", {"a": 1}),
    ("PATCH", "/v1/state/k", {"b": 1}),
    ("POST", "/v1/sessions", {}),
    ("POST", "/v1/sessions/s/messages", {"messages": ["hello"]}),
    ("POST", "/v1/facts/home/retire", {}),
    ("POST", "/v1/tokens", {}),
    ("DELETE", "/v1/state/k", ...),
    ("DELETE", "/v1/memories/m", ...),
]


async def changes_in(mem):
    return [change.offset async for change in mem.watch(after="start", follow=False)]


def without_times(answer):
    return {name: value for name, value in answer.items() if name not in ("at", "created")}


@pytest.mark.parametrize("is_kept", [True, False], ids=["answer kept", "killed before that"])
async def test_a_repeat_on_another_host_gets_the_first_answer(
    tmp_path, kafka_url, is_kept, monkeypatch
):
    site = Site(tmp_path / "store", kafka_url)
    async with served(site.open()) as one, served(site.elsewhere().open()) as two:
        first = await one.http("admin", user="ana")
        second = two.holding(first.token)
        await first.ok("POST", "/v1/memories", {"content": "x", "id": "m"})
        await first.ok("POST", "/v1/memories", {"content": "Berlin", "key": "home"})
        if not is_kept:
            monkeypatch.setattr(idempotency.Handle, "fetch_named", nothing_kept(idempotency.Handle))
        for method, path, body in WRITES:
            answer = await first.ok(method, path, body, Idempotency_Key="key")
            before = await changes_in(one.mem)
            again = await second(method, path, body, Idempotency_Key="key")
            assert await changes_in(one.mem) == before, path
            # With no answer kept, a forget or a retire finds that nothing is left to do.
            if is_kept or "/state/" in path or (method == "POST" and "retire" not in path):
                assert without_times(again.json) == without_times(answer), path


def nothing_kept(handle):
    fetch = handle.fetch_named

    async def fetch_named(self, key, *more, **options):
        return None if "answer/" in key else await fetch(self, key, *more, **options)

    return fetch_named


async def test_repeats_that_race_apply_once(server, ana):
    for method, path, body in WRITES[0], WRITES[4]:
        answers = await asyncio.gather(
            *(ana.ok(method, path, body, Idempotency_Key="k") for _ in range(16))
        )
        assert answers == answers[:1] * 16
    assert len(await changes_in(server.mem)) == 2


async def test_a_key_is_for_one_request_of_one_tenant(server, ana):
    bo = await server.http(user="bo")
    await ana.ok("PUT", "/v1/state/n", 41)
    assert await ana.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 42}
    assert await bo.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 1}
    reply = await ana("POST", "/v1/state/n", {**ADD, "value": 2}, Idempotency_Key="k")
    assert reply.problem == (422, "idempotency_key_reused")
    assert (await ana("POST", "/v1/state/n", ADD, Idempotency_Key="k" * 256)).status == 400


async def test_a_write_in_doubt_is_settled_by_its_key(server, ana):
    with raw.doubtful_appends(server.mem, land=True):
        reply = await ana("POST", "/v1/state/n", ADD, Idempotency_Key="k")
    assert reply.problem == (504, "outcome_unknown")
    assert await ana.ok("POST", "/v1/state/n", ADD, Idempotency_Key="k") == {"result": 1}


async def test_a_repeat_neither_restores_nor_shows_what_was_forgotten(ana):
    await ana.ok("PUT", "/v1/state/k", "secret", Idempotency_Key="k")
    await ana.ok("DELETE", "/v1/state/k")
    assert (await ana.ok("PUT", "/v1/state/k", "secret", Idempotency_Key="k"))["value"] is None
    assert (await ana("GET", "/v1/state/k")).status == 404
