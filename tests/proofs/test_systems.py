"""macOS and Windows, as tests/support/systems imitates them on Linux."""

import asyncio
import errno
import fcntl
import json
import os
import subprocess
import sys

import pytest

import logmem
from logmem_projections.storage import system
from tests.support.processes import ROOT
from tests.support.servers import served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it imitates others on Linux")

WRITER = """
import os, sys, logmem.sync
mem = logmem.sync.open(sys.argv[1])
for number in range(10):
    mem.remember(f"seat {number}")
assert mem.recall("seat")
print(mem.count(), flush=True)
os._exit(0)
"""
CLIENT = """
import asyncio, sys, logmem, logmem.sync
from logmem import admin
url, token, folder = sys.argv[1:]

async def main():
    async with logmem.connect(url, token=token) as mem:
        await mem.remember("window seat")
        await mem.increment("n")

asyncio.run(main())
with logmem.sync.connect(url, token=token) as mem:
    print(mem.recall("seat")[0].content, mem.increment("n"))

async def opened(*path):
    await logmem.open(*path)

for attempt in (
    lambda: asyncio.run(opened()),
    lambda: asyncio.run(opened(folder)),
    lambda: logmem.sync.open(folder),
    lambda: asyncio.run(admin.restore(folder, folder)),
):
    try:
        attempt()
    except logmem.InvalidInput as error:
        print(error)
"""


@pytest.fixture
def on(tmp_path):
    def run(name, *command, status=0, **variables):
        folder = ROOT / "tests/support/systems" / name
        variables |= {"PYTHONPATH": folder, "PATH": f"{folder}:{os.environ['PATH']}"}
        done = subprocess.run(
            command,
            env=os.environ | variables | {"FULL_SYNCS": tmp_path / "syncs"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_on_macos_each_write_is_journalled_and_reaches_the_drive(on, tmp_path):
    assert on("macos", sys.executable, "-c", WRITER, "store").stdout == "10\n"
    synced = (tmp_path / "syncs").read_text().splitlines()
    # One sync makes the journal. The first two writes are LMDB's, which syncs fully by itself.
    assert synced.count(str(tmp_path / "store/log/journal")) == 1 + 8
    assert str(tmp_path / "store/log") in synced


def test_on_macos_a_restart_of_the_machine_is_told_from_a_kill(on):
    on("macos", sys.executable, "-c", WRITER, "store")
    count = (sys.executable, "-m", "logmem", "count", "--path", "store")
    assert "rebuilt" not in on("macos", *count).stderr
    on("macos", sys.executable, "-c", WRITER, "store")
    restarted = on("macos", *count, BOOT="another")
    assert restarted.stdout == "20\n" and "when the machine stopped" in restarted.stderr


def test_on_macos_the_program_raises_its_limit_on_open_files(on):
    program = (
        "import resource; from logmem.cli import main;"
        "main(['remember', 'seat'], standalone_mode=False);"
        "print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    )
    assert int(on("macos", sys.executable, "-c", program).stdout.split()[-1]) > 256


def test_on_macos_the_file_system_is_recognised(on, tmp_path):
    program = (sys.executable, "-m", "logmem")
    share = {"SHARE": tmp_path / "team files"}
    refused = on("macos", *program, "remember", "x", "--path", "team files/m", status=1, **share)
    assert "is on smbfs" in refused.stderr
    on("macos", *program, "remember", "x", **share)
    rows = on("macos", *program, "doctor", "--json", **share).stdout.splitlines()
    assert "the folder is on apfs" in [json.loads(row)["message"] for row in rows]


def test_on_macos_the_quickstart_runs(on):
    assert "logmem verify" in on("macos", "bash", "--posix", ROOT / "scripts/quickstart").stdout


@pytest.mark.parametrize(("code", "falls_back"), [(errno.ENOTSUP, True), (errno.EIO, False)])
def test_a_full_sync_that_fails_is_an_error_unless_the_file_system_has_none(
    monkeypatch, code, falls_back
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    synced = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", synced.append)
    if falls_back:
        system.flush(7)
        assert synced == [7]
    else:
        with pytest.raises(OSError, match="Input/output"):
            system.flush(7)


async def test_a_kernel_without_open_file_description_locks_opens_a_store(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    async with logmem.open(tmp_path) as mem:
        assert await mem.increment("n") == 1


async def test_on_windows_connect_works_and_open_names_the_remedy(on, tmp_path):
    async with served(logmem.open(tmp_path / "served")) as server:
        token = await server.token()
        command = (sys.executable, "-c", CLIENT, server.url, token, "store")
        answer, *refusals = (await asyncio.to_thread(on, "windows", *command)).stdout.splitlines()
    assert answer == "window seat 2"
    assert len(refusals) == 4 and all("WSL" in r and "logmem.connect" in r for r in refusals)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("words", ["remember seat", "recall", "daemon", "serve", "ui", "mcp"])
def test_on_windows_the_program_names_the_remedy(on, words):
    said = on("windows", sys.executable, "-m", "logmem", *words.split(), status=1).stderr
    assert said.startswith("Error: ") and "WSL" in said
