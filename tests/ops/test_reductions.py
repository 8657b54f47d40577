"""Reductions, searches, normalisations and matrix products."""

import math

import numpy as np
import pytest

from nnservice.model import Op
from tests.ops.support import (
    ALL,
    BOOL8,
    FLOAT32,
    FLOATS,
    INT32,
    LAYOUT,
    NONE,
    QUANT8,
    RELU,
    SIGNED,
    cases,
    check,
    image,
    raw,
    real,
    with_nchw,
)

M = real([[1, -2, 4], [4, 5, 4]])
FLAGS = real([[1, 0], [1, 1]])
PLANES = np.array([[1, 10], [2, 20], [3, 30], [6, 60]]).reshape(1, 2, 2, 2)
TABLE = [
    (Op.MEAN, ALL, [M, [0], 0], real([2.5, 1.5, 4])),
    (Op.MEAN, [FLOAT32], [M, [0, -1, 1], 0], real([16 / 6])),
    (Op.MEAN, [FLOAT32, SIGNED], [real(PLANES / 2), [2, 1], 1], real([[[[1.5, 15]]]])),
    (Op.MEAN, [QUANT8], [real(PLANES / 2), [1, 2], -1], real([[1.5, 15]])),
    (Op.REDUCE_SUM, FLOATS, [M, [-1], True], real([[3], [13]])),
    (Op.REDUCE_PROD, FLOATS, [M, [0], False], real([4, -10, 16])),
    (Op.REDUCE_PROD, [FLOAT32], [real([[1e30, 1e30, 0], [np.nan, 0, 1], [2, 3, 4]]), [1], False], real([0, 0, 24])),
    (Op.REDUCE_PROD, [FLOAT32], [real([1e-30, 1e-30, np.inf]), [0], False], real([0])),
    (Op.REDUCE_MAX, ALL, [M, [1], False], real([4, 5])),
    (Op.REDUCE_MIN, ALL, [M, [0, 1], False], real([-2])),
    (Op.REDUCE_ALL, [BOOL8], [FLAGS, [0], False], real([1, 0])),
    (Op.REDUCE_ANY, [BOOL8], [FLAGS, [0, 1], True], real([[1]])),
    (Op.ARGMAX, [*ALL, INT32], [M, 0], real([1, 1, 0], variant=INT32)),
    (Op.ARGMIN, [*ALL, INT32], [M, -1], real([1, 0], variant=INT32)),
    (Op.ARGMAX, [FLOAT32], [real([1, 3, 2]), 0], real([1], variant=INT32)),
    (Op.TOPK_V2, [*ALL, INT32], [M, 2], [real([[4, 1], [5, 4]]), real([[2, 0], [1, 2]], variant=INT32)]),
    (Op.LOG_SOFTMAX, FLOATS, [real([[0], [1]]), 2.0, 0], real(np.array([[0], [2]]) - math.log(1 + math.e**2))),
    (Op.LOCAL_RESPONSE_NORMALIZATION, FLOATS, [real([1, 2, 3]), 1, 2.0, 0.5, 1.0], real([1 / 4.5, 2 / 9, 3 / 8.5])),
    (
        Op.LOCAL_RESPONSE_NORMALIZATION,
        [FLOAT32],
        [real([[3, 0], [4, 0]]), 9, 11.0, 1.0, 0.5, 0],
        real([[0.5, 0], [2 / 3, 0]]),
    ),
    (
        Op.INSTANCE_NORMALIZATION,
        with_nchw(FLOATS),
        [image([[[[1, 5], [7, 5]]]]), 2.0, 10.0, 7.0, LAYOUT],  # the first channel's variance is 9
        image([[[[8.5, 10], [11.5, 10]]]]),
    ),
    (Op.BATCH_MATMUL, [*FLOATS, SIGNED, ALL[-1], INT32], [M, real([[1], [2], [0]]), False, False], real([[-3], [14]])),
    (
        Op.BATCH_MATMUL,
        [FLOAT32, SIGNED],
        [real([[[1], [2]], [[3], [4]]]), real([[[1, 2]], [[0, -1]]]), True, True],
        real([[[5]], [[-4]]]),
    ),
    (Op.BATCH_MATMUL, [FLOAT32], [real([[1, 2]]), real([[3], [4]])], real([[11]])),
]


@pytest.mark.parametrize(("op", "variant", "inputs", "y"), cases(TABLE))
def test_worked_example(client, op, variant, inputs, y):
    check(client, op, variant, *inputs, gives=y)


@pytest.mark.parametrize("variant", ALL, ids=str)
@pytest.mark.parametrize(("beta", "axis"), [(1.0, [0]), (0.5, [])])
def test_softmax(client, variant, beta, axis):
    x = np.array([[1, 2, -3], [0, 2, 4]])
    powers = np.exp(x * beta)
    y = powers / powers.sum(axis=axis[0] if axis else -1, keepdims=True)
    check(client, Op.SOFTMAX, variant, real(x), beta, *axis, gives=real(y, variant=variant.quantized(1 / 256, 0)))


def test_softmax_keeps_small_differences_between_large_inputs(client):
    first = 1 / (1 + math.exp(float(np.float32(0.3))))
    check(client, Op.SOFTMAX, FLOAT32, real([[1e6, 1e6 + 1]]), 0.3, gives=real([[first, 1 - first]]))


@pytest.mark.parametrize("variant", ALL, ids=str)
def test_l2_normalization_leaves_zeros_as_zeros(client, variant):
    y = real([[0.6, 0, 1], [-0.8, 0, 0]], variant=variant.quantized(1 / 128, 128))
    check(client, Op.L2_NORMALIZATION, variant, real([[3, 0, 2], [-4, 0, 0]]), 0, gives=y)


@pytest.mark.parametrize("variant", ALL, ids=str)
def test_fully_connected_flattens_its_input(client, variant):
    weights = real([[1, 2], [-1, 0.5], [0, 3]], constant=True)
    bias = raw([16, 0, -32], np.int32, scale=1 / 16) if variant.scale else real([1, 0, -2], constant=True)
    x = real([[[1, 2, -3, 4]]])
    check(client, Op.FULLY_CONNECTED, variant, x, weights, bias, RELU, gives=real([[6, 0, 4], [6, 5, 10]]))


@pytest.mark.parametrize("variant", [QUANT8, SIGNED, ALL[-1]], ids=str)
def test_products_of_extreme_values_do_not_saturate(client, variant):
    variant = variant.quantized(1, 0)
    weights = real(np.full((2, 64), [[127], [-128]]), variant=variant.quantized(1, 128), constant=True)
    y = real([[255 * 127 * 64, -255 * 128 * 64]], variant=variant.quantized(255 * 64, 128))
    bias = raw([0, 0], np.int32, scale=1.0)
    check(client, Op.FULLY_CONNECTED, variant, real(np.full((1, 64), 255)), weights, bias, NONE, gives=y)
