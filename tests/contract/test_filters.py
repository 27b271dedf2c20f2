"""The filter language, listing scopes, values going in and out, and teams."""

import dataclasses
import json
import uuid
from datetime import UTC, datetime

import numpy as np
import pydantic
import pytest
from fastapi import FastAPI
from httpx import ASGITransport, AsyncClient

import logmem
from logmem import NewMemory, admin
from logmem.admin.dump import dump, load
from tests.support import raw

ROWS = {
    "a": {"priority": 1, "tags": ["work", "x"], "trip": {"city": "Porto"}},
    "b": {"priority": 2.5, "tags": ["home"], "flag": True, "note": "at work"},
    "c": {"priority": 3, "trip.city": "Porto", "flag": 1},
    "d": {"odd": {"$gte": 2}, "trip": {"city": "Faro"}, "$or": 1},
}
MATCHES = [
    ({"priority": {"$gte": 2}}, "bc"),
    ({"priority": {"$gt": 1, "$lt": 3}}, "b"),
    ({"priority": {"$lte": 1}}, "a"),
    ({"priority": {"$ne": 3}}, "abd"),
    ({"priority": {"$eq": 3.0}}, "c"),
    ({"priority": {"$in": [1, 3]}}, "ac"),
    ({"priority": {"$nin": [1, 3]}}, "bd"),
    ({"priority": {"$not": {"$gte": 2}}}, "ad"),
    ({"priority": {"$exists": False}}, "d"),
    ({"tags": {"$contains": "work"}}, "a"),
    ({"note": {"$contains": "work"}}, "b"),
    ({"tags": "work"}, ""),
    ({"trip.city": "Porto"}, "ac"),
    ({"trip": {"city": "Porto"}}, "a"),
    ({"flag": True}, "b"),
    ({"odd": {"$gte": 2}}, ""),
    ({"odd": {"$eq": {"$gte": 2}}}, "d"),
    ({"$or": {"$eq": 1}}, "d"),
    ({"$or": [{"priority": 1}, {"trip.city": {"$in": ["Faro"]}}]}, "ad"),
    ({"$and": [{"priority": {"$gte": 1}}, {"$not": {"flag": {"$exists": True}}}]}, "a"),
]


async def test_one_filter_language_serves_every_read(mem):
    await mem.remember_many([NewMemory("word", name, metadata=row) for name, row in ROWS.items()])
    for name, row in ROWS.items():
        await mem.set_named(name, row)
    for where, expected in MATCHES:
        for query in (None, "word"):
            found = await mem.recall(query, where=where)
            assert "".join(sorted(item.id for item in found)) == expected, (query, where)
        assert await mem.count(where=where) == len(expected)
        assert "".join(entry.key for entry in await mem.find_named(where)) == expected


async def test_a_filter_that_cannot_mean_what_it_says_is_refused(mem):
    await mem.remember("x", metadata={"priority": 2, "$or": 1})
    for where in (
        {"priority": {"$gtee": 1}},
        {"$or": 1},
        {"$or": [{"priority": {"$gtee": 1}}]},
        {"priority": {"$not": {"$gtee": 1}}},
        {"priority": {"$in": 1}},
        {"priority": {"$gte": 1, "unit": "days"}},
    ):
        for call in (
            mem.recall(where=where),
            mem.recall("x", where=where),
            mem.count(where=where),
            mem.find_named(where),
            mem.forget_where(where),
        ):
            with pytest.raises(logmem.InvalidInput, match="the operators are"):
                await call
    with pytest.raises(logmem.InvalidInput):
        await mem.forget_where({})
    assert await mem.count() == 1


async def test_comparing_a_number_with_a_text_is_not_silent(embedded):
    await embedded.remember("x", metadata={"priority": "2"})
    for where in ({"priority": 2}, {"priority": {"$gte": 2}}):
        with pytest.warns(UserWarning, match="a number with a text"):
            assert await embedded.recall(where=where) == []


