"""Which axis of each tensor is the batch, and how requests are joined and their results taken apart."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnservice.engines.trial import Inputs
from nnservice.errors import Error
from nnservice.numerics.elements import Array

ROWS, OTHER = -1, -2
"""The roles of an axis. A role from 0 up is the number of a length: all axes that have it are padded together."""


@dataclass(frozen=True)
class TensorLayout:
    roles: tuple[int, ...]
    """One for each axis. An input without ROWS is shared: only requests in which it is equal are joined."""
    fill: float = 0
    """What an input is padded with."""
    is_mask: bool = False
    """Padding is harmless only to rows in which this input does not begin with `fill`."""

    @cached_property
    def axis(self) -> int | None:
        return self.roles.index(ROWS) if ROWS in self.roles else None

    def window(self, rows: slice, lengths: Sequence[int]) -> tuple[slice, ...]:
        """Where one request lies in a batch."""
        return tuple([rows if role == ROWS else slice(None if role == OTHER else lengths[role]) for role in self.roles])


@dataclass(frozen=True, slots=True)
class Extents:
    """The size of one request, as far as batching is concerned."""

    rows: int
    lengths: tuple[int, ...]
    others: tuple[int, ...] | None
    """The extents that must be equal for requests to be joined. None if it must run alone."""

    @property
    def size(self) -> int:
        """The work in each of its rows."""
        return math.prod(self.lengths)


@dataclass(frozen=True)
class BatchLayout:
    inputs: tuple[TensorLayout | None, ...]
    """None for an optional input that a request must leave out to be joined."""
    outputs: tuple[TensorLayout, ...] = ()

    @classmethod
    def of(cls, example: Inputs, axes: Sequence[int | None]) -> "BatchLayout":
        """For inputs of the example's ranks, with these batch axes."""
        return cls(
            tuple(
                None if array is None else TensorLayout(tuple(ROWS if i == axis else OTHER for i in range(array.ndim)))
                for array, axis in zip(example, axes, strict=True)
            )
        )

    def measure(self, inputs: Inputs) -> Extents | None:
        """None if a request of these shapes must run alone."""
        found: dict[int, int] = {}
        others = []
        for tensor, array in zip(self.inputs, inputs, strict=True):
            if tensor is None or array is None:
                if tensor is not None or array is not None:
                    return None
            elif array.ndim != len(tensor.roles):
                return None
            else:
                for role, extent in zip(tensor.roles, array.shape, strict=True):
                    if role == OTHER:
                        others.append(extent)
                    elif not extent or found.setdefault(role, extent) != extent:
                        return None
        return Extents(found.pop(ROWS), tuple(found[role] for role in sorted(found)), tuple(others))

    def may_pad(self, inputs: Inputs) -> bool:
        """A position from which a mask hides every token attends to all of them, and so to the padding too."""
        for tensor, array in zip(self.inputs, inputs, strict=True):
            if tensor and tensor.is_mask and array is not None:
                first = array[tuple([0 if role >= 0 else slice(None) for role in tensor.roles])]
                if (first == tensor.fill).any():
                    return False
        return True

    def join(self, requests: Sequence[Inputs], extents: Sequence[Extents]) -> list[Array | None]:
        """The inputs of the batch. Shared inputs are the first request's."""
        lengths = {each.lengths for each in extents}
        joined: list[Array | None] = []
        columns: Any = zip(*requests, strict=True)
        for tensor, column in zip(self.inputs, columns, strict=True):
            if tensor is None or tensor.axis is None:
                joined.append(column[0])
            elif len(lengths) == 1 or max(tensor.roles) < 0:
                joined.append(np.ascontiguousarray(np.concatenate(column, tensor.axis)))
            else:
                shape = _batch_shape(tensor, column[0], sum(each.rows for each in extents), _longest(lengths))
                padded = np.full(shape, tensor.fill, column[0].dtype)
                for array, rows, each in zip(column, _row_slices(extents), extents, strict=True):
                    padded[tensor.window(rows, each.lengths)] = array
                joined.append(padded)
        return joined

    def split(self, results: Sequence[Array], extents: Sequence[Extents]) -> list[tuple[Array, ...]]:
        """Each request's outputs, as views of the batch's."""
        slices, lengths = _row_slices(extents), {each.lengths for each in extents}
        longest, columns = _longest(lengths), []
        for tensor, result in zip(self.outputs, results, strict=True):
            if result.ndim != len(tensor.roles) or result.shape != _batch_shape(
                tensor, result, slices[-1].stop, longest
            ):
                raise Error(f"an output has shape {list(result.shape)}, which does not follow the batch's")
            if len(lengths) > 1 and max(tensor.roles, default=ROWS) >= 0:
                pairs = zip(slices, extents, strict=True)
                columns.append([result[tensor.window(rows, each.lengths)] for rows, each in pairs])
            elif tensor.axis is None:
                columns.append([result] * len(slices))
            elif tensor.axis == 0:
                columns.append([result[rows] for rows in slices])
            else:
                before = (slice(None),) * tensor.axis
                columns.append([result[*before, rows] for rows in slices])
        return list(zip(*columns, strict=True))


def _row_slices(extents: Sequence[Extents]) -> list[slice]:
    ends = list(itertools.accumulate([each.rows for each in extents], initial=0))
    return list(map(slice, ends, ends[1:]))


def _longest(lengths: set[tuple[int, ...]]) -> list[int]:
    return [max(column) for column in zip(*lengths, strict=True)]


def _batch_shape(tensor: TensorLayout, like: Array, rows: int, lengths: Sequence[int]) -> tuple[int, ...]:
    pairs = zip(tensor.roles, like.shape, strict=True)
    return tuple([rows if role == ROWS else extent if role == OTHER else lengths[role] for role, extent in pairs])
