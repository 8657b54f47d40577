"""Profiles, in the Trace Event Format that Perfetto opens."""

from typing import Any


def trace_event(name: str, kind: str, start: float, duration: float) -> dict[str, Any]:
    """One operation of one execution. Times are in microseconds."""
    return {"name": name or kind, "cat": kind, "ph": "X", "ts": start, "dur": duration, "pid": 0, "tid": 0}