@pytest.mark.parametrize("wide", [{"agent": "help"}, {"conversation": "c"}])
async def test_forgetting_reaches_a_second_user_only_when_told_to(mem, clock, wide):
    shared, tagged = mem.scope(**wide), {"source": "chat"}
    ana, bo = shared.scope(user="ana"), shared.scope(user="bo")

    async def old_version():
        await bo.remember("Berlin", key="home", kind="note", metadata=tagged)
        await bo.retire("home")

    for give_bo, calls in [
        (lambda: bo.remember("x", kind="note", metadata=tagged), 3),
        (old_version, 3),
        (lambda: bo.set_named("k", 1), 1),
    ]:
        await ana.remember("hers", kind="note", metadata=tagged)
        await give_bo()
        for call in [
            lambda: shared.forget_all(),
            lambda: shared.forget_all(kind="note"),
            lambda: shared.forget_where(tagged),
        ][:calls]:
            with pytest.raises(logmem.ScopeError, match="everything=True"):
                await call()
        assert await ana.count() == 1
        await shared.forget_all(everything=True)
        assert await shared.list_scopes("user") == []

    await bo.remember("expires", ttl=1)
    await shared.remember("nobody's", metadata=tagged)
    await ana.remember("hers", metadata=tagged)
    await bo.remember("another kind", kind="other", ttl=1)
    assert await shared.forget_where(tagged) == 2
    await ana.remember("hers", kind="note")
    await shared.forget_all(kind="note")
    assert (await ana.count(), await bo.count()) == (0, 2)
    clock.advance(2)
    await ana.remember("hers")
    await shared.remember("nobody's")
    await shared.forget_all()
    assert await shared.count() == 0


async def test_kinds_can_be_listed_or_left_out(mem):
    await mem.remember_many([NewMemory("word", kind=kind) for kind in ("a", "b", "c" * 40, None)])
    for kind, expected in [(["a", "c" * 40], 2), ({"$nin": ["a", "c" * 40]}, 2), ([], 0), ("b", 1)]:
        assert await mem.count(kind=kind) == expected
        assert (
            len(await mem.recall(kind=kind)) == len(await mem.recall("word", kind=kind)) == expected
        )


async def test_forget_where_takes_every_match_in_its_scope_and_old_versions_too(mem):
    ana, tagged = mem.scope(user="ana"), {"source": "import"}
    await ana.remember("by hand", key="home")
    await ana.remember_many([NewMemory(n, key="home") for n in range(3)], metadata=tagged)
    await ana.remember_many(range(1200), metadata=tagged)
    await mem.scope(user="bo").remember("kept", metadata=tagged)
    assert await ana.forget_where(tagged) == 1203
    assert [item.content for item in await mem.recall()] == ["kept"]
    assert [item.content for item in await ana.versions("home")] == ["by hand"]


async def test_scopes_are_listed_in_order_a_page_at_a_time(mem, clock):
    users = ["ana", "an", "b", "bo", "Zoe", "é", "z" * 28, "a" * 29, "a" * 900, str(uuid.uuid4())]
    for user in users[1:]:
        await mem.scope(user=user, agent="help", conversation=f"c-{user}").remember("x")
    await mem.scope(user="ana", agent="plan", conversation="only-state").set_named("k", 1)
    await mem.scope(user="ana", conversation="b").remember("x")
    await mem.scope(user="expired").remember("x", ttl=1)
    await mem.remember("nobody's")
    clock.advance(2)
    pages, after = [], None
    while page := await mem.list_scopes("user", limit=3, after=after):
        pages, after = pages + page, page[-1]
    assert pages == sorted(users)
    assert await mem.list_scopes("agent") == ["help", "plan"]
    assert len(await mem.list_scopes("conversation", limit=None)) == 11
    ana = mem.scope(user="ana")
    assert await ana.list_scopes("conversation") == ["b", "only-state"]
    assert (await ana.list_scopes("user"), await ana.list_scopes("agent")) == (["ana"], ["plan"])
    assert await mem.scope(agent="plan").list_scopes("user") == ["ana"]
    assert await mem.scope(conversation="c-b").list_scopes("user") == ["b"]
    assert await mem.scope(agent="help").list_scopes("conversation", limit=1) == [
        min(f"c-{user}" for user in users[1:])
    ]


class Trip(pydantic.BaseModel):
    when: datetime
    id: uuid.UUID


@dataclasses.dataclass
class Seat:
    rows: tuple[int, ...]


async def test_models_go_in_as_json_and_bare_times_only_when_asked(mem):
    when, key = datetime(2024, 5, 1, tzinfo=UTC), uuid.UUID(int=7)
    trip = {"when": "2024-05-01T00:00:00Z", "id": str(key)}
    given = {"trip": Trip(when=when, id=key), "seats": [Seat((1, 2))], "n": np.int64(3)}
    plain = {"trip": trip, "seats": [{"rows": [1, 2]}], "n": 3}
    item = await mem.get(await mem.remember(given, metadata=given["trip"]))
    assert (item.content, item.metadata) == (plain, trip)
    assert (
        (await mem.set_named("k", given)).value
        == (await mem.update_named("k", given)).value
        == plain
    )
    assert await mem.increment("k", ["n"], np.float32(0.5)) == 3.5
    with pytest.raises(logmem.InvalidInput, match=r"logmem\.jsonable"):
        await mem.remember("x", metadata={"when": when})
    with pytest.raises(logmem.InvalidInput, match="nan"):
        await mem.remember(np.float32("nan"))
    assert logmem.jsonable({"when": when, "id": key}) == trip
    assert (mem.scope(user=key).user, mem.scope(user=np.int64(42)).user) == (str(key), "42")


