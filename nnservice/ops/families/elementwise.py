"""Arithmetic, comparisons and logic, element by element, with broadcasting."""

from itertools import zip_longest

import numpy as np

from nnservice.model import Activation, Op
from nnservice.numerics.elements import ElementType, Shape
from nnservice.ops.declare import ACTIVATION, BOOL, FLOAT, INT, QUANT8, UP_TO_4, Param, Types, pointwise, tensor
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, require_shape

NUMBERS = FLOAT | QUANT8 | INT
X, Y = tensor("x"), tensor("y")
A_AND_B = [tensor("a"), tensor("b")]


def broadcast(a: Value, b: Value) -> Shape:
    pairs = list(zip_longest(a.shape[::-1], b.shape[::-1], fillvalue=1))[::-1]
    found = f"has shape {list(b.shape)}, which does not broadcast with {list(a.shape)}"
    require(all(p == q or 1 in (p, q) for p, q in pairs), b, f"{found}: from the last, extents must be equal or 1")
    return tuple(q if p == 1 else p for p, q in pairs)


def _unary(op: Op, kind: str, types: Types, x: Param = X) -> None:
    pointwise(op, types=types, inputs=[x], outputs=[Y])(lambda g, x: g.op(kind, x))


def _binary(op: Op, kind: str, types: Types) -> None:
    pointwise(op, types=types, inputs=A_AND_B, outputs=[Y], shape=broadcast)(lambda g, a, b: g.op(kind, a, b))


_unary(Op.ABS, "Abs", FLOAT | INT)
_unary(Op.EXP, "Exp", FLOAT)
_unary(Op.FLOOR, "Floor", FLOAT, tensor("x", rank=UP_TO_4))
_unary(Op.LOG, "Log", FLOAT)
_unary(Op.LOGICAL_NOT, "Not", BOOL)
_unary(Op.NEG, "Neg", FLOAT | INT)
_unary(Op.SIN, "Sin", FLOAT)
_unary(Op.SQRT, "Sqrt", FLOAT)
_binary(Op.LOGICAL_AND, "And", BOOL)
_binary(Op.LOGICAL_OR, "Or", BOOL)
_binary(Op.MAXIMUM, "Max", NUMBERS)
_binary(Op.MINIMUM, "Min", NUMBERS)
_binary(Op.POW, "Pow", FLOAT)


@pointwise(Op.RSQRT, types=FLOAT | QUANT8, inputs=[X], outputs=[Y])
def rsqrt(g: Graph, x: Value, y: Value) -> Term:
    return g.saturate(g.op("Reciprocal", g.op("Sqrt", x)), y)


def arithmetic_shape(a: Value, b: Value, activation: int) -> Shape:
    is_integer = a.type in INT
    require(
        not is_integer or activation == Activation.NONE,
        "activation",
        f"is {activation}, but for {a.type} must be 0 (NONE)",
    )
    return broadcast(a, b)


def check_product_scale(a: Value, b: Value, y: Value) -> None:
    least = np.float32(a.scale) * np.float32(b.scale)
    found = f"has scale {y.scale:.9g}, but must have more than {least:.9g}, the product of the inputs' scales"
    require(not y.type.is_quantized or y.scale > least, y, found)


_ARITHMETIC = {
    "inputs": [tensor("a", rank=UP_TO_4), tensor("b", rank=UP_TO_4), ACTIVATION],
    "outputs": [Y],
    "shape": arithmetic_shape,
}
pointwise(Op.ADD, types=NUMBERS, **_ARITHMETIC)(lambda g, a, b: g.op("Add", a, b))
pointwise(Op.SUB, types=NUMBERS, **_ARITHMETIC)(lambda g, a, b: g.op("Sub", a, b))
pointwise(Op.MUL, types=NUMBERS, check=check_product_scale, **_ARITHMETIC)(lambda g, a, b: g.op("Mul", a, b))


@pointwise(Op.DIV, types=FLOAT | INT, **_ARITHMETIC)
def div(g: Graph, a: Value, b: Value) -> Term:
    if a.type not in INT:
        return g.op("Div", a, b)
    # Integers round down. A processor traps on a zero divisor, which here gives 0, and in 32 bits on -2^31 / -1.
    top, bottom = g.cast(a, ElementType.INT64), g.cast(b, ElementType.INT64)
    is_zero = g.op("Equal", bottom, np.int64(0))
    top, bottom = g.op("Where", is_zero, np.int64(0), top), g.op("Where", is_zero, np.int64(1), bottom)
    return g.cast(g.op("Div", g.op("Sub", top, g.op("Mod", top, bottom)), bottom), ElementType.INT32)


def _comparison(op: Op, kind: str, negated: bool = False) -> None:
    @pointwise(op, types=NUMBERS | BOOL, inputs=A_AND_B, outputs=[tensor("y", BOOL)], shape=broadcast)
    def compare(g: Graph, a: Value, b: Value) -> Term:
        result = g.op(kind, *(g.cast(x, ElementType.INT32) if x.type in BOOL else x for x in (a, b)))
        return g.op("Not", result) if negated else result


_comparison(Op.EQUAL, "Equal")
_comparison(Op.NOT_EQUAL, "Equal", negated=True)
_comparison(Op.GREATER, "Greater")
_comparison(Op.GREATER_EQUAL, "GreaterOrEqual")
_comparison(Op.LESS, "Less")
_comparison(Op.LESS_EQUAL, "LessOrEqual")


def select_shape(condition: Value, a: Value, b: Value) -> Shape:
    for value in a, b:
        require_shape(value, condition.shape, "as 'condition' has")
    return condition.shape


@pointwise(
    Op.SELECT, types=NUMBERS, inputs=[tensor("condition", BOOL), *A_AND_B], outputs=[Y], shape=select_shape, stored=True
)
def select(g: Graph, condition: Value, a: Value, b: Value, y: Value) -> Term:
    return g.op("Where", condition, g.requantize(a, y), g.requantize(b, y))
