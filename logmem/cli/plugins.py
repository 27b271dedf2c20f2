"""Embedders, redactors, models and projections, named as `module:attribute`."""

import os
import pkgutil
import sys
from typing import Any

from logmem_projections.errors import InvalidInput


def embedder(which: str) -> Any:
    source, _, model = which.partition(":")
    if source == "local":
        from logmem.embedders import Local

        return Local(model) if model else Local()
    return _load(which, "--embedder", "local, local:MODEL or module:function")


def redactor(which: str) -> Any:
    if which == "secrets":
        from logmem.redaction import Secrets

        return Secrets()
    return _load(which, "--redactor", "secrets or module:function")


def function(which: str, flag: str) -> Any:
    return _load(which, flag, "module:function")


def projection(which: str) -> Any:
    return _load(which, "--projection", "module:Class")


def _load(which: str, flag: str, form: str) -> Any:
    """A class is called without arguments."""
    module, _, attribute = which.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise InvalidInput(f"{flag} takes {form}, not {which!r}")
    # An installed script, unlike `python -m`, does not look in the working folder.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        found = pkgutil.resolve_name(which)
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InvalidInput(
            f"cannot load {flag} {which} ({type(error).__name__}: {error}); "
            "the module must be installed, or in the working folder"
        ) from error
