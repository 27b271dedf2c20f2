import subprocess
import sys

from tests.support.processes import ROOT


def test_the_agent_loop_runs_and_a_second_run_carries_on(tmp_path):
    command = [sys.executable, ROOT / "examples/agent_loop.py", tmp_path / "store"]
    first, second = (subprocess.check_output(command, text=True) for _ in range(2))
    assert "Booked a window seat to Lisbon." in first
    assert "Like an earlier task: Book me a seat to Lisbon" in first
    assert "2 task_created, 2 task_completed, 2 memory_distilled" in first
    assert "Turn 4" in second and "The session has 16 messages" in second
