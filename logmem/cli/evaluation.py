"""eval."""

import asyncio
from pathlib import Path
from typing import Any

import click

import logmem
from logmem.cli import output, plugins
from logmem.cli.command import Command, json_option
from logmem.evaluation import datasets, measuring

# Long enough for every memory to be embedded before the first answer.
_TIMEOUT = 86_400


@click.command("eval", cls=Command)
@click.argument("data", type=click.Path(path_type=Path), nargs=-1, required=True)
@click.option(
    "--embedder",
    metavar="WHICH",
    help="Search by meaning too: 'local', 'local:MODEL' or your own 'module:function'.",
)
@click.option(
    "--language", "languages", metavar="CODE", multiple=True, help="Such as de. May be repeated."
)
@json_option
def evaluate(
    data: tuple[Path, ...], embedder: str | None, languages: tuple[str, ...], as_json: bool
) -> None:
    """Measure recall and the default prompt on labelled data.

    Each DATA is a folder with two files, of one JSON object to a line. memories.jsonl has id and
    content, and perhaps user, conversation, at, kind and key. questions.jsonl has question and
    evidence, and perhaps user, stale, until and category. Each entry of evidence is an id, or a
    list of ids of which any one will do. The stale ids are wrong for the time that is asked about.

    recall@k is the share of the evidence in the first k results, and in_prompt its share in the
    prompt. The rest are shares of the questions. top: the first result is evidence. right_first:
    evidence comes before any stale result. only_stale: the prompt has a stale memory and no
    evidence. Each set is stored in a temporary folder, and no store of yours is opened.

    Examples:
      logmem eval ./labelled
      logmem eval ./chats ./notes --embedder local --json
    """
    sets = [datasets.read(folder) for folder in data]
    options = {"embedder": embedder and plugins.embedder(embedder), "languages": languages or None}
    for place, each in enumerate(sets):
        found = measuring.figures(asyncio.run(_answers(each, options)))
        if as_json:
            for category, figures in found.items():
                output.say_json({"set": each.name, "category": category} | figures)
            continue
        memories = output.counted(len(each.memories), "memory", "memories")
        output.say(("\n" if place else "") + f"{output.cell(each.name)}: {memories}")
        rows = [
            {"category": category} | {m: _shown(figures.get(m)) for m in found[measuring.ALL]}
            for category, figures in found.items()
        ]
        output.table(rows, "")


async def _answers(data: datasets.Dataset, options: dict[str, Any]) -> list[measuring.Answer]:
    async with logmem.open(timeout=_TIMEOUT, **options) as mem:
        return await measuring.play(mem, data)


def _shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.3f}" if isinstance(figure, float) else str(figure)
