"""Totals of the requests that one version of a model has had through the daemon, for Triton's statistics call."""

from dataclasses import dataclass


@dataclass(slots=True)
class Statistics:
    earlier_runs: int = 0
    """The engine runs that its model made before its first request: warm-ups, for one."""
    last_request: float = 0  # on time.monotonic()
    successes: int = 0
    rows: int = 0
    success_seconds: float = 0
    queue_ns: int = 0
    engine_ns: int = 0
    failures: int = 0
    failure_seconds: float = 0
