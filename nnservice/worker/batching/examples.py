"""Requests for the trials, made from the caller's samples or from nothing."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from nnservice.engines.interface import Session, nowhere
from nnservice.engines.trial import Inputs, largest, run_within
from nnservice.errors import Error
from nnservice.model.signature import TensorSpec
from nnservice.numerics.compare import is_float
from nnservice.numerics.elements import Array
from nnservice.numerics.samples import generate
from nnservice.worker.batching.layout import OTHER, ROWS, BatchLayout

_EXTENTS = (13, 32, 3, 224, 256, 512)  # for free axes: a short text, the sizes of images, frames of sound
_LARGEST_GUESS = 1 << 26  # bytes
_FIRST_RUN_SECONDS = 30.0
_SPARE_SECONDS = 5.0  # for later runs, so that a busy machine does not change the verdict
_LARGE_INTEGER = 30_000

Variation: TypeAlias = Callable[[Array, np.random.Generator], Array]


class CannotBatch(Exception):
    """The text is the reason, for the model's warnings."""


class Examples:
    """A source of requests that the model accepts, and whose rows differ as much as it allows."""

    def __init__(
        self, session: Session, specs: Sequence[TensorSpec], axes: Sequence[int | None], samples: Inputs | None
    ) -> None:
        self._session, self._specs, self._random = session, specs, np.random.default_rng(0)
        self.row, self.seconds = self._first_that_runs(axes, samples)
        """A request of one row, and how long it takes."""
        self.layout = BatchLayout.of(self.row, axes)
        self.batched = [index for index, axis in enumerate(axes) if axis is not None and self.row[index] is not None]
        self._variations: dict[int, Variation] = {}
        for index in self.batched:
            for variation in _variations(specs[index]):
                self._variations[index] = variation
                if all(self.try_run(self.request(rows)) for rows in (1, 2)):
                    break
                del self._variations[index]

    def request(self, rows: int, lengths: Sequence[int] = (), layout: BatchLayout | None = None) -> list[Array | None]:
        """New values in each call, but for the shared inputs. `lengths` are those of a layout that pads."""
        inputs = list(self.row)
        for index in self.batched:
            array, tensor = inputs[index], (layout or self.layout).inputs[index]
            assert array is not None and tensor
            for axis, role in enumerate(tensor.roles):
                if role != OTHER:
                    array = array.take(range(rows if role == ROWS else lengths[role]), axis, mode="wrap")
            if index in self._variations:
                array = self._variations[index](array, self._random).astype(array.dtype)
            inputs[index] = array
        return inputs

    def extremes(self) -> Iterator[Inputs]:
        """Rows that would disturb a neighbour if anything can."""
        floats = [index for index in self.batched if is_float(np.asarray(self.row[index]))]
        for value in (1e4, -1e30, 0, np.nan) if floats else ():
            yield self.filled(self.request(1), floats, value)
        # Each of the others goes by itself, since the model may well refuse it.
        for index in sorted(set(self.batched) - set(floats)):
            text = np.asarray(self.row[index]).dtype.kind == "O"
            for extreme in ("", "z " * 100) if text else (0, -1, _LARGE_INTEGER):
                yield self.filled(self.request(1), [index], extreme)

    @staticmethod
    def filled(request: Inputs, indices: Sequence[int], value: float | str) -> Inputs:
        with np.errstate(all="ignore"):  # a narrow type takes what it can of the value
            return [
                np.full(array.shape, value).astype(array.dtype) if index in indices and array is not None else array
                for index, array in enumerate(request)
            ]

    def run(self, inputs: Inputs, scale: float = 1) -> list[Array]:
        """`scale` says how many times the work of one ordinary row this is."""
        return self._run(inputs, _SPARE_SECONDS + 20 * self.seconds * scale)

    def try_run(self, inputs: Inputs, scale: float = 1) -> list[Array] | None:
        """None if the model refuses the inputs, or answers with NaNs, which would hide a difference."""
        with contextlib.suppress(Error, MemoryError):
            results = self.run(inputs, scale)
            if not any(is_float(result) and np.isnan(result).any() for result in results):
                return results
        return None

    def _run(self, inputs: Inputs, seconds: float) -> list[Array]:
        return run_within(self._session.bind(inputs, [nowhere] * len(self._session.outputs)), seconds)

    def _first_that_runs(self, axes: Sequence[int | None], samples: Inputs | None) -> tuple[Inputs, float]:
        failures = []
        for inputs in [samples] if samples else _guesses(self._specs, axes):
            if any(axis is not None and not np.size(array) for array, axis in zip(inputs, axes, strict=True)):  # type: ignore[arg-type]
                raise CannotBatch("one of the samples is empty")
            row = [a if a is None or axis is None else a.take([0], axis) for a, axis in zip(inputs, axes, strict=True)]
            started = time.monotonic()
            try:
                self._run(row, _FIRST_RUN_SECONDS)
                return row, time.monotonic() - started
            except (Error, MemoryError) as error:
                failures.append(str(error))
                if time.monotonic() - started > _FIRST_RUN_SECONDS:
                    break
        if samples:
            raise CannotBatch(f"one row of the samples does not run ({failures[0]})")
        raise CannotBatch(f"made-up inputs do not run ({[*failures, 'they would be too large'][0]}); give samples")


def _guesses(specs: Sequence[TensorSpec], axes: Sequence[int | None]) -> Iterator[Inputs]:
    tried = []
    for extent in _EXTENTS:
        shapes = [
            tuple(1 if i == axis else _extent(declared, extent) for i, declared in enumerate(spec.shape or ()))
            for spec, axis in zip(specs, axes, strict=True)
        ]
        pairs = list(zip(specs, shapes, strict=True))
        if shapes not in tried and sum(spec.type.nbytes(shape) for spec, shape in pairs) <= _LARGEST_GUESS:
            tried.append(shapes)
            for integer in (1, 0):
                yield [None if spec.optional else generate(spec.type, shape, integer) for spec, shape in pairs]


def _extent(declared: int | str, guess: int) -> int:
    """A decoder's mask covers its cache and its new tokens, which exporters say in the name of the axis."""
    if isinstance(declared, int):
        return declared
    return 2 * guess if "+" in declared or declared.startswith("total") else guess


def _variations(spec: TensorSpec) -> list[Variation]:
    """Ways to give an input new values, the boldest first."""
    dtype = spec.type.dtype
    if dtype.kind == "O":
        return [lambda like, random: random.choice(["a", "b c", "word", "7"], like.shape)]
    if "mask" in spec.name.lower():
        return []  # noise would hide the other inputs
    if is_float(np.empty(0, dtype)):
        return [
            lambda like, random: like + random.uniform(-1, 1, like.shape) * (largest(like) or 1),
            lambda like, random: like * random.uniform(0.5, 1, like.shape),
        ]
    return [
        *([] if dtype.kind == "b" else [lambda like, random: random.integers(0, 100, like.shape)]),
        lambda like, random: random.integers(0, 2, like.shape),
        lambda like, random: random.permuted(like),
    ]
