"""backup, snapshot and restore."""

from datetime import datetime

import click
from msgspec.structs import asdict

from logmem import admin
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import PROJECTION, SHARD, Target


@command()
@click.argument("into", type=click.Path())
@json_option
async def backup(target: Target, into: str, as_json: bool) -> None:
    """Back up the whole log, while workers run.

    Run it again, and it copies what is new, and erases what has been forgotten.

    Examples:
      logmem backup ./backup
    """
    async with target.open() as mem:
        with output.progress("Backing up") as bar:
            done = await admin.backup(mem, into, progress=bar)
    copied = output.counted(done.records, "record" if done.afresh else "new record")
    said = f"Backed up {copied} to {into} in {done.seconds:.2f} s."
    output.result(as_json, {"backup": into, **asdict(done)}, said)


@command(PROJECTION)
@click.argument("into", type=click.Path())
@SHARD
@json_option
async def snapshot(target: Target, into: str, shard: int | None, as_json: bool) -> None:
    """Copy a live store into a new folder.

    An embedded log is copied too.

    Examples:
      logmem snapshot ./snapshot
    """
    async with target.open() as mem:
        await admin.snapshot(mem, into, shard=shard)
    output.result(as_json, {"snapshot": into}, f"Wrote a snapshot to {into}.")


@command()
@click.argument("source", type=click.Path())
@click.option("--until", type=arguments.time, help="Leave out a backup's writes after this time.")
@json_option
async def restore(target: Target, source: str, until: datetime | None, as_json: bool) -> None:
    """Start a new folder from a backup or a snapshot.

    A backup goes to the new topic that --log names, or else to an embedded log. A snapshot of a
    Kafka store needs its own topic, and then folds what was logged since.

    Examples:
      logmem restore ./backup --path ./restored --until 2025-03-03T09:00:00Z
      logmem restore ./backup --path /data/memory --log kafka://kafka:9092/memory-2
    """
    with output.progress("Restoring") as bar:
        done = await admin.restore(
            source, target.path, log=target.log, until=until, timeout=target.timeout, progress=bar,
            **target.security,
        )  # fmt: skip
    said = f"Restored {source} to {target.path}."
    if done is not None:
        held = (
            output.counted(done.memories, "memory", "memories"),
            output.counted(done.keys, "named key"),
        )
        said += (
            f" It holds {' and '.join(held)}. Left out, because they were erased before the backup "
            f"of {output.cell(done.time)}: {done.left_out:,}."
        )
    output.result(as_json, {"path": target.path, **(asdict(done) if done else {})}, said)
