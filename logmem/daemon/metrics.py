"""The daemon's state in Prometheus's format. No label holds a scope, a key or content."""

from collections.abc import Iterator
from http import HTTPStatus

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.registry import Collector

from logmem.admin import Status
from logmem.daemon.health import Health


class Metrics(Collector):
    def __init__(self, health: Health) -> None:
        self._health = health
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def add(self, collector: Collector) -> None:
        self._registry.register(collector)

    def page(self) -> tuple[HTTPStatus, str]:
        return HTTPStatus.OK, generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        health, status = self._health, self._health.status
        reachable = status is not None and status.ends is not None
        yield Gauge("logmem_ready", "1 when caught up with the log.", int(not health.not_ready))
        yield Gauge("logmem_log_up", "1 when the log answers.", int(reachable))
        yield Counter("logmem_folded_events", "Events that this daemon folded.", health.folded)
        yield Gauge("logmem_fold_rate", "Events folded a second, lately.", health.fold_rate)
        yield Counter("logmem_purged_events", "Events that purges removed.", health.purged_events)
        yield Gauge(
            "logmem_last_purge_timestamp_seconds",
            "When a purge last ended well.",
            health.last_purge,
        )
        yield Gauge(
            "logmem_unconsolidated", "Conversations that wait for the model.", health.unconsolidated
        )
        yield Counter("logmem_model_calls", "Calls that consolidation made.", health.model_calls)
        yield Counter("logmem_model_tokens", "Tokens that those calls took.", health.model_tokens)
        failures = Counter("logmem_failures", "Attempts that failed.", labels=["job"])
        for job, count in health.failures.items():
            failures.add_metric([job], count)
        yield failures
        if status is not None:
            size = sum(each.size_bytes for each in (status, *health.shards))
            yield Gauge("logmem_size_bytes", "The size of the folder.", size)
            age = max(each.unerased_seconds or 0 for each in (status, *health.shards))
            about = "The age of the oldest data that is forgotten and still stored."
            yield Gauge("logmem_unerased_seconds", about, age)
            yield from _projections(status, health.shards)
            if status.shards is not None:
                yield from _shards(health, status.shards)


def _projections(status: Status, shards: list[Status]) -> Iterator[Metric]:
    labels = ["projection"] if status.shards is None else ["shard", "projection"]
    lag = Gauge("logmem_lag", "Offsets not yet folded.", labels=[*labels, "partition"])
    aside = Gauge("logmem_set_aside_records", "Records that were unusable.", labels=labels)
    halted = Gauge("logmem_halted", "1 when a projection has raised.", labels=labels)
    for store in (status, *shards):
        for each in store.projections:
            names = ["control" if store.shard is None else str(store.shard), each.name][
                -len(labels) :
            ]
            for partition, behind in enumerate(each.lag or ()):
                lag.add_metric([*names, str(partition)], behind)
            aside.add_metric(names, each.set_aside)
            halted.add_metric(names, int(each.halted is not None))
    yield from (lag, aside, halted)


def _shards(health: Health, count: int) -> Iterator[Metric]:
    yield Gauge("logmem_shards", "How many the log has.", count)
    yield Gauge("logmem_broken_shards", "Those here that need an operator.", health.broken_shards)
    sizes = Gauge("logmem_shard_size_bytes", "Each shard that is warm here.", labels=["shard"])
    for each in health.shards:
        sizes.add_metric([str(each.shard)], each.size_bytes)
    yield sizes
    yield Counter("logmem_rebalances", "Placements that the group gave.", health.rebalances)
