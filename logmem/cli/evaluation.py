"""eval."""

import asyncio
from pathlib import Path
from typing import Any

import click

import logmem
from logmem.agents import Consolidator
from logmem.cli import models, output, plugins
from logmem.cli.command import Command, json_option
from logmem.cli.declared import option_of
from logmem.evaluation import datasets, measuring
from logmem.evaluation.trial import GOOD_ENOUGH, ModelTrial

# Long enough for every memory to be embedded before the first answer.
_TIMEOUT = 86_400
_Figures = dict[str, dict[str, float]]


@click.command("eval", cls=Command)
@click.argument("data", type=click.Path(path_type=Path), nargs=-1)
@click.option(
    "--embedder",
    metavar="WHICH",
    help="Search by meaning too: 'local', 'local:MODEL' or your own 'module:function'.",
)
@click.option(
    "--language", "languages", metavar="CODE", multiple=True, help="Such as de. May be repeated."
)
@models.naming
@option_of(Consolidator.__init__, "max_tokens")
@option_of(Consolidator.__init__, "instructions")
@json_option
def evaluate(
    data: tuple[Path, ...],
    embedder: str | None,
    languages: tuple[str, ...],
    as_json: bool,
    **chosen: Any,
) -> None:
    """Measure recall, the default prompt and your model on labelled data.

    Each DATA is a folder with two files, of one JSON object to a line. memories.jsonl has id and
    content, and perhaps user, conversation, at, kind and key. questions.jsonl has question and
    evidence, and perhaps user, stale, until and category. Each entry of evidence is an id, or a
    list of ids of which any one will do. The stale ids are wrong for the time that is asked about.

    recall@k is the share of the evidence in the first k results, and in_prompt its share in the
    prompt. The rest are shares of the questions. top: the first result is evidence. right_first:
    evidence comes before any stale result. only_stale: the prompt has a stale memory and no
    evidence. Each set is stored in a temporary folder, and no store of yours is opened.

    With a model, each set is measured again after consolidation. With no DATA, a small sample is
    used, which says whether the model is good enough.

    Examples:
      logmem eval ./labelled
      logmem eval ./chats ./notes --embedder local --json
      logmem eval --model qwen3:8b --model-url http://localhost:11434/v1
    """
    sets = [datasets.read(folder) for folder in data or [datasets.SAMPLE]]
    embed = embedder and plugins.embedder(embedder)
    options: dict[str, Any] = {"embedder": embed, "languages": languages or None}
    model, steering = models.chosen(**chosen)

    async def measured(data: datasets.Dataset, prepare: measuring.Prepare | None) -> _Figures:
        async with logmem.open(timeout=_TIMEOUT, **options) as mem:
            return measuring.figures(await measuring.play(mem, data, prepare))

    async def report() -> None:
        for place, each in enumerate(sets):
            if not as_json:
                memories = output.counted(len(each.memories), "memory", "memories")
                output.say(("\n" if place else "") + f"{output.cell(each.name)}: {memories}")
            _show(await measured(each, None), as_json, set=each.name)
            if model is not None:
                trial = ModelTrial(model, steering)
                found = await measured(each, trial.consolidate)
                _show_trial(found, trial, as_json, each.name, judges=not data)

    asyncio.run(report())


def _show(found: _Figures, as_json: bool, **labels: Any) -> None:
    if as_json:
        for category, figures in found.items():
            output.say_json(labels | {"category": category} | figures)
        return
    rows = [
        {"category": category} | {m: _shown(figures.get(m)) for m in found[measuring.ALL]}
        for category, figures in found.items()
    ]
    output.table(rows, "")


def _show_trial(found: _Figures, trial: ModelTrial, as_json: bool, name: str, judges: bool) -> None:
    verdict = trial.is_good_enough(found[measuring.ALL]) if judges else None
    if as_json:
        cost = {"calls": trial.calls, "tokens": trial.tokens, "waiting": trial.waiting}
        _show(found, as_json, set=name, consolidated=True, **cost, good_enough=verdict)
        return
    calls, tokens = output.counted(trial.calls, "call"), output.counted(trial.tokens, "token")
    output.say(f"\nAfter consolidation, which took {calls} and {tokens} in {trial.seconds:.0f} s:")
    _show(found, as_json)
    if trial.waiting:
        left = output.counted(trial.waiting, "conversation")
        output.say(f"\nThe model failed on {left}: {output.cell(trial.error or 'no reason given')}")
    if judges:
        output.say(f"\nThis model is {'' if verdict else 'not '}good enough. {GOOD_ENOUGH}")


def _shown(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.3f}" if isinstance(figure, float) else str(figure)
