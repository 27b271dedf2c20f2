import asyncio
import inspect
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from textwrap import dedent

import pytest

import logmem
import logmem.sync
from logmem import agents
from logmem.sync import admin, transfer
from logmem.sync.wrappers import blocking_classes, unwrapped
from tests.agents.models import decisions
from tests.support.raw import doubtful_appends

ROOT = Path(__file__).parents[2]


class Latest(logmem.Projection):
    name = "latest"
    version = 1

    def fold(self, view, change):
        view.put("type", change.type)


@dataclass
class Trip:
    to: str


@pytest.fixture
def ana():
    with logmem.sync.open() as mem:
        yield mem.scope(user="ana")


def test_the_main_job(site):
    with logmem.sync.open(site.path, log=site.log, projections=[Latest]) as mem:
        ana = mem.scope(user="ana")
        seat = ana.remember("Prefers window seats", kind="fact")
        ana.improve(seat)
        assert [(item.id, item.feedback) for item in ana.recall("seat")] == [(seat, 1)]
        assert mem.projection("latest").get("type") == "improved"
        assert ana.update_named("profile", {"tier": "gold"}).value == {"tier": "gold"}
        assert (ana.user, ana.agent, mem.stats().appended) == ("ana", None, 3)
        assert repr(ana) == "<logmem.sync.Memory namespace='default' user='ana'>"
        with pytest.raises(logmem.ScopeError):
            ana.scope(user="bob")
    for call in (ana.recall, lambda: ana.remember("late")):
        with pytest.raises(logmem.Unavailable, match="closed"):
            call()
    mem.close()


def test_opening_fails_as_the_async_one_does(tmp_path):
    with pytest.raises(logmem.InvalidInput, match="variable unset"):
        logmem.sync.open(None)
    with pytest.raises(logmem.NotFound):
        logmem.sync.open(tmp_path / "absent", create=False)


def test_the_layers(ana):
    session = ana.create_session("c1")
    session.add_message("hi")
    assert [each.messages() for each in ana.list_sessions()] == [
        [{"role": "user", "content": "hi"}]
    ]
    assert session.memory.count(kind="message") == 1
    assert "hi" in logmem.sync.PromptContext(ana).text("again", session=session)
    trips = logmem.sync.DocumentStore[Trip](ana, Trip)
    trips.put("next", Trip("Lisbon"))
    trips.put_fields("next", to="Porto")
    assert trips.get("next") == Trip("Porto")
    tasks = logmem.sync.Tasks(mem=ana)
    events = tasks.watch()
    tasks.create("book it")
    tasks.complete(tasks.claim(), "done")
    assert [next(events).type, next(events).type] == ["task_created", "task_completed"]


def test_every_async_class_of_the_layers_has_a_blocking_one():
    layers = [getattr(agents, name) for name in agents.__all__]
    layers.remove(agents.OpenAICompatible)  # Only a Consolidator calls it.
    waiting = [
        each for each in layers if any(map(asyncio.iscoroutinefunction, vars(each).values()))
    ]
    assert agents.Session in waiting
    assert [each for each in waiting if each not in blocking_classes] == []


def test_operating_a_store(tmp_path):
    with logmem.sync.open(tmp_path / "store") as mem:
        mem.forget(mem.remember_many(["gone", "kept"])[0])
        admin.purge(mem)
        admin.replay(mem)
        admin.replay_until(mem, datetime.now(UTC), tmp_path / "then")
        admin.snapshot(mem, tmp_path / "copy")
        assert admin.verify(mem).differing == 0
        assert isinstance(admin.status(mem), admin.Status)
        out = io.StringIO()
        assert transfer.export_to(mem, out) == 1
    admin.restore(tmp_path / "copy", tmp_path / "restored")
    (tmp_path / "rows.jsonl").write_text(out.getvalue())
    with logmem.sync.open(tmp_path / "restored") as mem, logmem.sync.open() as other:
        transfer.import_file(other, tmp_path / "rows.jsonl")
        assert mem.recall()[0].content == other.recall()[0].content == "kept"


def test_many_threads_share_a_handle(ana):
    def work(number):
        ana.scope(conversation=str(number % 4)).remember(number)
        return ana.increment("n")

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(work, range(200))) == [*range(1, 201)]
    assert ana.count() == 200


async def test_it_works_inside_a_running_loop(embedded):
    with logmem.sync.open() as mem:
        assert mem.get(mem.remember("x")).content == "x"
    with pytest.raises(logmem.InvalidInput, match=r"logmem\.agents\.Tasks"):
        logmem.sync.Tasks(embedded)


