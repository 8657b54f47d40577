"""Bounding boxes, as rows of two corners: their operand types, their checks, and non-maximum suppression."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnservice.model import OperandType
from nnservice.numerics.elements import Array
from nnservice.ops.declare import Param, Runtime, T, TypeRule, tensor
from nnservice.ops.value import Fault, Value

Suppress: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From scores and overlaps with the box just chosen: the new scores, and which boxes stay."""

_EIGHTHS = {T.TENSOR_QUANT16_ASYMM: (0.125, 0), T.TENSOR_QUANT16_SYMM: (0.125, 0)}


def _coordinate_type(kind: OperandType) -> OperandType:
    return T.TENSOR_QUANT16_ASYMM if kind.is_quantized else kind


def coordinates(name: str, type: TypeRule = _coordinate_type, rank: int = 2, **rest: Any) -> Param:
    """Pixel positions: floats, or eighths of a pixel in a quantised operation."""
    return tensor(name, type, rank, quantization=_EIGHTHS, **rest)


def indices(name: str, rank: int = 1) -> Param:
    return tensor(name, T.TENSOR_INT32, rank)


def corners(boxes: Value) -> Array:
    """All the boxes that the tensor holds, one a row, after checking that none is inside out."""
    rows = boxes.real.reshape(-1, 4)
    refuse_any(~((rows[:, 0] <= rows[:, 2]) & (rows[:, 1] <= rows[:, 3])), rows, boxes, "needs x1 <= x2 and y1 <= y2")
    return rows


def image_numbers(batches: Value, count: int) -> Array:
    numbers = batches.array
    refuse_any((numbers < 0) | (numbers >= count), numbers, batches, f"must be from 0 to {count - 1}, an image's index")
    return numbers


def refuse_any(wrong: Array, items: Array, culprit: Value, rule: str) -> None:
    if wrong.any():
        at = int(wrong.argmax())
        raise Fault(culprit, f"has {items[at].tolist()} for box {at}, but {rule}")


def adjust(boxes: Array, deltas: Array, sizes: Array) -> Array:
    """Move and scale boxes by [dx, dy, log dw, log dh], and clip them to images of [height, width]. Rows broadcast."""
    extents, centres = boxes[..., 2:] - boxes[..., :2], (boxes[..., :2] + boxes[..., 2:]) / 2
    moved = around(centres + deltas[..., :2] * extents, np.exp(deltas[..., 2:]) * extents)
    clipped: Array = np.minimum(np.maximum(moved, 0), sizes[..., [1, 0, 1, 0]])
    return clipped


def around(centres: Array, extents: Array) -> Array:
    return np.concatenate([centres - extents / 2, centres + extents / 2], axis=-1)


def hard(threshold: float) -> Suppress:
    # Two empty boxes have no defined overlap, and both stay.
    return lambda scores, overlaps: (scores, ~(overlaps >= np.float32(threshold)))


class Choice(NamedTuple):
    score: float
    row: int
    label: int


def greedy(
    boxes: Array, scores: Array, rows: Array, suppress: Suppress, runtime: Runtime, label: int = 0
) -> Iterator[Choice]:
    """Choose among `rows`, best first. Each choice costs one pass over those left, paid when the next is asked for."""
    scores = scores[rows]
    if not rows.size:
        return
    x1, y1, x2, y2 = boxes[rows].T
    table = np.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)])
    while rows.size:
        best = scores.argmax()
        yield Choice(float(scores[best]), int(rows[best]), label)
        runtime.check()
        chosen = table[:, best, None]
        sides = np.maximum(np.minimum(table[2:4], chosen[2:4]) - np.maximum(table[:2], chosen[:2]), 0)
        shared = sides[0] * sides[1]
        scores, stay = suppress(scores, shared / (table[4] + chosen[4] - shared))
        stay[best] = False
        left = stay.nonzero()[0]
        rows, scores, table = rows[left], scores[left], table.take(left, axis=1)


def by_class(
    boxes: Array, scores: Array, threshold: float, suppress: Suppress, runtime: Runtime, limit: int | None = None
) -> Iterator[Choice]:
    """Suppress within each class but the background, which is 0, and give at most `limit` of each, best first.

    `boxes` is [rows, classes, 4]. Classes advance only as far as the caller reads, so a small total is cheap.
    """
    passing = (scores > np.float32(threshold)).T
    streams = (
        islice(greedy(boxes[:, label], scores[:, label], passing[label].nonzero()[0], suppress, runtime, label), limit)
        for label in (np.flatnonzero(passing[1:].any(axis=1)) + 1).tolist()
    )
    return iter(heapq.merge(*streams, key=lambda choice: -choice.score))


def columns(choices: Iterable[Choice]) -> tuple[Array, Array, Array]:
    """Scores, rows and labels."""
    scores, rows, labels = np.array(list(choices), np.float64).reshape(-1, 3).T
    return scores.astype(np.float32), rows.astype(np.intp), labels.astype(np.int32)
