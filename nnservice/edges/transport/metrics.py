"""Counts of requests. They are plain integers, which are turned into Prometheus metrics when scraped."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from nnservice.edges.transport.guard import Guard
from nnservice.edges.transport.status import Code

_BOUNDS = [2**bits / 1e9 for bits in range(16, 37, 2)]  # from 65 microseconds to a minute


class MethodCounts:
    def __init__(self, name: str, timed: bool = True) -> None:
        self.name, self.timed = name, timed
        self.failures = Counter[Code]()
        self.buckets = [0] * (len(_BOUNDS) + 1)
        self.seconds = 0.0

    def succeeded(self, seconds: float) -> None:
        self.buckets[bisect_left(_BOUNDS, seconds)] += 1
        self.seconds += seconds


class RequestMetrics(Collector):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._methods: dict[str, MethodCounts] = {}

    def method(self, name: str, timed: bool = True) -> MethodCounts:
        return self._methods.setdefault(name, MethodCounts(name, timed))

    def collect(self) -> Iterator[Metric]:
        calls = CounterMetricFamily("nnservice_requests", "Calls, by method and status.", labels=["method", "code"])
        seconds = HistogramMetricFamily(
            "nnservice_request_seconds", "Time in the daemon of calls that have one reply.", labels=["method"]
        )
        bounds = [*map(floatToGoString, _BOUNDS), "+Inf"]
        for name, counts in self._methods.items():
            for code, count in [(Code.OK, sum(counts.buckets)), *counts.failures.items()]:
                calls.add_metric([name, code.name], count)
            if counts.timed:
                buckets = list(zip(bounds, itertools.accumulate(counts.buckets), strict=True))
                seconds.add_metric([name], buckets, counts.seconds)
        refusals = CounterMetricFamily("nnservice_refusals", "Calls that failed to authenticate.", labels=["reason"])
        for reason, count in self._guard.refusals.items():
            refusals.add_metric([reason], count)
        text = "1 while the certificates, tokens or rights on disk are unusable, and earlier ones are served."
        stale = GaugeMetricFamily("nnservice_credentials_stale", text, self._guard.is_stale())
        yield from (calls, seconds, refusals, stale)
