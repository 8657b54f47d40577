"""Triton's classification outputs: the highest scores of each row, as `score:index` or `score:index:label`."""

import math
from collections.abc import Sequence

import numpy as np

from nnservice.errors import ResourceExhausted
from nnservice.numerics.elements import Array, ElementType

_MAX_RESULTS = 1 << 18


def can_rank(element: ElementType) -> bool:
    return element is ElementType.BFLOAT16 or element.dtype.kind in "iuf"


def classify(scores: Array, count: int, batched: bool, labels: Sequence[bytes]) -> Array:
    """Every axis but the batch is flattened. Of equal scores the lower index comes first, and NaN comes last."""
    batch = scores.shape[:batched]
    rows = scores.reshape(math.prod(batch), math.prod(scores.shape[batched:]))
    count = min(count, rows.shape[1])
    if len(rows) * count > _MAX_RESULTS:
        raise ResourceExhausted(f"{len(rows)} rows of {count} classes are past the limit of {_MAX_RESULTS} in all")
    whole = rows.dtype.kind in "iu"
    if not whole:
        rows = rows.astype(np.float64)
    best = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    form, texts = b"%d:%d" if whole else b"%f:%d", []
    for score, index in zip(np.take_along_axis(rows, best, 1).ravel().tolist(), best.ravel().tolist(), strict=True):
        label = labels[index] if index < len(labels) else b""
        texts.append(form % (score, index) + (label and b":" + label))
    return np.array(texts, object).reshape(*batch, count)
