import json
import signal
import subprocess
import sys
from functools import partial

import pytest
from mcp import Client, StdioServerParameters

from logmem.integrations.mcp import server


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


async def test_the_command_serves_every_tool_over_stdio(site, mem):
    words = ["-m", "logmem", "mcp", "--path", str(site.path), "--user", "ana"]
    words += ["--log", site.log] if site.log else []
    async with Client(StdioServerParameters(command=sys.executable, args=words)) as client:
        seat = await call(client, "remember", content="Prefers window seats", kind="fact")
        other = await call(client, "remember", content="明天的会议", metadata={"from": "chat"})
        await call(client, "improve", **seat, weight=2)
        [found] = (await call(client, "recall", query="which seat?"))["memories"]
        assert (found["content"], found["feedback"]) == ("Prefers window seats", 2)
        matching = await call(client, "recall", where={"from": "chat"}, since="2020-01-01T00:00Z")
        assert [each["content"] for each in matching["memories"]] == ["明天的会议"]
        assert await call(client, "forget", **other) == {"forgotten": True}

        await call(client, "set_named", key="profile", value={"seat": "window"}, if_version=0)
        await call(client, "update_named", key="profile", patch={"seat": None, "tier": "gold"})
        assert (await call(client, "fetch_named", key="profile"))["value"] == {"tier": "gold"}
        assert len((await call(client, "list_named", prefix="pro"))["entries"]) == 1
        assert await call(client, "forget_named", key="profile") == {"forgotten": True}
        assert (await call(client, "fetch_named", key="profile"))["found"] is False
    assert [(item.id, item.user) for item in await mem.recall()] == [(seat["id"], "ana")]


def test_ctrl_c_closes_the_store_while_its_input_is_open(tmp_path):
    command = [sys.executable, "-m", "logmem", "mcp", "--path", tmp_path]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A shell that runs the tests in the background makes its children ignore Ctrl-C.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, **pipes, bufsize=0, preexec_fn=heed) as run:
        run.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        assert json.loads(run.stdout.readline())["id"] == 1
        run.send_signal(signal.SIGINT)
        assert run.wait(30) == 128 + signal.SIGINT
        assert run.stderr.read() == b""


async def test_no_argument_leaves_the_scope(mem):
    bob = mem.scope(user="bob")
    secret = await bob.remember("bob's secret")
    await bob.set_named("key", "bob's")
    async with Client(server(mem.scope(user="ana"))) as client:
        for tool in (await client.list_tools()).tools:
            assert tool.description and tool.input_schema["additionalProperties"] is False
            for field in ("user", "agent", "conversation", "namespace", "self"):
                assert field not in tool.input_schema["properties"]
                assert f"{field}: Unexpected" in await refusal(client, tool.name, **{field: "bob"})
        for arguments in ({}, {"query": "secret"}, {"where": {"user": "bob"}}):
            assert await call(client, "recall", **arguments) == {"memories": []}
        assert await call(client, "forget", id=secret) == {"forgotten": False}
        assert "no memory" in await refusal(client, "improve", id=secret)
        assert await call(client, "list_named") == {"entries": []}
    assert (await bob.get(secret)).feedback == 0


async def test_values_come_back_as_they_were_given(embedded):
    await embedded.remember(b"\xff")
    async with Client(server(embedded)) as client:
        for value in ("null", "[1]", '{"a": 1}', "", None, 0, [1], "\x1b[2J"):
            await call(client, "set_named", key="k", value=value)
            assert (await call(client, "fetch_named", key="k"))["value"] == value
        assert (await call(client, "recall", query=" "))["memories"][0]["content_base64"] == "/w=="


@pytest.mark.parametrize(
    ("tool", "arguments", "cause"),
    [
        ("forget_all", {}, "no tool"),
        ("remember", {}, "content: Missing"),
        ("remember", {"content": "x", "ttl": -1}, "ttl must be"),
        ("recall", {"limit": 10**6}, "limit"),
        ("recall", {"since": "2024-01-01T00:00"}, "timezone"),
        ("set_named", {"key": "", "value": 1}, "key is empty"),
        ("set_named", {"key": "k", "value": 1, "if_version": 7}, "not at version 7"),
    ],
)
async def test_the_model_is_told_what_was_wrong(embedded, tool, arguments, cause):
    async with Client(server(embedded)) as client:
        assert cause in await refusal(client, tool, **arguments)
    assert (await embedded.count(), await embedded.list_named()) == (0, [])
