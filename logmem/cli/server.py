"""serve, ui, and token create, list and revoke."""

import gc
import re
from collections.abc import Coroutine
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import click

from logmem import NotFound
from logmem.admin.stores import show_only
from logmem.agents import Consolidator
from logmem.cli import arguments, output
from logmem.cli.arguments import Setting
from logmem.cli.command import command, json_option
from logmem.cli.daemon import job_options, listen_option, scheduled
from logmem.cli.target import EMBEDDER, PROJECTION, PURGE_AFTER, QUOTAS, SCOPE, SHARD, Target
from logmem.client.endpoint import checked_url
from logmem.runtime.extras import require
from logmem.server import tokens

_SHARDS_FOR_A_GROUP = 16
_LOOPBACK = ("127.0.0.1", "::1", "localhost")
# In seconds. Kafka counts it in 32 bits, and refuses far less.
_LONGEST_SESSION = 2e6
_NEEDED = ("uvloop", "uvicorn", "httptools", "starlette", "cryptography", "aiohttp")


@arguments.parameter_type
def origin(text: str) -> str:
    if not re.fullmatch(r"https?://[\w.\-\[\]:]+/?", text, re.ASCII):
        raise click.BadParameter(f"{text!r} is no origin; write it like https://app.example")
    return text.rstrip("/").lower()


@command(EMBEDDER, PROJECTION, PURGE_AFTER, *QUOTAS)
@listen_option("127.0.0.1:8420")
@click.option(
    "--rate",
    cls=Setting,
    help="Requests a second for each token, or 0 for no limit.",
    type=click.IntRange(min=0, max=10**9),
    metavar="N",
    default=2000,
    show_default=True,
)
@click.option(
    "--streams",
    cls=Setting,
    help="Open streams for each token.",
    type=click.IntRange(min=0),
    metavar="N",
    default=256,
    show_default=True,
)
@click.option(
    "--allow-origin",
    cls=Setting,
    help="A site whose pages may call the server. May be repeated.",
    type=origin,
    multiple=True,
)
@click.option(
    "--group",
    cls=Setting,
    help="Share a sharded log's shards with the other servers of this consumer group.",
    type=arguments.name,
)
@click.option(
    "--advertise",
    cls=Setting,
    help="Where the group's other servers reach this one. Without it, the --listen address.",
    metavar="URL",
)
@click.option(
    "--copies",
    cls=Setting,
    help="How many servers of the group keep each shard warm.  [default: 1]",
    type=click.IntRange(1, 1000),
    metavar="N",
)
@click.option(
    "--session-timeout",
    cls=Setting,
    help="How long a server may be silent before the group moves its shards.",
    type=arguments.duration,
    default="10s",
    show_default=True,
)
@job_options
def serve(
    target: Target,
    listen: tuple[str, int],
    rate: int,
    streams: int,
    allow_origin: tuple[str, ...],
    group: str | None,
    advertise: str | None,
    copies: int | None,
    session_timeout: float,
    **jobs: Any,
) -> None:
    """Run the daemon, and serve the store over HTTP.

    Requests need a token from `logmem token create`. On SIGTERM it finishes those under way.

    Examples:
      logmem serve --path ./memory
      logmem serve --path /data/memory --log kafka://kafka:9092/memory --listen 0.0.0.0:8420
      logmem serve --log kafka://kafka:9092/memory --group memory --advertise http://a:8420
    """
    _require_extra()
    from logmem.daemon import service
    from logmem.server.access import Limits
    from logmem.server.front import Server
    from logmem.shards.group import Joining

    joining = None
    if group is not None:
        if target.log is None:
            raise click.UsageError("--group needs a sharded log on Kafka; name it with --log")
        url = _advertised(advertise, listen)
        joining = Joining(group, url, copies or 1, min(session_timeout, _LONGEST_SESSION))
    elif advertise is not None or copies is not None:
        raise click.UsageError("--advertise and --copies need --group")
    schedule, options = scheduled(**jobs)._replace(joining=joining), target.options()
    if joining is not None:  # A log that a group creates would be of no use to it without shards.
        options["shards"] = target.shards or _SHARDS_FOR_A_GROUP
    consolidator_for = schedule.model and partial(
        Consolidator, model=schedule.model, **schedule.steering
    )
    front = Server(
        listen,
        limits=Limits(rate, streams),
        origins=allow_origin,
        consolidator_for=consolidator_for,
    )
    _run(service.run(target.path, options, front, schedule))