def test_a_function_or_a_generator_that_is_passed_in_may_use_the_store(ana):
    async def doubled(number):
        return 2 * number

    ana.set_named("step", 5)
    assert ana.update_at("n", [], lambda old: old + ana.fetch_named("step"), default=1) == 6
    assert ana.update_at("n", [], function=doubled) == 12
    ana.remember_many(ana.fetch_named(key) for key in ("step", "n"))
    assert [item.content for item in ana.recall()] == [12, 5]


def test_a_function_that_would_deadlock_or_that_exits_leaves_the_handle_usable(ana):
    session = ana.session("c")
    session.add_message("hi")
    with pytest.raises(logmem.InvalidInput, match="wait for ever"):
        session.window(counter=lambda text: ana.count())
    with pytest.raises(SystemExit):
        ana.update_at("n", [], sys.exit)
    with pytest.raises(RuntimeError, match="StopIteration"):
        ana.update_at("n", [], lambda old: next(iter(())))
    assert ana.count() == 1


def test_watch_is_an_iterator_that_any_thread_can_end(ana):
    changes = ana.watch()
    ids = ana.remember_many(["one", "two"])
    assert [next(changes).id, next(changes).id] == ids
    assert [change.id for change in ana.watch("start", follow=False)] == ids
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, changes)
        ana.count()
        changes.close()
        assert rest.result() == []
        rest = pool.submit(list, ana.watch())
        ana.close()
        assert isinstance(rest.exception(), logmem.Unavailable)


@pytest.mark.parametrize("land", [True, False])
def test_retry_blocks_and_returns_what_the_call_would_have(ana, land):
    def unknown(call):
        with (
            doubtful_appends(unwrapped(ana), land=land),
            pytest.raises(logmem.OutcomeUnknown) as raised,
        ):
            call()
        assert "await" not in str(raised.value)
        return raised.value

    error = unknown(unknown(lambda: ana.increment("n")).retry)
    assert error.retry() == error.retry() == ana.fetch_named("n") == 1
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert unknown(ana.create_session).retry().messages() == []


def test_each_blocking_method_takes_what_the_async_one_does():
    """The few that are written by hand could fall behind."""

    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for original, blocking in blocking_classes.items():
        for name, method in inspect.getmembers(original, inspect.isfunction):
            if not name.startswith("_"):
                assert parameters(getattr(blocking, name)) == parameters(method), name


def test_facts_teams_and_consolidation(ana):
    def model(prompt):
        assert ana.count()
        return decisions(("add", "home", "Lives in Porto"))

    ana.session("c").add_message("I live in Porto")
    assert logmem.sync.Consolidator(ana, model).run().added == 1
    context = logmem.sync.PromptContext(ana.scope(agent="w1"), shared=[ana])
    assert "Lives in Porto" in context.profile()
    assert logmem.sync.Tasks(ana).claim(wait=0.01) is None


def test_no_async_method_is_left_out():
    subprocess.run([sys.executable, ROOT / "scripts/sync-api", "--check"], check=True)


def test_a_type_checker_sees_the_blocking_signatures(tmp_path):
    program = """
        from typing import assert_type
        from dataclasses import dataclass
        import logmem, logmem.sync
        from logmem.agents import Task

        @dataclass
        class Trip:
            to: str

        with logmem.sync.open("x", timeout=10) as mem:
            ana = mem.scope(user="ana")
            assert_type(ana.recall("seat", limit=1), list[logmem.Item])
            assert_type(ana.list_sessions()[0].memory.count(), int)
            assert_type(next(ana.watch()), logmem.Change)
            assert_type(logmem.sync.Tasks(ana, max_tasks=1).claim(), Task | None)
            assert_type(logmem.sync.DocumentStore(ana, Trip).get("a"), Trip | None)
            assert_type(logmem.sync.admin.status(mem), logmem.sync.admin.Status)
            ana.recall(limit="1")  # type: ignore[arg-type]
            ana.recalls()  # type: ignore[attr-defined]
            logmem.sync.Tasks(ana, max_task=1)  # type: ignore[call-arg]
    """
    # In strict mode an ignore that is not needed is an error, so the last three must be caught.
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", dedent(program)]
    command += ["--follow-imports=silent", "--ignore-missing-imports", f"--cache-dir={tmp_path}"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
