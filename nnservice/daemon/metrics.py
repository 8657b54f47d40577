"""Prometheus metrics. They are read from the service's tables and the workers' counters when they are scraped.

Every label's values come from a fixed set, from the names in --models, or from the bounded set of `prepare(name=)`.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from nnservice.channel import worker_stats as stats
from nnservice.daemon.caller import Caller
from nnservice.daemon.service import InferenceService
from nnservice.daemon.workers.process import CAUSES
from nnservice.v1 import execution_pb2

_PATHS = ("burst", "grpc")
# Workers count values by their bit length: one of n bits is at most 2^n - 1.
_SECONDS = {bits: 2**bits / 1e9 for bits in range(12, 37)}  # from 4 microseconds to a minute
_COARSE_SECONDS = dict(list(_SECONDS.items())[::2])
_ROWS = {bits: float(2**bits - 1) for bits in range(1, 11)}
_KINDS = {number: name.removeprefix("KIND_").lower() for name, number in execution_pb2.Error.Kind.items()} | {
    0: "engine"
}
# Each histogram's name, help, the words of its sum and of its counts, its buckets, and the size of its unit.
_HISTOGRAMS = (
    ("execution_seconds", "Time in the worker of successes.", stats.LATENCY_SUM, stats.BUCKETS, _SECONDS, 1e9),
    ("queue_seconds", "Their wait for a core.", stats.QUEUE_TIME, stats.QUEUE_TIME + 1, _COARSE_SECONDS, 1e9),
    ("engine_seconds", "Their time in the engine.", stats.ENGINE_TIME, stats.ENGINE_TIME + 1, _COARSE_SECONDS, 1e9),
    ("batch_size", "Rows in each run of the engine.", stats.BATCH_SIZE, stats.BATCH_SIZE + 1, _ROWS, 1),
)


def registry_of(service: InferenceService) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Metrics(service))
    ProcessCollector(registry=registry)
    return registry


class _Metrics(Collector):
    def __init__(self, service: InferenceService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        yield from self._executions()
        service = self._service
        status, workers, limits = service.status(Caller()), list(service.supervisor.workers), service.limits
        running, queued = (sum(max(0, int(w.words[at])) for w in workers) for at in (stats.RUNNING, stats.QUEUED))
        for name, text, value in (
            ("ready", "1 while the daemon is ready.", status.ready),
            ("leases", "Open leases.", status.leases),
            ("models", "Prepared models.", len(status.models)),
            ("pools", "Registered pools.", status.pools),
            ("pool_bytes", "Size of the registered pools and buffers.", status.pool_bytes),
            ("buffers", "Driver-held buffers.", status.buffers),
            ("streams", "Open streams and sequences.", status.streams),
            ("state_bytes", "Memory that their state counts for.", status.state_bytes),
            ("bursts", "Open burst channels of clients.", status.bursts),
            ("workers", "Worker processes.", status.workers),
            ("workers_limit", "The value of --max-workers.", service.settings.max_workers),
            ("memory_bytes", "Models, buffers and inline tensors held by the daemon.", limits.memory.used),
            ("memory_limit_bytes", "The value of --max-memory.", limits.memory.limit),
            ("requests_in_progress", "gRPC and HTTP requests being served.", limits.requests.used),
            ("request_plans", "Cached request plans.", len(service.plans)),
            ("executions_running", "Executions on an engine.", running),
            ("executions_queued", "Executions waiting.", queued),
        ):
            yield GaugeMetricFamily(f"nnservice_{name}", text, float(value))
        yield CounterMetricFamily("nnservice_request_plan_misses", "Requests that found no plan.", service.plans.misses)
        exits = CounterMetricFamily("nnservice_worker_exits", "Workers that have ended, by cause.", labels=["cause"])
        for cause in CAUSES:
            exits.add_metric([cause], service.supervisor.deaths[cause])
        yield exits
        memory = GaugeMetricFamily("nnservice_worker_memory_bytes", "Workers' private memory.", labels=["model"])
        by_model = Counter[str]()
        for worker in workers:
            by_model[worker.model.label] += worker.memory
        for model, size in by_model.items():
            memory.add_metric([model], size)
        yield memory

    def _executions(self) -> Iterator[Metric]:
        labels = ["model", "path"]
        blocks = [
            ([model, path], block)
            for model, both in self._service.supervisor.counters().items()
            for path, block in zip(_PATHS, both.tolist(), strict=True)
        ]
        total = CounterMetricFamily("nnservice_executions", "Executions that a worker answered.", labels=labels)
        errors = CounterMetricFamily("nnservice_execution_errors", "Those that failed.", labels=[*labels, "kind"])
        for values, block in blocks:
            total.add_metric(values, sum(block[stats.ERRORS :]))
            for number, kind in _KINDS.items():
                errors.add_metric([*values, kind], block[stats.ERRORS + number])
        yield from (total, errors)
        for name, text, sum_at, counts_at, bounds, unit in _HISTOGRAMS:
            histogram = HistogramMetricFamily(f"nnservice_{name}", text, labels=labels)
            for values, block in blocks:
                histogram.add_metric(values, _buckets(block[counts_at : counts_at + 64], bounds), block[sum_at] / unit)
            yield histogram


def _buckets(counts: Sequence[int], bounds: dict[int, float]) -> list[tuple[str, float]]:
    under = list(itertools.accumulate(counts))
    return [*((str(bound), under[bits]) for bits, bound in bounds.items()), ("+Inf", under[-1])]
