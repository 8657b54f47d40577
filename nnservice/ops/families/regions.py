"""Reading a feature map or heat map inside boxes.

These are kernels. ONNX's RoiAlign has one sampling ratio for both axes, and no operator there can refuse a bad box.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nnservice.model import Op
from nnservice.numerics.elements import Array, ElementType, Shape
from nnservice.ops import boxes as geometry
from nnservice.ops.boxes import coordinates, indices
from nnservice.ops.declare import FLOAT, KEPT, LAYOUT, QUANT8, Runtime, float_scalar, image, kernel, scalar, tensor
from nnservice.ops.value import Value, require, require_shape

_MAX_SAMPLES = 1 << 16  # along one axis of one box
_BATCH = 64  # boxes whose weights are worked out together
_MAX_SHIFT = 1.5  # cells by which a keypoint may leave the heat map's maximum

_REGIONS = [
    image("x"),
    coordinates("boxes"),
    indices("batches"),
    scalar("height", least=1),
    scalar("width", least=1),
    scalar("stride_y", float_scalar),
    scalar("stride_x", float_scalar),
]


def _region_shape(x: Value, boxes: Value, batches: Value, height: int, width: int, **rest: Any) -> Shape:
    require(x.size, x, "is empty, but a feature map must not be")
    require_shape(boxes, (boxes.shape[0], 4))
    require_shape(batches, boxes.shape[:1], "one for each box")
    for axis, bins in (("y", height), ("x", width)):
        stride, samples = rest[f"stride_{axis}"], rest.get(f"samples_{axis}", 0)
        require(stride > 0, f"stride_{axis}", f"is {stride}, but must be above 0")
        most = max(_MAX_SAMPLES // bins, 1)
        require(samples <= most, f"samples_{axis}", f"is {samples}, but the limit for {bins} bins is {most}")
    return boxes.shape[0], x.shape[1], height, width


def _on_map(x: Value, boxes: Value, stride_y: float, stride_x: float) -> Array:
    """The boxes in the feature map's coordinates."""
    rows = geometry.corners(boxes)
    scaled: Array = rows * (1 / np.array([stride_x, stride_y] * 2, np.float32))
    height, width = x.shape[2:]
    # A box that ends on the edge may seem to pass it by the rounding of the stride.
    slack = 1 + (2**-10 if x.element is ElementType.FLOAT16 else 2**-22)
    outside = ~((scaled >= 0) & (scaled <= np.array([width, height] * 2) * slack)).all(axis=1)
    geometry.refuse_any(
        outside, rows, boxes, f"must lie in the image, {width * stride_x:g} wide and {height * stride_y:g} high"
    )
    return scaled


def _channels_last(array: Array) -> Array:
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


def _sampling(starts: Array, ends: Array, bins: int, samples: int, extent: int) -> Iterator[tuple[slice, Array]]:
    """Along one axis, for each box: the cells that it reads, and each one's weight in each bin."""
    for first in range(0, len(starts), _BATCH):
        start, end = starts[first : first + _BATCH, None, None], ends[first : first + _BATCH, None, None]
        step = np.maximum(end - start, 1) / np.float32(bins)
        counts = np.full_like(step, samples) if samples else np.ceil(step)
        sample = np.arange(counts.max(), dtype=np.float32)
        at = (
            start
            + step * np.arange(bins, dtype=np.float32)[:, None]
            + step / counts * (np.minimum(sample, counts - 1) + 0.5)
        )
        at = np.minimum(at, extent - 1)
        below, share = at.astype(np.intp), (sample < counts) / counts
        lows, highs = below.min(axis=(1, 2)), np.minimum(below.max(axis=(1, 2)) + 2, extent)
        span = int((highs - lows).max()) + 1
        cells = (np.arange(len(at) * bins).reshape(-1, bins, 1) * span + below - lows[:, None, None]).ravel()
        weights = np.bincount(cells, (share * (below + 1 - at)).ravel(), len(at) * bins * span)
        weights += np.bincount(cells + 1, (share * (at - below)).ravel(), weights.size)
        for low, high, box in zip(lows, highs, weights.astype(np.float32).reshape(-1, bins, span), strict=True):
            yield slice(low, high), box[:, : high - low]


@kernel(
    Op.ROI_ALIGN,
    types=FLOAT | QUANT8,
    inputs=[*_REGIONS, scalar("samples_y", least=0), scalar("samples_x", least=0), LAYOUT],
    outputs=[image("y")],
    shape=_region_shape,
)
def roi_align(
    runtime: Runtime,
    x: Value,
    boxes: Value,
    batches: Value,
    height: int,
    width: int,
    stride_y: float,
    stride_x: float,
    samples_y: int,
    samples_x: int,
) -> Array:
    """Averaging bilinear samples is linear along each axis, so a box costs two small matrix products."""
    x1, y1, x2, y2 = _on_map(x, boxes, stride_y, stride_x).T
    maps = _channels_last(x.real)
    y = np.empty((len(x1), height, width, x.shape[1]), np.float32)
    down, across = _sampling(y1, y2, height, samples_y, x.shape[2]), _sampling(x1, x2, width, samples_x, x.shape[3])
    images = geometry.image_numbers(batches, len(maps))
    for out, number, (rows, row_weights), (columns, column_weights) in zip(y, images, down, across, strict=True):
        runtime.check()
        patch = maps[number, rows, columns]
        np.matmul(column_weights, (row_weights @ patch.reshape(len(patch), -1)).reshape(height, *patch.shape[1:]), out)
    return y.transpose(0, 3, 1, 2)


