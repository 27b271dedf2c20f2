import json
import subprocess
import sys

import logmem
from logmem.api.declarations import REQUIRED, arguments_of
from logmem_projections.format.results import json_form
from tests.support.servers import served

ADDS_AN_ARGUMENT = """
import inspect, json
import logmem

recall = logmem.Memory.recall
signature = inspect.signature(recall)
added = inspect.Parameter("loudly", inspect.Parameter.KEYWORD_ONLY, default=False)
recall.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
recall.__annotations__["loudly"] = bool
recall.__doc__ = inspect.getdoc(recall) + "\\n    loudly: Raise your voice."

from logmem.cli.memories import recall as command
from logmem.integrations.mcp.tools import Tools
from logmem.server import app, openapi

fields = json.loads(openapi.document())["components"]["schemas"]["Recall"]["properties"]
print(fields["loudly"]["description"])
print(*[option.help for option in command.params if "--loudly" in option.opts])
print(Tools.recall.__annotations__["loudly"].__metadata__[0].description)
"""


def test_a_new_argument_reaches_rest_the_command_line_and_mcp():
    printed = subprocess.check_output([sys.executable, "-c", ADDS_AN_ARGUMENT], text=True)
    assert [line[:17] for line in printed.splitlines()] == ["Raise your voice."] * 3


def test_every_optional_argument_of_the_main_calls_has_help():
    for name in ("recall", "remember", "remember_many", "count", "improve", "list_named"):
        for argument in arguments_of(getattr(logmem.Memory, name)):
            if argument.default is not REQUIRED and argument.name not in ("before", "consistency"):
                assert argument.help, (name, argument.name)


async def test_results_have_one_json_form(tmp_path):
    async with served(logmem.open(tmp_path)) as server:
        http = await server.http()
        for content in ("text", b"\xff", None, {"items": [1], "data": 2}):
            item = await server.mem.get(await server.mem.remember(content, metadata={"n": 1}))
            plain = item.to_dict()
            assert json_form(item) == plain | {"at": item.at}
            command = [sys.executable, "-m", "logmem", "get", item.id, "--json", "--path", tmp_path]
            printed = json.loads(subprocess.check_output(command))
            assert printed == plain | {"at": plain["at"].replace("+00:00", "Z")}
            del printed["namespace"], printed["partition"], printed["offset"]
            assert await http.ok("GET", f"/v1/memories/{item.id}") == printed
