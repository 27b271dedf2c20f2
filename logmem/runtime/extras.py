"""Optional dependencies, imported on use."""

from importlib import import_module
from types import ModuleType

from logmem_projections.errors import LogmemError


class MissingExtra(LogmemError, ImportError):
    """A feature needs a package that the core install leaves out."""


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"this needs the {module} package ({error}); install the extra from logmem's own "
            f"checkout or repository: pip install '/path/to/logmem[{extra}]'"
        ) from error
