import pytest
from hypothesis import HealthCheck, settings

import logmem
from tests.support.sites import Site

pytest_plugins = ["tests.support.brokers", "tests.support.clocks", "tests.support.release"]

_ON_CONNECT = ("tests/contract/", "tests/api/", "tests/agents/", "tests/integrations/")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """`connect` is a back end for the tests of what a handle does, and not of its files."""

    def is_wanted(item):
        if getattr(item, "callspec", None) is None or item.callspec.params.get("site") != "connect":
            return True
        return item.nodeid.startswith(_ON_CONNECT) and not item.get_closest_marker("local")

    items[:] = filter(is_wanted, items)
    for item in items if config.getoption("--long") else ():
        # A test's own limit comes first.
        item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(params=["embedded", "kafka", "connect"])
def site(request, tmp_path):
    if request.param == "connect":
        from tests.support.servers import ServedSite

        return ServedSite(tmp_path / "store", None)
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
