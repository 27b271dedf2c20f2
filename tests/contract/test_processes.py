import asyncio
import multiprocessing

import pytest

import logmem
from logmem import admin
from tests.support.processes import begin, race, started

# These workers open the folder themselves. tests/server has the like for `connect`.
pytestmark = pytest.mark.local


async def test_eight_processes_patch_one_key_and_no_field_is_lost(site):
    await race(site, "patch_fields", 8, 250)
    async with site.open() as mem:
        assert len(await mem.fetch_named("shared")) == 2000


async def test_of_eight_racing_claims_exactly_one_wins(site):
    won = await race(site, "claim", 8)
    async with site.open() as mem:
        winner = await mem.fetch_named("claim")
    assert won == [worker == winner for worker in range(8)]


@pytest.mark.parametrize("how", ["increment", "append_at", "update_at"])
async def test_eight_processes_count_to_2000_and_no_number_repeats(site, how):
    numbers = await race(site, "count_up", 8, how, 250)
    assert sorted(number for some in numbers for number in some) == list(range(1, 2001))
    async with site.open() as mem:
        score = await mem.fetch_at("game", ["score"])
    assert (len(score) if how == "append_at" else score) == 2000


async def test_a_killed_writer_loses_no_acknowledged_write(site):
    async with started(site, "write_until_killed", "c") as writer:
        await begin(writer)
        lines = [await writer.stdout.readline() for _ in range(100)]
        writer.kill()
        lines += (await writer.stdout.read()).splitlines()
    last = {what.decode(): int(number) for what, number in map(bytes.split, lines)}
    async with site.open() as mem:
        chat = mem.scope(user="ana", conversation="c")
        ids = {item.id for item in await chat.recall(limit=None)}
        assert ids >= {str(number) for number in range(last["remembered"] + 1)}
        assert not ids & {f"secret-{number}" for number in range(last["forgot"] + 1)}
        assert await chat.fetch_named("count") - last["counted"] in (0, 1)
        assert (await admin.verify(mem)).differing == 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_forked_child_opens_the_store_again_and_the_parent_goes_on(site):
    async def in_child():
        with pytest.raises(logmem.Unavailable, match="fork"):
            await mem.fetch_named("n")
        await mem.close()
        async with site.open() as own:
            await own.increment("n")

    async with site.open() as mem:
        for number in (1, 3, 5):
            assert await mem.increment("n") == await mem.fetch_named("n") == number
            child = multiprocessing.get_context("fork").Process(
                target=lambda: asyncio.run(in_child())
            )
            child.start()
            await asyncio.to_thread(child.join, 60)
            child.kill()
            assert child.exitcode == 0
        assert await mem.fetch_named("n") == 6
