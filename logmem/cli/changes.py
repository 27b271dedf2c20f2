"""tail, and how a change is shown."""

import sys

import click

from logmem import Change
from logmem.cli import output
from logmem.cli.command import command, json_option
from logmem.cli.target import SCOPE, Target

REDACTED = "(forgotten)"


@command(*SCOPE)
@click.option("--after", metavar="POSITION", help="Carry on after this position of an earlier run.")
@click.option("--from-start", is_flag=True, help="Begin with the first event.")
@click.option(
    "--follow/--no-follow",
    "-f",
    default=True,
    help="--no-follow prints what the log holds now, and ends.",
)
@click.option("--limit", "-n", type=click.IntRange(min=1), metavar="N", help="End after N events.")
@json_option
async def tail(
    target: Target, after: str | None, from_start: bool, follow: bool, limit: int, as_json: bool
) -> None:
    """Print a scope's events as they happen.

    The content of what has since been forgotten is left out.

    Examples:
      logmem tail --user ana
      logmem tail --no-follow --json
    """
    if from_start and after is not None:
        raise click.UsageError("give --after or --from-start, not both")
    if from_start or (after is None and not follow):
        after = "start"
    position, seen = None, 0
    async with target.open() as scope:
        try:
            async for change in scope.watch(after=after, follow=follow):
                if as_json:
                    output.say_json(change)
                else:
                    output.say(_for_people(change, target))
                sys.stdout.flush()
                position, seen = change.position, seen + 1
                if seen == limit:
                    break
        finally:
            if position and not as_json and sys.stderr.isatty():
                output.remark(f"Carry on with --after {position}")


def _for_people(change: Change, target: Target) -> str:
    names = target.open_fields(change) | {"id": change.id, "key": change.key, "kind": change.kind}
    words = [f"{field}={output.cell(name)}" for field, name in names.items() if name is not None]
    data = REDACTED if change.redacted else output.cell(change.data or None)
    return "  ".join([output.cell(change.time), f"{change.type:10}", *words, data]).rstrip()
