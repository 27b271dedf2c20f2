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
        failures = Counter("logmem_failures", "Attempts that failed.", labels=["job"])
        for job, count in health.failures.items():
            failures.add_metric([job], count)
        yield failures
        if status is not None:
            yield Gauge("logmem_size_bytes", "The size of the folder.", status.size_bytes)
            yield from _projections(status)


def _projections(status: Status) -> Iterator[Metric]:
    lag = Gauge("logmem_lag", "Offsets not yet folded.", labels=["projection", "partition"])
    aside = Gauge("logmem_set_aside_records", "Records that were unusable.", labels=["projection"])
    halted = Gauge("logmem_halted", "1 when a projection has raised.", labels=["projection"])
    for each in status.projections:
        for partition, behind in enumerate(each.lag or ()):
            lag.add_metric([each.name, str(partition)], behind)
        aside.add_metric([each.name], each.set_aside)
        halted.add_metric([each.name], int(each.halted is not None))
    yield from (lag, aside, halted)
