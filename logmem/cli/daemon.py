"""daemon."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from logmem.cli import arguments, models
from logmem.cli.arguments import Setting
from logmem.cli.command import command
from logmem.cli.operations import trim_option
from logmem.cli.target import EMBEDDER, PROJECTION, PURGE_AFTER, Target

if TYPE_CHECKING:
    from logmem.daemon.service import Schedule


@arguments.parameter_type
def address(text: str) -> tuple[str, int]:
    """A bare port stays on loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise click.BadParameter(f"{text!r} is not HOST:PORT; write it like 127.0.0.1:9477")
    return host.strip("[]") or "127.0.0.1", int(port)


def listen_option(default: str) -> Callable[[Any], Any]:
    return click.option(
        "--listen",
        cls=Setting,
        help="Where to serve.",
        type=address,
        metavar="HOST:PORT",
        default=default,
        show_default=True,
    )


_JOB_OPTIONS = (
    click.option(
        "--purge-every",
        cls=Setting,
        help="Purge on starting, and then this often.",
        type=arguments.duration,
    ),
    trim_option,
    click.option(
        "--snapshot",
        cls=Setting,
        help="A sharded log's snapshot, which a shard that is new here starts from.",
        type=click.Path(path_type=Path),
    ),
    models.options,
    click.option(
        "--consolidate-every",
        cls=Setting,
        help="With a model, the pause between consolidations.",
        type=arguments.duration,
        default="1m",
        show_default=True,
    ),
    click.option(
        "--verbosity",
        cls=Setting,
        help="The least severe messages to log.",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
    ),
)


def job_options(function: Any) -> Any:
    for option in reversed(_JOB_OPTIONS):
        function = option(function)
    return function


def scheduled(
    purge_every: float | None,
    trim_history: float | None,
    consolidate_every: float,
    verbosity: str,
    snapshot: Path | None,
    **chosen: Any,
) -> "Schedule":
    """What `job_options` ask for. From here on, the process logs as JSON."""
    # Other commands start sooner without the HTTP server and the Prometheus client.
    from logmem.daemon import logs, service

    if trim_history is not None and purge_every is None:
        raise click.UsageError("--trim-history needs --purge-every")
    model, steering = models.chosen(**chosen)
    logs.log_as_json(verbosity)
    return service.Schedule(
        purge_every, model, consolidate_every, trim_history, None, snapshot, steering
    )


@command(EMBEDDER, PROJECTION, PURGE_AFTER)
@listen_option("127.0.0.1:9477")
@job_options
def daemon(target: Target, listen: tuple[str, int], **jobs: Any) -> None:
    """Follow the log, and serve /healthz, /readyz and /metrics.

    Logs JSON to standard error, and stops cleanly on SIGTERM.

    Examples:
      logmem daemon --path /data/memory --log kafka://kafka:9092/memory
      logmem daemon --embedder local --purge-every 1d --listen 127.0.0.1:9500
    """
    from logmem.daemon import endpoints, service

    schedule = scheduled(**jobs)
    if not asyncio.run(
        service.run(target.path, target.options(), endpoints.Probes(listen), schedule)
    ):
        raise click.exceptions.Exit(1)
