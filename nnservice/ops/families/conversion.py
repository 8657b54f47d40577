"""Changes of type."""

from dataclasses import replace

import numpy as np

from nnservice.model import Op, OperandType
from nnservice.numerics.elements import ElementType
from nnservice.ops.declare import FLOAT, INT, QUANT8, TENSORS, UP_TO_4, T, Types, pointwise, tensor
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value

_CONVERTIBLE = FLOAT | INT | {T.TENSOR_QUANT8_ASYMM}


def cast_types(kind: OperandType) -> Types:
    return _CONVERTIBLE if kind in _CONVERTIBLE else frozenset({kind})


@pointwise(
    Op.CAST,
    types=TENSORS - {T.TENSOR_QUANT8_SYMM_PER_CHANNEL},
    inputs=[tensor("x")],
    outputs=[tensor("y", cast_types)],
    stored=True,
)
def cast(g: Graph, x: Value, y: Value) -> Term:
    if x.type is y.type:
        return x
    if y.type is T.TENSOR_QUANT8_ASYMM:
        return g.cast(g.op("Clip", g.cast(x, ElementType.FLOAT32), 0.0, 255.0), y.element)
    return g.cast(x, y.element)


@pointwise(Op.QUANTIZE, types=FLOAT, inputs=[tensor("x")], outputs=[tensor("y", QUANT8, stored=True)])
def quantize(g: Graph, x: Value, y: Value) -> Term:
    # ONNX rounds ties to even. A scale smaller in its last place sends them away from zero, as NNAPI does.
    return g.store(g.saturate(x, y), replace(y, scale=y.scale * (1 - float(np.finfo(np.float32).eps))))


@pointwise(
    Op.DEQUANTIZE,
    types=QUANT8 | {T.TENSOR_QUANT8_SYMM, T.TENSOR_QUANT8_SYMM_PER_CHANNEL},
    inputs=[tensor("x", rank=UP_TO_4, stored=True)],
    outputs=[tensor("y", FLOAT)],
)
def dequantize(g: Graph, x: Value) -> Term:
    return g.dequantize(x)
