"""status, usage, replay, verify, purge, upgrade and set-aside."""

import sys
from datetime import datetime, timedelta
from typing import Any

import click
import msgspec

from logmem import Corrupt, admin
from logmem.admin.stores import catch_up
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import CONSISTENCY, PROJECTION, SCOPE, SHARD, Target

trim_option = click.option(
    "--trim-history",
    cls=arguments.Setting,
    type=arguments.age,
    metavar="DURATION",
    help="In a purge, a named key with history older than this keeps only its present value.",
)


@command(CONSISTENCY, PROJECTION)
@SHARD
@json_option
async def status(target: Target, shard: int | None, as_json: bool) -> None:
    """Show the log, and how far each projection has folded it.

    Folds what is new first, unless --consistency is local. Fails if the log cannot be reached,
    or a projection has halted.

    Examples:
      logmem status
      logmem status --projection projections:KindCounts --json
    """
    found = await _as_it_stands(target, shard)
    if target.consistency == "fresh" and any(any(each.lag or ()) for each in found.projections):
        async with target.open() as mem:
            for part in (found, *found.held):
                await catch_up(mem, part.shard)
        found = await _as_it_stands(target, shard)
    if as_json:
        output.say_json(found)
    else:
        _show_status(found)
    if found.log_error or any(projection.halted for projection in found.projections):
        raise click.exceptions.Exit(1)


async def _as_it_stands(target: Target, shard: int | None) -> admin.Status:
    """Opened so that it folds nothing, and needs no broker."""
    async with target.open(consistency="local", fold=False, on_divergence="salvage") as mem:
        return await admin.status(mem, shard=shard)


@command(SCOPE[0], CONSISTENCY)
@click.option(
    "--limit", "-n", type=click.IntRange(min=0), default=100, metavar="N", help="At most this many."
)
@json_option
async def usage(target: Target, limit: int, as_json: bool) -> None:
    """List what each user stores, the largest first.

    Examples:
      logmem usage --limit 10
    """
    async with target.open() as scope:
        found = await scope.usage(limit=limit)
    if as_json:
        for each in found:
            output.say_json(each.to_dict())
    else:
        rows = [
            {"memories": f"{u.memories:,}", "size": output.size(u.bytes), "user": u.user}
            for u in found
        ]
        output.table(rows, "No user has stored anything.")


def _show_status(found: admin.Status) -> None:
    backlog = found.unembedded
    output.fields(
        {
            "log": found.location,
            "id": found.log_id,
            "format": found.format,
            "shards": found.shards,
            "shard": found.shard,
            "partitions": found.partitions,
            "offsets": None if found.ends is None else f"{sum(found.ends):,}",
            "unreachable": found.log_error,
            "read-only as of": found.frozen_at,
            "size": output.size(found.size_bytes),
            "last backup": found.last_backup,
            "to embed": None if backlog is None else output.counted(backlog, "event"),
            "oldest unerased": _unerased(found),
            "purge waits": found.purge_waits,
            "upgrade": found.upgrade_needed,
        }
    )
    output.say("")
    rows = [
        {
            "projection": each.name,
            "version": each.version,
            "folded": f"{sum(each.cursors):,}",
            "lag": "unknown" if each.lag is None else f"{sum(each.lag):,}",
            "set aside": f"{each.set_aside:,}",
            "state": f"halted: {each.halted}" if each.halted else "ok",
        }
        for each in found.projections
    ]
    output.table(rows, "")
    if found.held:
        output.say("")
        output.table([*map(_shard_row, found.held)], "")
    set_aside = [
        {
            "set aside by": each.name,
            **({"shard": part.shard} if found.held else {}),
            **msgspec.to_builtins(record),
        }
        for part in (found, *found.held)
        for each in part.projections
        for record in each.set_aside_records
    ]
    if set_aside:
        output.say("")
        output.table(set_aside, "")


def _unerased(found: admin.Status) -> str:
    if found.unerased_seconds is None:
        return "none"
    age = timedelta(seconds=round(found.unerased_seconds))
    return f"{age} old" + "; the broker's cleaner has yet to run" * found.cleaner_pending


def _shard_row(shard: admin.Status) -> dict[str, object]:
    core = shard.projections[0]
    return {
        "shard": shard.shard,
        "folded": f"{sum(core.cursors):,}",
        "lag": "unknown" if core.lag is None else f"{sum(core.lag):,}",
        "size": output.size(shard.size_bytes),
    }


