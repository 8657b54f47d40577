"""Whatever goes wrong in a call to the client is raised as one of our errors."""

import functools
from collections.abc import Callable
from typing import NoReturn, ParamSpec, TypeVar

from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.memory.pool import storage_error

P = ParamSpec("P")
T = TypeVar("T")

FOREIGN = (TypeError, AttributeError, OverflowError, MemoryError, OSError)


def reraise(call: str, error: BaseException) -> NoReturn:
    if isinstance(error, MemoryError):
        raise ResourceExhausted(f"{call} ran out of memory") from error
    if not isinstance(error, OSError):
        raise InvalidArgument(f"an argument of {call} is of the wrong kind: {error}") from error
    if error.errno is None:  # the program's own, such as a TimeoutError from a signal handler
        raise error
    raise storage_error(call, error) from error


def guarded(method: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*args: P.args, **options: P.kwargs) -> T:
        try:
            return method(*args, **options)
        except FOREIGN as error:
            reraise(method.__qualname__, error)

    return call
