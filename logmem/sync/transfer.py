"""`logmem.transfer` without `await`. Written by scripts/sync-api."""

from logmem import transfer
from logmem.sync.wrappers import function

Reading = transfer.Reading
export_to = function(transfer.export_to)
import_file = function(transfer.import_file)  # type: ignore[arg-type]
__all__ = transfer.__all__
