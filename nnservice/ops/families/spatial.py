"""Operations that rearrange or resize images."""

import math
from typing import Any

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import Array, Shape
from nnservice.ops.declare import (
    FLOAT,
    KEPT,
    LAYOUT,
    QUANT8,
    Param,
    T,
    float_scalar,
    image,
    numbers,
    operation,
    scalar,
    trailing,
)
from nnservice.ops.families.shaping import X4, movement
from nnservice.ops.families.slicing import PADDINGS, pad_with, require_pairs
from nnservice.ops.graph import Graph, Term
from nnservice.ops.value import Value, require, resolve_axis
from nnservice.ops.window import require_image

_Y = image("y", quantization=KEPT)
_BLOCK, _BLOCKS = scalar("block", least=1), numbers("blocks", least=1)


def _rearrangement(*inputs: Param, **rest: Any) -> dict[str, Any]:
    return movement(FLOAT | QUANT8, image("x"), *inputs, trailing(LAYOUT), outputs=[_Y], **rest)


def _rearrange(g: Graph, x: Value, source: str, target: str, /, **extents: int) -> Value:
    """Split axes and merge them again. Each word is an axis, and its letters are its factors, slowest first."""
    for word, extent in zip(source.split(), x.shape, strict=True):
        rest = extent // math.prod(extents.get(letter, 1) for letter in word)
        extents = dict.fromkeys(word, rest) | extents
    order = x.lying
    before, after = ([pattern.split()[axis] for axis in order] for pattern in (source, target))
    letters = "".join(before)
    factors = g.reshape(x.transposed(order), [extents[letter] for letter in letters])
    moved = g.transpose(factors, [letters.index(letter) for letter in "".join(after)])
    shape = tuple(math.prod(extents[letter] for letter in word) for word in after)
    return g.value(g.reshape(moved, shape), x, shape).transposed(np.argsort(order).tolist())


def _divided(extent: int, divisor: int, what: str, culprit: str) -> int:
    require(extent % divisor == 0, culprit, f"gives a factor of {divisor}, but that must divide {what}, {extent}")
    return extent // divisor


def depth_to_space_shape(x: Value, block: int) -> Shape:
    n, c, h, w = x.shape
    return n, _divided(c, block * block, "the depth", "block"), h * block, w * block


@operation(Op.DEPTH_TO_SPACE, **_rearrangement(_BLOCK, shape=depth_to_space_shape))
def depth_to_space(g: Graph, x: Value, block: int) -> Term:
    return _rearrange(g, x, "n ijc h w", "n c hi wj", i=block, j=block)


def space_to_depth_shape(x: Value, block: int) -> Shape:
    n, c, h, w = x.shape
    return n, c * block * block, _divided(h, block, "the height", "block"), _divided(w, block, "the width", "block")


@operation(Op.SPACE_TO_DEPTH, **_rearrangement(_BLOCK, shape=space_to_depth_shape))
def space_to_depth(g: Graph, x: Value, block: int) -> Term:
    return _rearrange(g, x, "n c hi wj", "n ijc h w", i=block, j=block)


def _two(blocks: list[int]) -> list[int]:
    require(len(blocks) == 2, "blocks", f"has {len(blocks)} entries, but must have 2")
    return blocks


def batch_to_space_shape(x: Value, blocks: list[int]) -> Shape:
    (n, c, h, w), (i, j) = x.shape, _two(blocks)
    return _divided(n, i * j, "the batch", "blocks"), c, h * i, w * j


@operation(Op.BATCH_TO_SPACE_ND, **_rearrangement(_BLOCKS, shape=batch_to_space_shape))
def batch_to_space_nd(g: Graph, x: Value, blocks: list[int]) -> Term:
    return _rearrange(g, x, "ijn c h w", "n c hi wj", i=blocks[0], j=blocks[1])


def space_to_batch_shape(x: Value, blocks: list[int], paddings: list[list[int]]) -> Shape:
    (n, c, h, w), (i, j) = x.shape, _two(blocks)
    require_pairs(paddings, 2)
    height = _divided(h + sum(paddings[0]), i, "the padded height", "blocks")
    return n * i * j, c, height, _divided(w + sum(paddings[1]), j, "the padded width", "blocks")


