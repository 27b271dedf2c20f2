from contextlib import asynccontextmanager

from mcp import Client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

import logmem
from tests.support.servers import served

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


@asynccontextmanager
async def official_client(server, token, query=""):
    async with (
        create_mcp_http_client({"Authorization": f"Bearer {token}"}) as http,
        Client(streamable_http_client(f"{server.url}/mcp{query}", http_client=http)) as client,
    ):
        yield client


async def test_the_official_client_works_within_its_tokens_scope(server):
    await server.mem.scope(user="bo").remember("Prefers aisle seats")
    async with official_client(server, await server.token(user="ana"), "?agent=desk") as client:
        assert not (
            await client.call_tool("remember", {"content": "Prefers window seats"})
        ).is_error
        found = (await client.call_tool("recall", {"query": "seats"})).content[0].text
        assert "window" in found and "aisle" not in found
    assert await server.mem.scope(user="ana", agent="desk").count() == 1


async def test_a_token_for_several_users_must_name_one_or_ask_for_all(server):
    for name in ("ana", "bo"):
        await server.mem.scope(user=name).remember(f"The passport of {name}")
    token = await server.token()
    for query, shown in [("", 0), ("?user=ana", 1), ("?all_users=true", 2)]:
        async with official_client(server, token, query) as client:
            result = await client.call_tool("recall", {})
        assert result.is_error == (not shown)
        assert result.content[0].text.count("The passport") == shown


async def test_a_read_only_token_is_offered_no_write_and_can_make_none(server):
    async with official_client(server, await server.token("read", user="ana")) as client:
        offered = {tool.name for tool in (await client.list_tools()).tools}
        assert "recall" in offered and not offered & {"remember", "forget", "set_named"}
        refused = await client.call_tool("remember", {"content": "x"})
        assert refused.is_error and "read-only" in refused.content[0].text
    assert await server.mem.count() == 0


async def test_only_allowed_origins_may_call(tmp_path):
    async with served(logmem.open(tmp_path), origins=["https://app.example"]) as server:
        http = await server.http()
        for origin, status in [
            ("https://app.example", 200),
            (server.url, 200),
            ("https://other.example", 403),
            ("http://127.0.0.1:1", 403),
            ("null", 403),
        ]:
            reply = await http("POST", "/mcp", LIST, Origin=origin, Accept="application/json")
            assert reply.status == status, origin
            is_shared = "Access-Control-Allow-Origin" in reply.headers
            assert is_shared == (origin == "https://app.example")
        rebound = await http(
            "POST", "/mcp", LIST, Origin="http://other.example", Host="other.example"
        )
        assert rebound.problem == (403, "forbidden")
