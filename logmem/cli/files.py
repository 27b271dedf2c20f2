"""import and export."""

import asyncio
import errno
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, get_args

import click

from logmem.admin.inspection import embed_new
from logmem.cli import arguments, output
from logmem.cli.command import command, json_option
from logmem.cli.target import CONSISTENCY, EMBEDDER, QUOTAS, SCOPE, Target
from logmem.transfer.column_types import ColumnType
from logmem.transfer.exporting import ExportFormat, export_to, row_of
from logmem.transfer.importing import count_overdue, write_checked
from logmem.transfer.reading import CheckedFile, Format, Reading, ReadOptions, check_file
from logmem.transfer.times import Dates
from logmem_projections.errors import LogmemError, Unavailable
from logmem_projections.storage import system
from logmem_projections.storage.files import sync

_PREVIEWED = 5


@command(*SCOPE, *QUOTAS, EMBEDDER, name="import")
@click.argument("file", type=click.Path(allow_dash=True, readable=False))
@click.option("--dry-run", is_flag=True, help="Show how the file is read, and write nothing.")
@click.option(
    "--map",
    "columns",
    type=arguments.pair,
    multiple=True,
    metavar="FIELD=COLUMN",
    help="Take a field from a column; FIELD= takes it from none. May be repeated.",
)
@click.option(
    "--type",
    "types",
    type=arguments.pair,
    multiple=True,
    metavar="COLUMN=TYPE",
    help="A metadata column holds a number, a date or json. May be repeated.",
)
@click.option("--format", type=click.Choice(get_args(Format)), help="If the file does not show it.")
@click.option("--encoding", metavar="NAME", help="If it is not UTF-8 or UTF-16, such as cp1252.")
@click.option("--separator", metavar="CHAR", help="Of CSV, if it is none of , ; | and tab.")
@click.option("--dates", type=click.Choice(get_args(Dates)), help="How to read ambiguous dates.")
@click.option("--timezone", metavar="ZONE", help="Of times that name none. The default is UTC.")
@json_option
def import_(
    target: Target,
    file: str,
    dry_run: bool,
    columns: tuple[tuple[str, str], ...],
    types: tuple[tuple[str, ColumnType], ...],
    as_json: bool,
    **how: Any,
) -> None:
    """Store a file's rows, a chat history, or a folder of notes.

    FILE is JSON Lines, JSON or CSV, gzipped or not; ChatGPT's or Claude's export, zipped or not;
    a folder of Markdown or text; or - for standard input. Every row is checked before any is
    written, and importing again adds only what changed. With --embedder local, it then
    embeds them, so that the first search need not.

    Examples:
      logmem import memories.jsonl
      logmem import chatgpt-export.zip --user ana
      logmem import ~/notes --user ana
      logmem import notes.csv --map content=Body --map user=Customer --dry-run
      logmem export --path old | logmem import - --path new --log kafka://kafka:9092/memory
    """
    options = ReadOptions(columns=dict(columns), types=dict(types), **how)
    source = sys.stdin.buffer if file == "-" else file
    with (
        output.progress("Checking", "bytes") as bar,
        check_file(source, target.scope, options, bar) as checked,
    ):
        bar.clear()
        if dry_run:
            asyncio.run(_ask_the_policy(target, checked))
            _preview(checked, as_json)
        else:
            asyncio.run(_write(target, checked, as_json))


async def _ask_the_policy(target: Target, checked: CheckedFile) -> None:
    """A dry run needs no store, so it goes on without one."""
    if os.path.isdir(target.path):
        with suppress(LogmemError):
            async with target.open(consistency="local", fold=False) as scope:
                await count_overdue(scope, checked)


async def _write(target: Target, checked: CheckedFile, as_json: bool) -> None:
    async with target.open(create=True) as scope:
        with output.progress("Importing") as bar:
            await write_checked(scope, checked, bar)
        _report(checked, as_json)
        with output.progress("Embedding") as bar:
            await embed_new(scope, bar)


