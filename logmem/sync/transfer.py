"""`logmem.transfer` without `await`."""

from logmem import transfer
from logmem.sync.mirror import twins_of

globals().update(twins_of(transfer))
