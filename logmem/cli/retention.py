"""retention show and set."""

import sys
from datetime import timedelta
from typing import Any

import click

from logmem import InvalidInput, Overdue
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import Target
from logmem_projections.query import store_wide


@click.group()
def retention() -> None:
    """Show or set how long the namespace keeps its data.

    \b
    Examples:
      logmem retention set --kind message=90d --receipts 30d
      logmem retention show
    """


@command()
@json_option
async def show(target: Target, as_json: bool) -> None:
    """Show the retention policy.

    Examples:
      logmem retention show --json
    """
    async with target.open() as mem:
        ages = store_wide.in_seconds(await mem.retention())
    if as_json:
        output.say_json(ages)
    else:
        rows = [
            {"data": what, "kept for": str(timedelta(seconds=age))}
            for what, age in _flat(ages)
            if age
        ]
        output.table(rows, "There is no policy, so nothing ends by its age.")


@command(name="set")
@click.option(
    "--kind",
    "kinds",
    type=arguments.pair,
    multiple=True,
    metavar="KIND=DURATION",
    help="End memories of this kind at this age. May be repeated.",
)
@click.option("--idle-sessions", type=arguments.duration, help="End idle sessions and threads.")
@click.option("--checkpoints", type=arguments.duration, help="Prune a thread's older checkpoints.")
@click.option("--receipts", type=arguments.duration, help="End receipts at this age.")
@click.option("--dry-run", is_flag=True, help="Say how much it would end, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask before a policy that ends data at once.")
@json_option
async def set_(
    target: Target,
    kinds: tuple[tuple[str, str], ...],
    dry_run: bool,
    yes: bool,
    as_json: bool,
    **ages: Any,
) -> None:
    """Replace the whole retention policy. What is left out is kept for good.

    Examples:
      logmem retention set --kind message=90d --idle-sessions 30d --dry-run
      logmem retention set --kind message=90d --yes
    """
    ages["kinds"] = {kind: arguments.duration(age) for kind, age in kinds}
    policy = store_wide.from_seconds(ages)
    async with target.open(create=not dry_run) as mem:
        ends = await mem.set_retention(policy, dry_run=True)
        if ends and not (dry_run or yes):
            if not sys.stdin.isatty():
                raise InvalidInput(
                    f"the policy would end {_spelt(ends)} at once; confirm that with --yes"
                )
            if not click.confirm(f"This ends {_spelt(ends)} at once, for good. Go on?", err=True):
                raise click.exceptions.Exit(1)
        if not dry_run:
            ends = await mem.set_retention(policy)
    said = f"It would end {_spelt(ends)} now. Nothing was changed."
    if not dry_run:
        said = f"The policy is set. An open process, or the next purge, ends {_spelt(ends)}."
    output.result(as_json, {"set": not dry_run, "ends": ends.to_dict()}, said)


def _flat(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    kinds = [(f"memories of kind {kind}", each) for kind, each in fields.pop("kinds").items()]
    return [*kinds, *((name.replace("_", " "), each) for name, each in fields.items())]


def _spelt(ends: Overdue) -> str:
    counts = [f"{output.cell(what)}: {count:,}" for what, count in _flat(ends.to_dict()) if count]
    return f"this data ({'; '.join(counts)})" if counts else "nothing"


for _command in (show, set_):
    retention.add_command(_command)
