"""`logmem.admin` without `await`."""

from logmem import admin
from logmem.sync.mirror import twins_of

globals().update(twins_of(admin))
