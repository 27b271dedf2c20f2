from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import logmem

pytest_plugins = ["tests.support.brokers", "tests.support.clocks"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Site:
    """A folder and its log: embedded if `log` is None."""

    path: Path
    log: str | None

    def open(self, **options):
        return logmem.open(self.path, log=self.log, **options)

    def elsewhere(self, name="elsewhere"):
        """Another host's folder on Kafka. An embedded log has only the one."""
        return Site(self.path.with_name(name), self.log) if self.log else self


@pytest.fixture(params=["embedded", "kafka"])
def site(request, tmp_path):
    log = request.getfixturevalue("kafka_url") if request.param == "kafka" else None
    return Site(tmp_path / "store", log)


@pytest.fixture
async def mem(site):
    async with site.open() as handle:
        yield handle


@pytest.fixture
async def embedded():
    async with logmem.open() as handle:
        yield handle
