"""What ModelStatistics reports of one version of one model: the requests that came by this protocol."""

import threading
from time import time
from typing import Any

from nnservice.api.open_inference.protocol import pb


class Statistics:
    def __init__(self, name: str, version: int) -> None:
        self.name, self.version = name, version
        self._lock = threading.Lock()
        self._last = self._success_seconds = self._worker_seconds = self._failure_seconds = 0.0
        self._rows = self._successes = self._failures = 0

    def succeeded(self, rows: int, seconds: float, worker_seconds: float) -> None:
        with self._lock:
            self._last = time()
            self._rows += rows
            self._successes += 1
            self._success_seconds += seconds
            self._worker_seconds += worker_seconds

    def failed(self, seconds: float) -> None:
        with self._lock:
            self._last = time()
            self._failures += 1
            self._failure_seconds += seconds

    def pack(self) -> Any:
        with self._lock:
            durations = {
                "success": (self._successes, self._success_seconds),
                "fail": (self._failures, self._failure_seconds),
                "compute_infer": (self._successes, self._worker_seconds),
                # These are part of compute_infer. Tools divide by their counts, so those are given.
                **dict.fromkeys(("queue", "compute_input", "compute_output"), (self._successes, 0.0)),
            }
            return pb.ModelStatistics(
                name=self.name,
                version=str(self.version),
                last_inference=int(self._last * 1000),
                inference_count=self._rows,
                execution_count=self._successes,
                inference_stats={key: {"count": n, "ns": int(sum_ * 1e9)} for key, (n, sum_) in durations.items()},
            )
