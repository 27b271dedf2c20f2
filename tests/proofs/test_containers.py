"""Sharing a folder between pid namespaces, and with a process that copies it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

import logmem
from logmem_projections.storage import database, registry

UNSHARE = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]

WORKER = """
import os, sys, logmem.sync
with logmem.sync.open(sys.argv[1], log=sys.argv[2] or None) as mem:
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        print([mem.increment("n") for _ in range(50)][-1], flush=True)
"""
READER = """
import sys
from pathlib import Path
from logmem_projections.storage import registry
store = registry.attach(Path(sys.argv[1]), durable=False, timeout=30)
txn = store.read() if sys.argv[2] == "reading" else store.read().abort()
print("ready", flush=True)
sys.stdin.read()
"""
REWRITER = """
import sys
from pathlib import Path
from logmem_projections.storage import registry
store = registry.attach(Path(sys.argv[1]), durable=False, timeout=30)
for n in range(50):
    store.write(lambda txn: txn.put(b"k", b"%d" % n * 3000), 30)
"""
DYING_WRITER = """
import os, sys
from pathlib import Path
from logmem_projections.storage import database, registry
database.ROBUST_LOCKS = False
registry.attach(Path(sys.argv[1]), durable=False, timeout=30).write(lambda _: os._exit(0), 30)
"""


@contextmanager
def container(program, *arguments):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this system does not allow new pid namespaces")
    command = [*UNSHARE, sys.executable, "-c", program, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def store(tmp_path):
    attached = registry.attach(tmp_path / "rows", durable=False, timeout=30)
    yield attached
    registry.detach(attached, 30)


def test_two_processes_that_are_both_pid_1_share_a_folder(site):
    with ExitStack() as stack:
        pair = [stack.enter_context(container(WORKER, site.path, site.log or "")) for _ in "ab"]
        assert [each.stdout.readline() for each in pair] == ["1\n", "1\n"]
        for each in pair:
            print(file=each.stdin, flush=True)
        assert max(int(each.stdout.readline()) for each in pair) == 100
        pair[0].stdin.close()
        assert pair[0].wait() == 0
        assert pair[1].communicate("\n")[0] == "150\n"


def test_lmdbs_struct_is_changed_only_once_another_process_has_the_same_id(store):
    def reader_ids():
        return [int(line.split()[0]) for line in store.live.env.readers().splitlines()[1:]]

    with container(READER, store.folder, "idle") as first:
        assert first.stdout.readline() == "ready\n"
        assert reader_ids() == [1]
        with container(READER, store.folder, "reading") as second:
            assert second.stdout.readline() == "ready\n"
            # Closing clears the slots of the closer's process id, so a third may not have that id.
            with container(READER, store.folder, "reading") as third:
                assert third.stdout.readline() == "ready\n"
                store.live.env.reader_check()
                assert len(set(reader_ids())) == 2 and 1 not in reader_ids()


def test_a_pid_1_that_died_in_a_read_and_restarted_pins_no_pages(store):
    with container(READER, store.folder, "reading") as first:
        assert first.stdout.readline() == "ready\n"
        first.send_signal(signal.SIGKILL)
        assert first.stdout.read() == ""
    with container(READER, store.folder, "idle") as second:
        assert second.stdout.readline() == "ready\n"
        for _ in range(2000):
            store.write(lambda txn: txn.put(b"k", os.urandom(3000)), 30)
    assert (store.live.path / "data.mdb").stat().st_size < 4 * 2**20


def test_copying_the_folder_does_not_change_an_open_read(store, tmp_path):
    store.write(lambda txn: txn.put(b"k", b"before" * 500), 30)
    with store.read() as txn:
        shutil.copytree(store.folder, tmp_path / "copy")
        subprocess.run([sys.executable, "-c", REWRITER, store.folder], check=True)
        assert txn.get(b"k") == b"before" * 500


def test_lmdbs_default_version_changes_nothing(tmp_path):
    for expected in ("50\n", "100\n"):
        done = subprocess.run(
            [sys.executable, "-c", WORKER, tmp_path, ""],
            env=os.environ | {"LMDB_DEFAULT_LIB_VERSION": "1"},
            input="\n",
            capture_output=True,
            text=True,
        )
        assert done.stdout.endswith(expected) and not done.stderr


def test_without_robust_locks_a_killed_writer_is_an_error_until_reopening(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "ROBUST_LOCKS", False)
    store = registry.attach(tmp_path, durable=False, timeout=30)
    subprocess.run([sys.executable, "-c", DYING_WRITER, tmp_path], check=True)
    with pytest.raises(logmem.Unavailable, match="close every handle"):
        store.write(lambda txn: txn.put(b"k", b"v"), 30)
    registry.detach(store, 30)
    store = registry.attach(tmp_path, durable=False, timeout=30)
    assert store.write(lambda txn: txn.put(b"k", b"v"), 30)
    registry.detach(store, 30)
