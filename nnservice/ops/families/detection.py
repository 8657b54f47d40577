"""From scores and anchors to boxes. All are kernels: ONNX has no soft suppression, and cannot refuse a bad box."""

from itertools import islice, pairwise
from typing import Any

import numpy as np

from nnservice.model import Op, OperandType
from nnservice.numerics.elements import Array, Shape
from nnservice.ops import boxes as geometry
from nnservice.ops.boxes import coordinates, indices
from nnservice.ops.declare import (
    FLOAT,
    KEPT,
    LAYOUT,
    QUANT8,
    Runtime,
    T,
    Types,
    float_scalar,
    image,
    kernel,
    same,
    scalar,
    tensor,
)
from nnservice.ops.value import Value, require, require_shape

_HARD, _LINEAR, _GAUSSIAN = range(3)
_SCALES = ("scale_y", "scale_x", "scale_h", "scale_w")


def _delta_types(kind: OperandType) -> OperandType | Types:
    return QUANT8 if kind.is_quantized else kind


def _anchor_type(kind: OperandType) -> OperandType:
    return T.TENSOR_QUANT16_SYMM if kind.is_quantized else kind


def _require_classes(scores: Value) -> None:
    found = scores.shape[-1]
    require(found > 1, scores, f"has {found} classes, but needs the background and at least one more")


