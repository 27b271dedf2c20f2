"""Files in and out: `file -> rows -> events -> log`, and back."""

from logmem.transfer.exporting import export_to
from logmem.transfer.importing import import_file
from logmem.transfer.reading import Reading

__all__ = ["Reading", "export_to", "import_file"]
