"""task add, list, get, claim, renew, release, complete, fail, reopen and delete."""

from typing import Any, get_args

import click
import msgspec

from logmem import Conflict, Memory, NotFound
from logmem.agents import Task, Tasks
from logmem.agents.task_records import Status
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.declared import option_of
from logmem.cli.memories import where_option
from logmem.cli.target import CONSISTENCY, SCOPE, Target

_id = click.argument("id", type=arguments.name)
_delay = click.option("--delay", type=arguments.duration, help="Keep it from claims this long.")
_lease = click.option(
    "--lease",
    type=arguments.duration,
    default="60s",
    show_default=True,
    help="How long to hold it.",
)
_attempt = click.option(
    "--attempt",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="The attempt that `claim` printed. It fails if the task was claimed again since.",
)
_form = click.option(
    "--as",
    "form",
    type=click.Choice(["text", "json"]),
    help="How to store it. Without this: JSON if it is JSON, else text.",
)


@command(*SCOPE)
@click.argument("input")
@_form
@click.option("--id", type=arguments.name, help="Your own id. Repeating it adds nothing.")
@click.option("--priority", type=int, default=0, help="Higher ones are claimed first.")
@_delay
@option_of(Memory.remember, "metadata")
@json_option
async def add(target: Target, input: str, form: str | None, as_json: bool, **how: Any) -> None:
    """Add a task, and print its id.

    Examples:
      logmem task add "Fix the login test" --agent coders --priority 5
    """
    parsed = arguments.payload(input, form)
    async with target.open(create=True) as scope:
        added = await Tasks(scope).create(parsed, **how)
    output.result(as_json, msgspec.structs.asdict(added), output.cell(added.id))


@command(*SCOPE, CONSISTENCY, name="list")
@click.option("--status", type=click.Choice(get_args(Status)), help="Only tasks in this state.")
@where_option
@click.option("--limit", "-n", type=click.IntRange(min=0), metavar="N", help="At most this many.")
@json_option
async def list_(target: Target, as_json: bool, **how: Any) -> None:
    """List the tasks of exactly this scope.

    Examples:
      logmem task list --agent coders --status failed
    """
    async with target.open() as scope:
        found = await Tasks(scope).find(**how)
    if as_json:
        for each in found:
            output.say_json(each)
    else:
        names = ("id", "status", "priority", "attempts", "worker", "input")
        rows = [{name: getattr(each, name) for name in names} for each in found]
        output.table(rows, "No tasks match in this scope.")


@command(*SCOPE, CONSISTENCY)
@_id
@json_option
async def get(target: Target, id: str, as_json: bool) -> None:
    """Show one task.

    Examples:
      logmem task get login-test --agent coders
    """
    async with target.open() as scope:
        _show(await _existing(Tasks(scope), id), as_json)


@command(*SCOPE)
@click.option("--worker", type=arguments.name, help="Who takes it.")
@_lease
@click.option("--wait", type=arguments.duration, help="Wait this long for one.")
@json_option
async def claim(target: Target, as_json: bool, **how: Any) -> None:
    """Take the next open task, and show it. Fails if there is none.

    Examples:
      logmem task claim --agent coders --worker w1 --lease 10m --wait 30s --json
    """
    async with target.open() as scope:
        if (claimed := await Tasks(scope).claim(**how)) is None:
            raise NotFound("this scope has no open task; --wait waits for one")
    _show(claimed, as_json)


@command(*SCOPE)
@_id
@_attempt
@_lease
@json_option
async def renew(target: Target, id: str, attempt: int, lease: float, as_json: bool) -> None:
    """Keep a claim for longer.

    Examples:
      logmem task renew login-test --agent coders --attempt 1 --lease 10m
    """
    async with target.open() as scope:
        tasks = Tasks(scope)
        _show(await tasks.renew(await _held(tasks, id, attempt), lease=lease), as_json)


@command(*SCOPE)
@_id
@_attempt
@_delay
@json_option
async def release(target: Target, id: str, attempt: int, delay: float, as_json: bool) -> None:
    """Give a claim up, so that the task is tried again.

    Examples:
      logmem task release login-test --agent coders --attempt 1 --delay 5m
    """
    async with target.open() as scope:
        tasks = Tasks(scope)
        _show(await tasks.release(await _held(tasks, id, attempt), delay=delay), as_json)


@command(*SCOPE)
@_id
@click.argument("result", required=False)
@_form
@_attempt
@json_option
async def complete(
    target: Target, id: str, result: str | None, form: str | None, attempt: int, as_json: bool
) -> None:
    """Finish a task with its result.

    Examples:
      logmem task complete login-test "Fixed in a1b2c3d" --agent coders --attempt 1
    """
    parsed = None if result is None else arguments.payload(result, form)
    async with target.open() as scope:
        tasks = Tasks(scope)
        _show(await tasks.complete(await _held(tasks, id, attempt), parsed), as_json)


@command(*SCOPE)
@_id
@click.argument("error", type=arguments.text)
@_attempt
@json_option
async def fail(target: Target, id: str, error: str, attempt: int, as_json: bool) -> None:
    """Finish a task as failed.

    Examples:
      logmem task fail login-test "Cannot reproduce" --agent coders --attempt 1
    """
    async with target.open() as scope:
        tasks = Tasks(scope)
        _show(await tasks.fail(await _held(tasks, id, attempt), error), as_json)


@command(*SCOPE)
@_id
@_delay
@json_option
async def reopen(target: Target, id: str, delay: float, as_json: bool) -> None:
    """Open a finished task again, or one whose worker has died.

    Examples:
      logmem task reopen login-test --agent coders
    """
    async with target.open() as scope:
        _show(await Tasks(scope).reopen(id, delay=delay), as_json)


@command(*SCOPE)
@_id
@json_option
async def delete(target: Target, id: str, as_json: bool) -> None:
    """Remove a task.

    Examples:
      logmem task delete login-test --agent coders
    """
    async with target.open() as scope:
        await Tasks(scope).delete(await _existing(Tasks(scope), id))
    output.result(as_json, {"id": id, "deleted": True}, f"Deleted {output.cell(id)}.")


task = click.Group(
    "task",
    [add, list_, get, claim, renew, release, complete, fail, reopen, delete],
    help="""Share work among agents.

    Each exact scope is a queue of its own.

    \b
    Examples:
      logmem task add "Fix the login test" --agent coders
      logmem task claim --agent coders --worker w1
    """,
)


async def _existing(tasks: Tasks, id: str) -> Task:
    if (found := await tasks.get(id)) is None:
        raise NotFound(f"this scope has no task {id!r}; `logmem task list` shows those it has")
    return found


async def _held(tasks: Tasks, id: str, attempt: int) -> Task:
    if (found := await _existing(tasks, id)).attempts != attempt:
        raise Conflict(
            f"the task {id!r} is on attempt {found.attempts}; pass the --attempt that your claim "
            "printed, or drop the work if that was an earlier one"
        )
    return found


def _show(shown: Task, as_json: bool) -> None:
    if as_json:
        output.say_json(shown)
    else:
        output.fields(msgspec.structs.asdict(shown) | {"metadata": shown.metadata or None})
