"""What scripts/check-package runs in a clean environment that has no extras."""

import asyncio
import subprocess
import sys
from importlib import import_module
from importlib.resources import files
from pathlib import Path

import logmem
import logmem.sync
import projections


def cli(*words):
    program = Path(sys.executable).with_name("logmem")
    return subprocess.run([program, *words], input="", capture_output=True, text=True)


async def write():
    async with logmem.open(".logmem") as mem:
        await mem.scope(user="ana").remember("Prefers window seats")


assert projections.MINE
assert Path(logmem.__file__).is_relative_to(sys.prefix)
assert not {"aiokafka", "click", "numpy", "Stemmer"} & sys.modules.keys()
for name in ("logmem/py.typed", "logmem_projections/py.typed"):
    package, _, path = name.partition("/")
    assert (files(package) / path).is_file(), name

asyncio.run(write())
with logmem.sync.open(".logmem") as mem:
    assert len(mem.scope(user="ana").recall("seat")) == 1
    assert mem.scope(user="bob").recall("seat") == []
assert "Prefers window seats" in cli("recall", "seat", "--user", "ana").stdout
assert cli("replay").returncode == cli("verify").returncode == 0
import_module("logmem.logs.kafka.log")
Path("note.md").write_text("# Ports\nUse 5433")
assert "[markdown]" in cli("import", "note.md").stderr
Path("rows.csv").write_text("content,at\nUse 5433,3 March 2025")
assert cli("import", "rows.csv").returncode == 0
assert "[redaction]" in cli("remember", "x", "--redactor", "secrets").stderr
assert "[consolidation]" in cli("consolidate", "--model", "any").stderr

assert "[mcp]" in cli("mcp").stderr
for extra in ("langgraph", "openai-agents", "pydantic-ai", "otel"):
    try:
        import_module(f"logmem.integrations.{extra.replace('-', '_')}")
    except ImportError as error:
        assert f"[{extra}]" in str(error) and f"install 'logmem[{extra}]'" not in str(error)
    else:
        raise AssertionError(f"{extra} is part of the core install")
