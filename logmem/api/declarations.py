"""A call is declared once, by its method: its signature, and the `Args:` of its docstring.

REST and its OpenAPI document, MCP and the command line all read that declaration here. Each of them
has a table from the types in `arguments.py` to its own spelling, and offers every argument whose
type is in its table. So a new argument reaches all three with no change to them. Its checks are
the method's own, since they all end by calling it.
"""

import inspect
import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

REQUIRED = inspect.Parameter.empty

# The help for arguments that mean the same in many calls. A call's own `Args:` come first.
_COMMON_HELP = {
    "kind": "Only memories of this kind.",
    "where": "Only those whose fields match this filter.",
    "since": "Only memories from this time on.",
    "until": "Only memories from before this time.",
    "as_of": "What was true then, and not now.",
    "keyed": "Only facts that have a key.",
    "limit": "The most to return.",
    "ttl": "Expire after this long.",
    "metadata": "Fields to filter by later.",
    "vector": "An embedding of your own.",
    "sources": "Memories that this is drawn from, and is withdrawn with.",
    "shared": "Other scopes to read too.",
    "everything": "Allow it to reach more than one user.",
    "keep_derived": "Keep the memories that have it as a source.",
    "dry_run": "Only say what would go, and change nothing.",
    "if_version": "Only if the key is at this version; 0 means absent.",
    "prefix": "Only keys that begin with this.",
    "after": "The last name of the page before.",
    "reverse": "In descending order.",
}


class Argument(NamedTuple):
    name: str
    # Its annotation, without None.
    type: Any
    is_nullable: bool
    default: Any
    help: str


def arguments_of(call: Callable[..., Any]) -> list[Argument]:
    hints = get_type_hints(call, include_extras=True)
    section = (inspect.getdoc(call) or "").partition("\n\nArgs:\n")[2]
    described = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    help = _COMMON_HELP | {name: " ".join(text.split()) for name, text in described}
    found = []
    for name, parameter in list(inspect.signature(call).parameters.items())[1:]:
        is_union = get_origin(hints[name]) in (Union, UnionType)
        members = get_args(hints[name]) if is_union else (hints[name],)
        kind = Union[tuple(each for each in members if each is not NoneType)]  # type: ignore[valid-type]  # noqa: UP007
        is_nullable = NoneType in members or parameter.default is None
        found.append(Argument(name, kind, is_nullable, parameter.default, help.get(name, "")))
    return found


def summary_of(call: Callable[..., Any]) -> str:
    """What the call does, without its `Args:`."""
    return (inspect.getdoc(call) or "").partition("\n\nArgs:\n")[0]
