from dataclasses import dataclass
from pathlib import Path

import logmem

# The usual timeout would fail a test for running on a slow machine.
PATIENCE = 60


@dataclass(frozen=True)
class Site:
    """A folder and its log: embedded if `log` is None."""

    path: Path
    log: str | None
    # Over HTTP, versions and offsets are opaque.
    shows_offsets = True
    shards = 0

    def open(self, timeout=PATIENCE, **options):
        return logmem.open(self.path, log=self.log, timeout=timeout, **options)

    def elsewhere(self, name="elsewhere"):
        """Another host's folder on Kafka. An embedded log has only the one."""
        return type(self)(self.path.with_name(name), self.log) if self.log else self


class ShardedSite(Site):
    shards = 3

    def open(self, **options):
        return super().open(**{"shards": self.shards} | options)