def _bins(starts: Array, ends: Array, bins: int, extent: int) -> Iterator[tuple[Array, Array]]:
    """Along one axis, for each box: each bin's cells, padded with its last, and which bins are off the map."""
    start, end = np.floor(starts + 0.5)[:, None], np.floor(ends + 0.5)[:, None]
    edges = (end - start + 1) / np.float32(bins) * np.arange(bins + 1, dtype=np.float32) + start
    lows, highs = (np.minimum(e, extent).astype(np.intp) for e in (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])))
    for low, high, widest in zip(lows, highs, (highs - lows).max(axis=1, initial=1), strict=True):
        yield np.minimum(low + np.arange(widest)[:, None], high - 1), low >= high


@kernel(
    Op.ROI_POOLING,
    types=FLOAT | QUANT8,
    inputs=[*_REGIONS, LAYOUT],
    outputs=[image("y", quantization=KEPT)],
    shape=_region_shape,
)
def roi_pooling(
    runtime: Runtime, x: Value, boxes: Value, batches: Value, height: int, width: int, stride_y: float, stride_x: float
) -> Array:
    x1, y1, x2, y2 = _on_map(x, boxes, stride_y, stride_x).T
    maps = _channels_last(x.array if x.type.is_quantized else x.real)
    y = np.empty((len(x1), height, width, x.shape[1]), maps.dtype)
    down, across = _bins(y1, y2, height, x.shape[2]), _bins(x1, x2, width, x.shape[3])
    images = geometry.image_numbers(batches, len(maps))
    for out, number, (rows, no_rows), (columns, no_columns) in zip(y, images, down, across, strict=True):
        runtime.check()
        left = columns[0, 0]
        strips = maps[number, rows, left : columns[-1, -1] + 1].max(axis=0)
        strips[:, columns - left].max(axis=1, out=out)
        out[no_rows[:, None] | no_columns] = x.zero_point
    return y.transpose(0, 3, 1, 2)


def _keypoint_shapes(heatmaps: Value, boxes: Value) -> list[Shape]:
    count, points, height, width = heatmaps.shape
    require(height == width >= 2, heatmaps, f"is {height} by {width}, but must be square and at least 2 by 2")
    require_shape(boxes, (count, 4), "one for each heat map")
    return [(count, points), (count, points, 2)]


@kernel(
    Op.HEATMAP_MAX_KEYPOINT,
    types=FLOAT | QUANT8,
    inputs=[image("heatmaps"), coordinates("boxes"), LAYOUT],
    outputs=[tensor("scores", rank=2), coordinates("keypoints", rank=3)],
    shape=_keypoint_shapes,
)
def heatmap_max_keypoint(heatmaps: Value, boxes: Value) -> list[Array]:
    """The peak of the quadratic through each maximum and its eight neighbours, mirrored at the edges."""
    maps, (count, points, size, _) = heatmaps.real, heatmaps.shape
    row, column = np.divmod(maps.reshape(count, points, -1).argmax(axis=2), size)
    mirrored = np.array([1, *range(size), size - 2])
    box, point = np.ogrid[:count, :points]
    steps = np.arange(3)[:, None, None]
    grid = maps[box, point, mirrored[row + steps][:, None], mirrored[column + steps]]
    centre = grid[1, 1]
    gx, gy = (grid[1, 2] - grid[1, 0]) / 2, (grid[2, 1] - grid[0, 1]) / 2
    xx, yy = grid[1, 0] - 2 * centre + grid[1, 2], grid[0, 1] - 2 * centre + grid[2, 1]
    xy = (grid[2, 2] - grid[2, 0] - grid[0, 2] + grid[0, 0]) / 4
    determinant = xx * yy - xy * xy
    flat = np.abs(determinant) < (1e-3 if heatmaps.element is ElementType.FLOAT16 else 1e-5) * (1 + xx * yy)
    shift = np.where(flat, 0, np.stack([xy * gy - yy * gx, xy * gx - xx * gy]) / determinant)
    dx, dy = shift * (_MAX_SHIFT / np.maximum(np.abs(shift).max(axis=0), _MAX_SHIFT))
    scores = centre + gx * dx + gy * dy + ((xx * dx + xy * dy) * dx + (xy * dx + yy * dy) * dy) / 2
    within = (np.stack([column + dx, row + dy], axis=-1) + 0.5) / size
    rows = geometry.corners(boxes)[:, None]
    return [scores, within * (rows[..., 2:] - rows[..., :2]) + rows[..., :2]]
