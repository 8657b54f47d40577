"""Integer kernels that compute in float64, and so round beyond 2^53. Add, Sub and Mul are exact, and wrap."""

import re

from onnx import TensorProto

from nnservice.engines.onnx.editing import Replacement
from nnservice.engines.onnx.scope import REARRANGING, Scope, attribute
from nnservice.engines.onnxruntime.workarounds.table import restates

REFUSAL = re.compile(r"nnservice refuses \((.*?)\)")
"""In the name of a node that fails on purpose, and so in ONNX Runtime's message."""

_LIMB = 1 << 22  # 2^30 of them, more than a tensor holds, add up exactly in float64
_EXPONENT_BITS = 6  # a larger exponent overflows unless the base is 0, 1 or -1
_COUNTS = ("Shape", "Size", "NonZero", "ArgMax", "ArgMin")
_NARROW = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
_FIRST_WITH_WHERE, _SUM_AXES_AS_INPUT = 9, 13


def _is_small(name: str, scope: Scope) -> bool:
    """Extents, positions and masks: the usual shape and index arithmetic stays as it is."""
    node = scope.writer(scope.origin(name, REARRANGING))
    if node is None:
        return False
    return node.op_type in _COUNTS or (node.op_type == "Cast" and scope.element(node.input[0]) in _NARROW)


def _may_round(new: Replacement) -> bool:
    x, scope = new.node.input[0], new.scope
    return scope.opset >= _FIRST_WITH_WHERE and scope.element(x) == TensorProto.INT64 and not _is_small(x, scope)


def _rounding_sum(new: Replacement, x: str) -> str:
    if new.scope.opset >= _SUM_AXES_AS_INPUT and (axes := attribute(new.node, "axes")):
        return new.again(x, new.constant(axes), kind="ReduceSum", without=["axes"])
    return new.again(x, kind="ReduceSum")


def _exact_sum(new: Replacement, x: str, limbs: int = 3) -> str:
    """Sum the low bits and the high bits apart."""
    if limbs == 1:
        return _rounding_sum(new, x)
    base = new.constant(_LIMB)
    high = new.op("Div", x, base)
    low = _rounding_sum(new, new.op("Sub", x, new.op("Mul", high, base)))
    return new.op("Add", new.op("Mul", _exact_sum(new, high, limbs - 1), base), low)


def _refuse_from(new: Replacement, bits: int) -> None:
    """Keep the node, but fail an execution whose result is too large to be exact, by an index out of range."""
    result = new.again()
    size = new.op("Abs", new.cast(result, TensorProto.FLOAT))
    index = new.cast(new.op("Greater", size, new.constant(2**bits, TensorProto.FLOAT)), TensorProto.INT64)
    element = new.scope.element(new.node.input[0])
    zero = new.op("Gather", new.constant([0], element), index)
    new.nodes[-1].name = f"nnservice refuses (an integer {new.node.op_type} beyond 2^{bits}) at {zero}"
    new.op("Add", result, zero)


@restates("ReduceSum", "ReduceL1", "ReduceSumSquare")
def sum_rounds(new: Replacement) -> None:
    """The sum of [1700000000123456789, 2] ends in 768."""
    if _may_round(new):
        x = new.node.input[0]
        if new.node.op_type != "ReduceSum":
            x = new.op("Abs", x) if new.node.op_type == "ReduceL1" else new.op("Mul", x, x)
        _exact_sum(new, x)


@restates("ReduceMean")
def mean_rounds(new: Replacement) -> None:
    """The mean of [2^60 + 1, 2^60 + 3] is 2^60. The sum may overflow, but what the rounded mean leaves of it cannot."""
    if _may_round(new):
        x, zero = new.node.input[0], new.constant(0)
        count = _rounding_sum(new, new.op("Expand", new.constant(1), new.op("Shape", x)))
        rounded = new.again()
        excess = new.op("Sub", _exact_sum(new, x), new.op("Mul", rounded, count))
        correction = new.op("Div", excess, count)
        mean = new.op("Add", rounded, correction)
        # A remainder against the mean's sign means that it was rounded away from zero.
        side = new.op("Sign", new.op("Sub", excess, new.op("Mul", correction, count)))
        away = new.op("Less", new.op("Mul", side, new.op("Sign", mean)), zero)
        new.op("Add", mean, new.op("Where", away, side, zero))


@restates("ReduceProd")
def product_rounds(new: Replacement) -> None:
    """The product of [3037000499, 3037000497] is off by hundreds."""
    if _may_round(new):
        _refuse_from(new, 52)


@restates("ReduceL2")
def length_rounds(new: Replacement) -> None:
    """The length of [2^60 + 1] is 2^60."""
    wide = new.scope.element(new.node.input[0]) in (TensorProto.INT32, TensorProto.INT64)
    if wide and new.scope.opset >= _FIRST_WITH_WHERE:
        _refuse_from(new, 26)


@restates("Pow")
def power_rounds(new: Replacement) -> None:
    """3^39 ends in 256, not 267."""
    if new.scope.element(new.node.input[0]) != TensorProto.INT64:
        return
    base, exponent = new.node.input
    whole = new.cast(exponent, TensorProto.INT64)
    one, two = new.constant(1), new.constant(2)
    result, rest = one, whole
    for _ in range(_EXPONENT_BITS):
        odd = new.cast(new.op("Mod", rest, two), TensorProto.BOOL)
        result = new.op("Mul", result, new.op("Where", odd, base, one))
        base, rest = new.op("Mul", base, base), new.op("Div", rest, two)
    # Other exponents give fractions or overflow, but for a base of 0, 1 or -1, which ONNX Runtime gets right.
    handled = new.cast(new.op("Mod", whole, new.constant(1 << _EXPONENT_BITS)), TensorProto.FLOAT)
    new.op("Where", new.op("Equal", handled, new.cast(exponent, TensorProto.FLOAT)), result, new.again())


@restates("Div")
def lowest_by_minus_one(new: Replacement) -> None:
    """-2^63 / -1 kills the process. Restated, it wraps, as a product does."""
    (a, b), scope = new.node.input, new.scope
    known = scope.constant(b)
    if scope.opset < _FIRST_WITH_WHERE or (known is not None and -1 not in known):
        return
    if (element := scope.element(b)) in (TensorProto.INT32, TensorProto.INT64) and not _is_small(a, scope):
        negating = new.op("Equal", b, new.constant(-1, element))
        result = new.again(a, new.op("Where", negating, new.constant(1, element), b))
        new.op("Where", negating, new.op("Neg", result), result)
