"""remember, recall, get, count, improve and forget."""

import asyncio
from collections.abc import Callable
from typing import Any

import click

from logmem import Item, Memory, NotFound
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import CONSISTENCY, EMBEDDER, SCOPE, Target
from logmem.transfer.exporting import payload_cell

_SHOWN = ("kind", "metadata", "at", "user", "agent", "conversation", "feedback", "score", "expires")

where_option = click.option(
    "--where",
    type=arguments.fields,
    multiple=True,
    callback=arguments.merged,
    help="Only those with these fields: NAME=VALUE or a JSON object. May be repeated.",
)
metadata_option = click.option(
    "--metadata",
    type=arguments.fields,
    multiple=True,
    callback=arguments.merged,
    help="NAME=VALUE or a JSON object. May be repeated.",
)
ttl_option = click.option("--ttl", type=arguments.duration, help="Expire after this long.")


def _filters(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--until", type=arguments.time, help="Only memories from before this time."),
        click.option("--since", type=arguments.time, help="Only memories from this time on."),
        where_option,
        click.option("--kind", type=arguments.name, help="Only memories of this kind."),
    ):
        function = option(function)
    return function


@command(*SCOPE)
@click.argument("text")
@click.option("--id", type=arguments.name, help="Your own id. Repeating it changes nothing.")
@click.option("--kind", type=arguments.name, help="A label to recall by, such as 'fact'.")
@metadata_option
@click.option("--at", type=arguments.time, help="When it happened, if not now.")
@ttl_option
@click.option(
    "--as",
    "form",
    type=click.Choice(["text", "json", "bytes"]),
    default="text",
    help="How to store TEXT.",
)
@json_option
def remember(target: Target, text: str, form: str, as_json: bool, **details: Any) -> None:
    """Store a memory, and print its id.

    TEXT may be - for standard input.

    Examples:
      logmem remember "Prefers window seats" --user ana --kind fact --metadata source=chat
      logmem remember '{"to": "Lisbon"}' --as json --user ana --ttl 30d
    """
    content = arguments.payload(text, form)

    async def write() -> str:
        async with target.open(create=True) as scope:
            return await scope.remember(content, **details)

    memory_id = asyncio.run(write())
    output.result(as_json, {"id": memory_id}, output.cell(memory_id))


@command(*SCOPE, CONSISTENCY, EMBEDDER)
@click.argument("query", type=arguments.text, required=False)
@click.option(
    "--limit", "-n", type=click.IntRange(min=0), metavar="N", help="At most this many (10)."
)
@click.option("--all", "unlimited", is_flag=True, help="No limit.")
@_filters
@click.option(
    "--before", type=arguments.name, metavar="ID", help="The page older than this memory."
)
@click.option("--after", type=arguments.name, metavar="ID", help="The page newer than this memory.")
@click.option("--oldest-first", is_flag=True, help="Reverse the order, without a query.")
@click.option("--min-score", type=float, help="Leave out weaker matches.")
@click.option(
    "--half-life",
    type=arguments.duration,
    help="Halve a memory's evidence for each such span of its age. Its score falls by less.",
)
@click.option("--explain", is_flag=True, help="Show the parts of each score.")
@json_option
async def recall(
    target: Target, query: str | None, limit: int | None, unlimited: bool, as_json: bool, **how: Any
) -> None:
    """List memories: the newest, or the best for a query.

    Examples:
      logmem recall --user ana
      logmem recall "seat preference" --user ana --limit 3
      logmem recall --kind fact --where source=chat --since 7d --json
    """
    if unlimited and limit is not None:
        raise click.UsageError("give --limit or --all, not both")
    if limit is None and not unlimited:
        limit = 10
    async with target.open() as scope:
        for edge in ("before", "after"):
            if how[edge] is not None:
                how[edge] = await _existing(scope, how[edge])
        items = await scope.recall(query, limit=limit, **how)
    if as_json:
        for item in items:
            output.say_json(_for_programs(item))
    else:
        output.table([_for_people(item, target) for item in items], "No memories match.")


