from dataclasses import dataclass
from pathlib import Path

import logmem


@dataclass(frozen=True)
class Site:
    """A folder and its log: embedded if `log` is None."""

    path: Path
    log: str | None
    # Over HTTP, versions and offsets are opaque.
    shows_offsets = True
    is_sharded = False

    def open(self, **options):
        return logmem.open(self.path, log=self.log, **options)

    @property
    def plain(self):
        return ShardedSite if self.is_sharded else Site

    def elsewhere(self, name="elsewhere"):
        """Another host's folder on Kafka. An embedded log has only the one."""
        return self.plain(self.path.with_name(name), self.log) if self.log else self


class ShardedSite(Site):
    is_sharded = True

    def open(self, **options):
        return super().open(**{"shards": 3} | options)