def _transform_shape(boxes: Value, deltas: Value, batches: Value, sizes: Value) -> Shape:
    count = boxes.shape[0]
    require_shape(boxes, (count, 4))
    require_shape(deltas, (count, max(deltas.shape[1] // 4, 1) * 4), "four for each box and class")
    require_shape(batches, (count,), "one for each box")
    require_shape(sizes, (max(sizes.shape[0], 1), 2), "a height and a width for each image")
    return deltas.shape


@kernel(
    Op.AXIS_ALIGNED_BBOX_TRANSFORM,
    types=FLOAT | {T.TENSOR_QUANT16_ASYMM},
    inputs=[coordinates("boxes", same), tensor("deltas", _delta_types, 2), indices("batches"), coordinates("sizes")],
    outputs=[coordinates("y")],
    shape=_transform_shape,
)
def axis_aligned_bbox_transform(boxes: Value, deltas: Value, batches: Value, sizes: Value) -> Array:
    limits = sizes.real[geometry.image_numbers(batches, sizes.shape[0])]
    by_class = deltas.real.reshape(boxes.shape[0], -1, 4)
    return geometry.adjust(geometry.corners(boxes)[:, None], by_class, limits[:, None]).reshape(deltas.shape)


def _nms_shape(scores: Value, boxes: Value, batches: Value, method: int, sigma: float) -> None:
    _require_classes(scores)
    require_shape(boxes, (scores.shape[0], 4 * scores.shape[1]), "four for each score")
    require_shape(batches, scores.shape[:1], "one for each box")
    require(method != _GAUSSIAN or sigma > 0, "sigma", f"is {sigma}, but must be above 0 for the Gaussian method")


@kernel(
    Op.BOX_WITH_NMS_LIMIT,
    types=FLOAT | QUANT8,
    inputs=[
        tensor("scores", rank=2),
        coordinates("boxes"),
        indices("batches"),
        scalar("threshold", float_scalar),
        scalar("limit"),
        scalar("method", choices=[_HARD, _LINEAR, _GAUSSIAN]),
        scalar("overlap", float_scalar),
        scalar("sigma", float_scalar),
        scalar("floor", float_scalar),
    ],
    outputs=[
        tensor("kept_scores", rank=1, quantization=KEPT),
        coordinates("kept_boxes"),
        indices("classes"),
        indices("kept_batches"),
    ],
    shape=_nms_shape,
)
def box_with_nms_limit(
    runtime: Runtime,
    scores: Value,
    boxes: Value,
    batches: Value,
    threshold: float,
    limit: int,
    method: int,
    overlap: float,
    sigma: float,
    floor: float,
) -> list[Array]:
    def soften(pending: Array, overlaps: Array) -> tuple[Array, Array]:
        if method == _GAUSSIAN:
            pending = pending * np.exp(-(np.nan_to_num(overlaps) ** 2) / np.float32(sigma))
        elif method == _LINEAR:
            pending = np.where(overlaps >= np.float32(overlap), pending * (1 - overlaps), pending)
        else:  # two boxes of no area overlap by 0 / 0, and Android's kernel then keeps only the better
            pending = pending * (overlaps < np.float32(overlap))
        return pending, pending >= np.float32(floor)

    real, rows, images = scores.real, geometry.corners(boxes).reshape(*scores.shape, 4), batches.array
    kept: list[geometry.Choice] = []
    for start, end in pairwise([0, *(np.diff(images).nonzero()[0] + 1).tolist(), len(images)]):
        choices = geometry.by_class(rows[start:end], real[start:end], threshold, soften, runtime)
        best = islice(choices, limit if limit >= 0 else None)
        kept += sorted((choice._replace(row=start + choice.row) for choice in best), key=lambda choice: choice.label)
    values, at, labels = geometry.columns(kept)
    return [values, rows[at, labels], labels, images[at]]


def _proposals_shape(scores: Value, deltas: Value, anchors: Value, sizes: Value) -> None:
    batch, count, height, width = scores.shape
    found = f"has {deltas.shape[0]} images of {deltas.shape[2]} by {deltas.shape[3]} with {deltas.shape[1]} channels"
    wanted = f"{batch} of {height} by {width} with {4 * count}, four for each score"
    require(deltas.shape == (batch, 4 * count, height, width), deltas, f"{found}, but must have {wanted}")
    require_shape(anchors, (count, 4), "a box for each channel of 'scores'")
    require_shape(sizes, (batch, 2), "a height and a width for each image")


@kernel(
    Op.GENERATE_PROPOSALS,
    types=FLOAT | QUANT8,
    inputs=[
        image("scores"),
        image("deltas"),
        coordinates("anchors", _anchor_type),
        coordinates("sizes"),
        scalar("stride_y", float_scalar),
        scalar("stride_x", float_scalar),
        scalar("limit_before"),
        scalar("limit_after"),
        scalar("overlap", float_scalar),
        scalar("min_size", float_scalar),
        LAYOUT,
    ],
    outputs=[tensor("kept_scores", rank=1, quantization=KEPT), coordinates("boxes"), indices("batches")],
    shape=_proposals_shape,
)
def generate_proposals(
    runtime: Runtime,
    scores: Value,
    deltas: Value,
    anchors: Value,
    sizes: Value,
    stride_y: float,
    stride_x: float,
    limit_before: int,
    limit_after: int,
    overlap: float,
    min_size: float,
) -> list[Array]:
    batch, count, height, width = scores.shape
    all_scores = scores.real.transpose(0, 2, 3, 1).reshape(batch, height * width * count)
    all_deltas = deltas.real.transpose(0, 2, 3, 1).reshape(*all_scores.shape, 4)
    shapes, strides = geometry.corners(anchors), np.array([stride_x, stride_y] * 2, np.float32)
    found = [(np.empty(0, np.float32), np.empty((0, 4), np.float32), np.empty(0, np.int32))]
    for number, size in enumerate(sizes.real):
        order = np.argsort(-all_scores[number], kind="stable")[: limit_before if limit_before > 0 else None]
        y, x, shape = np.unravel_index(order, (height, width, count))
        placed = shapes[shape] + np.stack([x, y, x, y], axis=1).astype(np.float32) * strides
        boxes = geometry.adjust(placed, all_deltas[number, order], size)
        extents = boxes[:, 2:] - boxes[:, :2]
        fit = ((extents > np.float32(min_size)) & (boxes[:, :2] + extents / 2 < size[::-1])).all(axis=1)
        choices = geometry.greedy(
            boxes, all_scores[number, order], fit.nonzero()[0], geometry.hard(overlap), runtime, number
        )
        values, rows, numbers = geometry.columns(islice(choices, limit_after if limit_after > 0 else None))
        found.append((values, boxes[rows], numbers))
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


def _detection_shapes(
    scores: Value, deltas: Value, anchors: Value, regular: bool, limit: int, **rest: Any
) -> list[Shape]:
    batch, count, _ = scores.shape
    _require_classes(scores)
    require_shape(deltas, (batch, count, max(deltas.shape[2], 4)), "at least four for each anchor")
    require_shape(anchors, (count, 4))
    for name in (*_SCALES, "limit_per_class" if regular else "classes_per_box"):
        require(rest[name] > 0, name, f"is {rest[name]}, but must be above 0")
    slots = (batch, limit if regular else limit * rest["classes_per_box"])
    return [slots, (*slots, 4), slots, (batch,)]


@kernel(
    Op.DETECTION_POSTPROCESSING,
    types=FLOAT,
    inputs=[
        tensor("scores", rank=3),
        tensor("deltas", rank=3),
        tensor("anchors", rank=2),
        *(scalar(name, float_scalar) for name in _SCALES),
        scalar("regular", T.BOOL),
        scalar("limit", least=1),
        scalar("classes_per_box"),
        scalar("limit_per_class"),
        scalar("threshold", float_scalar, least=0),
        scalar("overlap", float_scalar, least=0),
        scalar("background_label", T.BOOL),
    ],
    outputs=[tensor("kept_scores", rank=2), tensor("boxes", rank=3), indices("classes", 2), indices("counts")],
    shape=_detection_shapes,
)
def detection_postprocessing(
    runtime: Runtime,
    scores: Value,
    deltas: Value,
    anchors: Value,
    regular: bool,
    limit: int,
    threshold: float,
    **rest: Any,
) -> list[Array]:
    outputs = [
        np.zeros(rest[name].shape, rest[name].element.dtype) for name in ("kept_scores", "boxes", "classes", "counts")
    ]
    centres, extents = np.split(anchors.real, 2, axis=1)
    moves = deltas.real[..., :4] / np.array([rest[name] for name in _SCALES], np.float32)
    all_boxes = geometry.around(centres + extents * moves[..., :2], extents * np.exp(moves[..., 2:]))
    suppress = geometry.hard(rest["overlap"])
    for number, (real, boxes) in enumerate(zip(scores.real, all_boxes, strict=True)):
        if regular:
            shared = np.broadcast_to(boxes[:, None], (*real.shape, 4))
            choices = geometry.by_class(shared, real, threshold, suppress, runtime, rest["limit_per_class"])
            _, rows, labels = geometry.columns(islice(choices, limit))
        else:
            best = real[:, 1:].max(axis=1)
            choices = geometry.greedy(boxes, best, (best > np.float32(threshold)).nonzero()[0], suppress, runtime)
            _, rows, _ = geometry.columns(islice(choices, limit))
            ranked = np.argsort(-real[rows, 1:], kind="stable")[:, : rest["classes_per_box"]] + 1
            rows, labels = rows.repeat(ranked.shape[1]), ranked.ravel()
        found = real[rows, labels], boxes[rows], labels - (not rest["background_label"])
        for output, values in zip(outputs, found, strict=False):
            output[number, : rows.size] = values
        outputs[3][number] = rows.size
    return outputs
