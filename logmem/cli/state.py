"""state get, set, patch, forget, list and history."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import click

from logmem import Entry, Memory, NotFound
from logmem.cli import arguments, changes, output
from logmem.cli.command import command, json_option
from logmem.cli.declared import options_of
from logmem.cli.memories import where_option
from logmem.cli.target import CONSISTENCY, SCOPE, Target

_key = click.argument("key", type=arguments.name)


@command(*SCOPE, CONSISTENCY)
@_key
@click.option("--raw", is_flag=True, help="Print text without quotes, and bytes as they are.")
@json_option
async def get(target: Target, key: str, raw: bool, as_json: bool) -> None:
    """Print a key's value as JSON. With --json, its version and time too.

    Examples:
      logmem state get profile --user ana
    """
    async with target.open() as scope:
        entry = await scope.fetch_entry(key)
    if entry is None:
        raise _absent(key)
    if as_json and not raw:
        output.say_json(entry)
    elif raw or isinstance(entry.value, bytes):
        output.raw(entry.value)
    else:
        output.say_json(entry.value)


@command(*SCOPE, name="set")
@_key
@click.argument("value")
@click.option(
    "--as",
    "form",
    type=click.Choice(["text", "json", "bytes"]),
    help="How to store VALUE. Without it: JSON if it is JSON, else text.",
)
@options_of(Memory.set_named)
@json_option
def set_(target: Target, key: str, value: str, form: str | None, as_json: bool, **how: Any) -> None:
    """Replace a key's value.

    VALUE may be - for standard input.

    Examples:
      logmem state set profile '{"name": "Ana", "seat": "window"}' --user ana
      logmem state set claim worker-1 --if-version 0 --ttl 5m
    """
    parsed = arguments.payload(value, form)
    asyncio.run(_change(target, lambda scope: scope.set_named(key, parsed, **how), as_json))


@command(*SCOPE)
@_key
@click.argument("patch")
@options_of(Memory.update_named)
@json_option
def patch(target: Target, key: str, patch: str, as_json: bool, **how: Any) -> None:
    """Apply a JSON merge patch (RFC 7386), in which null removes a field.

    PATCH may be - for standard input.

    Examples:
      logmem state patch profile '{"seat": null, "tier": "gold"}' --user ana
    """
    parsed = arguments.payload(patch, "json")
    asyncio.run(_change(target, lambda scope: scope.update_named(key, parsed, **how), as_json))


@command(*SCOPE)
@_key
@options_of(Memory.forget_named)
@json_option
async def forget(target: Target, key: str, as_json: bool, **how: Any) -> None:
    """Forget a key, and its history.

    Examples:
      logmem state forget profile --user ana
    """
    async with target.open() as scope:
        if not await scope.forget_named(key, **how):
            raise _absent(key)
    output.result(as_json, {"key": key, "forgotten": True}, f"Forgot {output.cell(key)}.")


@command(*SCOPE, CONSISTENCY, name="list")
@where_option
@options_of(Memory.list_named)
@json_option
async def list_(target: Target, where: dict[str, Any] | None, as_json: bool, **how: Any) -> None:
    """List the keys of exactly this scope.

    Examples:
      logmem state list --user ana
      logmem state list --prefix task/ --where status=open --json
    """
    async with target.open() as scope:
        entries = await (scope.find_named(where, **how) if where else scope.list_named(**how))
    if as_json:
        for entry in entries:
            output.say_json(entry)
    else:
        output.table([_for_people(entry) for entry in entries], "No keys match in this scope.")


@command(*SCOPE)
@_key
@options_of(Memory.history)
@json_option
async def history(target: Target, key: str, as_json: bool, **how: Any) -> None:
    """List a key's changes, oldest first.

    Examples:
      logmem state history profile --user ana
    """
    async with target.open() as scope:
        found = await scope.history(key, **how)
    if as_json:
        for change in found:
            output.say_json(change)
    else:
        rows = [
            {
                "version": change.version,
                "at": change.time,
                "change": change.type,
                "value": changes.REDACTED if change.redacted else output.literal(change.value),
            }
            for change in found
        ]
        output.table(rows, "This scope has no changes to that key.")


state = click.Group(
    "state",
    [get, set_, patch, forget, list_, history],
    help="""Read and change named state.

    A key belongs to the exact scope that wrote it.

    \b
    Examples:
      logmem state set profile '{"seat": "window"}' --user ana
      logmem state get profile --user ana
    """,
)


async def _change(
    target: Target, write: Callable[[Memory], Awaitable[Entry]], as_json: bool
) -> None:
    async with target.open(create=True) as scope:
        entry = await write(scope)
    if as_json:
        output.say_json(entry)
    else:
        output.fields(_for_people(entry))


def _absent(key: str) -> NotFound:
    return NotFound(
        f"this scope has no key {key!r}; give the same --user, --agent and --conversation "
        "as when it was written"
    )


def _for_people(entry: Entry) -> dict[str, Any]:
    details = {"version": entry.version, "at": entry.at, "expires": entry.expires}
    return {"key": entry.key, **details, "value": output.literal(entry.value)}
