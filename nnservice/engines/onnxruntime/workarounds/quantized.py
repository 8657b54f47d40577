"""Integer kernels that ONNX Runtime puts in place of float operators between quantised tensors."""

import numpy as np
from onnx import NodeProto, TensorProto

from nnservice.engines.onnx.editing import Replacement
from nnservice.engines.onnx.scope import REARRANGING, Scope, attribute, operand
from nnservice.engines.onnxruntime.workarounds.table import disables, restates
from nnservice.numerics.elements import Array

# ONNX Runtime copies a pair across these, or drops them.
_TRANSPARENT = REARRANGING | {"MaxPool", "Relu", "Clip"}
_NEGLIGIBLE = 0.01  # of a step of the result, by which a bias may move when it is rounded to the accumulator's grid


def _keep_in_float(new: Replacement, *positions: int) -> None:
    """A Sum of one operand is a copy that no optimiser looks through, so only this node stays unfused."""
    new.again(*(new.op("Sum", name) if at in positions else name for at, name in enumerate(new.node.input)))


def _dequantizer(name: str, scope: Scope) -> NodeProto | None:
    return scope.source(name, "DequantizeLinear", _TRANSPARENT)


def _grid(node: NodeProto, scope: Scope) -> tuple[float, float, int] | None:
    """The scale, zero point and type of a QuantizeLinear or DequantizeLinear, if each is one constant."""
    scale = scope.number(node.input[1])
    zero = scope.number(name) if (name := operand(node, 2)) else 0
    element = scope.element(node.output[0] if node.op_type == "QuantizeLinear" else node.input[0])
    return None if scale is None or zero is None else (scale, zero, element)


def _result_steps(node: NodeProto, scope: Scope) -> list[float]:
    """The scale of each QuantizeLinear that follows, or 0 for any other reader."""
    readers = scope.readers(node, _TRANSPARENT)
    return [(scope.number(each.input[1]) or 0) if each.op_type == "QuantizeLinear" else 0 for each in readers] or [0]


@disables("DoubleQDQPairsRemover", at=("QuantizeLinear",))
def two_grids(node: NodeProto, scope: Scope) -> bool:
    """Rounding to steps of 0.5 and then to steps of 0.02 becomes one rounding: 0.3 stays 0.3, and is not 0.5."""
    earlier = scope.source(node.input[0], "DequantizeLinear", _TRANSPARENT)
    if earlier is None:
        return False
    grids = [earlier, node, *(each for each in scope.readers(node) if each.op_type == "DequantizeLinear")]
    grids += filter(None, [scope.source(earlier.input[0], "QuantizeLinear")])
    return len({_grid(each, scope) for each in grids}) > 1


@restates("Softmax")
def coarse_softmax(new: Replacement) -> None:
    """With an output scale of 0.0437, a softmax of [0, 0, 0] is 7 steps, not 8: 1 / scale is cut to a whole number."""
    steps = _result_steps(new.node, new.scope)
    if _dequantizer(new.node.input[0], new.scope) and set(steps) != {1 / 256}:
        _keep_in_float(new, 0)


@restates("Where")
def quantized_choice(new: Replacement) -> None:
    """A choice between dequantised tensors crashes the process if a zero point is an input."""
    if any(_dequantizer(name, new.scope) for name in new.node.input[1:]):
        _keep_in_float(new, 1, 2)


@restates("Conv", "Gemm", "MatMul")
def product_off_the_grid(new: Replacement) -> None:
    """Float weights are quantised, a bias's own scale and zero point are ignored, and so is the axis of the scales."""
    node, scope = new.node, new.scope
    data = _dequantizer(node.input[0], scope)
    if data is None:
        return
    scales = _weight_scales(node, scope)
    if scales is None or (step := scope.constant(data.input[1])) is None or step.size != 1:
        _keep_in_float(new, 0)
        return
    biased = [(node, operand(node, 2))]
    if node.op_type == "MatMul":  # with the Add that follows, it becomes a Gemm
        sums = [reader for reader in scope.readers(node) if reader.op_type == "Add"]
        biased = [(each, name) for each in sums for name in each.input if scope.writer(scope.origin(name)) != node]
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    steps = step.item() * scales.astype(float)
    if not all(plain and _bias_fits(name, steps, last, scope) for last, name in biased if name):
        _keep_in_float(new, 0)


