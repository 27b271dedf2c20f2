"""Forks, signals and exits, each in a process of its own."""

import signal
import subprocess
import sys
from textwrap import dedent

import logmem.sync


def started(code, *arguments):
    return subprocess.Popen(
        [
            sys.executable,
            "-u",
            "-Wignore::DeprecationWarning",
            "-c",
            dedent(code),
            *map(str, arguments),
        ],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def lines_of(process):
    try:
        out, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, errors) == (0, "")
    return out.splitlines()


def test_what_was_made_before_a_fork_works_on_both_sides(site):
    code = """
        import multiprocessing, sys
        import logmem.sync

        class Count(logmem.Projection):
            name = "count"
            version = 1

            def fold(self, view, change):
                view.put("n", view.get("n", 0) + 1)

        mem = logmem.sync.open(sys.argv[1], log=sys.argv[2] or None, projections=[Count])
        ana, counted = mem.scope(user="ana"), mem.projection("count")
        session, values = ana.create_session("c"), logmem.sync.KeyValueStore(ana)

        def work(number):
            session.add_message(str(number))
            values.put(str(number), counted.get("n"))
            return ana.increment("n")

        work(0)
        with multiprocessing.get_context("fork").Pool(3) as pool:
            print(sorted([*pool.map(work, range(1, 7)), work(7)]))
        print(session.count(), values.count())
    """
    assert lines_of(started(code, site.path, site.log or "")) == [str([*range(2, 9)]), "8 8"]


def test_a_child_cannot_use_or_harm_its_parents_throwaway_store():
    code = """
        import os, sys
        import logmem.sync

        mem = logmem.sync.open()
        changes = mem.watch()
        mem.remember("x")
        if not os.fork():
            for call in (mem.count, lambda: next(changes)):
                try:
                    call()
                except logmem.Unavailable as error:
                    print("fork" in str(error))
            mem.close()
            sys.exit()
        print(os.wait()[1], mem.count(), next(changes).type)
    """
    assert lines_of(started(code)) == ["True", "True", "0 1 remembered"]


def test_it_works_while_python_exits(tmp_path):
    code = """
        import atexit, sys, threading

        atexit.register(lambda: mem.update_at("steps", [], lambda old: [*old, "early handler"]))
        import logmem.sync

        mem = logmem.sync.open(sys.argv[1])
        atexit.register(mem.append_at, "steps", [], "late handler")

        def outlive():
            threading.main_thread().join()
            mem.update_at("steps", [], lambda old: ["thread"])

        class Last:
            def __del__(self, mem=mem, Unavailable=logmem.Unavailable):
                try:
                    mem.count()
                except Unavailable:
                    mem.close()

        last = Last()
        threading.Thread(target=outlive).start()
    """
    assert lines_of(started(code, tmp_path)) == []
    with logmem.sync.open(tmp_path) as mem:
        assert mem.fetch_named("steps") == ["thread", "late handler", "early handler"]


def test_an_unclosed_throwaway_store_is_removed_at_exit(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "import logmem.sync; mem = logmem.sync.open(); mem.remember('x'); w = mem.watch()"
    assert lines_of(started(code)) == []
    assert [*tmp_path.iterdir()] == []


def test_ctrl_c_ends_a_blocking_call_and_nothing_else():
    code = """
        import signal, threading
        import logmem.sync

        signal.signal(signal.SIGINT, signal.default_int_handler)
        mem = logmem.sync.open()
        changes = mem.watch()

        def stuck(old):
            print("waiting")
            threading.Event().wait()

        def watch():
            threading.Timer(0.1, print, ["waiting"]).start()
            next(changes)

        for call in (lambda: mem.update_at("k", [], stuck), watch):
            try:
                call()
            except KeyboardInterrupt:
                pass
        mem.remember("after")
        print(next(changes).type, mem.fetch_named("k"))
    """
    process = started(code)
    for _ in range(2):
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
    assert lines_of(process) == ["remembered None"]
