"""remember, recall, get, count, scopes and forget."""

import asyncio
from collections.abc import Callable
from typing import Any

import click

from logmem import Item, Memory, NotFound
from logmem.api.scoped import backend_of
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import CONSISTENCY, EMBEDDER, QUOTAS, SCOPE, SHARED, Target
from logmem.transfer.columns import SCOPE_FIELDS
from logmem.transfer.exporting import payload_cell
from logmem_projections.query.key_count import KeyCount
from logmem_projections.query.scopes import Field

_SHOWN = ("kind", "metadata", "at", "user", "agent", "conversation", "feedback", "score", "expires")
_OF_FACTS = ("key", "valid_until", "sources")

where_option = click.option(
    "--where",
    type=arguments.fields,
    multiple=True,
    callback=arguments.merged,
    help="Only those with these fields: NAME=VALUE, or a JSON filter. May be repeated.",
)
metadata_option = click.option(
    "--metadata",
    type=arguments.fields,
    multiple=True,
    callback=arguments.merged,
    help="NAME=VALUE or a JSON object. May be repeated.",
)
form_option = click.option(
    "--as",
    "form",
    type=click.Choice(["text", "json", "bytes"]),
    default="text",
    help="How to store TEXT.",
)
source_option = click.option(
    "--source",
    "sources",
    type=arguments.name,
    multiple=True,
    metavar="ID",
    help="A memory that this is drawn from, and is withdrawn with. May be repeated.",
)
_kind_option = click.option(
    "--kind",
    type=arguments.name,
    multiple=True,
    callback=lambda _, __, kinds: list(kinds) or None,
    help="Only memories of this kind. May be repeated.",
)
ttl_option = click.option("--ttl", type=arguments.duration, help="Expire after this long.")


def _filters(function: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--keyed", is_flag=True, default=None, help="Only facts that have a key."),
        click.option("--as-of", type=arguments.time, help="What was true then, and not now."),
        click.option("--until", type=arguments.time, help="Only memories from before this time."),
        click.option("--since", type=arguments.time, help="Only memories from this time on."),
        where_option,
        _kind_option,
    ):
        function = option(function)
    return function


@command(*SCOPE, *QUOTAS)
@click.argument("text")
@click.option("--id", type=arguments.name, help="Your own id. Repeating it changes nothing.")
@click.option("--kind", type=arguments.name, help="A label to recall by, such as 'fact'.")
@click.option("--key", type=arguments.name, help="It supersedes the fact that has this key.")
@source_option
@metadata_option
@click.option("--at", type=arguments.time, help="When it happened, if not now.")
@ttl_option
@form_option
@json_option
def remember(target: Target, text: str, form: str, as_json: bool, **details: Any) -> None:
    """Store a memory, and print its id.

    TEXT may be - for standard input.

    Examples:
      logmem remember "Prefers window seats" --user ana --kind fact --metadata source=chat
      logmem remember "Moved to Lisbon" --user ana --key home
      logmem remember '{"to": "Lisbon"}' --as json --user ana --ttl 30d
    """
    content = arguments.payload(text, form)

    async def write() -> str:
        async with target.open(create=True) as scope:
            return await scope.remember(content, **details)

    memory_id = asyncio.run(write())
    output.result(as_json, {"id": memory_id}, output.cell(memory_id))


@command(*SCOPE, SHARED, CONSISTENCY, EMBEDDER)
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
@click.option("--distinct", is_flag=True, help="One result for each content, the newest.")
@click.option("--order", type=click.Choice(["feedback"]), help="The best rated first.")
@click.option("--timezone", metavar="ZONE", help='Of "yesterday" in a query. The default is UTC.')
@click.option("--receipt", type=arguments.name, metavar="ID", help="Record what is returned.")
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
        items = await scope.recall(query, limit=limit, shared=target.shared_with(scope), **how)
    if as_json:
        for item in items:
            output.say_json(for_programs(item))
    else:
        output.table([for_people(item, target) for item in items], "No memories match.")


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
        output.say_json(for_programs(item))
    else:
        details = {name: getattr(item, name) or None for name in (*_SHOWN, *_OF_FACTS)}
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


@command(*SCOPE, CONSISTENCY)
@click.argument("field", type=click.Choice(SCOPE_FIELDS))
@click.option("--limit", "-n", type=click.IntRange(min=0), metavar="N", help="At most this many.")
@click.option("--after", type=arguments.name, help="The page after this name.")
@json_option
async def scopes(target: Target, field: Field, as_json: bool, **page: Any) -> None:
    """List the users, agents or conversations that have data.

    Examples:
      logmem scopes user --limit 100
      logmem scopes conversation --user ana
    """
    async with target.open() as scope:
        for name in await scope.list_scopes(field, **page):
            output.result(as_json, {field: name}, output.cell(name))


@command(*SCOPE)
@click.argument("id", type=arguments.name, required=False)
@where_option
@click.option("--all", "whole", is_flag=True, help="Every memory and named key in the scope.")
@click.option("--everything", is_flag=True, help="Allow it to reach more than one user.")
@json_option
async def forget(
    target: Target, id: str | None, where: Any, whole: bool, everything: bool, as_json: bool
) -> None:
    """Forget a memory, those that match, or a whole scope.

    It is gone from every read at once, with what was drawn from it, and from the disk after
    `logmem purge`.

    Examples:
      logmem forget ana-card --user ana
      logmem forget --where source=chatgpt --user ana
      logmem forget --all --user ana
    """
    if whole + (id is not None) + (where is not None) != 1 or (everything and id is not None):
        raise click.UsageError("give either an ID or --all, or else --where")
    is_unscoped = not (target.user or target.agent or target.conversation)
    if (everything and target.user) or (whole and is_unscoped and not everything):
        raise click.UsageError(
            "give either a scope (--user, --agent, --conversation) or --everything, which reaches "
            "every user; only --agent and --conversation go with --everything"
        )
    async with target.open() as scope:
        if whole:
            size = await scope.count(), await backend_of(scope).read(KeyCount(target.scope), None)
            await scope.forget_all(everything=everything)
            amounts = (
                output.counted(size[0], "memory", "memories"),
                output.counted(size[1], "named key"),
            )
            said = f"Forgot {' and '.join(amounts)}." if any(size) else "The scope held nothing."
            output.result(as_json, {"forgotten": True, "memories": size[0], "keys": size[1]}, said)
        elif id is None:
            number = await scope.forget_where(where, everything=everything)
            said = f"Forgot {output.counted(number, 'memory', 'memories')}."
            output.result(as_json, {"forgotten": True, "memories": number}, said)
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


def for_programs(item: Item) -> dict[str, Any]:
    """In a form that `import` reads."""
    row = {"id": item.id, **payload_cell("content", item.content)}
    row |= {name: getattr(item, name) for name in _SHOWN}
    row |= {name: value for name in _OF_FACTS if (value := getattr(item, name))}
    return row if item.explanation is None else row | {"explanation": item.explanation}


def for_people(item: Item, target: Target) -> dict[str, Any]:
    parts = [f"{part}={share:.3g}" for part, share in (item.explanation or {}).items()]
    return {
        "score": None if item.score is None else f"{item.score:.3f}",
        "why": " ".join(parts) or None,
        "id": item.id,
        "at": item.at,
        **target.open_fields(item),
        "kind": item.kind,
        "key": item.key,
        "feedback": f"{item.feedback:+g}" if item.feedback else None,
        "content": item.content,
    }
