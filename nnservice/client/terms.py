"""What a caller may ask of one execution besides its arguments, and the times that come back."""

from numbers import Real
from time import monotonic
from typing import NamedTuple

from nnservice.channel.burst import DEFAULT_OPTIONS, RunOptions
from nnservice.errors import InvalidArgument
from nnservice.v1 import execution_pb2 as pb


class Timing(NamedTuple):
    """In seconds. `driver` is all the time in the worker, and includes the others."""

    driver: float
    engine: float
    queue: float
    conversion: float
    batch_rows: int

    @classmethod
    def of(cls, result: pb.Result) -> "Timing":
        return cls(*(getattr(result.timing, f"{name}_ns") / 1e9 for name in cls._fields[:-1]), result.timing.batch_rows)


def deadline_of(timeout: float | None) -> float | None:
    if timeout is not None and (not isinstance(timeout, Real) or timeout != timeout):
        raise InvalidArgument(f"the timeout is {timeout!r}, but must be a number of seconds")
    return None if timeout is None else monotonic() + timeout


def terms_of(timeout: float | None, loop_timeout: float | None, measure: bool) -> RunOptions:
    if timeout is None and loop_timeout is None and not measure:
        return DEFAULT_OPTIONS
    if loop_timeout is not None and not (isinstance(loop_timeout, Real) and loop_timeout > 0):
        raise InvalidArgument(f"the loop timeout is {loop_timeout!r}, but must be a number above 0")
    return RunOptions(deadline_of(timeout), loop_timeout, measure)
