"""Convolutions, poolings and resizing: worked examples, then random ones against the specification's formulas."""

import itertools
import math

import numpy as np
import pytest

from nnservice.model import Op
from tests.ops.support import (
    ALL,
    FLOAT32,
    FLOATS,
    LAYOUT,
    NONE,
    RELU6,
    SAME,
    VALID,
    cases,
    check,
    image,
    raw,
    real,
    with_nchw,
)

ROW, GRID = image([[2, 4, 9]]), image([[1, 2], [3, 4]])
ONES, ZERO = real(np.ones((1, 1, 2, 1)), constant=True), real([0], constant=True)
TABLE = [
    # Counting the padding would give 4.5, not 9.
    (Op.AVERAGE_POOL_2D, with_nchw(ALL), [ROW, SAME, 2, 1, 2, 1, NONE, LAYOUT], image([[3, 9]])),
    (Op.AVERAGE_POOL_2D, [FLOAT32], [ROW, SAME, 1, 1, 2**30, 2**30, NONE], image([[5, 5, 5]])),
    (Op.MAX_POOL_2D, with_nchw(ALL), [image([[-2, -4, 9]]), 1, 0, 0, 0, 2, 1, 2, 1, RELU6, LAYOUT], image([[0, 6]])),
    (Op.L2_POOL_2D, with_nchw(FLOATS), [image([[1, 7, -3]]), SAME, 2, 1, 2, 1, NONE, LAYOUT], image([[5, 3]])),
    (Op.CONV_2D, FLOATS, [ROW, ONES, real([1]), SAME, 1, 1, NONE], image([[7, 14, 10]])),
    (Op.CONV_2D, [FLOAT32], [ROW, ONES, ZERO, VALID, 1, 1, NONE, False, 2, 1], image([[11]])),
    (
        Op.DEPTHWISE_CONV_2D,
        FLOATS,
        [image([[[[1, 10]]]]), real([[[[1, 2, 3, 4]]]]), real([0] * 4), VALID, 1, 1, 2, NONE],
        image([[[[1, 2, 30, 40]]]]),
    ),
    (Op.TRANSPOSE_CONV_2D, FLOATS, [ROW, ONES, ZERO, 0, 0, 0, 0, 1, 1, NONE, False], image([[2, 6, 13, 9]])),
    (
        Op.TRANSPOSE_CONV_2D,
        [FLOAT32],
        [image([[3]]), ONES, real([1]), [1, 1, 3, 1], SAME, 3, 1, NONE, False],
        image([[4, 4, 1]]),
    ),
    (Op.RESIZE_BILINEAR, [FLOAT32], [GRID, 4, 1], image([[1, 1.5, 2, 2]])),
    (Op.RESIZE_BILINEAR, ALL, [GRID, 3, 2, False, True, False], image([[1, 1.5, 2], [3, 3.5, 4]])),
    (Op.RESIZE_BILINEAR, ALL, [GRID, 2.0, 0.75, False, False, True], image([[2, 2.25, 2.75, 3]])),
    (Op.RESIZE_NEAREST_NEIGHBOR, ALL, [ROW, 1.5, 1.0, False], image([[2, 2, 4, 9]])),
    (Op.RESIZE_NEAREST_NEIGHBOR, [FLOAT32], [ROW, 5, 1, False, True, False], image([[2, 4, 4, 9, 9]])),
]


@pytest.mark.parametrize(("op", "variant", "inputs", "y"), cases(TABLE))
def test_worked_example(client, op, variant, inputs, y):
    check(client, op, variant, *inputs, gives=y)


def draws(variants, rounds=2):
    return pytest.mark.parametrize(("seed", "variant"), list(enumerate(with_nchw(variants) * rounds)), ids=str)


def numbers(rng, *shape):
    """Halves, which every variant holds exactly."""
    return rng.integers(-6, 7, shape) / 2


