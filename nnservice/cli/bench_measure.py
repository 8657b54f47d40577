"""The measurements behind `nnservice bench`."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from nnservice.client.model import PreparedModel
from nnservice.numerics.compare import is_float
from nnservice.numerics.elements import Array

PERCENTILES = (50, 90, 99)
_MIN_RUNS = 3

Inputs = Mapping[str, Array]


def sample(
    call: Callable[[], object], seconds: float, count: int = _MIN_RUNS, stop: threading.Event | None = None
) -> list[float]:
    """The time of each call, repeated for at least `seconds` and at least `count` times."""
    clock, times = time.perf_counter, list[float]()
    now = clock()
    end = now + seconds
    while (now < end or len(times) < count) and not (stop and stop.is_set()):
        start = clock()
        call()
        now = clock()
        times.append(now - start)
    return times


def sample_together(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Each call on a thread of its own, all at once."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(calls)) as threads:
        try:
            return list(threads.map(lambda call: sample(call, seconds, 1, stop), calls))
        finally:
            stop.set()  # or Ctrl-C, or one thread's error, would wait for the others


def under_load(
    model: PreparedModel, requests: Sequence[Inputs], clients: int, seconds: float, copy: bool
) -> dict[str, float]:
    """Each client sends its next request as soon as the last is answered. Several requests need `copy`."""
    batches: list[int] = []

    def caller(stack: ExitStack, seed: int, measure: bool) -> Callable[[], object]:
        order = itertools.cycle(random.Random(seed).sample(requests, len(requests)))
        execution = None if copy else stack.enter_context(model.bind(requests[0], measure=measure))
        run = execution.run if execution else lambda: model.run(next(order), measure=measure)

        def run_and_count() -> None:
            run()
            timing = (execution or model).timing
            assert timing is not None
            batches.append(timing.batch_rows)

        return run_and_count if measure else run

    def load(duration: float, measure: bool) -> tuple[Array, float]:
        with ExitStack() as stack:
            calls = [caller(stack, seed, measure) for seed in range(clients)]
            sample_together(calls, seconds / 4)  # opens channels, and lets the worker adapt to this load
            batches.clear()
            start = time.perf_counter()
            return np.concatenate(sample_together(calls, duration)), time.perf_counter() - start

    times, elapsed = load(seconds, False)
    load(seconds / 4, True)  # apart, because measuring costs a few µs
    latencies = {f"p{share}_us": float(np.percentile(times, share)) * 1e6 for share in PERCENTILES}
    return {
        "clients": clients,
        "requests": times.size,
        "per_second": times.size / elapsed,
        **latencies,
        "max_us": times.max() * 1e6,
        "mean_batch": float(np.mean(batches)),  # over requests: the batch that an average one was part of
        "max_batch": max(batches),
    }


def breakdown(model: PreparedModel, inputs: Inputs, seconds: float, copy: bool) -> dict[str, float]:
    """The median of each part of a lone request, in µs."""
    parts = []
    with model.bind(inputs, measure=True) as execution:

        def measure() -> None:
            start = time.perf_counter()
            model.run(inputs, measure=True) if copy else execution.run()
            total, timing = time.perf_counter() - start, model.timing if copy else execution.timing
            assert timing is not None
            inside = (timing.queue, timing.conversion, timing.engine)
            parts.append((total - sum(inside), *inside))

        sample(measure, seconds)
    return dict(
        zip(("transport", "queue", "conversion", "engine"), (np.median(parts, axis=0) * 1e6).tolist(), strict=True)
    )


def error(actual: Array, exact: Array) -> dict[str, Any]:
    """How far an output is from the float32 model's. None stands for a figure that is not defined."""
    if actual.shape != exact.shape or not is_float(exact):
        same = actual.shape == exact.shape and np.array_equal(actual, exact)
        return {"equal": bool(same), "largest": None, "relative": None}
    with np.errstate(all="ignore"):
        wide = np.result_type(np.float64, np.complex128 if exact.dtype.kind == "c" else np.float64)
        got, want = actual.astype(wide), exact.astype(wide)
        difference = np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0, np.abs(got - want))
        largest = difference.max(initial=0)
        relative = np.linalg.norm(difference) / np.linalg.norm(want[np.isfinite(want)]) if largest else 0
    figures = {"largest": largest, "relative": relative}
    return {
        "equal": not largest,
        **{key: float(value) if np.isfinite(value) else None for key, value in figures.items()},
    }
