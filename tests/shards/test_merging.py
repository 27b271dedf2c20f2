"""Reads across users give on a sharded log what they give on one store."""

import random
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

import logmem
from tests.support.shards import users_by_shard

START = datetime(2025, 1, 1, tzinfo=UTC)
USERS = users_by_shard(4)


async def fill(mem, times):
    chance = random.Random(18)
    for number, at in enumerate(times):
        names = {
            "user": chance.choice([*USERS, None]),
            "agent": chance.choice(["x", "y", None]),
            "conversation": chance.choice(["c", "d", None]),
        }
        scope = mem.scope(**{field: name for field, name in names.items() if name})
        await scope.remember(
            f"text {chance.randrange(25)}",
            id=str(number),
            kind=chance.choice(["message", "note"]),
            metadata={"odd": number % 2},
            at=at,
            key=chance.choice([None, None, None, "fact"]),
        )
        if number % 7 == 0:
            await scope.improve(str(number), number)


async def pages(scope, oldest_first, **options):
    found, bound = [], "after" if oldest_first else "before"
    while page := await scope.recall(
        limit=7, oldest_first=oldest_first, **{bound: found[-1] if found else None}, **options
    ):
        found += page
    return [item.id for item in found]


def ids(items):
    return [item.id for item in items]


async def test_each_read_agrees_with_one_store(host, embedded):
    async with host("a", partitions=2) as sharded:
        for mem in (sharded, embedded):
            await fill(mem, [START + timedelta(seconds=n) for n in range(120)])

        async def answers(mem):
            found = []
            for scope in (mem, mem.scope(agent="x"), mem.scope(conversation="c")):
                for oldest_first, distinct in product([False, True], repeat=2):
                    found.append(await pages(scope, oldest_first, distinct=distinct))
                    how = {"oldest_first": oldest_first, "distinct": distinct}
                    found.append(ids(await scope.recall(limit=9, order="feedback", **how)))
                found.append(await pages(scope, False, kind="note", where={"odd": 1}))
                found.append(ids(await scope.recall(as_of=START + timedelta(seconds=50))))
                found.append(sorted(ids(await scope.recall("7", limit=None))))
                found.append(len(await scope.recall("text", limit=None, distinct=True)))
                found.append([await scope.count(), await scope.count(keyed=True)])
                found.append([(s.user, s.id) for s in await scope.list_sessions(limit=6)])
                for field in ("user", "agent", "conversation"):
                    first = await scope.list_scopes(field, limit=1)
                    found.append([first, await scope.list_scopes(field, after=first[0])])
            team = [mem.scope(agent="y"), mem.scope(user=USERS[3])]
            found.append(ids(await mem.scope(user=USERS[0]).recall(shared=team, limit=30)))
            found.append([await mem.usage(), await mem.usage(limit=2)])
            found.append([(await mem.get("14")).feedback, len(await mem.list_feedback("14"))])
            await mem.revise("21", "revised")
            found.append([await mem.forget("28"), await mem.forget("28")])
            found.append(await mem.forget_where({"odd": 1}, everything=True))
            found.append([(item.id, item.content) for item in await mem.recall(limit=None)])
            return found

        assert await answers(sharded) == await answers(embedded)


async def test_pages_cover_each_memory_once_though_times_tie(host):
    async with host("a", partitions=2) as mem:
        await fill(mem, [START + timedelta(seconds=n * 7 % 3) for n in range(90)])
        for scope in (mem, mem.scope(agent="x"), mem.scope(conversation="c")):
            whole = await scope.recall(limit=None)
            assert [item.at for item in whole] == sorted((i.at for i in whole), reverse=True)
            assert await pages(scope, False) == ids(whole) == (await pages(scope, True))[::-1]
            assert len({*ids(whole)}) == await scope.count()


async def test_a_conversation_in_one_shard_keeps_the_order_of_its_log(host):
    async with host("a") as mem:
        chat = mem.scope(conversation="c")
        for number in range(20):
            await chat.remember("x", id=str(number), at=START - timedelta(seconds=number))
        assert await pages(chat, True) == [str(number) for number in range(20)]


async def test_an_id_in_two_shards_is_ambiguous(host):
    async with host("a") as mem:
        for user in USERS[:2]:
            await mem.scope(user=user).remember(user, id="same")
        for call in (mem.get, mem.forget, mem.improve, lambda id: mem.revise(id, "x")):
            with pytest.raises(logmem.ScopeError, match="ambiguous"):
                await call("same")
        assert await mem.forget((await mem.recall())[0])
        assert (await mem.get("same")).content == USERS[0]


async def test_a_receipt_shows_what_other_shards_still_hold(host):
    async with host("a") as mem:
        own, team, other = (mem.scope(user=user) for user in USERS[:3])
        for scope in (own, team, other):
            await scope.remember(f"seat of {scope.user}", id=scope.user)
        await own.recall("seat", shared=[team], receipt="r")
        await mem.recall(receipt="wide")
        await team.revise(team.user, "another seat")
        await other.forget_all()
        shown = (await own.receipt("r", shared=[team])).items
        assert {item.id: item.revised for item in shown} == {own.user: False, team.user: True}
        assert ids((await own.receipt("r")).items) == [own.user]
        assert ids((await mem.receipt("wide")).items) == [team.user, own.user]
        assert (await mem.receipt("r")).query == "seat"
