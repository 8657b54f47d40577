"""Kernels that pass over a NaN or not, depending on where it lies. These restatements give what NumPy gives."""

import math

from onnx import TensorProto

from nnservice.engines.onnx.editing import Replacement
from nnservice.engines.onnx.scope import FLOATS, REARRANGING, attribute
from nnservice.engines.onnxruntime.workarounds.table import restates

_FIRST_WITH_WHERE = 9
_AXES_AS_INPUT = 18


def _may_hold_nan(new: Replacement) -> bool:
    x, scope = new.node.input[0], new.scope
    if scope.opset < _FIRST_WITH_WHERE or scope.element(x) not in FLOATS:
        return False
    return not scope.source(x, "DequantizeLinear", REARRANGING)


def _unless_nan(new: Replacement, witness: str) -> None:
    new.op("Where", new.op("IsNaN", witness), witness, new.again())


@restates("ReduceMax", "ReduceMin", "ReduceLogSumExp")
def reduction_drops_nan(new: Replacement) -> None:
    """The maximum of [1, NaN, 3] is 3. A sum of magnitudes is NaN exactly when one of them is."""
    if _may_hold_nan(new):
        _unless_nan(new, new.again(kind="ReduceL1"))


@restates("LogSoftmax")
def log_softmax_drops_nan(new: Replacement) -> None:
    """In float64, that of [1, NaN] begins with a finite number."""
    if _may_hold_nan(new) and new.scope.element(new.node.input[0]) == TensorProto.DOUBLE:
        _unless_nan(new, new.again(kind="Softmax"))


@restates("ArgMax", "ArgMin")
def position_drops_nan(new: Replacement) -> None:
    """The maximum of [1, NaN, 3] is found at 2, but that of [NaN, 1, 3] at 0."""
    if _may_hold_nan(new):
        x, axis = new.node.input[0], attribute(new.node, "axis", 0)
        inputs, axes = ([new.constant([axis])], None) if new.scope.opset >= _AXES_AS_INPUT else ([], [axis])
        witness = new.op("ReduceL1", x, *inputs, axes=axes, keepdims=attribute(new.node, "keepdims", 1))
        of_nan = new.again(new.cast(new.op("IsNaN", x), TensorProto.FLOAT), kind="ArgMax")
        new.op("Where", new.op("IsNaN", witness), of_nan, new.again())


@restates("Hardmax")
def hardmax_drops_nan(new: Replacement) -> None:
    """That of [1, NaN, 3] marks the 3. A Softmax of bounded values is NaN along the same axes as any NaN."""
    if _may_hold_nan(new):
        x = new.node.input[0]
        witness = new.again(new.op("Tanh", x), kind="Softmax")
        of_nan = new.again(new.cast(new.op("IsNaN", x), new.scope.element(x)))
        new.op("Where", new.op("IsNaN", witness), of_nan, new.again())


@restates("ScatterElements", "ScatterND")
def scatter_drops_nan(new: Replacement) -> None:
    """With reduction="max", scattering a NaN onto 1 leaves 1."""
    if attribute(new.node, "reduction") in (b"max", b"min") and new.scope.element(new.node.input[0]) in FLOATS:
        x, indices, updates = new.node.input
        old, added = (new.cast(new.op("IsNaN", name), TensorProto.FLOAT) for name in (x, updates))
        nan = new.cast(new.again(old, indices, added, reduction="max"), TensorProto.BOOL)
        new.op("Where", nan, new.constant(math.nan, new.scope.element(x)), new.again())


@restates("MaxPool", "GlobalMaxPool")
def pool_drops_nan(new: Replacement) -> None:
    """A window of [1, NaN] gives 1, and one of [-inf, -inf] the lowest finite number.

    ONNX leaves both open. Pools behind a convolution are left alone, since the extra nodes would take the network
    out of its blocked layout.
    """
    x = new.node.input[0]
    if not _may_hold_nan(new) or new.scope.depends_on(x, "Conv"):
        return
    element = new.scope.element(x)
    lowest, nan = (new.constant(value, element) for value in (-math.inf, math.nan))
    above = new.cast(new.op("Greater", x, lowest), element)
    # 2 where a window has a NaN, 0 where it has only -inf, and otherwise 1.
    kinds = new.again(new.op("Where", new.op("IsNaN", x), new.constant(2, element), above))
    plain = new.again()
    new.nodes[-1].output.extend(new.node.output[1:])
    finite = new.op("Where", new.op("Less", kinds, new.constant(0.5, element)), lowest, plain)
    new.op("Where", new.op("Greater", kinds, new.constant(1.5, element)), nan, finite)
