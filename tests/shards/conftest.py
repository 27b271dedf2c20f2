from functools import partial

import pytest

import logmem


@pytest.fixture
def host(tmp_path, kafka_url):
    """Opens a host's folder, by its name, on one log of four shards."""

    def opened(name, **options):
        return partial(logmem.open, log=kafka_url, shards=4)(tmp_path / name, **options)

    return opened
