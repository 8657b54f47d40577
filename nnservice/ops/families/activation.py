"""Activation functions."""

from nnservice.model import Activation, Op
from nnservice.ops.declare import (
    FLOAT,
    KEPT,
    QUANT8,
    SIGNED_UNIT,
    UNIT,
    UP_TO_4,
    Quantization,
    float_scalar,
    pointwise,
    scalar,
    tensor,
)
from nnservice.ops.families.elementwise import X, Y, broadcast
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value

_INPUTS = [tensor("x", rank=UP_TO_4)]


def _clamp(op: Op, activation: Activation) -> None:
    @pointwise(op, types=FLOAT | QUANT8, inputs=_INPUTS, outputs=[tensor("y", quantization=KEPT)], stored=True)
    def clamp(g: Graph, x: Value) -> Term:
        return g.activate(x, activation, x)


def _squash(op: Op, kind: str, quantization: Quantization) -> None:
    outputs = [tensor("y", quantization=quantization)]
    pointwise(op, types=FLOAT | QUANT8, inputs=_INPUTS, outputs=outputs)(lambda g, x: g.op(kind, x))


_clamp(Op.RELU, Activation.RELU)
_clamp(Op.RELU1, Activation.RELU1)
_clamp(Op.RELU6, Activation.RELU6)
_squash(Op.LOGISTIC, "Sigmoid", UNIT)
_squash(Op.TANH, "Tanh", SIGNED_UNIT)


@pointwise(Op.HARD_SWISH, types=FLOAT | QUANT8, inputs=[X], outputs=[Y])
def hard_swish(g: Graph, x: Value) -> Term:
    return g.op("HardSwish", x)


@pointwise(Op.ELU, types=FLOAT, inputs=[X, scalar("alpha", float_scalar)], outputs=[Y])
def elu(g: Graph, x: Value, alpha: float) -> Term:
    if alpha >= 0:
        return g.op("Elu", x, alpha=alpha)
    # The specification's formula, max(0, x) + min(0, alpha * (exp(x) - 1)), is not ONNX's for a negative alpha.
    return g.op("Add", g.op("Relu", x), g.op("Min", g.op("Mul", g.op("Sub", g.op("Exp", x), 1.0), alpha), 0.0))


@pointwise(
    Op.PRELU, types=FLOAT | QUANT8, inputs=[X, tensor("alpha")], outputs=[Y], shape=lambda x, alpha: broadcast(x, alpha)
)
def prelu(g: Graph, x: Value, alpha: Value) -> Term:
    # ONNX's PRelu broadcasts only its slope, and ONNX Runtime's is slower than this, as it branches on each element.
    return g.op("Add", g.op("Relu", x), g.op("Mul", g.op("Min", x, 0.0), alpha))
