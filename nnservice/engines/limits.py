"""Limits and failures that all engines share."""

import ctypes
import re
from collections.abc import Sequence

from nnservice.errors import Error, ResourceExhausted

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|bad_array_new_length|failed to allocate|unable to allocate|cannot allocate|out of memory"
    r"|integer overflow|size overflow|array is too big|malloc of size",
    re.IGNORECASE,
)
_MAX_MESSAGE = 1000

BAD_INPUTS = "the model cannot run on these inputs"


def check_size(name: str, shape: Sequence[int | str], size: int, limit: int) -> None:
    if size > limit:
        raise ResourceExhausted(f"tensor {name!r} of shape {list(shape)} is over the limit of {limit} bytes a tensor")


def translate(error: Exception, default: type[Error], context: str, text: str = "") -> Error:
    """An engine's exception as ours, on one line. `text` replaces its message."""
    if isinstance(error, Error):
        return error
    text = " ".join((text or str(error) or type(error).__name__).split())[:_MAX_MESSAGE]
    exhausted = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(text)
    return (ResourceExhausted if exhausted else default)(f"{context}: {text}")


def return_free_memory() -> None:
    """Loading a model frees several times its size, which glibc would keep for as long as the worker lives."""
    ctypes.CDLL(None).malloc_trim(0)
