"""doctor."""

import click

from logmem import LogmemError, NotFound, admin
from logmem.admin.checkup import failure
from logmem.admin.stores import BadShard
from logmem.cli import output
from logmem.cli.command import command, json_option
from logmem.cli.target import SHARD, Target


@command()
@SHARD
@json_option
async def doctor(target: Target, shard: int | None, as_json: bool) -> None:
    """Check the folder and its log, and say how to fix them.

    It reads the whole log, and folds nothing. Fails if anything risks the loss of a write.

    Examples:
      logmem doctor
      logmem doctor --log kafka://kafka:9092/memory --json
    """
    try:
        async with target.open(consistency="local", fold=False, on_divergence="salvage") as mem:
            with output.progress("Checking") as bar:
                findings = await admin.doctor(mem, shard=shard, progress=bar)
    except (NotFound, BadShard):
        raise
    except LogmemError as error:
        findings = [failure(error)]
    for each in findings:
        if as_json:
            output.say_json(each)
        else:
            output.say(f"{each.severity:<8} {each.check}: {output.cell(each.message)}")
            if each.fix:
                output.say(f"{'':<8} fix: {each.fix}")
    if any(each.severity == "risk" for each in findings):
        raise click.exceptions.Exit(1)
