import json
import signal
import subprocess
import sys
import tomllib
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from mcp import Client, MCPError, StdioServerParameters

import logmem
from logmem.agents import count_tokens
from logmem.integrations.mcp import server
from tests.contract.test_forgetting import move
from tests.search.support import Synonyms


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def refusal(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


async def test_a_date_is_a_day_in_the_users_time_zone(embedded):
    await embedded.remember("Breakfast", at=datetime(2026, 3, 1, 22, tzinfo=UTC))
    async with Client(server(embedded)) as client:
        for zone, count in (("Asia/Tokyo", 1), ("UTC", 0)):
            found = await call(client, "recall", since="2026-03-02", timezone=zone)
            assert len(found["memories"]) == count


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
            assert tool.description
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
        ("remember", {"content": "  "}, "content: it is blank"),
        ("remember", {"content": "x", "ttl": True}, "ttl: it cannot be true"),
        ("remember", {"content": "x", "metadata": "{oops"}, "metadata: not JSON"),
        ("recall", {"since": "03/04/2025"}, "since: '03/04/2025' is not clearly a time"),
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


async def test_an_unknown_tool_is_a_protocol_error_and_every_property_has_a_type(embedded):
    async with Client(server(embedded)) as client:
        with pytest.raises(MCPError, match="no tool 'forget_all'"):
            await client.call_tool("forget_all", {})
        for tool in (await client.list_tools()).tools:
            assert tool.description.startswith("Use ")
            for each in tool.input_schema["properties"].values():
                assert each["type"] and each["description"] and "ge" not in each


async def test_arguments_are_taken_as_models_send_them(embedded):
    await embedded.remember("old", at=datetime(2020, 6, 1, tzinfo=UTC))
    async with Client(server(embedded)) as client:

        async def found(**arguments):
            return [m["content"] for m in (await call(client, "recall", **arguments))["memories"]]

        await call(client, "remember", content="new", metadata='{"n": 2}', kind="", id="", ttl="7d")
        [item] = await embedded.recall(where={"n": 2})
        assert item.expires - item.at == timedelta(days=7)
        assert await found(query="", kind="", since="", limit=None, where=None) == ["new", "old"]
        for since in ("7d", "2020-12-01", "2020-07", "2021", 2021, 1_600_000_000):
            assert await found(query="*", since=since) == ["new"]
        assert await found(where={"n": {"$gte": 2}}, query="new", timezone="Asia/Tokyo") == ["new"]
        assert await found(kind=["a", "b"]) == []
        assert "$gte" in await refusal(client, "recall", where={"n": {"$atleast": 2}})
        assert await found(until="2021") == ["old"] != await found(where='{"n": 2}', limit="1")
        assert (await call(client, "update_named", key="k", patch='{"a": 1}'))["value"] == {"a": 1}


async def test_a_used_id_is_not_reported_as_stored(embedded):
    async with Client(server(embedded)) as client:
        for _ in range(2):
            await call(client, "remember", content="Port 80", id="port")
        assert "use correct" in await refusal(client, "remember", content="Port 81", id="port")
        await call(client, "forget", id="port")
        assert "nothing was stored" in await refusal(client, "remember", content="82", id="port")


async def test_results_keep_to_their_budget_and_the_rest_can_be_read(embedded):
    long = "The budget was discussed at length. " * 30_000 + "Her beagle had puppies."
    name = await embedded.remember(long, metadata={"raw": long})
    await embedded.remember_many([f"A beagle called {number}" for number in range(200)])
    for key in "abc":
        await embedded.set_named(key, {"text": long[:20_000]})
    async with Client(server(embedded)) as client:
        found = await call(client, "recall", query="beagle", limit=1000, max_tokens=1000)
        assert count_tokens(json.dumps(found)) < 1200
        assert len(found["memories"]) + found["left_out"] == 201
        [first] = (await call(client, "recall", query="puppies"))["memories"]
        assert first["truncated"] and "had puppies" in first["content"][-1000:]
        assert len(first["content"]) < 1000
        end = await call(client, "get", id=name, start=len(long) - 8)
        assert end["content"] == "puppies." and "next_start" not in end
        listed = await call(client, "list_named", max_tokens=600)
        assert len(listed["entries"]) == 3 and count_tokens(json.dumps(listed)) < 700
        text, part = "", {"next_start": 0}
        while "next_start" in part:
            part = await call(
                client, "fetch_named", key="a", start=part["next_start"], max_tokens=999
            )
            text += part["value_text"]
        assert json.loads(text) == {"text": long[:20_000]}


async def test_a_model_can_supersede_correct_and_retire(mem):
    async with Client(server(mem.scope(user="ana"))) as client:

        async def known(**arguments):
            found = await call(client, "recall", query="where does she live?", **arguments)
            # A fact also leads to the message that it cites, which has no key.
            return [(each["key"], each["content"]) for each in found["memories"] if "key" in each]

        said = await call(client, "remember", content="I moved")
        await call(client, "remember", content="Lives in Berlin", key="home")
        moved = await call(client, "remember", content="In Lisbn", key="home", sources=said["id"])
        await call(client, "correct", **moved, content="In Lisbon")
        assert await known() == [("home", "In Lisbon")] and await known(as_of="2020") == []
        _, old = (await call(client, "versions", key="home"))["memories"]
        assert old["content"] == "Lives in Berlin" and old["valid_until"]
        await call(client, "forget", **said)
        assert await known() == []
        await call(client, "remember", content="In Porto", key="home")
        assert "recall shows the keys" in await refusal(client, "retire", key="hom")
        assert await call(client, "retire", key="home") == {"retired": True}
        assert await known() == []


async def test_shared_memories_can_be_read_and_rated_but_not_changed(embedded):
    repo = embedded.scope(user="repo")
    rule = await repo.remember("Never deploy on Friday")
    private = await repo.scope(agent="w2").remember("My Friday deploy notes")
    async with Client(server(repo.scope(agent="w1"), shared=[repo])) as client:
        found = await call(client, "recall", query="deploy")
        assert [each["id"] for each in found["memories"]] == [rule]
        await call(client, "get", id=rule)
        await call(client, "improve", id=rule)
        await refusal(client, "get", id=private)
        await refusal(client, "improve", id=private)
        await refusal(client, "correct", id=rule, content="Always deploy")
        assert await call(client, "forget", id=rule) == {"forgotten": False}
    assert [each.giver for each in await repo.list_feedback(rule)] == ["w1"]


async def test_nonsense_finds_nothing_though_it_has_nearest_memories():
    def embed(texts):
        return [[*Synonyms().vector(text), 0.05 * len(text) ** 0.5] for text in texts]

    async with logmem.open(embedder=embed) as mem, Client(server(mem)) as client:
        await mem.remember_many(["has a dog", "drives a car to work each day", "likes tea"])
        assert await mem.recall("xqzv flurb")
        assert await call(client, "recall", query="xqzv flurb") == {"memories": []}
        assert (await call(client, "recall", query="xqzv flurb", min_score=0))["memories"]
        [found] = (await call(client, "recall", query="puppy"))["memories"]
        assert found["content"] == "has a dog"


async def test_the_schemas_are_short_and_in_the_subset_that_every_provider_takes(embedded):
    async with Client(server(embedded)) as client:
        tools = (await client.list_tools()).tools
    sent = [
        {"name": t.name, "description": t.description, "inputSchema": t.input_schema} for t in tools
    ]
    assert len(json.dumps(sent, separators=(",", ":"))) <= 6000
    for tool in tools:
        assert tool.input_schema.keys() <= {"type", "properties", "required"}
        for each in tool.input_schema["properties"].values():
            assert each.keys() <= {"type", "description", "items", "enum"}
            assert each["type"] in ("string", "integer", "number", "boolean", "array")
            assert each["type"] != "array" or each["items"] == {"type": "string"}


async def test_what_n8n_adds_is_ignored_and_a_misspelling_is_not(embedded):
    added = dict.fromkeys(("sessionId", "action", "chatInput", "toolCallId"), "x")
    async with Client(server(embedded)) as client:
        await call(client, "remember", content="Tea", **added)
        assert "qeury" in await refusal(client, "recall", qeury="tea", **added)


async def test_a_patch_keeps_an_object_that_was_set_as_text(embedded):
    async with Client(server(embedded)) as client:
        await call(client, "set_named", key="k", value='{"city":"Oslo","nights":2}', ttl=999)
        await call(client, "update_named", key="k", patch={"nights": 3})
        await call(client, "set_named", key="plain", value="A plan")
        assert "set_named" in await refusal(client, "update_named", key="plain", patch={"a": 1})
    entry = await embedded.fetch_entry("k")
    assert entry.value == {"city": "Oslo", "nights": 3} and entry.expires


async def test_a_model_sees_its_keys_what_changed_and_the_profile(embedded):
    async with Client(server(embedded.scope(user="ana"))) as client:

        async def shown(tool, **arguments):
            found = (await call(client, tool, **arguments))["memories"]
            return {each["content"]: "valid_until" in each for each in found}

        for key in ("Home", "job", "pet"):
            await call(client, "remember", content=f"old {key}", key=key, at="2020-01-01")
        await call(client, "remember", content="Lisbon", key="home ")
        await call(client, "retire", key="JOB")
        assert "did you mean 'pet'" in await refusal(client, "retire", key="pets")
        assert await shown("recall", keyed=True) == {"Lisbon": False, "old pet": False}
        assert await shown("versions") == {"Lisbon": False, "old Home": True, "old job": True}
        rival = await call(client, "remember", content="Porto", key="home-city")
        assert rival["similar_keys"] == ["Home"]
        [profile] = (await client.list_resources()).resources
        assert "Lisbon" in (await client.read_resource(profile.uri)).contents[0].text


async def test_the_printed_configuration_starts_a_server_from_anywhere(tmp_path):
    command = [sys.executable, "-m", "logmem", "mcp", "--path", "here", "--user", "ana", "--config"]
    printed = {
        client: subprocess.check_output([*command, client], cwd=tmp_path, text=True)
        for client in ("cursor", "codex")
    }
    configured = json.loads(printed["cursor"])["mcpServers"]["memory"]
    assert tomllib.loads(printed["codex"])["mcp_servers"]["memory"] == configured
    async with Client(StdioServerParameters(**configured, cwd="/")) as client:
        await call(client, "remember", content="Tea")
    assert (tmp_path / "here").is_dir()


async def test_forgetting_a_fact_takes_the_message_that_said_it(embedded):
    ana = embedded.scope(user="ana")
    await move(ana)
    async with Client(server(ana)) as client:
        assert await call(client, "forget_fact", key="Home") == {"forgotten": 3}
        assert "recall shows the keys" in await refusal(client, "forget_fact", key="home")
    assert await ana.count() == 0
