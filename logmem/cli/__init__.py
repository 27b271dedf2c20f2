"""The `logmem` program: its commands, and how each way of ending becomes an exit status."""

import io
import logging
import os
import signal
import sys
import warnings
from typing import Any

import click
from click.shell_completion import get_completion_class

from logmem.cli import (
    backups,
    changes,
    daemon,
    doctor,
    evaluation,
    facts,
    feedback,
    files,
    mcp,
    memories,
    operations,
    output,
    retention,
    server,
    shards,
    state,
    tasks,
)
from logmem.cli.command import Command
from logmem_projections.errors import LogmemError
from logmem_projections.storage import system

__all__ = ["main"]

_DEBUG = "LOGMEM_DEBUG"
# Windows has no such signal, so `signal` does not name it there.
_SIGPIPE = 13


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        _prepare_streams()
        system.allow_many_files()
        try:
            if not {"-h", "--help"} & set(ctx.args):
                system.check_supported()
            try:
                return super().invoke(ctx)
            finally:
                _flush_output()
        except (KeyboardInterrupt, click.Abort):
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            ctx.exit(128 + _SIGPIPE)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            if os.environ.get(_DEBUG):
                raise
            output.remark(f"Error: {_explain(error)}")
            ctx.exit(1)


class _Remarks(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        output.remark(f"Warning: {record.getMessage()}")


def _prepare_streams() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Programs get UTF-8 whatever the locale, and a terminal what it can show.
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    warnings.showwarning = lambda message, *_: output.remark(f"Warning: {message}")
    if os.environ.get(_DEBUG):
        logging.basicConfig()
        logging.getLogger("logmem").setLevel(logging.DEBUG)
    else:
        # The Kafka client reports each failed attempt; logmem's own error says it once.
        remarks = _Remarks(logging.WARNING)
        remarks.addFilter(logging.Filter("logmem"))
        logging.basicConfig(handlers=[remarks])


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python flushes once more as it exits, and would report the same failure its own way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _explain(error: Exception) -> str:
    if isinstance(error, LogmemError | OSError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}; set {_DEBUG}=1 to see where it arose"


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="logmem", prog_name="logmem")
def main() -> None:
    """Memory for AI agents: an append-only log, folded into a local store.

    \b
    Examples:
      logmem remember "Prefers window seats" --user ana
      logmem recall seat --user ana
      logmem import memories.csv --dry-run
      logmem recall --help
    """


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    Examples:
      eval "$(logmem completion bash)"
      logmem completion fish > ~/.config/fish/completions/logmem.fish
    """
    completer = get_completion_class(shell)
    assert completer is not None
    output.say(completer(main, {}, "logmem", "_LOGMEM_COMPLETE").source())


for _command in (
    *(memories.remember, memories.recall, memories.get, memories.count, memories.scopes),
    *(facts.revise, facts.versions, facts.retire, facts.profile, facts.consolidate),
    *(facts.receipt, facts.receipts),
    *(feedback.improve, feedback.feedback, memories.forget, state.state, tasks.task),
    *(files.import_, files.export, changes.tail, evaluation.evaluate),
    *(operations.status, operations.usage, operations.replay, operations.verify, operations.purge),
    *(retention.retention, backups.backup, backups.snapshot, backups.restore),
    *(operations.upgrade, operations.set_aside),
    *(doctor.doctor, shards.shard, shards.reshard),
    *(daemon.daemon, server.serve, server.token, server.ui, mcp.mcp, completion),
):
    main.add_command(_command)