def _weight_scales(node: NodeProto, scope: Scope) -> Array | None:
    """None unless the weights are quantised, as a whole or for each channel of the result."""
    weights = _dequantizer(node.input[1], scope)
    scales = None if weights is None else scope.constant(weights.input[1])
    if weights is None or scales is None or scales.size == 1:
        return scales
    shape, axis = scope.shape(weights.input[0]), attribute(weights, "axis", 1)
    if shape is None or scales.ndim != 1 or (node.op_type != "Conv" and len(shape) != 2):
        return None
    wanted = 0 if node.op_type == "Conv" or attribute(node, "transB") else 1
    name = scope.origin(node.input[1])
    if (flip := scope.source(name, "Transpose")) and attribute(flip, "perm", [1, 0]) == [1, 0]:
        wanted, name = 1 - wanted, scope.origin(flip.input[0])
    zeros = scope.constant(weights.input[2]) if operand(weights, 2) else np.zeros(1)
    if name != weights.output[0] or axis % len(shape) != wanted or zeros is None:
        return None
    return scales if node.op_type != "Conv" or len(np.unique(zeros)) == 1 else None


def _bias_fits(name: str, steps: Array, last: NodeProto, scope: Scope) -> bool:
    """Whether the bias means the same as a whole number of the accumulator's steps."""
    allowed = _NEGLIGIBLE * min(_result_steps(last, scope))
    if (bias := _dequantizer(name, scope)) is None:
        values = scope.constant(name)
        if values is None:  # an optimiser can round only a constant
            return last.op_type == "Add" and scope.stored(name) is None and scope.least_rank(name) > 1
        return bool(steps.max() / 2 <= allowed and np.abs(values).max(initial=0) < steps.min() * 2**30)
    if scope.element(bias.input[0]) != TensorProto.INT32:
        return True  # it is not taken into the kernel
    counts, scales = (scope.constant(each) for each in bias.input[:2])
    zeros = scope.constant(bias.input[2]) if operand(bias, 2) else np.zeros(1)
    if scales is None or zeros is None or zeros.any() or len({scales.size, steps.size} - {1}) > 1:
        return False
    drift = np.abs(scales.ravel() - steps.ravel())
    if (drift <= 1e-6 * steps.ravel()).all():
        return True
    return counts is not None and bool(drift.max() * np.abs(counts.astype(float)).max(initial=0) <= allowed)


@disables("MatMulIntegerToFloatFusion", "DynamicQuantizeMatMulFusion", at=("MatMulInteger",))
def scales_that_broadcast(node: NodeProto, scope: Scope) -> bool:
    """Scales or a bias that add an axis to the product lose it, and a scale for each row crashes the process."""
    shape = scope.shape(node.input[1])
    if shape is None or len(shape) != 2 or not scope.least_rank(node.input[0]):
        return True

    def columns(name: str) -> bool:
        return scope.shape(name) in ((), (1,), shape[1:])

    for scaling in (each for each in scope.readers(node, ["Cast"]) if each.op_type == "Mul"):
        for product in filter(None, (scope.source(name, "Mul") for name in scaling.input)):
            single = any(scope.shape(name) in ((), (1,)) for name in product.input)
            if not (single and all(map(columns, product.input))):
                return True
        for total in (each for each in scope.readers(scaling) if each.op_type == "Add"):
            others = [name for name in total.input if scope.origin(name) != scope.origin(scaling.output[0])]
            if any(scope.shape(name) != shape[1:] and not scope.depends_on(name, "MatMulInteger") for name in others):
                return True
    return False
