"""Softmax and the normalisations."""

import math

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import Shape
from nnservice.ops.declare import (
    FLOAT,
    LAYOUT,
    QUANT8,
    SIGNED_UNIT,
    UNIT,
    UP_TO_4,
    float_scalar,
    image,
    operation,
    pointwise,
    scalar,
    tensor,
    trailing,
)
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, resolve_axis

_X = tensor("x", rank=UP_TO_4)
_LAST_AXIS = trailing(scalar("axis", default=-1))
_BETA = scalar("beta", float_scalar)
_ALONG_AXIS = {"axis": lambda x, axis: resolve_axis(axis, x.rank)}
_LEAST_NORM = 1e-6  # Android's, which makes zeros of an all-zero vector


def softmax_shape(x: Value, beta: float) -> Shape:
    require(beta > 0, "beta", f"is {beta:g}, but must be above 0")
    return x.shape


def _logits(g: Graph, x: Value, beta: float, axis: int) -> Term:
    # Subtracting first keeps the differences between large inputs exact.
    return x if beta == 1 else g.op("Mul", g.op("Sub", x, g.op("ReduceMax", x, [axis])), beta)


@pointwise(
    Op.SOFTMAX,
    types=FLOAT | QUANT8,
    inputs=[_X, _BETA, _LAST_AXIS],
    outputs=[tensor("y", quantization=UNIT)],
    derive=_ALONG_AXIS,
    shape=softmax_shape,
)
def softmax(g: Graph, x: Value, beta: float, axis: int) -> Term:
    return g.op("Softmax", _logits(g, x, beta, axis), axis=axis)


@pointwise(
    Op.LOG_SOFTMAX,
    types=FLOAT,
    inputs=[tensor("x"), _BETA, scalar("axis")],
    outputs=[tensor("y")],
    derive=_ALONG_AXIS,
    shape=softmax_shape,
)
def log_softmax(g: Graph, x: Value, beta: float, axis: int) -> Term:
    return g.op("LogSoftmax", _logits(g, x, beta, axis), axis=axis)


@pointwise(
    Op.L2_NORMALIZATION,
    types=FLOAT | QUANT8,
    inputs=[_X, _LAST_AXIS],
    outputs=[tensor("y", quantization=SIGNED_UNIT)],
    derive=_ALONG_AXIS,
)
def l2_normalization(g: Graph, x: Value, axis: int) -> Term:
    norm = g.op("Sqrt", g.op("ReduceSum", g.op("Mul", x, x), [axis]))
    return g.op("Div", x, g.op("Max", norm, _LEAST_NORM))


@pointwise(
    Op.LOCAL_RESPONSE_NORMALIZATION,
    types=FLOAT,
    inputs=[
        _X,
        scalar("radius", least=0),
        scalar("bias", float_scalar),
        scalar("alpha", float_scalar),
        _BETA,
        _LAST_AXIS,
    ],
    outputs=[tensor("y")],
    derive=_ALONG_AXIS,
)
def local_response_normalization(
    g: Graph, x: Value, radius: int, bias: float, alpha: float, beta: float, axis: int
) -> Term:
    # ONNX's own LRN takes only axis 1, and engines refuse some of these parameters, so a pooling sums the squares.
    outer, extent, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    radius = min(radius, extent - 1)
    planes, reach = ((1, 1, outer, extent), (0, radius)) if inner == 1 else ((1, outer, extent, inner), (radius, 0))
    squares = g.reshape(g.op("Mul", x, x), planes)
    means = g.op("AveragePool", squares, kernel_shape=[2 * r + 1 for r in reach], pads=reach * 2, count_include_pad=1)
    base = g.op("Add", g.op("Mul", g.reshape(means, x.shape), alpha * (2 * radius + 1)), bias)
    return g.op("Mul", x, g.op("Pow", base, -beta))


@operation(
    Op.INSTANCE_NORMALIZATION,
    types=FLOAT,
    inputs=[image("x"), scalar("gamma", float_scalar), _BETA, scalar("epsilon", float_scalar), LAYOUT],
    outputs=[image("y")],
)
def instance_normalization(g: Graph, x: Value, gamma: float, beta: float, epsilon: float) -> Term:
    scales, offsets = (np.full(x.shape[1], value, np.float32) for value in (gamma, beta))
    return g.op("InstanceNormalization", x, scales, offsets, epsilon=epsilon)
