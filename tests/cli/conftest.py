import json
import os
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

from logmem.cli import main


class Cli:
    """Runs a command line in this process, and insists on its exit status."""

    def __call__(self, line, *words, status=0, input=None):
        result = CliRunner().invoke(
            main, [*shlex.split(line), *map(str, words)], input, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        assert "unexpected " not in result.stderr.replace("unexpected extra", "")
        return result

    def rows(self, line, *words, **how):
        printed = self(line, *words, "--json", **how).stdout
        return [json.loads(row) for row in printed.splitlines()]

    def contents(self, line, *words):
        return [row["content"] for row in self.rows(line, *words)]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """In an empty working folder, on the embedded log."""
    for name in list(os.environ):
        if name.startswith("LOGMEM_") and not name.startswith("LOGMEM_TEST_"):
            monkeypatch.delenv(name)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return Cli()


@pytest.fixture
def cli_on_both(cli, site, monkeypatch):
    monkeypatch.setenv("LOGMEM_PATH", str(site.path))
    if site.log:
        monkeypatch.setenv("LOGMEM_LOG", site.log)
    return cli


@pytest.fixture
def spawn(cli):
    """Starts a command as a process of its own."""
    started = []

    def start(line, **how):
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | how
        started.append(
            subprocess.Popen([sys.executable, "-m", "logmem", *shlex.split(line)], **how)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