@command(PROJECTION)
@click.option("--until", type=arguments.time, help="Fold only what was logged up to this time.")
@click.option("--into", type=click.Path(), help="A new folder for that read-only store.")
@SHARD
@json_option
async def replay(
    target: Target, until: datetime | None, into: str | None, shard: int | None, as_json: bool
) -> None:
    """Rebuild the projection from the log.

    Workers may keep running. With --until and --into, make a read-only store as it stood at an
    earlier time instead, less what has been forgotten since.

    Examples:
      logmem replay
      logmem replay --until 2025-03-03T09:00:00Z --into ./then
    """
    if (until is None) != (into is None):
        raise click.UsageError("--until and --into go together")
    async with target.open() as mem:
        with output.progress("Replaying") as bar:
            if until is None or into is None:
                done = await admin.replay(mem, shard=shard, progress=bar)
            else:
                done = await admin.replay_until(mem, until, into, shard=shard, progress=bar)
    rate = round(done.events / done.seconds) if done.seconds else 0
    output.result(
        as_json,
        _fields(done) | {"events_per_second": rate},
        f"Replayed {output.counted(done.events, 'event')}{f' into {into}' if into else ''} "
        f"in {done.seconds:.2f} s ({rate:,} a second)."
        + f" Left out, because they are now forgotten: {done.left_out:,}."
        * bool(done.left_out),
    )


@command(PROJECTION)
@click.option("--snapshot", type=click.Path(), help="Check a snapshot or a backup instead.")
@SHARD
@json_option
async def verify(target: Target, snapshot: str | None, shard: int | None, as_json: bool) -> None:
    """Compare the projection with a fresh fold of the log.

    Succeeds only if they are equal.

    Examples:
      logmem verify || logmem replay
      logmem verify --snapshot ./backup
    """
    if snapshot is not None:
        checked = await admin.verify_snapshot(snapshot)
        said = "\n".join(f"{name} is missing or changed." for name in checked.damaged)
        output.result(as_json, _fields(checked), said or "Every file matches its checksum.")
        if checked.damaged:
            remedy = "a restore rebuilds that from the log" if checked.restorable else "use another"
            raise Corrupt(f"the snapshot {snapshot} is damaged; {remedy}")
        return
    async with target.open() as mem:
        with output.progress("Verifying") as bar:
            found = await admin.verify(mem, shard=shard, progress=bar)
    fold = f"a fresh fold of {output.counted(found.events, 'event')}"
    output.result(
        as_json,
        {"equal": not found.differing, **_fields(found)},
        "\n".join(map(output.cell, found.differences)) or f"The projection equals {fold}.",
    )
    if found.differing:
        raise Corrupt(
            f"the projection differs from {fold} in {output.counted(found.differing, 'row')}; "
            "`logmem replay` rebuilds it"
        )


@command(PROJECTION)
@trim_option
@SHARD
@json_option
async def purge(
    target: Target, trim_history: float | None, shard: int | None, as_json: bool
) -> None:
    """Erase forgotten and expired data from the log and the disk.

    Examples:
      logmem forget --all --user ana && logmem purge
      logmem purge --trim-history 90d
    """
    async with target.open() as mem:
        with output.progress("Purging") as bar:
            done = await admin.purge(mem, trim_history=trim_history, shard=shard, progress=bar)
    events = output.counted(done.removed, "event")
    lines = [f"Removed {events} in {done.seconds:.2f} s."]
    if done.on_broker:
        lines = [
            f"Erased this folder's copy of {events} in {done.seconds:.2f} s. The broker holds its "
            "own until its cleaner has run, and `logmem status` says when that is gone.",
            "Each other host erases its copy by itself while it stays open.",
        ]
    if done.deferred:
        lines.append(f"{done.deferred:,} could not be removed yet; purge again.")
    output.result(as_json, _fields(done), "\n".join(lines))


@command()
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--yes", is_flag=True, help="Do not ask first, as it does on a terminal.")
@json_option
async def upgrade(target: Target, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Move a topic to the present format.

    First replace every host that runs an older logmem: those stop reading at the upgrade. It cannot
    be undone. An embedded log needs no such command.

    Examples:
      logmem upgrade --dry-run
    """
    async with target.open() as mem:
        done = await admin.upgrade(mem, dry_run=True)
        for change in done.changes:
            (output.remark if as_json else output.say)(f"- {change}")
        if done.changes and not dry_run:
            if sys.stdin.isatty() and not (yes or click.confirm("Upgrade now?", err=True)):
                raise click.exceptions.Exit(1)
            done = await admin.upgrade(mem)
    move = f"the log from format {done.from_format} to {done.to_format}"
    said = f"Upgraded {move}." if done.applied else f"Would upgrade {move}. Nothing was changed."
    up_to_date = f"The log is of format {done.to_format} already."
    output.result(as_json, _fields(done), said if done.changes else up_to_date)


@command(name="set-aside")
@click.argument("partition", type=click.IntRange(min=0))
@click.argument("offset", type=click.IntRange(min=0))
@SHARD
@json_option
async def set_aside(
    target: Target, partition: int, offset: int, shard: int | None, as_json: bool
) -> None:
    """Have every host pass over a foreign record.

    It is for one that looks like a newer logmem's. If a newer logmem did write it, upgrade
    this one instead.

    Examples:
      logmem set-aside 3 1042
    """
    async with target.open(consistency="local", fold=False) as mem:
        await admin.set_aside(mem, partition, offset, shard=shard)
    place = {"partition": partition, "offset": offset}
    output.result(as_json, place, f"Set aside offset {offset} of partition {partition}.")


def _fields(result: msgspec.Struct) -> dict[str, Any]:
    return msgspec.structs.asdict(result)
