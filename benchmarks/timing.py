"""Timing calls in turns, so that a slow spell of the machine falls on all of them alike."""

import asyncio
import functools
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from nnservice.cli.bench_measure import sample, sample_together

Call: TypeAlias = Callable[[], object]
Key = TypeVar("Key")


class Awaited(NamedTuple):
    """A call that is timed inside its event loop, so that starting the loop does not count."""

    loop: asyncio.Runner
    call: Callable[[], Awaitable[object]]

    def sample(self, seconds: float, count: int) -> list[float]:
        async def repeat() -> list[float]:
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(times) < count:
                await self.call()
                times.append(time.perf_counter() - start)
            return times

        return self.loop.run(repeat())


def settle(busy: int = 0) -> None:
    """Wait, briefly, for the last contender's threads to stop spinning: they would slow the next one down."""
    end, quiet = time.monotonic() + 0.1, 0
    while quiet < 3 and time.monotonic() < end:
        time.sleep(0.001)
        running = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0])
        quiet = quiet + 1 if running <= 1 + busy else 0


def interleave(
    calls: Mapping[Key, Call], seconds: float = 0.4, rounds: int = 5, busy: int = 0
) -> dict[Key, np.ndarray]:
    """Give each call `seconds`, in `rounds` turns. The start of a turn, with its cold caches, is not counted."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _ in range(rounds):
        for key, call in calls.items():
            settle(busy)
            take = call.sample if isinstance(call, Awaited) else functools.partial(sample, call)
            take(0.01, 1)
            times[key] += take(seconds / rounds, 2)
    return {key: np.array(values) for key, values in times.items()}


def medians(calls: Mapping[Key, Call], **options: float) -> dict[Key, float]:
    return {key: float(np.median(times)) for key, times in interleave(calls, **options).items()}


def fastest(calls: Mapping[Key, Call]) -> Key:
    if len(calls) == 1:
        return next(iter(calls))
    times = medians(calls, seconds=0.08, rounds=2)
    return min(times, key=times.__getitem__)


def rates(calls: Sequence[Call], seconds: float) -> np.ndarray:
    """Calls a second of each, when each has a thread of its own and all run at once."""
    settle()
    return np.array([len(times) / sum(times) for times in sample_together(calls, seconds)])


@contextmanager
def neighbours(count: int) -> Iterator[None]:
    """Processes that keep a core busy each, until the block ends or this process does."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", spin]))
            stack.callback(process.kill)
        yield