@command(*SCOPE, EMBEDDER)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Without it, a free one.")
@click.option("--read-only", is_flag=True, help="Only look.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@SHARD
def ui(target: Target, port: int, read_only: bool, no_browser: bool, shard: int | None) -> None:
    """Look inside a store, in the browser.

    It listens on loopback, and prints a link that works once. Stop it with Ctrl-C.

    Examples:
      logmem ui --path ./memory
      logmem ui --path ./memory --user ana --read-only
    """
    _require_extra()
    from logmem.server.local import inspect

    async def run() -> bool:
        async with target.open() as mem:
            show_only(mem, shard)
            await inspect(mem, port, "read" if read_only else "write", announce)
        return True

    def announce(link: str) -> None:
        print(link, flush=True)
        output.remark("The link works once. Press Ctrl-C to stop.")
        if not no_browser:
            import threading
            import webbrowser

            # A browser in the terminal would hold up the server that it is waiting for.
            threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()

    _run(run())


@click.group()
def token() -> None:
    """Make and end the tokens that serve asks for.

    \b
    Examples:
      logmem token create --user ana
      logmem token list
    """


@command(*SCOPE)
@click.option("--read-only", is_flag=True, help="It cannot write.")
@click.option("--admin", is_flag=True, help="It can also manage its scope's tokens.")
@click.option(
    "--ttl", "--expires-in", type=arguments.duration, help="When it expires, such as 30d."
)
@click.option("--name", type=arguments.name, help="What it is for, as `list` will show.")
async def create(
    target: Target, read_only: bool, admin: bool, ttl: float | None, name: str | None
) -> None:
    """Print a new token for the scope. It cannot be shown again.

    Examples:
      logmem token create --user ana --ttl 30d --name laptop
      logmem token create --admin
    """
    if read_only and admin:
        raise click.UsageError("give --read-only or --admin, not both")
    rights: tokens.Rights = "admin" if admin else "read" if read_only else "write"
    async with target.open(create=True) as mem:
        made, _ = await tokens.create(mem, rights=rights, ttl=ttl, name=name)
    output.say(made)


@command(*SCOPE, name="list")
@json_option
async def list_(target: Target, as_json: bool) -> None:
    """Show the scope's tokens, oldest first.

    Examples:
      logmem token list --user ana
    """
    async with target.open() as mem:
        grants = await tokens.within(mem)
    rows = [
        {"id": each.id, "rights": each.rights, **target.open_fields(each.scope)}
        | {"created": each.created, "expires": each.expires, "name": each.name}
        for each in grants
    ]
    if as_json:
        for row in rows:
            output.say_json(row)
    else:
        output.table(rows, "There are no tokens.")


@command(*SCOPE)
@click.argument("id", type=arguments.name)
async def revoke(target: Target, id: str) -> None:
    """End a token and its streams, on every server.

    ID is what `list` shows, or the token itself.

    Examples:
      logmem token revoke 3f9c0a7be214
    """
    async with target.open() as mem:
        if not await tokens.revoke(mem, id):
            raise NotFound("this scope has no such token; `logmem token list` shows their ids")
    output.remark("Revoked.")


for _command in (create, list_, revoke):
    token.add_command(_command)


def _advertised(url: str | None, listen: tuple[str, int]) -> str:
    from logmem.daemon.endpoints import spelt

    host, port = listen
    if url is None and (host in ("0.0.0.0", "::") or not port):
        raise click.UsageError(
            "the group's other servers cannot reach that --listen address; add --advertise"
        )
    url = checked_url(url or f"http://{spelt(host, port)}", "--advertise")
    if host in _LOOPBACK and urlsplit(url).hostname not in _LOOPBACK:
        output.remark(
            f"Warning: this listens on loopback alone, so only a proxy can bring it {url}'s calls; "
            f"otherwise add --listen 0.0.0.0:{port}"
        )
    return url


def _require_extra() -> None:
    for module in _NEEDED:
        require(module, "server")


def _run(service: Coroutine[Any, Any, bool]) -> None:
    import uvloop

    # Requests make many short-lived objects and few cycles, and the imports are never garbage.
    gc.freeze()
    gc.set_threshold(20_000)
    if not uvloop.run(service):
        raise click.exceptions.Exit(1)
