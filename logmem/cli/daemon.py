"""daemon."""

import asyncio
from typing import Any

import click

from logmem.cli import arguments, models
from logmem.cli.arguments import Setting
from logmem.cli.command import command
from logmem.cli.operations import trim_option
from logmem.cli.target import EMBEDDER, PROJECTION, Target


@arguments.parameter_type
def address(text: str) -> tuple[str, int]:
    """A bare port stays on loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise click.BadParameter(f"{text!r} is not HOST:PORT; write it like 127.0.0.1:9477")
    return host.strip("[]") or "127.0.0.1", int(port)


@command(EMBEDDER, PROJECTION)
@click.option(
    "--listen",
    cls=Setting,
    help="Where to serve the endpoints.",
    type=address,
    metavar="HOST:PORT",
    default="127.0.0.1:9477",
    show_default=True,
)
@click.option(
    "--purge-every",
    cls=Setting,
    help="Purge on starting, and then this often.",
    type=arguments.duration,
)
@trim_option
@models.options
@click.option(
    "--consolidate-every",
    cls=Setting,
    help="With a model, the pause between consolidations.",
    type=arguments.duration,
    default="1m",
    show_default=True,
)
@click.option(
    "--verbosity",
    cls=Setting,
    help="The least severe messages to log.",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def daemon(
    target: Target,
    listen: tuple[str, int],
    purge_every: float | None,
    trim_history: float | None,
    consolidate_every: float,
    verbosity: str,
    **chosen: Any,
) -> None:
    """Follow the log, and serve /healthz, /readyz and /metrics.

    Logs JSON to standard error, and stops cleanly on SIGTERM.

    Examples:
      logmem daemon --path /data/memory --log kafka://kafka:9092/memory
      logmem daemon --embedder local --purge-every 1d --listen 127.0.0.1:9500
    """
    # Other commands start sooner without the HTTP server and the Prometheus client.
    from logmem.daemon import logs, service

    if trim_history is not None and purge_every is None:
        raise click.UsageError("--trim-history needs --purge-every")
    model = models.chosen(**chosen)
    schedule = service.Schedule(purge_every, model, consolidate_every, trim_history)
    logs.log_as_json(verbosity)
    if not asyncio.run(service.run(target.path, target.options(), listen, schedule)):
        raise click.exceptions.Exit(1)
