import asyncio
import threading

from logmem.runtime.tasks import on_own_thread
from logmem_projections import pacing


async def test_paced_work_waits_for_a_turn_of_the_loop_between_runs(monkeypatch):
    monkeypatch.setattr(pacing, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(pacing, "_LONGEST_WAIT", 60)
    loop, turns = asyncio.get_running_loop(), []

    def work():
        for number in pacing.paced(range(7), 2):
            assert len(turns) >= number - number % 2
            loop.call_soon_threadsafe(turns.append, number)

    await on_own_thread(work)
    assert turns == [*range(7)]


async def test_paced_work_goes_on_while_the_loop_is_blocked():
    done = threading.Event()
    work = asyncio.ensure_future(on_own_thread(lambda: (pacing.give_way(), done.set())))
    await asyncio.sleep(0)
    assert done.wait(60)
    await work