@command(*SCOPE, CONSISTENCY)
@click.argument("id", type=arguments.name)
@click.option("--raw", is_flag=True, help="Print only the content, exactly as it is stored.")
@json_option
async def get(target: Target, id: str, raw: bool, as_json: bool) -> None:
    """Show one memory.

    Examples:
      logmem get ana-seat --user ana
      logmem get scan-1 --raw > scan.pdf
    """
    async with target.open() as scope:
        item = await _existing(scope, id)
    if raw:
        output.raw(item.content)
    elif as_json:
        output.say_json(_for_programs(item))
    else:
        details = {name: getattr(item, name) or None for name in _SHOWN}
        output.fields({"id": item.id, **details, "content": item.content})


@command(*SCOPE, CONSISTENCY)
@_filters
@json_option
async def count(target: Target, as_json: bool, **filters: Any) -> None:
    """Count memories.

    Examples:
      logmem count --user ana --kind fact
    """
    async with target.open() as scope:
        number = await scope.count(**filters)
    output.result(as_json, {"count": number}, str(number))


@command(*SCOPE)
@click.argument("id", type=arguments.name)
@click.option(
    "--weight",
    type=arguments.weight,
    default="1",
    show_default=True,
    help="Above zero lifts the memory in searches, and below sinks it.",
)
@click.option("--note", type=arguments.text, help="Why.")
@json_option
async def improve(target: Target, id: str, weight: float, note: str | None, as_json: bool) -> None:
    """Give feedback on a memory, and print the feedback's id.

    Examples:
      logmem improve ana-seat --user ana --weight -1 --note "out of date"
    """
    async with target.open() as scope:
        feedback_id = await scope.improve(id, weight=weight, note=note)
    output.result(as_json, {"id": id, "feedback_id": feedback_id}, feedback_id)


@command(*SCOPE)
@click.argument("id", type=arguments.name, required=False)
@click.option("--all", "whole", is_flag=True, help="Every memory and named key in the scope.")
@click.option("--everything", is_flag=True, help="With --all, allow the whole namespace.")
@json_option
async def forget(
    target: Target, id: str | None, whole: bool, everything: bool, as_json: bool
) -> None:
    """Forget a memory, or a whole scope.

    It is gone from every read at once, and from the disk after `logmem purge`.

    Examples:
      logmem forget ana-card --user ana
      logmem forget --all --user ana
    """
    if whole == (id is not None) or (everything and not whole):
        raise click.UsageError("give either an ID or --all")
    if whole and bool(target.user or target.agent or target.conversation) == everything:
        raise click.UsageError(
            "--all needs either a scope (--user, --agent, --conversation) "
            "or --everything, which forgets the whole namespace"
        )
    async with target.open() as scope:
        if id is None:
            await scope.forget_all(everything=everything)
            output.result(as_json, {"forgotten": True}, "Forgot everything in the scope.")
        elif await scope.forget(id):
            output.result(as_json, {"id": id, "forgotten": True}, f"Forgot {output.cell(id)}.")
        else:
            raise _absent(id)


async def _existing(scope: Memory, id: str) -> Item:
    if (item := await scope.get(id)) is None:
        raise _absent(id)
    return item


def _absent(id: str) -> NotFound:
    return NotFound(f"this scope has no memory {id!r}; `logmem recall` lists those that it has")


def _for_programs(item: Item) -> dict[str, Any]:
    """In a form that `import` reads."""
    row = {"id": item.id, **payload_cell("content", item.content)}
    row |= {name: getattr(item, name) for name in _SHOWN}
    return row if item.explanation is None else row | {"explanation": item.explanation}


def _for_people(item: Item, target: Target) -> dict[str, Any]:
    parts = [f"{part}={share:.3g}" for part, share in (item.explanation or {}).items()]
    return {
        "score": None if item.score is None else f"{item.score:.3f}",
        "why": " ".join(parts) or None,
        "id": item.id,
        "at": item.at,
        **target.open_fields(item),
        "kind": item.kind,
        "feedback": f"{item.feedback:+g}" if item.feedback else None,
        "content": item.content,
    }
