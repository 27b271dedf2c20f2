import pytest

import logmem
from tests.support.sites import PATIENCE


@pytest.fixture
def host(tmp_path, kafka_url):
    """Opens a host's folder, by its name, on one log of four shards."""

    usual = {"log": kafka_url, "shards": 4, "timeout": PATIENCE}

    def opened(name, **options):
        return logmem.open(tmp_path / name, **usual | options)

    return opened