def _report(checked: CheckedFile, as_json: bool) -> None:
    reading = checked.reading
    if as_json:
        output.say_json(asdict(reading))
        return
    for remark in _remarks(reading):
        output.remark(remark)
    if checked.folder:
        sections = output.counted(reading.memories, "section")
        output.say(f"Read {sections}. New: {reading.added:,}; removed: {reading.removed:,}.")
    elif reading.added == reading.memories:
        output.say(f"Imported {_contents(reading)}.")
    else:
        output.say(
            f"Read {_contents(reading)}. New memories: {reading.added:,}; "
            "the others have an id that their scope has seen, or have expired."
        )


def _preview(checked: CheckedFile, as_json: bool) -> None:
    reading = checked.reading
    rows = [row_of(event) for event in islice(checked, _PREVIEWED)]
    if as_json:
        output.say_json(asdict(reading) | {"first_rows": rows})
        return
    output.say(f"{reading.format}, in {reading.encoding}.")
    if reading.columns:
        output.say("")
        output.table([{"column": name, "becomes": to} for name, to in reading.columns.items()], "")
    for row in rows:
        output.say("")
        output.fields(row)
    output.say("")
    for remark in _remarks(reading):
        output.say(remark)
    output.say(f"Would import {_contents(reading)}. Nothing was written.")


def _remarks(reading: Reading) -> list[str]:
    skipped = [f"Skipped {why}: {count:,}." for why, count in reading.skipped.items()]
    if reading.overdue:
        ended = output.counted(reading.overdue, "memory", "memories")
        skipped.append(f"The retention policy will end {ended} of this file, for being too old.")
    return [*(f"Note: {note}." for note in reading.notes), *skipped]


def _contents(reading: Reading) -> str:
    parts = [output.counted(reading.memories, "memory", "memories")]
    if reading.feedback:
        parts.append(output.counted(reading.feedback, "piece of feedback", "pieces of feedback"))
    if reading.retirements:
        parts.append(output.counted(reading.retirements, "retirement"))
    if reading.keys:
        parts.append(output.counted(reading.keys, "named key"))
    return ", ".join(parts)


@command(*SCOPE, CONSISTENCY)
@click.option("--format", type=click.Choice(get_args(ExportFormat)), help="The default is jsonl.")
@click.option("--json", "as_json", is_flag=True, help="The same as --format jsonl.")
@click.option("--history", is_flag=True, help="Add every earlier change to the named keys.")
@click.option(
    "--output",
    "-o",
    "file",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True),
    default="-",
    help="Write a file that only you can read, whole or not at all.",
)
async def export(
    target: Target, format: ExportFormat | None, as_json: bool, history: bool, file: str
) -> None:
    """Print a scope's data in a form that `import` reads.

    Examples:
      logmem export --user ana > ana.jsonl
      logmem export --format csv --output memories.csv
    """
    if as_json and format == "csv":
        raise click.UsageError("give --json or --format csv, not both")
    format = format or ("csv" if file.lower().endswith(".csv") and not as_json else "jsonl")
    async with target.open() as scope:
        with _destination(file) as out, output.progress("Exporting", "rows") as bar:
            await export_to(
                scope, out, format, history=history, progress=None if out.isatty() else bar
            )


@contextmanager
def _destination(file: str) -> Iterator[TextIO]:
    if file == "-":
        yield sys.stdout
        return
    target = Path(file).resolve()
    if target.exists() and not target.is_file():
        raise click.UsageError(f"{file} is not an ordinary file; redirect the output to it instead")
    try:
        handle, partial = tempfile.mkstemp(prefix=".logmem-export-", dir=target.parent)
        try:
            with open(handle, "w", encoding="utf-8", newline="") as out:
                yield out
                out.flush()
                system.flush(handle)
            os.replace(partial, target)
            sync(target.parent)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        remedy = "free some space, or choose" if error.errno == errno.ENOSPC else "choose"
        raise Unavailable(
            f"cannot write {file}: {error.strerror}; {remedy} another place"
        ) from None
