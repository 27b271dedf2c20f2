import pytest
from hypothesis import HealthCheck, settings

import logmem
from tests.support.sites import PATIENCE, ShardedSite, Site

pytest_plugins = ["tests.support.brokers", "tests.support.clocks"]

_OF_HANDLES = ("tests/contract/", "tests/api/", "tests/agents/", "tests/integrations/")
_IN_CI = {"connect": _OF_HANDLES, "sharded": ("tests/contract/",), "grouped": ("tests/contract/",)}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Servers and shards are back ends for the tests of what a handle does, not of its files."""

    def is_wanted(item):
        site = getattr(item, "callspec", None) and item.callspec.params.get("site")
        if site not in ("connect", "sharded", "grouped"):
            return True
        folders = _OF_HANDLES if config.getoption("--long") else _IN_CI[site]
        unfit = ["local"] if site == "connect" else ["local", "unsharded"]
        return item.nodeid.startswith(folders) and not any(map(item.get_closest_marker, unfit))

    items[:] = filter(is_wanted, items)
    for item in items if config.getoption("--long") else ():
        # A test's own limit comes first.
        item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture(params=["embedded", "kafka", "connect", "sharded", "grouped"])
def site(request, tmp_path):
    if request.param == "connect":
        from tests.support.servers import ServedSite

        return ServedSite(tmp_path / "store", None)
    if request.param == "grouped":
        from tests.support.servers import GroupedSite

        request.getfixturevalue("brisk_groups")
        return GroupedSite(tmp_path / "store", request.getfixturevalue("kafka_url"))
    log = None if request.param == "embedded" else request.getfixturevalue("kafka_url")
    return (ShardedSite if request.param == "sharded" else Site)(tmp_path / "store", log)


@pytest.fixture
def brisk_groups(monkeypatch):
    monkeypatch.setattr("logmem.shards.group._BEAT_SECONDS", 0.05)
    monkeypatch.setattr("logmem.shards.group.LINGER_SECONDS", 0.1)


@pytest.fixture
async def mem(site):
    async with site.open() as handle:
        yield handle


@pytest.fixture
async def embedded():
    async with logmem.open(timeout=PATIENCE) as handle:
        yield handle


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run tests/proofs at full size")


@pytest.fixture
def sized(request):
    """Picks the size for CI, or the one for `--long`."""
    return lambda short, long: long if request.config.getoption("--long") else short
