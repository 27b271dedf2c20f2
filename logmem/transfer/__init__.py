"""Files in and out: `file -> rows -> events -> log`, and back.

Its calls are imported on use, because every command reads times and cells with its small modules.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from logmem.transfer.exporting import export_to
    from logmem.transfer.importing import import_file
    from logmem.transfer.reading import Reading

__all__ = ["Reading", "export_to", "import_file"]

_MODULES = {"Reading": "reading", "export_to": "exporting", "import_file": "importing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
