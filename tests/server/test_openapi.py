"""The OpenAPI document, as other people's tools read it."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import pytest

import logmem
from logmem.server.access import Limits
from tests.support.servers import served

# A schema cannot say all that makes a request valid, such as that a source exists.
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance,ignored_auth,unsupported_method"
)


async def run(*words, cwd, **variables):
    process = await asyncio.create_subprocess_exec(
        *map(str, words), cwd=cwd, env=os.environ | variables, stdout=-1, stderr=-2
    )
    output = (await process.communicate())[0].decode()
    assert process.returncode == 0, output
    return output


@pytest.mark.timeout(1200)
async def test_schemathesis_finds_no_fault(tmp_path, sized):
    async with served(logmem.open(tmp_path / "store"), limits=Limits(rate=0)) as server:
        output = await run(
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *("--header", f"Authorization: Bearer {await server.token('admin')}"),
            *("--checks", CHECKS, "--seed", 1, "--max-examples", sized(4, 100)),
            *("--phases", sized("fuzzing", "coverage,fuzzing,stateful")),
            *("--exclude-path", "/v1/watch", "--suppress-health-check", "all"),
            cwd=tmp_path,
        )
    print(output)
    assert " passed" in output


async def test_a_generated_typescript_client_takes_an_agents_turn(server, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("needs Node.js")
    example = Path(__file__).parents[2] / "examples/typescript"
    folder = shutil.copytree(example, tmp_path / "client")
    await run("npm", "install", "--no-audit", "--no-fund", cwd=folder)
    token = await server.token(user="ana")
    output = await run("npm", "start", cwd=folder, LOGMEM_URL=server.url, LOGMEM_TOKEN=token)
    assert output.endswith("In Lisbon.\n")
    assert await server.mem.scope(user="ana").session("friday").count() == 2
    assert await server.mem.scope(user="ana").fetch_named("profile") == {"tier": "gold"}
