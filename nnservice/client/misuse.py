"""Whatever goes wrong in a call to the client is raised as one of our errors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.memory.pool import storage_error

P = ParamSpec("P")
T = TypeVar("T")

FOREIGN = (TypeError, AttributeError, OverflowError, MemoryError, OSError)
"""What Python raises for an argument of the wrong kind, or when a resource runs out."""


def as_our_error(call: str, error: Exception) -> Exception:
    translated: Exception
    if isinstance(error, MemoryError):
        translated = ResourceExhausted(f"`{call}` ran out of memory")
    elif not isinstance(error, OSError):
        translated = InvalidArgument(f"an argument of `{call}` is of the wrong kind: {error}")
    elif error.errno is None:  # the program's own, such as a TimeoutError from a signal handler
        return error
    else:
        translated = storage_error(f"complete `{call}`", error)
    translated.__cause__ = error
    return translated


@contextlib.contextmanager
def translated(call: str) -> Iterator[None]:
    try:
        yield
    except FOREIGN as error:
        raise as_our_error(call, error)  # noqa: B904


def guarded(method: Callable[P, T]) -> Callable[P, T]:
    return translated(method.__name__)(method)