async def test_results_go_out_as_json_with_their_field_names(embedded):
    await embedded.remember_many([b"\xff", {"a": 1}])
    entry = await embedded.set_named("k", [1])
    app = FastAPI()
    app.get("/bare")(lambda: items)

    @app.get("/typed")
    async def typed() -> list[logmem.Item]:
        return items

    items = await embedded.recall()
    expected = json.loads(json.dumps([item.to_dict() for item in items]))
    assert (expected[0]["content"], expected[1]["content_base64"]) == ({"a": 1}, "/w==")
    assert datetime.fromisoformat(expected[0]["at"]) == items[0].at
    async with AsyncClient(transport=ASGITransport(app), base_url="http://app") as client:
        assert (await client.get("/bare")).json() == (await client.get("/typed")).json() == expected
        assert (await client.get("/openapi.json")).status_code == 200
    assert json.loads(json.dumps(entry, default=dict))["version"] == entry.version
    changes = [change.to_dict() async for change in embedded.watch("start", follow=False)]
    assert "/w==" in json.dumps(changes)


async def test_a_redactor_runs_before_any_text_is_logged(site, embedded):
    await embedded.remember("zzkey from a file")
    async with site.open(redactor=lambda text: text.replace("zzkey", "[gone]")) as mem:
        memory = await mem.remember({"a": ["my zzkey"]}, metadata={"m": "zzkey"})
        await mem.improve(memory, note="zzkey")
        await mem.revise(await mem.remember("x"), "zzkey")
        await mem.recall("zzkey", receipt="r")
        assert (await mem.set_named("k", {"a": "zzkey"})).value == {"a": "[gone]"}
        await mem.update_named("k", {"b": "zzkey"})
        await mem.append_at("k", ["c"], "zzkey")
        await load(mem, [event async for event in dump(embedded)])
        assert (await mem.get(memory)).content == {"a": ["my [gone]"]}
        assert "zzkey" not in repr([change async for change in mem.watch("start", follow=False)])
    assert raw.files_holding("zzkey", site.path) == []


async def test_an_agent_recalls_its_own_and_the_shared_memories_together(mem):
    repo = mem.scope(user="repo")
    w1, w2 = repo.scope(agent="w1"), repo.scope(agent="w2")
    for scope, text in ((repo, "rule: run tests"), (w2, "w2 skips tests"), (w1, "w1 likes tests")):
        await scope.remember(text)
    for query in (None, "tests"):
        found = await w1.recall(query, shared=[repo], receipt="r")
        assert sorted(item.content for item in found) == ["rule: run tests", "w1 likes tests"]
    assert len((await w1.receipt("r")).items) == 1
    assert len((await w1.receipt("r", shared=[repo])).items) == 2
    async with logmem.open() as other:
        with pytest.raises(logmem.ScopeError):
            await w1.recall(shared=[other])


async def test_feedback_has_a_giver_and_can_be_listed_withdrawn_and_sorted_by(site):
    async with site.open() as mem:
        repo = mem.scope(user="repo")
        w1 = repo.scope(agent="w1")
        wrong, right = await repo.remember_many(["wrong tip", "right tip"])
        promotion = await w1.improve(wrong, 100, "zznote", shared=[repo])
        await repo.improve(wrong, -1, by="w2")
        await repo.improve(right, 0.5)
        given = await repo.list_feedback(wrong)
        assert [(each.giver, each.weight) for each in given] == [("w1", 100), ("w2", -1)]
        assert [item.id for item in await repo.recall(order="feedback")] == [wrong, right]
        assert await w1.withdraw_feedback(wrong, promotion, shared=[repo])
        assert not await repo.withdraw_feedback(wrong, promotion)
        for query in (None, "tip"):
            found = await repo.recall(query, order="feedback")
            assert [(item.id, item.feedback) for item in found] == [(right, 0.5), (wrong, -1)]
        with pytest.raises(logmem.NotFound):
            await w1.improve(await repo.scope(agent="w2").remember("private"), shared=[repo])
        await admin.purge(mem)
        assert raw.files_holding("zznote", site.path) == []
        await admin.replay(mem)
        assert await repo.list_feedback(wrong) == given[1:]
