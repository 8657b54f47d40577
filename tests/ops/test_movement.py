"""Operations that move values about."""

from dataclasses import replace

import numpy as np
import pytest

from nnservice.model import Op
from tests.ops.support import (
    ALL,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT32,
    LATE,
    LAYOUT,
    QUANT8,
    SIGNED,
    cases,
    check,
    image,
    real,
    single_op,
    with_nchw,
)

# Most of these share one path for all types, so each type appears with constant settings or with late ones.
SOME = [FLOAT32, replace(FLOAT16, name="float16-late", late=True), QUANT8, ALL[-1]]
WITH_INT = [*SOME, INT32]
M = real([[1, 2, 3], [4, 5, 6]])
SQUARE = image(np.arange(1, 17).reshape(4, 4))
BLOCKS = [[[1, 3], [9, 11]], [[2, 4], [10, 12]], [[5, 7], [13, 15]], [[6, 8], [14, 16]]]
DEEP = image([[[[1, 2, 3, 4, 5, 6, 7, 8]]]])
FLAT = image([[[[1, 2], [3, 4]], [[5, 6], [7, 8]]]])

TABLE = [
    (Op.RESHAPE, WITH_INT, [M, [-1, 2]], real([[1, 2], [3, 4], [5, 6]])),
    (Op.SQUEEZE, SOME, [real([[[1], [2]]]), [-1]], real([[1, 2]])),
    (Op.SQUEEZE, [FLOAT32], [real([[[1], [2]]]), None], real([1, 2])),
    (Op.SQUEEZE, [FLOAT32], [real([[7]]), None], real([7])),
    (Op.EXPAND_DIMS, WITH_INT, [real([1, 2]), -1], real([[1], [2]])),
    (Op.TRANSPOSE, SOME, [real([M.values]), [2, 0, 1]], real([[[1, 4]], [[2, 5]], [[3, 6]]])),
    (Op.TRANSPOSE, SOME, [real([M.values]), None], real([[[1], [4]], [[2], [5]], [[3], [6]]])),
    (Op.CONCATENATION, SOME, [M, real([[7], [8]]), 1], real([[1, 2, 3, 7], [4, 5, 6, 8]])),
    (Op.PACK, WITH_INT, [1, real([1, 2]), real([3, 4]), real([5, 6])], real([[1, 3, 5], [2, 4, 6]])),
    (Op.TILE, WITH_INT, [real([[1, 2]]), [2, 2]], real([[1, 2, 1, 2], [1, 2, 1, 2]])),
    (Op.SLICE, WITH_INT, [M, [1, 1], [1, -1]], real([[5, 6]])),
    (Op.SLICE, [FLOAT32, LATE], [M, [0, 3], [2, -1]], real(np.zeros((2, 0)))),
    (Op.STRIDED_SLICE, SOME, [M, [0, -1], [9, 0], [1, -2], 0, 2, 0], real([[3, 1], [6, 4]])),
    (Op.STRIDED_SLICE, [FLOAT32], [M, [1, 2], [2, 2], [1, 1], 2, 0, 1], real([4, 5])),
    (Op.STRIDED_SLICE, [FLOAT32], [M, [-1, 1], [0, 2], [1, 1], 0, 0, 3], real([5])),
    (Op.SPLIT, [FLOAT32, FLOAT16, SIGNED, INT32, LATE], [M, -2, 2], [real([[1, 2, 3]]), real([[4, 5, 6]])]),
    (Op.REVERSE, WITH_INT, [M, [1]], real([[3, 2, 1], [6, 5, 4]])),
    (Op.GATHER, WITH_INT, [M, -1, [[2], [0]]], real([[[3], [1]], [[6], [4]]])),
    (Op.GATHER, [FLOAT32, SIGNED], [M, 0, real([1, 1], variant=INT32)], real([[4, 5, 6], [4, 5, 6]])),
    (Op.PAD, SOME, [real([[1, 2]]), [[1, 0], [0, 1]]], real([[0, 0, 0], [1, 2, 0]])),
    (Op.PAD_V2, FLOATS, [real([1, 2]), [[1, 2]], 9.5], real([9.5, 1, 2, 9.5, 9.5])),
    (Op.PAD_V2, [QUANT8], [real([1, 2]), [[1, 0]], 132], real([3, 1, 2])),
    (Op.PAD_V2, [SIGNED, ALL[-1]], [real([1, 2]), [[1, 0]], -20], real([-3, 1, 2])),
    (Op.MIRROR_PAD, WITH_INT, [M, [[1, 0], [0, 2]], 0], real([[4, 5, 6, 5, 4], [1, 2, 3, 2, 1], [4, 5, 6, 5, 4]])),
    (Op.MIRROR_PAD, SOME, [real([1, 2, 3]), [[3, 2]], 1], real([3, 2, 1, 1, 2, 3, 3, 2])),
    (Op.FILL, FLOATS, [[2, 1], 1.5], real([[1.5], [1.5]])),
    (Op.FILL, [INT32], [[3], -4], real([-4, -4, -4])),
    (Op.CHANNEL_SHUFFLE, SOME, [real([[1, 2, 3, 4, 5, 6]]), 2, -1], real([[1, 4, 2, 5, 3, 6]])),
    (Op.DEPTH_TO_SPACE, with_nchw(SOME), [DEEP, 2, LAYOUT], FLAT),
    (Op.SPACE_TO_DEPTH, with_nchw(SOME), [FLAT, 2, LAYOUT], DEEP),
    (Op.BATCH_TO_SPACE_ND, with_nchw(SOME), [image(np.expand_dims(BLOCKS, 3)), [2, 2], LAYOUT], SQUARE),
    (Op.SPACE_TO_BATCH_ND, [FLOAT32], [SQUARE, [2, 2], [[0, 0], [0, 0]]], image(np.expand_dims(BLOCKS, 3))),
    (
        Op.SPACE_TO_BATCH_ND,
        with_nchw(SOME),
        [image([[1, 2, 3]]), [1, 2], [[0, 0], [1, 0]], LAYOUT],
        image([[[[0], [2]]], [[[1], [3]]]]),
    ),
]


