"""The first release, taken from git and run in a process of its own."""

import asyncio
import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import asynccontextmanager

import pytest

from tests.support.processes import ROOT

FORMAT_1 = "ffb764a"
# Evaluates one line at a time, and answers in JSON.
SERVER = """
import ast, asyncio, inspect, json, sys
import logmem
from logmem import admin

class Copies:
    name, version = "copies", 1

    def fold(self, view, change):
        if change.type == "remembered":
            view.put(change.id, change.data["content"])

async def main(path, log):
    async with logmem.open(path, log=log, timeout=60, projections=[Copies]) as mem:
        names = {"mem": mem, "ana": mem.scope(user="ana"), "admin": admin, "logmem": logmem}
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                value = eval(compile(line, "", "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
                answer = await value if inspect.isawaitable(value) else value
            except logmem.LogmemError as error:
                answer = f"{type(error).__name__}: {error}"
            print(json.dumps(answer, default=str), flush=True)

try:
    asyncio.run(main(*json.loads(sys.argv[1])))
except logmem.LogmemError as error:
    print(json.dumps(str(error)), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`async with release(site) as old` gives a function that evaluates a line over there."""
    command = ["git", "archive", FORMAT_1, "logmem", "projections"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{FORMAT_1} is not in this clone")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")

    @asynccontextmanager
    async def running(site, opens=True):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", SERVER, json.dumps([str(site.path), site.log])),
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder / "projections")},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )

        async def ask(line):
            process.stdin.write(line.encode() + b"\n")
            return json.loads(await process.stdout.readline())

        try:
            assert not opens or (await ask("logmem.__file__")).startswith(str(folder))
            yield ask
        finally:
            process.stdin.close()
            await process.communicate()

    return running