def random_padding(rng, extents, spans, strides):
    """The operation's padding inputs, and the cells before and after each axis that they mean."""
    form = rng.choice([0, SAME, VALID]) if all(np.less_equal(spans, extents)) else SAME
    if form == 0:
        (top, bottom), (left, right) = pads = [rng.integers(0, span, 2).tolist() for span in spans]
        return [left, right, top, bottom], pads
    needed = [max((math.ceil(e / s) - 1) * s + k - e, 0) for e, k, s in zip(extents, spans, strides, strict=True)]
    return [int(form)], [(n // 2, n - n // 2) if form == SAME else (0, 0) for n in needed]


def windows(x, pads, spans, strides, fill):
    """[batch, row, column, channel, window row, window column]"""
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(1, 2))[:, :: strides[0], :: strides[1]]


POOLINGS = {
    Op.AVERAGE_POOL_2D: np.nanmean,
    Op.MAX_POOL_2D: np.nanmax,
    Op.L2_POOL_2D: lambda cells, axis: np.sqrt(np.nanmean(cells**2, axis)),
}


@draws(ALL, 1)
@pytest.mark.parametrize("op", POOLINGS, ids=str)
def test_random_pooling(client, op, seed, variant):
    variant = FLOAT32 if op is Op.L2_POOL_2D and variant.scale else variant
    rng = np.random.default_rng([op, seed])
    x = numbers(rng, rng.integers(1, 3), *rng.integers(1, 9, 2), rng.integers(1, 20))
    size, strides = rng.integers(1, 6, 2).tolist(), rng.integers(1, 4, 2).tolist()
    padding, pads = random_padding(rng, x.shape[1:3], size, strides)
    y = POOLINGS[op](windows(x, pads, size, strides, np.nan), axis=(4, 5))
    check(client, op, variant, image(x), *padding, *strides[::-1], *size[::-1], NONE, LAYOUT, gives=image(y))


def weights_and_bias(rng, variant, kernel, bias, channel_dim):
    """As operands. Half of the quantised kernels have a scale for each channel."""
    if not variant.scale:
        return real(kernel, constant=True), real(bias, constant=True)
    if rng.integers(2):
        weights = real(kernel, constant=True, variant=variant.quantized(0.5, int(rng.integers(10, 240))))
        return weights, raw(bias / (variant.scale * 0.5), np.int32, scale=variant.scale * 0.5)
    scales = 2.0 ** -rng.integers(1, 6, len(bias))
    stored = np.moveaxis(np.moveaxis(kernel, channel_dim, -1) / scales, -1, channel_dim)
    return raw(stored, np.int8, scale=scales, channel_dim=channel_dim), raw(bias / (variant.scale * scales), np.int32)


@draws(ALL)
@pytest.mark.parametrize("op", [Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.GROUPED_CONV_2D], ids=str)
def test_random_convolution(client, op, seed, variant):
    rng = np.random.default_rng([op, seed])
    groups = 1 if op is Op.CONV_2D else int(rng.choice([1, 2, 3, 16]))
    depth, each = 1 if op is Op.DEPTHWISE_CONV_2D else rng.integers(1, 10), int(rng.integers(1, 4))
    size, strides = rng.integers(1, 4, 2), rng.integers(1, 4, 2).tolist()
    dilations = [1, 1] if op is Op.GROUPED_CONV_2D else rng.integers(1, 3, 2).tolist()
    x = numbers(rng, rng.integers(1, 3), *rng.integers(1, 9, 2), groups * depth)
    kernel, bias = numbers(rng, groups * each, *size, depth), numbers(rng, groups * each)
    spans = (size - 1) * dilations + 1
    padding, pads = random_padding(rng, x.shape[1:3], spans, strides)

    cells = windows(x, pads, spans, strides, 0)[..., :: dilations[0], :: dilations[1]]
    cells = cells.reshape(*cells.shape[:3], groups, depth, *size)
    y = np.einsum("nhwgcij,gqijc->nhwgq", cells, kernel.reshape(groups, each, *size, depth))
    y = y.reshape(*y.shape[:3], -1) + bias

    if op is Op.DEPTHWISE_CONV_2D:
        operands = weights_and_bias(rng, variant, kernel.transpose(3, 1, 2, 0), bias, 3)
    else:
        operands = weights_and_bias(rng, variant, kernel, bias, 0)
    extra = {Op.CONV_2D: [], Op.DEPTHWISE_CONV_2D: [each], Op.GROUPED_CONV_2D: [groups]}[op]
    settings = *padding, *strides[::-1], *extra, NONE, LAYOUT, *(() if op is Op.GROUPED_CONV_2D else dilations[::-1])
    check(client, op, variant, image(x), *operands, *settings, gives=image(y, variant=variant.quantized(0.3, 131)))


@draws(ALL)
def test_random_transposed_convolution(client, seed, variant):
    rng = np.random.default_rng(seed)
    x = numbers(rng, rng.integers(1, 3), *rng.integers(3, 6, 2), rng.integers(1, 5))
    kernel = numbers(rng, rng.integers(1, 4), *rng.integers(1, 5, 2), x.shape[3])
    bias, strides = numbers(rng, len(kernel)), rng.integers(1, 4, 2)
    extents, size = np.array(x.shape[1:3]), np.array(kernel.shape[1:3])
    full = (extents - 1) * strides + size
    canvas = np.zeros((len(x), *(full + strides), len(kernel)))
    for row, column in np.ndindex(*extents):
        top, left = row * strides[0], column * strides[1]
        canvas[:, top : top + size[0], left : left + size[1]] += np.einsum("nc,oijc->nijo", x[:, row, column], kernel)

    if form := seed % 3:
        wanted = extents * strides - rng.integers(0, strides) if form == SAME else full + rng.integers(0, strides)
        before = np.maximum(full - wanted, 0) // 2
        padding = [[len(x), len(kernel), *wanted] if variant.nchw else [len(x), *wanted, len(kernel)], form]
    else:
        before, after = rng.integers(0, 2, (2, 2))
        wanted, padding = full - before - after, [before[1], after[1], before[0], after[0]]
    y = canvas[:, before[0] :, before[1] :][:, : wanted[0], : wanted[1]] + bias

    inputs = image(x), *weights_and_bias(rng, variant, kernel, bias, 0), *padding, *strides[::-1], NONE, LAYOUT
    check(client, Op.TRANSPOSE_CONV_2D, variant, *inputs, gives=image(y, variant=variant.quantized(0.3, 131)))


def source(cell, extent, size, align_corners, half_pixel):
    scale = (extent - 1) / (size - 1) if align_corners and size > 1 else extent / size
    return (cell + 0.5 * half_pixel) * scale


@draws(ALL, 1)
@pytest.mark.parametrize("op", [Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR], ids=str)
def test_random_resize(client, op, seed, variant):
    rng = np.random.default_rng([op, seed])
    flags = align_corners, half_pixel = [(False, False), (True, False), (False, True)][(seed + seed // 6) % 3]
    y = x = numbers(rng, 2, *rng.integers(1, 7, 2), 3)
    sizes = (rng.choice([1, 2, 4, 8], 2) + align_corners).tolist()  # so that no position is lost to rounding
    for (axis, size), extent in zip(enumerate(sizes, 1), x.shape[1:3], strict=True):
        mix = np.zeros((size, extent))
        for cell, other in itertools.product(range(size), range(extent)):
            at = source(cell, extent, size, *flags)
            if op is Op.RESIZE_BILINEAR:
                mix[cell, other] = max(0, 1 - abs(np.clip(at - 0.5 * half_pixel, 0, extent - 1) - other))
            else:
                mix[cell, other] = other == min(math.floor(at + 0.5 * align_corners), extent - 1)
        y = np.moveaxis(np.tensordot(mix, y, (1, axis)), 0, axis)
    check(client, op, variant, image(x), *sizes[::-1], LAYOUT, *flags, gives=image(y))
