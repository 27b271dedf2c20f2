"""improve and feedback."""

from typing import Any

import click

from logmem import Memory, NotFound
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.declared import options_of
from logmem.cli.target import SCOPE, SHARED, Target


@command(*SCOPE, SHARED)
@click.argument("id", type=arguments.name)
@options_of(Memory.improve)
@json_option
async def improve(target: Target, id: str, as_json: bool, **how: Any) -> None:
    """Give feedback on a memory, and print the feedback's id.

    For a memory that is wrong or out of date, use `revise` or `retire`.

    Examples:
      logmem improve ana-seat --user ana --weight -1 --note "beside the point"
    """
    async with target.open() as scope:
        feedback_id = await scope.improve(id, shared=target.shared_with(scope), **how)
    output.result(as_json, {"id": id, "feedback_id": feedback_id}, feedback_id)


@command(*SCOPE)
@click.argument("id", type=arguments.name)
@click.option(
    "--withdraw", type=arguments.name, metavar="FEEDBACK", help="Take this one back first."
)
@json_option
async def feedback(target: Target, id: str, withdraw: str | None, as_json: bool) -> None:
    """List a memory's feedback, and who gave it.

    Examples:
      logmem feedback ana-seat --user ana
    """
    async with target.open() as scope:
        if withdraw is not None and not await scope.withdraw_feedback(id, withdraw):
            raise NotFound(f"that memory has no feedback {withdraw!r}; check both ids")
        found = await scope.list_feedback(id)
    if as_json:
        for each in found:
            output.say_json(each)
    else:
        names = ("id", "at", "giver", "weight", "note")
        output.table([{n: getattr(each, n) for n in names} for each in found], "It has none.")
