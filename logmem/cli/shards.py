"""shard and reshard."""

import click
import msgspec

from logmem import InvalidInput, admin
from logmem.cli import output
from logmem.cli.command import command, json_option
from logmem.cli.target import SCOPE, Target


@command(*SCOPE)
async def shard(target: Target) -> None:
    """Print the number of the shard that holds a scope.

    Examples:
      logmem shard --user ana --log kafka://kafka:9092/memory
    """
    async with target.open() as scope:
        number = admin.shard_of(scope)
    if number is None:
        raise InvalidInput("this log has no shards; `logmem reshard` copies it to one that has")
    output.say(str(number))


@command()
@click.option(
    "--to-log", required=True, metavar="URL", help="The new log: kafka://HOST:PORT/TOPIC."
)
@click.option("--to-path", type=click.Path(), help="Keep the new log's folder here.")
@click.option(
    "--drop-foreign-sources",
    is_flag=True,
    help="Copy a memory that has another tenant's as a source, without that source.",
)
@json_option
async def reshard(
    target: Target, to_log: str, to_path: str | None, drop_foreign_sources: bool, as_json: bool
) -> None:
    """Copy what is live to a new log with --shards shards.

    It verifies the copy, and writes nothing to the old log. Run it again to resume.

    Examples:
      logmem reshard --log kafka://a:9092/memory --to-log kafka://a:9092/memory-2 --shards 16
    """
    if target.shards is None:
        raise click.UsageError("say how many shards the new log has, with --shards")
    with output.progress("Copying") as bar:
        done = await admin.reshard(
            target.path,
            log=target.log,
            to_log=to_log,
            to_path=to_path,
            shards=target.shards,
            drop_foreign_sources=drop_foreign_sources,
            disk_budget=target.disk_budget,
            timeout=target.timeout,
            progress=bar,
            **target.security,
        )
    output.result(
        as_json,
        msgspec.structs.asdict(done),
        f"Verified {output.counted(done.memories, 'memory', 'memories')}, "
        f"{output.counted(done.keys, 'named key')} and "
        f"{output.counted(done.barred_ids, 'barred id')} in {done.seconds:.2f} s.",
    )
