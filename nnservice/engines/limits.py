"""Limits and failures that all engines share."""

import ctypes
import re
from collections.abc import Sequence

from nnservice.errors import Error, InvalidArgument, ResourceExhausted
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType

_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|bad_array_new_length|failed to allocate|unable to allocate|cannot allocate|out of memory"
    r"|integer overflow|size overflow|array is too big|malloc of size",
    re.IGNORECASE,
)
_ABOUT_INPUTS = re.compile(
    r"shape|dimension|\bdims?\b|\brank\b|broadcast|\baxis|\baxes|\bindex|indices|out of (?:data )?(?:range|bounds)"
    r"|\bsizes?\b|length|channels|by zero|negative|\bempty|must be|should (?:be|not)|mismatch|not aligned|requires"
    r"|\bsto(?:d|f|u?ll)\b|could not convert string|invalid literal",
    re.IGNORECASE,
)
_SURROGATE = re.compile("[\ud800-\udfff]")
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


def run_failure(error: Exception, engine: str, steered: bool = True, text: str = "") -> Error:
    """The caller's fault if the engine complains of a shape or an index, and a request has a say in one (`steered`)."""
    if steered and _ABOUT_INPUTS.search(text or str(error)):
        return translate(error, InvalidArgument, BAD_INPUTS, text)
    return translate(error, Error, f"{engine} failed", text)


def check_text(specs: Sequence[TensorSpec], inputs: Sequence[Array | None]) -> None:
    """Bytes that are not UTF-8 reach an engine as surrogate escapes. Name the input that has them."""
    for spec, array in zip(specs, inputs, strict=True):
        if array is not None and spec.type is ElementType.STRING:
            for position, item in enumerate(array.flat):
                if _SURROGATE.search(item):
                    raise InvalidArgument(f"input {spec.name!r}, element {position}: the bytes are not UTF-8")


def return_free_memory() -> None:
    """Loading a model frees several times its size, which glibc would keep for as long as the worker lives."""
    ctypes.CDLL(None).malloc_trim(0)
