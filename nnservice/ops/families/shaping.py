"""Operations that make, join and reshape tensors, and leave their values alone."""

import math
from typing import Any

import numpy as np

from nnservice.model import Op, OperandType
from nnservice.model.limits import MAX_RANK
from nnservice.numerics.elements import Shape
from nnservice.ops.declare import (
    FLOAT,
    INT,
    KEPT,
    QUANT8,
    TENSORS,
    UP_TO_4,
    T,
    Types,
    float_scalar,
    many,
    numbers,
    operation,
    scalar,
    tensor,
)
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, require_shape, resolve_axis

X, X4 = tensor("x"), tensor("x", rank=UP_TO_4)
Y = tensor("y", quantization=KEPT)


def movement(types: Types, *inputs: Any, **rest: Any) -> dict[str, Any]:
    """The declaration of an operation that moves stored values about."""
    return {"types": types, "inputs": inputs, "outputs": [Y], "stored": True, "folds": True, **rest}


def require_one_each(x: Value, name: str, items: list[Any]) -> None:
    require(len(items) == x.rank, name, f"has {len(items)} entries, but must have {x.rank}, one for each axis of 'x'")


def reshape(g: Graph, x: Value, y: Value) -> Term:
    return g.reshape(x, y.shape)


def reshape_shape(x: Value, shape: list[int]) -> Shape:
    require(0 < len(shape) <= MAX_RANK, "shape", f"has {len(shape)} entries, but must have 1 to {MAX_RANK}")
    require(shape.count(-1) <= 1, "shape", f"is {shape}, but only one entry may be -1")
    rest = abs(math.prod(shape))
    resolved = tuple(x.size // rest if extent == -1 and rest else extent for extent in shape)
    fits = -1 not in resolved and math.prod(resolved) == x.size
    require(fits, "shape", f"is {shape}, but must describe the {x.size} elements of 'x'")
    return resolved


def squeeze_shape(x: Value, axes: list[int] | None) -> Shape:
    ones = {axis for axis, extent in enumerate(x.shape) if extent == 1}
    chosen = {resolve_axis(axis, x.rank, "axes") for axis in axes} if axes else ones
    for axis in chosen:
        require(axis in ones, "axes", f"names axis {axis}, whose extent is {x.shape[axis]} but must be 1")
    return tuple(extent for axis, extent in enumerate(x.shape) if axis not in chosen) or (1,)


def expand_dims_shape(x: Value, axis: int) -> Shape:
    axis = resolve_axis(axis, x.rank + 1)
    return *x.shape[:axis], 1, *x.shape[axis:]


operation(Op.RESHAPE, **movement(FLOAT | QUANT8 | INT, X4, numbers("shape", least=-1), shape=reshape_shape))(reshape)
operation(Op.SQUEEZE, **movement(FLOAT | QUANT8, X4, numbers("axes", optional=True), shape=squeeze_shape))(reshape)
operation(Op.EXPAND_DIMS, **movement(FLOAT | QUANT8 | INT, X, scalar("axis"), shape=expand_dims_shape))(reshape)


def permutation(x: Value, order: list[int] | None) -> list[int]:
    axes = list(range(x.rank))
    if not order:
        return axes[::-1]
    require_one_each(x, "order", order)
    require(sorted(order) == axes, "order", f"is {order}, but must hold each of {axes} once")
    return order


@operation(
    Op.TRANSPOSE,
    **movement(
        FLOAT | QUANT8,
        X4,
        numbers("order", optional=True),
        derive={"order": permutation},
        shape=lambda x, order: x.transposed(order).shape,
    ),
)
def transpose(x: Value, order: list[int]) -> Term:
    return x.transposed(order)


def concatenation_shape(xs: list[Value], axis: int) -> Shape:
    first = xs[0].shape
    require(axis < len(first), "axis", f"is {axis}, but must be below the rank, {len(first)}")
    for x in xs:
        require(x.rank == len(first), x, f"has rank {x.rank}, but the first input has {len(first)}")
        require_shape(x, (*first[:axis], x.shape[axis], *first[axis + 1 :]), "to join the first input")
    return *first[:axis], sum(x.shape[axis] for x in xs), *first[axis + 1 :]


@operation(
    Op.CONCATENATION,
    **movement(
        FLOAT | QUANT8,
        many(tensor("xs", rank=UP_TO_4)),
        scalar("axis", least=0),
        outputs=[tensor("y")],
        shape=concatenation_shape,
        folds=False,
    ),
)
def concatenation(g: Graph, xs: list[Value], axis: int, y: Value) -> Term:
    return g.concatenate([g.requantize(x, y) for x in xs if x.size], axis)


def pack_shape(xs: list[Value], axis: int) -> Shape:
    first = xs[0].shape
    require(axis <= len(first), "axis", f"is {axis}, but must be at most the rank, {len(first)}")
    for x in xs:
        require_shape(x, first, "as the first tensor has")
    return *first[:axis], len(xs), *first[axis:]


@operation(
    Op.PACK,
    **movement(FLOAT | QUANT8 | INT, scalar("axis", least=0), many(tensor("xs", quantization=KEPT)), shape=pack_shape),
)
def pack(g: Graph, xs: list[Value], axis: int) -> Term:
    return g.concatenate([g.reshaped(x, expand_dims_shape(x, axis)) for x in xs], axis)


def tile_shape(x: Value, multiples: list[int]) -> Shape:
    require_one_each(x, "multiples", multiples)
    return tuple(extent * times for extent, times in zip(x.shape, multiples, strict=True))


@operation(Op.TILE, **movement(FLOAT | QUANT8 | INT, X, numbers("multiples", least=0), shape=tile_shape))
def tile(g: Graph, x: Value, multiples: list[int], y: Value) -> Term:
    if x.data is not None:
        return np.tile(x.data, multiples)
    return x.renamed(g.op("Tile", x.name, [multiples[axis] for axis in x.lying]), dict(enumerate(y.shape)))


def fill_type(kind: OperandType) -> OperandType:
    return T.INT32 if kind in INT else float_scalar(kind)


def fill_shape(shape: list[int]) -> Shape:
    require(shape, "shape", "is empty, but must have at least one entry")
    return tuple(shape)


@operation(
    Op.FILL,
    **movement(FLOAT | INT, numbers("shape", least=0), tensor("value", fill_type, 0), shape=fill_shape, folds=False),
)
def fill(g: Graph, value: Value, y: Value) -> Term:
    return g.op("Expand", value, y.shape)


@operation(Op.RANK, **movement(TENSORS, X, outputs=[tensor("y", T.INT32, 0)], shape=lambda: ()))
def rank(x: Value) -> Term:
    return np.array(x.rank, np.int32)
