"""remember, recall, get, count, scopes and forget."""

import asyncio
from typing import Any

import click

from logmem import Item, Memory, NotFound
from logmem.api.forgetting import advice_about, threads_holding
from logmem.api.scoped import backend_of
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.declared import option_of, options_of
from logmem.cli.target import CONSISTENCY, EMBEDDER, QUOTAS, SCOPE, SHARED, Target
from logmem.transfer.columns import SCOPE_FIELDS
from logmem_projections.query.key_count import KeyCount
from logmem_projections.query.scopes import Field
from logmem_projections.query.store_wide import Tokens

_SHOWN = ("kind", "metadata", "at", "user", "agent", "conversation", "feedback", "score", "expires")
_OF_FACTS = ("key", "valid_until", "sources")
_OPTIONS_OF_FORGET = {
    "an ID": "keep_derived undo",
    "--fact": "dry_run keep_sources everything",
    "--all": "everything revoke",
    "--where": "where kind since until keep_derived everything",
}

where_option = option_of(Memory.forget_where, "where")
form_option = click.option(
    "--as",
    "form",
    type=click.Choice(["text", "json", "bytes"]),
    default="text",
    help="How to store TEXT.",
)


@command(*SCOPE, *QUOTAS)
@click.argument("text")
@options_of(Memory.remember)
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
@options_of(Memory.recall, without="query")
@click.option("--all", "unlimited", is_flag=True, help="No limit.")
@click.option(
    "--before", type=arguments.name, metavar="ID", help="The page older than this memory."
)
@click.option("--after", type=arguments.name, metavar="ID", help="The page newer than this memory.")
@json_option
async def recall(
    target: Target, query: str | None, unlimited: bool, as_json: bool, **how: Any
) -> None:
    """List memories: the newest, or the best for a query.

    Examples:
      logmem recall --user ana
      logmem recall "seat preference" --user ana --limit 3
      logmem recall --kind fact --where source=chat --since 7d --json
    """
    if unlimited and how.setdefault("limit", None) is not None:
        raise click.UsageError("give --limit or --all, not both")
    async with target.open() as scope:
        for edge in ("before", "after"):
            if how[edge] is not None:
                how[edge] = await _existing(scope, how[edge])
        items = await scope.recall(query, shared=target.shared_with(scope), **how)
    if as_json:
        for item in items:
            output.say_json(item)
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
        output.say_json(item)
    else:
        details = {name: getattr(item, name) or None for name in (*_SHOWN, *_OF_FACTS)}
        output.fields({"id": item.id, **details, "content": item.content})


@command(*SCOPE, CONSISTENCY)
@options_of(Memory.count)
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
@option_of(Memory.list_named, "limit")
@option_of(Memory.list_scopes, "after")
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
@click.option("--fact", type=arguments.name, metavar="KEY", help="Every version, and its messages.")
@click.option("--all", "whole", is_flag=True, help="Every memory and named key in the scope.")
@options_of(Memory.forget_where)
@option_of(Memory.forget, "undo")
@option_of(Memory.forget_fact, "dry_run")
@option_of(Memory.forget_all, "revoke")
@click.option("--keep-sources", is_flag=True, help="With --fact, leave the messages.")
@json_option
async def forget(
    target: Target, id: str | None, fact: str | None, whole: bool, as_json: bool, **options: Any
) -> None:
    """Forget a memory, a fact, those that match, or a whole scope.

    It is gone from every read at once, with what was drawn from it, and from the disk after
    the next purge.

    Examples:
      logmem forget ana-card --user ana
      logmem forget --fact home --user ana --dry-run
      logmem forget --where source=chatgpt --user ana
      logmem forget --kind message --until 90d --keep-derived --user ana
      logmem forget --all --user ana --revoke
    """
    how = {name: value for name, value in options.items() if value}
    matches = "where" in options or bool(how.keys() & {"since", "until"})
    chosen = {"an ID": id, "--fact": fact, "--all": whole, "--where": matches}
    ways = [way for way, given in chosen.items() if given]
    if len(ways) != 1 or (id and "everything" in how):
        raise click.UsageError("give either an ID or --all, or else --fact or --where")
    for name in how.keys() - {*_OPTIONS_OF_FORGET[ways[0]].split()}:
        raise click.UsageError(f"--{name.replace('_', '-')} does not go with {ways[0]}")
    is_unscoped = not (target.user or target.agent or target.conversation)
    everything = "everything" in how
    if (everything and target.user) or (whole and is_unscoped and not everything):
        raise click.UsageError(
            "give either a scope (--user, --agent, --conversation) or --everything, which reaches "
            "every user; only --agent and --conversation go with --everything"
        )
    async with target.open() as scope:
        if whole:
            await _forget_all(scope, target, as_json, how)
        elif fact is not None:
            await _forget_fact(scope, target, fact, as_json, how)
        elif id is None:
            number = await scope.forget_where(**how)
            said = f"Forgot {output.counted(number, 'memory', 'memories')}."
            output.result(as_json, {"forgotten": True, "memories": number}, said)
        elif await scope.forget(id, **how):
            output.result(as_json, {"id": id, "forgotten": True}, f"Forgot {output.cell(id)}.")
        else:
            raise _absent(id)


async def _forget_all(scope: Memory, target: Target, as_json: bool, how: dict[str, Any]) -> None:
    size = await scope.count(), await backend_of(scope).read(KeyCount(target.scope), None)
    tokens = len(await backend_of(scope).read(Tokens(target.scope), None))
    await scope.forget_all(**how)
    amounts = output.counted(size[0], "memory", "memories"), output.counted(size[1], "named key")
    said = f"Forgot {' and '.join(amounts)}." if any(size) else "The scope held nothing."
    fields = {"forgotten": True, "memories": size[0], "keys": size[1]}
    if tokens and "revoke" in how:
        fields["tokens_revoked"] = tokens
        said += f" Revoked {output.counted(tokens, 'token')}."
    elif tokens:
        fields["tokens_left"] = tokens
        said += (
            f" The scope still has {output.counted(tokens, 'token')}; add --revoke to end that too."
        )
    output.result(as_json, fields, said)


async def _forget_fact(
    scope: Memory, target: Target, key: str, as_json: bool, how: dict[str, Any]
) -> None:
    sources = not how.pop("keep_sources", False)
    if not (items := await scope.forget_fact(key, sources=sources, **how)):
        raise NotFound(f"this scope has no fact with the key {key!r}; check the scope")
    amount, is_dry = output.counted(len(items), "memory", "memories"), "dry_run" in how
    if is_dry and not as_json:
        output.table([for_people(item, target) for item in items], "")
    fields = {"forgotten": not is_dry, "memories": len(items), "ids": [i.id for i in items]}
    said = f"Would forget {amount}. Nothing was changed." if is_dry else f"Forgot {amount}."
    threads = threads_holding(items)
    said += f"\n{advice_about(threads)}" if threads else ""
    output.result(as_json, fields | {"threads": threads}, said)


async def _existing(scope: Memory, id: str) -> Item:
    if (item := await scope.get(id)) is None:
        raise _absent(id)
    return item


def _absent(id: str) -> NotFound:
    return NotFound(f"this scope has no memory {id!r}; `logmem recall` lists those that it has")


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
