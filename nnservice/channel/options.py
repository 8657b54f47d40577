"""What one execution asks for besides its arguments."""

from time import monotonic
from typing import NamedTuple

from nnservice.errors import MissedDeadline
from nnservice.v1 import execution_pb2 as pb


class RunOptions(NamedTuple):
    deadline: float | None = None  # on time.monotonic()
    loop_timeout: float | None = None
    measure: bool = False
    bind_only: bool = False
    nice: int = 0
    queue_timeout: float = 0
    max_queue: int = 0

    def control(self) -> pb.Control:
        control = pb.Control(measure=self.measure, bind_only=self.bind_only, nice=self.nice, max_queue=self.max_queue)
        if self.queue_timeout:
            control.queue_timeout_ns = _nanoseconds(self.queue_timeout)
        if self.deadline is not None:
            control.timeout_ns = _nanoseconds(self.deadline - monotonic())
        if self.loop_timeout is not None:
            control.loop_timeout_ns = _nanoseconds(self.loop_timeout)
        return control


DEFAULT_OPTIONS = RunOptions()
"""Channels test for this very object, and then send no Control at all."""


def time_left(deadline: float | None) -> float | None:
    """Seconds until the deadline. Raises MissedDeadline if there are none."""
    if deadline is None:
        return None
    if (left := deadline - monotonic()) <= 0:
        raise MissedDeadline("the deadline passed before the request was served")
    return min(left, 1e6)  # poll() and locks overflow on longer waits


def _nanoseconds(seconds: float) -> int:
    return max(1, round(min(seconds, 1e9) * 1e9))
