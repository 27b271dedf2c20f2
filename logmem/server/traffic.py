"""Counts of requests, for `/metrics`. A label is a route's name or a status, never a tenant's."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector


class Traffic(Collector):
    def __init__(self) -> None:
        self.requests: Counter[tuple[str, int]] = Counter()
        self.seconds: dict[str, float] = {}
        self.under_way = 0
        self.forwarded: Callable[[], int] = int

    def count(self, route: str, status: int, seconds: float) -> None:
        self.requests[route, status] += 1
        self.seconds[route] = self.seconds.get(route, 0.0) + seconds

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily(
            "logmem_http_requests", "Answered.", labels=["route", "status"]
        )
        for (route, status), number in self.requests.items():
            requests.add_metric([route, str(status)], number)
        seconds = CounterMetricFamily("logmem_http_seconds", "Spent answering.", labels=["route"])
        for route, total in self.seconds.items():
            seconds.add_metric([route], total)
        yield from (requests, seconds)
        yield GaugeMetricFamily("logmem_http_under_way", "Requests and streams.", self.under_way)
        yield CounterMetricFamily(
            "logmem_forwarded", "Calls sent to another server.", self.forwarded()
        )
