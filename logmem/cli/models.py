"""The options that choose a model for consolidation, and steer it. No flag takes its API key."""

from collections.abc import Callable
from typing import Any

import click

from logmem.agents import Consolidator
from logmem.agents.consolidation.openai import API_KEY_VARIABLE, OpenAICompatible
from logmem.cli import arguments, plugins
from logmem.cli.arguments import Setting
from logmem.cli.declared import option_of

_HELP = {
    "--model": ("NAME", f"The model that consolidates. Its key is in {API_KEY_VARIABLE}."),
    "--model-url": ("URL", "Its OpenAI-compatible server, if not OpenAI's own."),
    "--model-function": ("MODULE:FUNCTION", "A function of your own, in place of those."),
}


_STEERING = ("max_tokens", "timezone", "language", "instructions")


def options(function: Callable[..., Any]) -> Callable[..., Any]:
    kinds = "Read memories of this kind, or with - those of none. May be repeated. Else messages."
    function = click.option("--kind", "kinds", type=arguments.name, multiple=True, help=kinds)(
        function
    )
    for name in _STEERING:
        function = option_of(Consolidator.__init__, name)(function)
    return naming(function)


def naming(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the options that say which model it is."""
    no_schema = "For a server that cannot hold a model to one."
    function = click.option("--no-json-schema", is_flag=True, help=no_schema)(function)
    for flag, (metavar, help) in reversed(_HELP.items()):
        function = click.option(flag, cls=Setting, metavar=metavar, help=help)(function)
    return function


def chosen(kinds: tuple[str, ...] = (), **given: Any) -> tuple[Any, dict[str, Any]]:
    """The model, or None if none was named, and the options for `Consolidator`."""
    steering = {name: value for name in _STEERING if (value := given.pop(name, None)) is not None}
    if kinds:
        steering["kinds"] = [None if kind == "-" else kind for kind in kinds]
    return _model(**given), steering


def _model(
    model: str | None, model_url: str | None, model_function: str | None, no_json_schema: bool
) -> Any:
    if model_function is not None:
        return plugins.function(model_function, "--model-function")
    if model is None:
        if model_url is not None:
            raise click.UsageError("--model-url needs --model")
        return None
    settings: dict[str, Any] = {} if model_url is None else {"url": model_url}
    if no_json_schema:
        settings["response_format"] = None
    return OpenAICompatible(model, **settings)
