import asyncio

import pytest

import logmem
from logmem import admin
from logmem.agents import Tasks
from logmem_projections.query import entries
from tests.support.processes import begin, race, result_of, started
from tests.support.raw import doubtful_appends


async def finished(tasks, input, output="done"):
    return await tasks.complete(await tasks.create(input), output)


async def test_a_task_becomes_an_experience_that_a_like_task_finds(mem):
    tasks = Tasks(mem.scope(user="ana"))
    task = await tasks.create({"goal": "book a flight to Lisbon"}, metadata={"team": "travel"})
    assert await tasks.get(task.id) == task and task.status == "open"
    output = {"reference": "QX7L2M", "seat": None}
    done = await tasks.complete(task.id, output)
    assert (done.status, done.output) == ("completed", output) and await tasks.get(task.id) == done
    experience = await tasks.distil(done)
    assert "QX7L2M" in experience.lesson and experience.succeeded
    assert await tasks.distil(task.id) == experience
    await tasks.distil(await tasks.fail(await tasks.create("rent a bicycle"), KeyError("shop")))
    await mem.scope(user="ana").remember("Hates a late flight")
    assert [each.task_id for each in await tasks.similar({"goal": "flight to Porto"})] == [task.id]
    [failure] = await tasks.similar("bicycle")
    assert (failure.lesson, failure.succeeded) == ("Failed: KeyError: 'shop'", False)
    others = Tasks(mem.scope(user="bo"))
    assert await others.similar("flight") == await others.find() == []
    assert await others.claim() is await others.get(task.id) is None


async def test_one_users_experience_is_not_offered_for_anothers_task(mem):
    for name in ("ana", "bo"):
        tasks = Tasks(mem.scope(user=name, agent="desk"))
        await tasks.distil(await tasks.complete(await tasks.create(f"renew {name}'s passport")))
    queue = Tasks(mem.scope(agent="desk"))
    await queue.distil(await queue.complete(await queue.create("order paper")))
    assert len(await queue.similar("paper")) == 1
    with pytest.raises(logmem.ScopeError, match="all_users"):
        await queue.similar("passport", limit=1)
    assert len(await queue.similar("passport", all_users=True)) == 2


async def test_an_experience_is_not_similar_for_lying_next_to_one_that_is(embedded):
    session = embedded.session("c1")
    tasks = Tasks(session.memory)
    await session.add_message("book a flight")
    for input in ("parse the invoice", "book a flight", "water the plants"):
        await tasks.distil(await finished(tasks, input))
    assert [each.input for each in await tasks.similar("flight")] == ["book a flight"]


async def test_a_distiller_may_be_async_or_not_and_may_keep_nothing(embedded):
    async def advise(task):
        return {"advice": task.output}

    def broken(task):
        raise RuntimeError("the model is down")

    task = await finished(Tasks(embedded), "parse the invoice", "use OCR")
    with pytest.raises(RuntimeError):
        await Tasks(embedded, distiller=broken).distil(task)
    with pytest.raises(logmem.InvalidInput, match="distiller's result"):
        await Tasks(embedded, distiller=lambda task: {1}).distil(task)
    assert await Tasks(embedded, distiller=lambda task: None).distil(task) is None
    assert await embedded.count() == 0
    await Tasks(embedded, distiller=advise).distil(task)
    assert (await Tasks(embedded).similar("invoice"))[0].lesson == {"advice": "use OCR"}


async def test_a_user_forgotten_during_distilling_gets_no_experience(mem):
    ana = mem.scope(user="ana")

    async def slow(task):
        await ana.forget_all()
        return "private"

    tasks = Tasks(ana, distiller=slow)
    with pytest.raises(logmem.NotFound):
        await tasks.distil(await finished(tasks, "job"))
    assert await ana.count() == 0


