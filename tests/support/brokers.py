"""A real Kafka broker for tests: the one in LOGMEM_TEST_KAFKA, else a container, else our own.

LOGMEM_TEST_KAFKA_DATA names that broker's data folder, for tests that search its segment files.
"""

import os
import subprocess
import uuid
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from scripts.local_kafka import Cluster, missing_tools


@dataclass(frozen=True)
class Broker:
    servers: str
    data_dir: Path | None


def docker_runs():
    try:
        return subprocess.run(["docker", "info"], capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False


def require_local_kafka():
    """For tests that start a `Cluster` of their own. Without Java: skip, or fail in CI."""
    if missing := missing_tools():
        reason = (
            f"KAFKA IS NOT TESTED: {' and '.join(missing)} not found. Install Java 17 and Maven, "
            "run Docker, or set LOGMEM_TEST_KAFKA=host:port."
        )
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        warnings.warn(reason, stacklevel=1)
        pytest.skip(reason)


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    if servers := os.environ.get("LOGMEM_TEST_KAFKA"):
        data = os.environ.get("LOGMEM_TEST_KAFKA_DATA")
        yield Broker(servers, Path(data) if data else None)
    elif docker_runs():
        from testcontainers.community.kafka import KafkaContainer

        # Confluent's 8.x images hold Kafka 4.x.
        container = KafkaContainer("confluentinc/cp-kafka:8.0.0").with_kraft()
        with container.with_env("KAFKA_LOG_CLEANER_BACKOFF_MS", "200"):
            yield Broker(container.get_bootstrap_server(), None)
    else:
        require_local_kafka()
        with Cluster.create(tmp_path_factory.mktemp("kafka")) as cluster:
            yield Broker(cluster.servers, cluster.data_dir)


@pytest.fixture
def kafka_url(broker):
    return f"kafka://{broker.servers}/test-{uuid.uuid4().hex}"


@pytest.fixture
def own_cluster(request, tmp_path):
    """Formats a cluster for a test that kills or limits its brokers, which only `--long` runs."""
    if not request.config.getoption("--long"):
        pytest.skip("it starts brokers of its own; pass --long")
    require_local_kafka()
    return partial(Cluster.create, tmp_path / "kafka")
