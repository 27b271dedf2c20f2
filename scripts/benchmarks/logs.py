"""The two logs, for the parts that run on both."""

from collections.abc import Iterator
from pathlib import Path

from scripts.local_kafka import Cluster


def each_log(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Its name, and the `log` argument of `open`."""
    yield "embedded", None
    with Cluster.create(folder / "broker") as cluster:
        yield "Kafka", f"kafka://{cluster.servers}/memory"
