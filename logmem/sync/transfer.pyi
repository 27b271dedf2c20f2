# Written by scripts/sync-stubs. Do not edit.
from collections.abc import Callable
from typing import Any, TextIO

from logmem.engine.options import Progress
from logmem.sync import Memory
from logmem.transfer.exporting import ExportFormat
from logmem.transfer.reading import File, Reading

__all__ = ["Reading", "export_to", "import_file"]

def export_to(
    memory: Memory,
    out: TextIO,
    format: ExportFormat = "jsonl",
    *,
    progress: Callable[[int], None] | None = None,
) -> int: ...
def import_file(
    memory: Memory, file: File, *, progress: Progress | None = None, **options: Any
) -> Reading: ...
