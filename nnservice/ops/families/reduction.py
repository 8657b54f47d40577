"""Reductions and searches along axes."""

from typing import Any

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import ElementType, Shape
from nnservice.ops.declare import BOOL, FLOAT, INT, KEPT, QUANT8, UP_TO_4, T, Types, numbers, operation, scalar, tensor
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, resolve_axis


def reduced_shape(x: Value, axes: list[int], keep_dims: int) -> Shape:
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keep_dims > 0 or axis not in axes]
    return tuple(kept) or (1,)


def _reduction(types: Types, flag: T = T.BOOL, stored: bool = False) -> dict[str, Any]:
    return {
        "types": types,
        "inputs": [tensor("x", rank=UP_TO_4, stored=stored), numbers("axes"), scalar("keep_dims", flag)],
        "outputs": [tensor("y", quantization=KEPT)],
        "derive": {"axes": lambda x, axes: sorted({resolve_axis(axis, x.rank, "axes") for axis in axes})},
        "shape": reduced_shape,
        "pointwise": True,
    }


def _reduce(g: Graph, kind: str, x: Value, axes: list[int], y: Value, of_nothing: float) -> Term:
    if not x.size:
        return np.full(y.shape, of_nothing, x.element.dtype)
    keeps = y.rank == x.rank
    result = g.op(kind, x, axes, keepdims=int(keeps)) if axes else x
    return result if keeps or len(axes) < x.rank else g.reshape(result, y.shape)


def _numeric(op: Op, kind: str, types: Types, of_nothing: float) -> None:
    @operation(op, **_reduction(types))
    def reduce(g: Graph, x: Value, axes: list[int], y: Value) -> Term:
        return _reduce(g, kind, x, axes, y, of_nothing) if x.size else g.saturate(np.full(y.shape, of_nothing, "f"), y)


def _logical(op: Op, kind: str, of_nothing: bool) -> None:
    @operation(op, **_reduction(BOOL))
    def reduce(g: Graph, x: Value, axes: list[int], y: Value) -> Term:
        flags = Value(T.TENSOR_INT32, ElementType.INT32, x.shape, name=g.cast(x, ElementType.INT32))
        return g.cast(_reduce(g, kind, flags, axes, y, of_nothing), ElementType.BOOL)


_numeric(Op.REDUCE_SUM, "ReduceSum", FLOAT, 0)
_numeric(Op.REDUCE_MAX, "ReduceMax", FLOAT | QUANT8, -np.inf)
_numeric(Op.REDUCE_MIN, "ReduceMin", FLOAT | QUANT8, np.inf)
_logical(Op.REDUCE_ALL, "ReduceMin", True)
_logical(Op.REDUCE_ANY, "ReduceMax", False)


@operation(Op.REDUCE_PROD, **_reduction(FLOAT))
def reduce_prod(g: Graph, x: Value, axes: list[int], y: Value) -> Term:
    """As in Android's kernel, zero times anything is zero, even after the product has overflowed."""
    if not x.size:
        return np.ones(y.shape, np.float32)

    def count(flags: str) -> Term:
        ones = x.holding(g.cast(flags, ElementType.FLOAT32))
        return _reduce(g, "ReduceSum", ones, axes, y, 0)

    product = _reduce(g, "ReduceProd", x, axes, y, 1)
    has_zero = g.op("Greater", count(g.op("Equal", x, 0.0)), 0.0)
    underflowed = g.op("And", g.op("IsNaN", product), g.op("Equal", count(g.op("IsNaN", x)), 0.0))
    return g.op("Where", g.op("Or", has_zero, underflowed), 0.0, product)


@operation(
    Op.MEAN,
    **_reduction(FLOAT | QUANT8, T.INT32, stored=True) | {"outputs": [tensor("y", quantization=KEPT, stored=True)]},
)
def mean(g: Graph, x: Value, axes: list[int], y: Value) -> Term:
    spatial = axes == [2, 3] or (axes == [1, 2] and (x.type.is_quantized or x.permutation))
    if not (x.size and x.rank == 4 and spatial):
        return g.store(_reduce(g, "ReduceMean", g.real(x), axes, y, 0), y)
    # The end of many networks. As a pooling, it has an integer kernel, and takes the layout that convolutions leave.
    there, back = ((0, 3, 1, 2), (0, 2, 3, 1)) if axes == [1, 2] else (range(4), range(4))
    planes = x.transposed(there)
    pooled = g.store(g.op("GlobalAveragePool", g.real(planes)), y)
    return g.reshape(g.value(pooled, y, (*planes.shape[:2], 1, 1)).transposed(back), y.shape)


def search_shape(x: Value, axis: int) -> Shape:
    require(x.shape[axis], x, f"is empty along axis {axis}, but must have something to search")
    return reduced_shape(x, [axis], 0)


def _search(op: Op, kind: str) -> None:
    @operation(
        op,
        types=FLOAT | QUANT8 | INT,
        inputs=[tensor("x"), scalar("axis")],
        outputs=[tensor("y", INT)],
        derive={"axis": lambda x, axis: resolve_axis(axis, x.rank)},
        shape=search_shape,
    )
    def search(g: Graph, x: Value, axis: int) -> Term:
        return g.cast(g.op(kind, x, axis=axis, keepdims=int(x.rank == 1)), ElementType.INT32)


_search(Op.ARGMAX, "ArgMax")
_search(Op.ARGMIN, "ArgMin")


def top_shape(x: Value, k: int) -> Shape:
    require(k <= x.shape[-1], "k", f"is {k}, but must be at most {x.shape[-1]}, the last extent of 'x'")
    return *x.shape[:-1], k


@operation(
    Op.TOPK_V2,
    types=FLOAT | QUANT8 | INT,
    inputs=[tensor("x"), scalar("k", least=1)],
    outputs=[tensor("values", quantization=KEPT), tensor("indices", INT)],
    shape=top_shape,
)
def topk_v2(g: Graph, x: Value, k: int) -> list[Term]:
    # Of equal values ONNX puts the lower index first, and NNAPI the higher.
    last = x.shape[-1] - 1
    values, indices = g.multi("TopK", 2, g.slice(x, {x.rank - 1: range(last, -1, -1)}), [k])
    return [values, g.op("Sub", np.int32(last), g.cast(indices, ElementType.INT32))]
