import pickle
from contextlib import suppress

import pytest

import logmem
from logmem import admin
from tests.support.raw import doubtful_appends

pytestmark = pytest.mark.parametrize("land", [True, False], ids=["landed", "lost"])


async def doubt(mem, call, land):
    with doubtful_appends(mem, land=land), pytest.raises(logmem.OutcomeUnknown) as raised:
        await call
    assert "retry()" in str(raised.value)
    return raised.value


async def test_a_retry_applies_each_kind_of_write_once(mem, land):
    ana = mem.scope(user="ana")
    memory = await (await doubt(mem, ana.remember("x"), land)).retry()
    await (await doubt(mem, ana.improve(memory, weight=2), land)).retry()
    assert [(item.id, item.feedback) for item in await ana.recall()] == [(memory, 2)]
    assert await (await doubt(mem, ana.forget(memory), land)).retry() is True
    claim = await (await doubt(mem, ana.set_named("claim", 1, if_version=0), land)).retry()
    assert await ana.fetch_entry("claim") == claim
    error = await doubt(mem, ana.increment("n"), land)
    assert await error.retry() == await error.retry() == await ana.fetch_named("n") == 1


async def test_a_retry_does_not_undo_what_came_after_the_first_attempt(mem, land):
    ana = mem.scope(user="ana")
    setting = await doubt(mem, ana.set_named("k", "first"), land)
    await ana.set_named("k", "second")
    await setting.retry()
    assert await ana.fetch_named("k") == ("second" if land else "first")
    clearing = await doubt(mem, ana.forget_all(), land)
    await ana.remember("after")
    await clearing.retry()
    assert await ana.count() == (1 if land else 0)


async def test_a_retry_that_is_in_doubt_can_be_retried(mem, land):
    first = await doubt(mem, mem.increment("n"), land)
    second = await doubt(mem, first.retry(), not land)
    assert await second.retry() == await mem.fetch_named("n") == 1
    assert str(pickle.loads(pickle.dumps(second))) == str(second)


async def test_a_retry_after_a_purge_never_brings_a_forgotten_key_back(mem, land):
    error = await doubt(mem, mem.set_named("k", "secret"), land)
    await mem.forget_named("k")
    await admin.purge(mem)
    with suppress(logmem.OutcomeUnknown):
        await error.retry()
    assert await mem.fetch_entry("k") is None
    assert (await admin.verify(mem)).differing == 0
