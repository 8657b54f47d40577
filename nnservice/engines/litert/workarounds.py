"""Faults of LiteRT's Python interpreter, and the way round each."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from nnservice.numerics.elements import Array, ElementType


@contextmanager
def muted() -> Iterator[None]:
    """LiteRT announces XNNPACK on standard error, once in a process, and its Python build has no log level to set."""
    with open(os.dup(2), "wb") as log, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(log.fileno(), 2)


def encoded(array: Array) -> Array:
    """Given the scalar object "hello", LiteRT takes the eight bytes of its address for the string."""
    if array.dtype != object:
        return array
    items = [item.encode(errors="surrogateescape") for item in array.flat]
    return np.array(items, object).reshape(array.shape) if array.ndim else np.ndarray((), f"S{len(items[0])}", items[0])


def read(core: Any, index: int, element: ElementType) -> Array:
    """LiteRT refuses to read a tensor of shape [0, 1], and gives a scalar as no array."""
    shape = core.TensorSize(index, 0)
    if not shape.all():
        return np.empty(shape, element.dtype)
    array = np.asarray(core.GetTensor(index, 0), element.dtype)
    if element is ElementType.STRING:
        return np.array([item.decode(errors="surrogateescape") for item in array.flat], object).reshape(array.shape)
    return array


def failed_operation(core: Any, error: Exception) -> str:
    """Given 1x1 pixels, a 3x3 convolution says only "Node number 0 (CONV_2D) failed to prepare". Add the sizes."""
    found = re.findall(r"Node number (\d+) \((\w+)\) failed to (?:prepare|invoke)\.", str(error))
    if not found or int(found[-1][0]) >= core.NumNodes():
        return str(error)
    number, kind = found[-1]  # any before it are inside a subgraph that it calls
    indices: Sequence[int] = core.NodeInputs(int(number))
    shapes = ", ".join(str(core.TensorSize(int(index), 0).tolist()) for index in indices if index >= 0)
    cause = str(error).partition("Node number")[0].strip()
    return f"operation {number} ({kind}) fails on tensors of shapes {shapes}" + (f": {cause}" if cause else "")