async def test_an_experience_written_just_after_its_user_was_forgotten_goes_too(mem, monkeypatch):
    ana, remember = mem.scope(user="ana"), logmem.Memory.remember
    tasks = Tasks(ana.scope(agent="travel"))
    await ana.forget_all()
    assert await tasks.distil(await finished(tasks, "after an earlier erasure"))

    async def overtaken(*arguments, **options):
        await ana.forget_all()
        return await remember(*arguments, **options)

    monkeypatch.setattr(logmem.Memory, "remember", overtaken)
    assert await tasks.distil(await finished(tasks, "private")) is None
    assert await ana.count() == 0


async def test_a_new_task_with_the_same_id_does_not_stand_in_for_a_removed_one(embedded):
    async def slow(task):
        await tasks.delete(task)
        await tasks.create("another", id=task.id)
        return "private"

    tasks = Tasks(embedded, distiller=slow)
    with pytest.raises(logmem.NotFound):
        await tasks.distil(await finished(tasks, "job"))
    assert await embedded.count() == 0


async def test_wrong_steps_are_refused_and_change_nothing(embedded):
    tasks = Tasks(embedded)
    task = await tasks.create("job", id="t1")
    assert await tasks.create("job", id="t1") == task
    for error, step in [
        (logmem.Conflict, tasks.create("other", id="t1")),
        (logmem.NotFound, tasks.complete("t2", 1)),
        (logmem.InvalidInput, tasks.complete(task, {1})),
        (logmem.InvalidInput, tasks.complete(None)),
        (logmem.InvalidInput, tasks.fail(task, None)),
        (logmem.InvalidInput, tasks.distil(task)),
        (logmem.InvalidInput, tasks.renew(task)),
        (logmem.InvalidInput, tasks.create(b"bytes")),
        (logmem.InvalidInput, tasks.claim(lease=0)),
        (logmem.InvalidInput, tasks.find(status="done")),
    ]:
        with pytest.raises(error):
            await step
    assert await tasks.find() == [task]
    await tasks.complete(task, 1)
    with pytest.raises(logmem.Conflict, match="already completed"):
        await tasks.complete(task, 2)
    assert (await tasks.get("t1")).output == 1
    assert await tasks.delete("t1") and not await tasks.delete("t1")


async def test_eight_workers_drain_two_hundred_tasks_each_claimed_once(site):
    async with site.open() as mem:
        tasks = Tasks(mem.scope(agent="queue"))
        await asyncio.gather(*map(tasks.create, range(200)))
        claimed = await race(site, "tests.agents.jobs:drain", 8)
        assert sorted(number for each in claimed for number in each) == list(range(200))
        assert sum(map(bool, claimed)) > 1
        done = await tasks.find(status="completed")
        assert sorted((task.output, task.attempts) for task in done) == [
            (n * 2, 1) for n in range(200)
        ]


async def test_a_late_result_is_refused_once_the_task_is_claimed_again(mem, clock):
    tasks = Tasks(mem)
    await tasks.create("job")
    first = await tasks.claim("same name", lease=30)
    assert await tasks.claim() is None
    clock.advance(31)
    assert [task.id for task in await tasks.find(status="open")] == [first.id]
    second = await tasks.claim("same name", lease=30)
    for late in (
        tasks.complete(first, "late"),
        tasks.complete(first.id, "late"),
        tasks.fail(first, "x"),
        tasks.renew(first),
        tasks.release(first),
    ):
        with pytest.raises(logmem.Conflict, match="claimed"):
            await late
    assert await tasks.get(first.id) == second
    assert (await tasks.complete(second, "in time")).attempts == 2


async def test_a_result_and_a_new_claim_that_race_have_one_winner(mem, clock):
    tasks = Tasks(mem)
    await tasks.create("job")
    first = await tasks.claim(lease=1)
    clock.advance(2)
    second, result = await asyncio.gather(
        tasks.claim(), tasks.complete(first), return_exceptions=True
    )
    assert (second is not None) == isinstance(result, logmem.Conflict)


