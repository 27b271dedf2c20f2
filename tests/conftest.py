import pytest
from hypothesis import HealthCheck, settings

import logmem
from tests.support.sites import Site

pytest_plugins = ["tests.support.brokers", "tests.support.clocks", "tests.support.release"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run tests/proofs at full size")


@pytest.fixture
def sized(request):
    """Picks the size for CI, or the one for `--long`."""
    return lambda short, long: long if request.config.getoption("--long") else short
