"""The conversions that a request may ask for between its buffers and a model's operands."""

from collections.abc import Callable

import numpy as np

from nnservice import fp16
from nnservice.errors import InvalidArgument
from nnservice.numerics.elements import Array, ElementType
from nnservice.numerics.fp16 import NARROWING, WIDENING, choose_kernel

_FP16 = {
    (ElementType.FLOAT32, ElementType.FLOAT16): (fp16.narrow, NARROWING),
    (ElementType.FLOAT16, ElementType.FLOAT32): (fp16.widen, WIDENING),
}


def converter(
    source: ElementType, target: ElementType, mode: str = "ieee", scale: float | None = None, bias: float | None = None
) -> Callable[[Array, Array], None]:
    """A function that fills its second array from its first, of the same shape. Any thread may call it."""
    if {source, target} == {ElementType.FLOAT32, ElementType.BFLOAT16}:
        if mode != "ieee" or scale is not None or bias is not None:
            raise InvalidArgument(f"{source} converts to {target} only in mode 'ieee', with no scale or bias")
        return _convert_bfloat16
    if (source, target) not in _FP16:
        raise InvalidArgument(f"cannot convert {source} to {target}; float32 converts to and from float16 and bfloat16")
    function, modes = _FP16[source, target]
    choose_kernel(modes, mode, scale, bias)  # refuse a wrong mode now, not at the first execution

    def convert(values: Array, out: Array) -> None:
        function(values, mode, out, scale, bias)

    return convert


def _convert_bfloat16(values: Array, out: Array) -> None:
    with np.errstate(all="ignore"):
        np.copyto(out, values, "unsafe")