async def test_a_claim_can_be_renewed_released_or_finished_after_its_lease(mem, clock):
    tasks = Tasks(mem)
    await tasks.create("job")
    task = await tasks.claim(lease=30)
    clock.advance(20)
    await tasks.renew(task, lease=30)
    clock.advance(20)
    assert await tasks.claim() is None
    await tasks.release(task)
    again = await tasks.claim("next", lease=30)
    clock.advance(40)
    _, done = await asyncio.gather(tasks.renew(again), tasks.complete(again, "slow"))
    assert (done.worker, done.output) == ("next", "slow")


async def test_a_killed_workers_task_is_claimed_again(site, clock):
    async with site.open() as mem:
        tasks = Tasks(mem)
        task = await tasks.create("job")
        async with started(site, "tests.agents.jobs:claim_and_hang") as doomed:
            await begin(doomed)
            assert (await doomed.stdout.readline()).decode().strip() == task.id
        assert await tasks.claim() is None
        clock.advance(601)
        assert (await tasks.claim()).attempts == 2


async def test_claims_go_in_order_past_held_tasks_and_miss_no_latecomer(embedded):
    tasks = Tasks(embedded)
    for number in range(40):
        await tasks.create(number)
    assert [(await tasks.claim()).input for _ in range(40)] == list(range(40))
    await tasks.create("sorts first", id="!")
    assert (await tasks.claim()).id == "!"


async def test_lifecycle_events_reach_another_process(site):
    async with site.open() as mem:
        tasks = Tasks(mem.scope(user="ana"))
        events = tasks.watch()
        await Tasks(mem.scope(user="bo")).create("unseen")
        await mem.scope(user="ana").set_named("task/note", "no task")
        async with started(site.elsewhere(), "tests.agents.jobs:live_one_task") as worker:
            await begin(worker)
            seen = [await anext(events) for _ in range(3)]
            task_id = await result_of(worker)
        await events.aclose()
        assert {(event.task_id, event.user) for event in seen} == {(task_id, "ana")}
        types = [event.type for event in seen]
        types.remove("memory_distilled")
        assert types == ["task_created", "task_completed"]
        await tasks.fail(await tasks.create("next", id="t2"), "no")
        rest = [event.type async for event in tasks.watch(seen[-1].position, follow=False)]
        assert rest == ["task_created", "task_failed"]


async def test_caps_drop_the_oldest_of_their_own_scope_and_never_open_work(embedded):
    anas = Tasks(embedded.scope(user="ana"))
    await anas.distil(await finished(anas, "job of ana"))
    tasks = Tasks(embedded, max_tasks=3, max_experiences=2)
    await tasks.create("open")
    for number in range(4):
        await tasks.distil(await finished(tasks, f"job {number}"))
    assert [task.input for task in await tasks.find()] == ["open", "job 2", "job 3"]
    assert {each.input for each in await tasks.similar("job")} == {"job 2", "job 3", "job of ana"}
    await tasks.create("second")
    await tasks.create("third")
    with pytest.raises(logmem.Unavailable, match="3 tasks are unfinished"):
        await tasks.create("fourth")
    assert [task.input for task in await tasks.find()] == ["open", "second", "third"]
    assert len(await anas.find()) == 1


@pytest.mark.parametrize("land", [True, False], ids=["landed", "lost"])
async def test_a_retry_gives_the_calls_own_result_and_acts_once(mem, land):
    async def retried(call):
        with doubtful_appends(mem, land=land), pytest.raises(logmem.OutcomeUnknown) as unknown:
            await call
        return await unknown.value.retry()

    tasks = Tasks(mem)
    await retried(tasks.create("job"))
    done = await retried(tasks.complete(await retried(tasks.claim()), "ok"))
    assert await tasks.find() == [done] and done.attempts == 1
    assert (await retried(tasks.distil(done))).lesson == "Succeeded: ok"


async def claimed_inputs(tasks):
    return [task.input for _ in range(20) if (task := await tasks.claim())]


