"""Arithmetic, comparisons, activations and changes of type."""

import math

import numpy as np
import pytest

from nnservice.model import Op, OperandType
from tests.ops.support import (
    ALL,
    BOOL8,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT32,
    LATE,
    NONE,
    QUANT8,
    RELU,
    RELU1,
    RELU6,
    SIGNED,
    cases,
    check,
    raw,
    real,
    single_op,
)

E = math.e
NUMBERS = [*ALL, INT32]
UNARY = [
    (Op.ABS, [*FLOATS, INT32], [-3, 0, 2], [3, 0, 2]),
    (Op.NEG, [*FLOATS, INT32], [-3, 0, 2], [3, 0, -2]),
    (Op.EXP, FLOATS, [-1, 0, 2], [1 / E, 1, E * E]),
    (Op.LOG, FLOATS, [0.5, 1, 4], [-math.log(2), 0, math.log(4)]),
    (Op.FLOOR, FLOATS, [-1.5, -1, 2.75], [-2, -1, 2]),
    (Op.SIN, FLOATS, [0, 1, -2], [0, 0.8414709848, -0.9092974268]),
    (Op.SQRT, FLOATS, [0, 2.25, 16], [0, 1.5, 4]),
    (Op.RSQRT, ALL, [0.25, 4, 16], [2, 0.5, 0.25]),
    (Op.LOGICAL_NOT, [BOOL8], [1, 0], [0, 1]),
    (Op.RELU, ALL, [-2, 0.5, 7], [0, 0.5, 7]),
    (Op.RELU1, ALL, [-2, 0.5, 7], [-1, 0.5, 1]),
    (Op.RELU6, ALL, [-2, 0.5, 7], [0, 0.5, 6]),
    (Op.HARD_SWISH, ALL, [-4, -1.5, 1.5, 5], [0, -0.375, 1.125, 5]),
]
# Each is given [[-7], [6]] and [2, -4, 6].
BINARY = [
    (Op.MAXIMUM, NUMBERS, [[2, -4, 6], [6, 6, 6]]),
    (Op.MINIMUM, NUMBERS, [[-7, -7, -7], [2, -4, 6]]),
    (Op.POW, [FLOAT32, LATE], [[49, 7**-4, 7**6], [36, 6**-4, 6**6]]),
    (Op.POW, [FLOAT16], [[49, 7**-4, math.inf], [36, 6**-4, 6**6]]),
    (Op.PRELU, ALL, [[-14, 28, -42], [6, 6, 6]]),
]
ARITHMETIC = [
    (Op.ADD, NUMBERS, [[-5, -11, -1], [8, 2, 12]]),
    (Op.SUB, NUMBERS, [[-9, -3, -13], [4, 10, 0]]),
    (Op.MUL, NUMBERS, [[-14, 28, -42], [12, -24, 36]]),
    (Op.DIV, FLOATS, [[-3.5, 1.75, -7 / 6], [3, -1.5, 1]]),
    (Op.DIV, [INT32], [[-4, 1, -2], [3, -2, 1]]),
]


@pytest.mark.parametrize(("op", "variant", "x", "y"), cases(UNARY))
def test_unary(client, op, variant, x, y):
    check(client, op, variant, real(x), gives=real(y))


@pytest.mark.parametrize(("op", "variant", "y"), cases(BINARY))
def test_binary_broadcasts_both_ways(client, op, variant, y):
    check(client, op, variant, real([[-7], [6]]), real([2, -4, 6]), gives=real(y))


@pytest.mark.parametrize(("op", "variant", "y"), cases(ARITHMETIC))
def test_arithmetic_broadcasts_both_ways(client, op, variant, y):
    check(client, op, variant, real([[-7], [6]]), real([2, -4, 6], constant=True), NONE, gives=real(y))


@pytest.mark.parametrize("variant", [FLOAT32, FLOAT16, QUANT8, SIGNED], ids=str)
@pytest.mark.parametrize(("activation", "y"), [(RELU, [0, 0.5, 9]), (RELU1, [-1, 0.5, 1]), (RELU6, [0, 0.5, 6])])
def test_fused_activation(client, variant, activation, y):
    check(client, Op.ADD, variant, real([-4, -0.5, 8]), real([1]), activation, gives=real(y))


def test_integer_division_survives_what_would_trap_the_processor(client):
    a, b = real([5, -(2**31), -(2**31), 2**31 - 1]), real([0, -1, 3, -2])
    (y,) = single_op(client, Op.DIV, INT32, a, b, NONE)
    assert y[[0, 2, 3]].tolist() == [0, -715827883, -(2**30)]


@pytest.mark.parametrize("variant", [QUANT8, SIGNED], ids=str)
@pytest.mark.parametrize(
    ("op", "tail", "y"),
    [(Op.ADD, [NONE], [-38, 4, 127]), (Op.SUB, [NONE], [42, -2, -73]), (Op.MAXIMUM, [], [2, 3, 100])],
)
def test_each_quantised_operand_has_its_own_scale(client, variant, op, tail, y):
    b = real([-40, 3, 100], variant=variant.quantized(1, 50))
    check(client, op, variant, real([2, 1, 27]), b, *tail, gives=real(y, variant=variant.quantized(0.5, 100)))


