import pytest

import logmem
from tests.support.servers import Process, served
from tests.support.sites import PATIENCE


@pytest.fixture
async def server(tmp_path):
    async with served(logmem.open(tmp_path / "store", timeout=PATIENCE)) as running:
        yield running


@pytest.fixture
async def ana(server):
    return await server.http(user="ana")


@pytest.fixture
def serve():
    """Starts `logmem serve`, and leaves none running."""
    started = []
    yield lambda *words: started.append(Process(*words)) or started[-1]
    for process in started:
        process.kill()
