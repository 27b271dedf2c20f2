import ast
import subprocess
import sys

import logmem
from tests.support.processes import ROOT
from tests.test_docs import BLOCK


def test_the_agent_loop_runs_and_a_second_run_carries_on(tmp_path):
    command = [sys.executable, ROOT / "examples/agent_loop.py", tmp_path / "store"]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert "Booked a window seat to Lisbon." in first
    assert "Like an earlier task: Book me a seat to Lisbon" in first
    assert "2 task_created, 2 task_completed, 2 memory_distilled" in first
    assert "Turn 4" in second and "The session has 16 messages" in second


async def test_the_guides_two_hosts_work_on_kafka(kafka_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOGMEM_LOG", kafka_url)
    _, block = BLOCK.findall((ROOT / "docs/guide.md").read_text())[-1]
    names = {"logmem": logmem}
    await eval(compile(block, "guide.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert names["fact"].content == "Has the blue kettle" and (tmp_path / "host-b").is_dir()
