"""The `logmem` program: its commands, and how each way of ending becomes an exit status."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import warnings
from importlib import import_module
from typing import Any

import click
from click.shell_completion import get_completion_class

from logmem.cli import output
from logmem.cli.command import Command
from logmem_projections.errors import LogmemError
from logmem_projections.storage import system

__all__ = ["main"]

_DEBUG = "LOGMEM_DEBUG"
# Windows has no such signal, so `signal` does not name it there.
_SIGPIPE = 13

# Each command's module, in the order of the help. Only the one that is run is imported.
_MODULES = {
    name: module
    for module, names in (
        ("memories", "remember recall get count scopes"),
        ("facts", "revise versions retire profile consolidate receipt receipts"),
        ("feedback", "improve feedback"),
        ("memories", "forget"),
        ("state", "state"),
        ("tasks", "task"),
        ("files", "import export"),
        ("changes", "tail"),
        ("evaluation", "eval"),
        ("operations", "status usage replay verify purge"),
        ("retention", "retention"),
        ("backups", "backup snapshot restore"),
        ("operations", "upgrade set-aside"),
        ("doctor", "doctor"),
        ("shards", "shard reshard"),
        ("daemon", "daemon"),
        ("server", "serve token ui"),
        ("mcp", "mcp"),
    )
    for name in names.split()
}


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_MODULES, *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return self.commands.get(cmd_name)
        members = vars(import_module(f"{__name__}.{_MODULES[cmd_name]}")).values()
        return next(m for m in members if isinstance(m, click.Command) and m.name == cmd_name)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.UsageError:
            # Click suggests a near spelling only among the commands that it holds.
            every = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
            loaded = {name: command for name, command in every.items() if command}
            return click.Group(commands=loaded).resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        _prepare_streams()
        # Tearing down every module's objects would be a tenth of a short command's time.
        atexit.register(gc.freeze)
        # NumPy would start a thread for each core as it is imported, and search uses none of them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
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


@main.command(cls=Command)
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