async def test_higher_priorities_go_first_and_a_retry_waits_its_turn(mem, clock):
    tasks = Tasks(mem)
    for name in "abc":
        await tasks.create(name, id=name)
    await tasks.release(await tasks.claim())
    await tasks.release(await tasks.claim(), delay=30)
    await tasks.create("d", id="d")
    await tasks.create("urgent", priority=5)
    await tasks.create("whenever", priority=-1)
    await tasks.create("tomorrow", priority=9, delay=40)
    assert await claimed_inputs(tasks) == ["urgent", "c", "a", "d", "whenever"]
    clock.advance(31)
    assert await claimed_inputs(tasks) == ["b"]
    clock.advance(10)
    assert await claimed_inputs(tasks) == ["tomorrow"]


async def test_a_claim_waits_for_a_task_from_elsewhere_or_for_a_lease_to_end(site, mem):
    tasks = Tasks(mem)
    assert await tasks.claim(wait=0.05) is None
    waiting = asyncio.create_task(tasks.claim(lease=0.2, wait=60))
    async with site.elsewhere().open() as other:
        assert not waiting.done()
        await Tasks(other).create("job")
    assert (await waiting).input == "job"
    assert (await tasks.claim(wait=60)).attempts == 2


async def test_a_failed_task_and_a_dead_workers_can_be_reopened_and_watched(mem):
    tasks = Tasks(mem)
    await tasks.create("job", id="t")
    await tasks.distil(await tasks.fail(await tasks.claim("w1"), "no"))
    again = await tasks.reopen("t")
    assert (again.status, again.error, again.finished_at) == ("open", None, None)
    dead = await tasks.renew(await tasks.claim("w2"))
    assert await tasks.reopen("t") == await tasks.reopen("t")
    await tasks.release(await tasks.claim("w3"))
    with pytest.raises(logmem.Conflict):
        await tasks.complete(dead)
    assert (await tasks.distil(await tasks.complete(await tasks.claim("w4")))).succeeded
    events = [e async for e in tasks.watch("start", follow=False, claims=True)]
    assert " ".join(e.worker or e.type[5:] for e in events if e.type.startswith("task")) == (
        "created w1 failed reopened w2 renewed reopened w3 released w4 completed"
    )


async def test_a_task_with_no_room_for_its_lease_is_refused_or_passed_over(embedded):
    tasks, large = Tasks(embedded), "x" * (2**23 - 600)
    with pytest.raises(logmem.InvalidInput, match="room for its lease"):
        await tasks.create(large)
    # As the first release could store one.
    await tasks.create("", id="a")
    await embedded.update_named("task/a", {"input": large})
    await tasks.create("small", id="b")
    assert (await tasks.claim("w" * 1000)).input == "small"
    assert await tasks.claim("w" * 1000) is None


async def test_a_claim_reads_only_the_tasks_that_changed(embedded, monkeypatch):
    tasks, decoded, real = Tasks(embedded), [], entries.unpack_entry
    for task in await asyncio.gather(*map(tasks.create, range(300))):
        await (tasks.complete(task) if task.input < 200 else tasks.claim())
    assert await tasks.claim() is None
    monkeypatch.setattr(entries, "unpack_entry", lambda row: decoded.append(1) or real(row))
    assert await Tasks(embedded).claim() is None and not decoded
    await tasks.create("new", id="long" * 200)
    assert (await Tasks(embedded).claim()).input == "new" and 0 < len(decoded) < 5


async def test_the_queue_follows_deleting_forgetting_and_purging(embedded):
    ana = embedded.scope(user="ana")
    tasks = Tasks(ana)
    for name in "abc":
        await tasks.create(name, id=name)
    await tasks.claim()
    await tasks.delete("b")
    assert await claimed_inputs(tasks) == ["c"]
    await ana.forget_all()
    await tasks.create("again", id="a")
    await admin.purge(embedded)
    assert await claimed_inputs(tasks) == ["again"]
