"""Prometheus metrics. Most are read from the daemon's tables and the workers' pages when they are scraped.

Every label's values come from a fixed set, or are the names in --models.
"""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nnservice.channel import worker_stats
from nnservice.daemon.core import Daemon
from nnservice.daemon.process import CAUSES
from nnservice.v1 import execution_pb2

_PATHS = ("burst", "grpc")
_BITS = range(12, 37)  # a latency of n bits is under 2^n ns: from 4 microseconds to a minute
_KINDS = {number: name.removeprefix("KIND_").lower() for name, number in execution_pb2.Error.Kind.items()} | {
    0: "engine"
}


class Metrics(Collector):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "nnservice_requests", "gRPC calls, by method and status.", ["method", "code"], registry=self.registry
        )
        self.request_seconds = Histogram(
            "nnservice_request_seconds",
            "Time in the daemon of gRPC calls that have one reply.",
            ["method"],
            buckets=[2**bits / 1e9 for bits in _BITS[4::2]],
            registry=self.registry,
        )

    def collect(self) -> Iterator[Metric]:
        yield from self._executions()
        daemon = self._daemon
        status, workers = daemon.status(), daemon.supervisor.workers()
        for name, text, value in (
            ("ready", "1 while the daemon is ready.", status.ready),
            ("leases", "Open leases.", status.leases),
            ("models", "Prepared models.", len(status.models)),
            ("pools", "Registered pools.", status.pools),
            ("pool_bytes", "Size of the registered pools and buffers.", status.pool_bytes),
            ("buffers", "Driver-held buffers.", status.buffers),
            ("bursts", "Open burst channels of clients.", status.bursts),
            ("workers", "Worker processes.", status.workers),
            ("workers_limit", "The value of --max-workers.", daemon.settings.max_workers),
            ("memory_bytes", "Models, buffers and inline tensors held by the daemon.", daemon.memory.used),
            ("memory_limit_bytes", "The value of --max-memory.", daemon.memory.limit),
            ("requests_in_progress", "gRPC requests being served.", daemon.requests.used),
            (
                "executions_running",
                "Executions on an engine.",
                sum(worker.words[worker_stats.RUNNING] for worker in workers),
            ),
            ("executions_queued", "Executions waiting.", sum(worker.words[worker_stats.QUEUED] for worker in workers)),
        ):
            yield GaugeMetricFamily(f"nnservice_{name}", text, float(value))
        exits = CounterMetricFamily("nnservice_worker_exits", "Workers that have ended, by cause.", labels=["cause"])
        for cause in CAUSES:
            exits.add_metric([cause], daemon.supervisor.deaths[cause])
        yield exits

    def _executions(self) -> Iterator[Metric]:
        labels = ["model", "path"]
        total = CounterMetricFamily("nnservice_executions", "Executions that a worker answered.", labels=labels)
        errors = CounterMetricFamily("nnservice_execution_errors", "Those that failed.", labels=[*labels, "kind"])
        latency = HistogramMetricFamily("nnservice_execution_seconds", "Time in the worker of the rest.", labels=labels)
        for model, blocks in self._daemon.supervisor.counters().items():
            for path, block in zip(_PATHS, blocks.tolist(), strict=True):
                under = list(itertools.accumulate(block[worker_stats.BUCKETS :]))
                buckets = [(str(2**bits / 1e9), under[bits]) for bits in _BITS]
                latency.add_metric(
                    [model, path], [*buckets, ("+Inf", under[-1])], block[worker_stats.LATENCY_SUM] / 1e9
                )
                total.add_metric([model, path], sum(block[worker_stats.ERRORS :]))
                for number, kind in _KINDS.items():
                    errors.add_metric([model, path, kind], block[worker_stats.ERRORS + number])
        yield from (total, errors, latency)
