"""Counting executions in `worker_stats`, and telling the daemon of clients' executions that failed or were slow."""

from collections.abc import Callable
from time import monotonic_ns

from nnservice.channel.worker_stats import (
    BATCH_SIZE,
    BLOCK,
    BUCKETS,
    COUNTERS,
    ENGINE_TIME,
    ERRORS,
    LAST_USED,
    LATENCY_SUM,
    QUEUE_TIME,
)
from nnservice.v1 import execution_pb2, worker_pb2
from nnservice.worker.job import Job

_REPORTS_A_SECOND = 10
_QUEUE_COUNTS, _ENGINE_COUNTS, _SIZE_COUNTS = QUEUE_TIME + 1, ENGINE_TIME + 1, BATCH_SIZE + 1


def timing(job: Job, now: int) -> execution_pb2.Timing:
    rest = now - job.ready - job.queue_ns - job.engine_ns if job.engine_ns else 0
    return execution_pb2.Timing(
        batch_rows=job.batch_rows,
        driver_ns=monotonic_ns() - job.arrived,
        engine_ns=job.engine_ns,
        queue_ns=job.queue_ns,
        conversion_ns=max(0, rest),
    )


class Counters:
    def __init__(self, words: memoryview, slow_seconds: float, report: Callable[[worker_pb2.Report], None]) -> None:
        self._words, self._report = words, report
        self._blocks = [words[start : start + BLOCK] for start in (COUNTERS, COUNTERS + BLOCK)]
        self._slow = int(slow_seconds * 1e9) or 1 << 62
        self._second = self._reports = 0

    def success(self, job: Job, now: int, counts_run: bool) -> None:
        """One member of a batch counts the engine's run."""
        block = self._blocks[job.channel.relayed]
        latency, queued, engine = now - job.arrived, job.queue_ns, job.engine_ns
        self._words[LAST_USED] = now
        block[LATENCY_SUM] += latency
        block[BUCKETS + latency.bit_length()] += 1
        block[QUEUE_TIME] += queued
        block[_QUEUE_COUNTS + queued.bit_length()] += 1
        block[ENGINE_TIME] += engine
        block[_ENGINE_COUNTS + engine.bit_length()] += 1
        if counts_run:
            block[BATCH_SIZE] += job.batch_rows
            block[_SIZE_COUNTS + job.batch_rows.bit_length()] += 1
        if latency > self._slow:
            self._note(job, now, None)

    def failure(self, job: Job, error: execution_pb2.Error) -> None:
        self._words[LAST_USED] = now = monotonic_ns()
        self._blocks[job.channel.relayed][ERRORS + error.kind] += 1
        if error.kind != error.KIND_CANCELLED:
            self._note(job, now, error)

    def _note(self, job: Job, now: int, error: execution_pb2.Error | None) -> None:
        if job.channel.relayed:  # the daemon sees those itself
            return
        if (second := now // 1_000_000_000) != self._second:
            self._second, self._reports = second, 0
        self._reports += 1
        if self._reports <= _REPORTS_A_SECOND:
            notable = worker_pb2.Report.Notable(burst=job.channel.id, error=error, timing=timing(job, now))
            self._report(worker_pb2.Report(notable=notable))
