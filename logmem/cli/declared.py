"""Options that are made from the declaration of a call: see `api/declarations.py`."""

from collections.abc import Callable
from datetime import datetime
from functools import wraps
from typing import Any, Literal, get_args, get_origin

import click

from logmem.api import arguments as types
from logmem.api.declarations import REQUIRED, Argument, arguments_of
from logmem.cli import arguments
from logmem.transfer.times import in_their_zone

_COUNT = {"type": click.IntRange(min=0), "metavar": "N"}
_FIELDS = {"type": arguments.fields, "multiple": True, "callback": arguments.merged}
_NAMES = {"type": arguments.name, "multiple": True, "callback": lambda *call: [*call[2]] or None}

# How the command line spells each type of argument. `help` is added to the argument's own.
_OPTIONS: dict[Any, dict[str, Any]] = {
    bool: {"is_flag": True},
    int: _COUNT,
    str: {"type": arguments.text},
    datetime: {"type": arguments.time},
    types.Name: {"type": arguments.name},
    types.Zone: {"metavar": "ZONE"},
    types.Limit: _COUNT,
    types.Version: _COUNT,
    types.Score: {"type": float},
    types.Weight: {"type": arguments.weight},
    types.Duration: {"type": arguments.duration},
    types.Kinds: _NAMES | {"help": "May be repeated."},
    types.Sources: _NAMES | {"metavar": "ID", "help": "May be repeated."},
    types.Metadata: _FIELDS | {"help": "NAME=VALUE or a JSON object. May be repeated."},
    types.Where: _FIELDS | {"help": "NAME=VALUE, or a JSON filter. May be repeated."},
}
_FLAGS = {"limit": ("--limit", "-n"), "sources": ("--source",)}

_Command = Callable[..., Any]


def options_of(call: _Command, *, without: str = "") -> Callable[[_Command], _Command]:
    """An option for each of the call's optional arguments, but for those named in `without`.

    The command is passed only those that were given, so the call's own defaults apply.
    """
    offered = [
        argument
        for argument in arguments_of(call)
        if argument.default is not REQUIRED
        and argument.name not in (*without.split(), "consistency")
        and (argument.type in _OPTIONS or get_origin(argument.type) is Literal)
    ]
    names = {argument.name for argument in offered}

    def decorated(command: _Command) -> _Command:
        @wraps(command)
        def with_those_given(*target: Any, **options: Any) -> Any:
            given = {
                n: value for n, value in options.items() if value is not None or n not in names
            }
            return command(*target, **in_their_zone(given))

        for argument in reversed(offered):
            option_for(argument)(with_those_given)
        return with_those_given

    return decorated


def option_for(argument: Argument) -> Callable[[_Command], _Command]:
    settings = _OPTIONS.get(argument.type) or {"type": click.Choice(get_args(argument.type))}
    help = f"{argument.help} {settings.get('help', '')}".strip()
    if type(argument.default) in (int, float):
        help += f" The default is {argument.default:g}."
    flags = _FLAGS.get(argument.name) or ("--" + argument.name.replace("_", "-"),)
    settings = settings | {"help": help, "default": None}
    return click.option(*flags, argument.name, **settings)


def option_of(call: _Command, name: str) -> Callable[[_Command], _Command]:
    """One argument's option, for a command that does not pass it straight on."""
    return option_for(next(each for each in arguments_of(call) if each.name == name))