@pytest.mark.parametrize(("op", "variant", "inputs", "y"), cases(TABLE))
def test_movement(client, op, variant, inputs, y):
    check(client, op, variant, *inputs, gives=y)


@pytest.mark.parametrize("variant", [QUANT8, SIGNED], ids=str)
def test_concatenation_requantises(client, variant):
    b = real([-100, 3, 100], variant=variant.quantized(1, 128), constant=True)
    check(client, Op.CONCATENATION, variant, real([0.25]), b, 0, gives=real([0.25, -30, 3, 33.75]))


@pytest.mark.parametrize("variant", [FLOAT32, SIGNED, LATE], ids=str)
def test_rank(client, variant):
    (y,) = single_op(client, Op.RANK, variant, real(np.zeros((2, 1, 3))))
    assert (y.shape, y.dtype, y) == ((), np.int32, 3)


@pytest.mark.parametrize("seed", range(12))
def test_strided_slice_takes_what_python_does(client, seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-9, 9, rng.integers(3, 7, 3))
    begin, end, strides = rng.integers(-8, 9, 3), rng.integers(-8, 9, 3), rng.choice([-2, -1, 1, 3], 3)
    begin_mask, end_mask = (int(mask) for mask in rng.integers(0, 8, 2) | rng.integers(0, 8, 2))
    cuts = [
        slice(None if begin_mask >> n & 1 else begin[n], None if end_mask >> n & 1 else end[n], strides[n])
        for n in range(3)
    ]
    inputs = real(x), begin, end, strides, begin_mask, end_mask, 0
    check(client, Op.STRIDED_SLICE, SOME[seed % 4], *inputs, gives=real(x[tuple(cuts)]))