@operation(Op.SPACE_TO_BATCH_ND, **_rearrangement(_BLOCKS, PADDINGS, shape=space_to_batch_shape))
def space_to_batch_nd(g: Graph, x: Value, blocks: list[int], paddings: list[list[int]]) -> Term:
    padded = pad_with(g, x, [[0, 0], [0, 0], *paddings], x.zero_point)
    return _rearrange(g, padded, "n c hi wj", "ijn c h w", i=blocks[0], j=blocks[1])


def channel_shuffle_shape(x: Value, groups: int, axis: int) -> Shape:
    _divided(x.shape[resolve_axis(axis, x.rank)], groups, "the extent", "groups")
    return x.shape


@operation(
    Op.CHANNEL_SHUFFLE,
    **movement(FLOAT | QUANT8, X4, scalar("groups", least=1), scalar("axis"), shape=channel_shuffle_shape),
)
def channel_shuffle(g: Graph, x: Value, groups: int, axis: int) -> Term:
    words = " ".join("abcd"[: x.rank])
    return _rearrange(g, x, *(words.replace(words.split()[axis], both) for both in ("gk", "kg")), g=groups)


def resized_shape(x: Value, align_corners: bool, half_pixel_centers: bool, **settings: Any) -> Shape:
    require_image(x)
    require(not (align_corners and half_pixel_centers), "align_corners", "must be false with 'half_pixel_centers'")
    extents = []
    for name, extent in zip(("height", "width"), x.shape[2:], strict=True):
        size, factor = settings[name], settings[f"{name}_scale"]
        if size is None:
            with np.errstate(over="ignore"):
                size = np.floor(np.float32(extent) * np.float32(factor))
            require(1 <= size < 2**31, f"{name}_scale", f"is {factor:g}, but must give a {name} from 1 to 2^31 - 1")
        extents.append(int(size))
    return *x.shape[:2], *extents


def _resizing(*layout: Any) -> dict[str, Any]:
    options = [trailing(scalar(name, T.BOOL, default=False)) for name in ("align_corners", "half_pixel_centers")]
    sizes = [scalar(name, least=1) for name in ("width", "height")]
    factors = [scalar(name, float_scalar) for name in ("width_scale", "height_scale")]
    return {
        "types": FLOAT | QUANT8,
        "inputs": [image("x"), *sizes, *layout, *options],
        "alternative": [image("x"), *factors, *layout, *options],
        "outputs": [_Y],
        "shape": resized_shape,
    }


@operation(Op.RESIZE_BILINEAR, **_resizing(trailing(LAYOUT)), stored=True)
def resize_bilinear(g: Graph, x: Value, align_corners: bool, half_pixel_centers: bool, y: Value) -> Term:
    mode = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    # ONNX Runtime moves this one transposition past a Resize, and then has no kernel for the axes that are resized.
    order = (0, 1, 3, 2) if x.permutation == (0, 2, 3, 1) else (0, 1, 2, 3)
    real, resized = g.real(x.transposed(order)), y.transposed(order)
    how = {"mode": "linear", "coordinate_transformation_mode": mode, "keep_aspect_ratio_policy": "stretch"}
    result = g.op("Resize", real, None, None, resized.shape, **how)
    return g.value(g.store(result, y), y, resized.shape).transposed(order)


def _nearest(extent: int, size: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """The source of each output cell. In float32 and in Android's order, which decides the cells on a boundary."""
    ends = 1 if align_corners and size > 1 else 0
    centres = np.arange(size, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)
    places = (centres * (np.float32(extent - ends) / np.float32(size - ends))).astype(np.float64)
    return np.minimum(np.floor(places + 0.5 * align_corners), extent - 1).astype(np.int64)


@operation(Op.RESIZE_NEAREST_NEIGHBOR, **_resizing(LAYOUT), stored=True, folds=True)
def resize_nearest_neighbor(g: Graph, x: Value, align_corners: bool, half_pixel_centers: bool, y: Value) -> Term:
    for axis in 3, 2:
        x = g.take(x, _nearest(x.shape[axis], y.shape[axis], align_corners, half_pixel_centers), axis)
    return x
