"""revise, versions, retire, profile, receipt and consolidate."""

from datetime import datetime
from typing import Any

import click

from logmem import Memory, NotFound, Unavailable
from logmem.agents import Consolidator, PromptContext
from logmem.cli import arguments, models, output
from logmem.cli.command import command, json_option
from logmem.cli.declared import option_of, options_of
from logmem.cli.memories import for_people, form_option
from logmem.cli.target import CONSISTENCY, EMBEDDER, SCOPE, SHARED, Target

_key = click.argument("key", type=arguments.name)


@command(*SCOPE)
@click.argument("id", type=arguments.name)
@click.argument("text")
@form_option
@options_of(Memory.revise)
@json_option
async def revise(target: Target, id: str, text: str, form: str, as_json: bool, **how: Any) -> None:
    """Correct a memory in place. `logmem purge` erases the old text.

    Examples:
      logmem revise ana-seat "Prefers aisle seats" --user ana
    """
    content = arguments.payload(text, form)
    async with target.open() as scope:
        await scope.revise(id, content, **how)
    output.result(as_json, {"id": id, "revised": True}, f"Revised {output.cell(id)}.")


@command(*SCOPE, CONSISTENCY)
@_key
@json_option
async def versions(target: Target, key: str, as_json: bool) -> None:
    """List what has been true of a key, oldest first.

    Examples:
      logmem versions home --user ana
    """
    async with target.open() as scope:
        found = await scope.versions(key)
    if as_json:
        for item in found:
            output.say_json(item)
    else:
        rows = [
            {"id": i.id, "from": i.at, "until": i.valid_until or "now", "content": i.content}
            for i in found
        ]
        output.table(rows, "This exact scope has no versions of that key.")


@command(*SCOPE)
@_key
@options_of(Memory.retire)
@json_option
async def retire(target: Target, key: str, as_json: bool, **how: Any) -> None:
    """Say that a key's fact is no longer true. Its versions stay.

    Examples:
      logmem retire home --user ana
    """
    async with target.open() as scope:
        if not await scope.versions(key):
            raise NotFound(f"this exact scope has no fact with the key {key!r}; check the scope")
        ended = await scope.retire(key, **how)
    said = f"Retired {output.cell(key)}." if ended else "It had no valid version at that time."
    output.result(as_json, {"key": key, "retired": ended}, said)


@command(*SCOPE, SHARED, CONSISTENCY)
@click.option(
    "--max-tokens", type=click.IntRange(min=1), default=1000, metavar="N", help="The budget."
)
@json_option
async def profile(target: Target, max_tokens: int, as_json: bool) -> None:
    """Print this exact scope's current facts, for a prompt.

    Examples:
      logmem profile --user ana --max-tokens 500
    """
    async with target.open() as scope:
        text = await PromptContext(scope, shared=target.shared_with(scope)).profile(max_tokens)
    output.result(as_json, {"profile": text}, text)


@command(*SCOPE, SHARED, CONSISTENCY)
@click.argument("id", type=arguments.name)
@json_option
async def receipt(target: Target, id: str, as_json: bool) -> None:
    """Show what a recall returned, less what is now forgotten.

    Examples:
      logmem receipt request-42 --user ana
    """
    async with target.open() as scope:
        if (found := await scope.receipt(id, shared=target.shared_with(scope))) is None:
            raise NotFound(f"this scope has no receipt {id!r}; it may have expired")
    if as_json:
        output.say_json(found)
    else:
        output.fields({"id": found.id, "query": found.query, "at": found.at})
        rows = [{"revised": i.revised or None} | for_people(i, target) for i in found.items]
        output.table(rows, "It holds no memory that is still there.")


@command(*SCOPE, CONSISTENCY)
@options_of(Memory.list_receipts)
@json_option
async def receipts(target: Target, as_json: bool, **how: Any) -> None:
    """List receipts, newest first.

    Examples:
      logmem receipts --user ana --since 7d
    """
    async with target.open() as scope:
        found = await scope.list_receipts(**how)
    if as_json:
        for each in found:
            output.say_json(each)
    else:
        rows = [{"id": r.id, "at": r.at, **target.open_fields(r), "query": r.query} for r in found]
        output.table(rows, "This scope has no receipts from that time.")


@command(*SCOPE[:2], EMBEDDER)
@models.options
@option_of(Consolidator.__init__, "since")
@option_of(Consolidator.run, "dry_run")
@option_of(Consolidator.run, "max_calls")
@json_option
async def consolidate(
    target: Target,
    since: datetime | None,
    dry_run: bool | None,
    max_calls: int | None,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Have a model turn new messages into facts.

    Fails if the model failed on some, which then wait for another run.

    Examples:
      logmem consolidate --model qwen3:8b --model-url http://localhost:11434/v1
      logmem consolidate --user ana --model-function my_models:extract --dry-run
    """
    model, steering = models.chosen(**chosen)
    if model is None:
        raise click.UsageError("name a model with --model or --model-function")
    async with target.open() as scope:
        consolidator = Consolidator(scope, model, since=since, **steering)
        with output.progress("Consolidating", "messages") as bar:
            done = await consolidator.run(dry_run=bool(dry_run), max_calls=max_calls, progress=bar)
    if dry_run and not as_json:
        names = ("user", "action", "key", "at", "text")
        output.table([{n: getattr(d, n) for n in names} for d in done.decisions], "No decisions.")
    left = output.counted(done.waiting, "conversation")
    said = [
        f"Read {output.counted(done.messages, 'message')}. Facts added: {done.added:,}; "
        f"superseded: {done.superseded:,}; retired: {done.retired:,}.",
        f"It took {output.counted(done.calls, 'call')} and {output.counted(done.tokens, 'token')}.",
    ]
    if done.passed_over:
        passed = output.counted(done.passed_over, "memory", "memories")
        said.append(f"Passed over {passed} with no user, or of a kind that --kind does not name.")
    said += ["This was a dry run, so nothing was written."] * bool(dry_run)
    said += [f"Left for another run: {left}."] * bool(done.waiting and not done.error)
    output.result(as_json, done.to_dict(), "\n".join(said))
    if done.waiting and (done.error or max_calls is None):
        raise Unavailable(f"left for another run: {left}; {done.error or 'run it again'}")
