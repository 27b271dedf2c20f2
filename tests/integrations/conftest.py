import os

import pytest

import logmem.sync

# Set before the frameworks are imported, and inherited by worker processes.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false"
)


@pytest.fixture
def blocking():
    with logmem.sync.open() as handle:
        yield handle


@pytest.fixture(params=["async handle", "sync handle"])
def either(request, embedded):
    return embedded if request.param == "async handle" else request.getfixturevalue("blocking")