@pytest.mark.parametrize("variant", [FLOAT32, FLOAT16, QUANT8, SIGNED, INT32, BOOL8], ids=str)
@pytest.mark.parametrize(
    ("op", "y"),
    [
        (Op.EQUAL, [[1, 0], [0, 1]]),
        (Op.NOT_EQUAL, [[0, 1], [1, 0]]),
        (Op.GREATER, [[0, 0], [1, 0]]),
        (Op.GREATER_EQUAL, [[1, 0], [1, 1]]),
        (Op.LESS, [[0, 1], [0, 0]]),
        (Op.LESS_EQUAL, [[1, 1], [0, 1]]),
    ],
)
def test_comparison_is_of_real_values(client, variant, op, y):
    b = real([0, 1], variant=variant.quantized(0.5, 3))
    check(client, op, variant, real([[0], [1]]), b, gives=real(y, variant=BOOL8))


@pytest.mark.parametrize(("op", "y"), [(Op.LOGICAL_AND, [[0, 0], [0, 1]]), (Op.LOGICAL_OR, [[0, 1], [1, 1]])])
def test_logic(client, op, y):
    check(client, op, BOOL8, real([[0], [1]]), real([0, 1]), gives=real(y))


def test_any_byte_but_zero_is_true(client):
    a, b = (np.array(values, np.uint8).view(np.bool_) for values in ([2, 4, 0], [1, 255, 8]))
    (y,) = single_op(client, Op.EQUAL, LATE, a, b)
    assert y.view(np.uint8).tolist() == [1, 1, 0]


@pytest.mark.parametrize("variant", NUMBERS, ids=str)
def test_select(client, variant):
    b = real([4, 5, 6], variant=variant.quantized(1, 0))
    check(client, Op.SELECT, variant, real([1, 0, 1], variant=BOOL8), real([1, 2, -3]), b, gives=real([1, 5, -3]))


@pytest.mark.parametrize("variant", ALL, ids=str)
def test_logistic_and_tanh(client, variant):
    x = real([-30, 0, 1, 30])
    check(client, Op.LOGISTIC, variant, x, gives=real([0, 0.5, E / (E + 1), 1], variant=variant.quantized(1 / 256, 0)))
    check(client, Op.TANH, variant, x, gives=real([-1, 0, 0.7615941560, 1], variant=variant.quantized(1 / 128, 128)))


@pytest.mark.parametrize("variant", FLOATS, ids=str)
@pytest.mark.parametrize(("alpha", "y"), [(2.0, [2 / E - 2, 0, 1]), (-1.0, [0, 0, 2 - E])])
def test_elu(client, variant, alpha, y):
    check(client, Op.ELU, variant, real([-1, 0, 1]), alpha, gives=real(y))


@pytest.mark.parametrize(
    ("source", "x", "target", "y"),
    [
        (FLOAT32, [-1.9, 2.9], INT32, [-1, 2]),
        (FLOAT16, [-3, 7.75, 300], QUANT8, [0, 7, 255]),
        (INT32, [-3, 7, 2**31 - 1], QUANT8, [0, 7, 255]),
        (INT32, [-3, 2049], FLOAT16, [-3, 2048]),
        (QUANT8, [0, 1], FLOAT32, [120, 124]),
        (SIGNED, [0, -1], SIGNED, [-8, -12]),
        (BOOL8, [0, 1], BOOL8, [0, 1]),
    ],
    ids=str,
)
def test_cast_truncates_saturates_and_ignores_scales(client, source, x, target, y):
    (result,) = single_op(client, Op.CAST, source, real(x), out=target)
    assert (result.dtype, result.tolist()) == (target.dtype, y)


@pytest.mark.parametrize("source", [FLOAT32, FLOAT16], ids=str)
@pytest.mark.parametrize("target", [QUANT8, SIGNED], ids=str)
def test_quantize_rounds_ties_away_from_zero_and_saturates(client, source, target):
    x = real([-np.inf, -0.625, -0.125, 0.1, 0.125, 0.375, 0.625, 1e4])
    (y,) = single_op(client, Op.QUANTIZE, source, x, out=target)
    assert (y.astype(int) - target.zero_point).tolist() == [-120, -3, -1, 0, 1, 2, 3, 135]


@pytest.mark.parametrize("variant", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (raw([[0, 255]], np.uint8, scale=0.5, zero_point=5), [[-2.5, 125]]),
        (raw([[-128, 127]], np.int8, scale=0.5, zero_point=5), [[-66.5, 61]]),
        (raw([[-128, 127]], np.int8, scale=0.5, type=OperandType.TENSOR_QUANT8_SYMM), [[-64, 63.5]]),
        (raw([[-4, 4], [2, 1]], np.int8, scale=[0.5, 3], channel_dim=1), [[-2, 12], [1, 3]]),
    ],
)
def test_dequantize(client, variant, x, y):
    check(client, Op.DEQUANTIZE, variant, x, gives=real(y))
