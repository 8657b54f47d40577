"""Output shapes, foreseen from input shapes so that outputs can be produced in place."""

import itertools
import threading
from collections.abc import Sequence
from typing import TypeAlias

from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, Shape

_REMEMBERED = 1024
_EVIDENCE = 3  # distinct sets of input shapes that a sum must explain; two can fit a strided axis by chance
_MAX_FREE_AXES = 64

_Sum: TypeAlias = tuple[int, int, int]
"""Two positions in the list of free extents, and a number to add. Position 0 holds 0."""


class ShapeOracle:
    """Guesses from earlier executions, from the signature's names, and from sums such as `past + new` that have held.

    A guess is no promise: a name can lie, and a shape can depend on the data. The engine must check it. Each of the
    three sources is dropped once it is wrong, so a model is misled three times at most.
    """

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], enabled: bool) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._enabled = self._names_hold = enabled
        self._seen: dict[tuple[Shape | None, ...], list[Shape]] = {}
        self._lock = threading.Lock()
        free: dict[object, tuple[int, int]] = {}
        for index, spec in enumerate(inputs):
            for axis, extent in enumerate(spec.shape or ()):
                if isinstance(extent, str) and not spec.optional:
                    free.setdefault(extent or (index, axis), (index, axis))
        self._free_axes = list(free.values())
        places = {name: position for position, name in enumerate(free, 1)}
        self._named = _by_name(outputs, places)
        self._sums_hold = len(free) <= _MAX_FREE_AXES and all(spec.shape is not None for spec in inputs)
        self._sums: _Sums | None = None

    def foresee(self, inputs: Sequence[Array | None]) -> list[Shape] | None:
        if not self._enabled:
            return None
        if shapes := self._seen.get(_shapes(inputs)):
            return shapes
        if self._names_hold and self._named:
            return self._named.evaluate(self._extents(inputs))
        sums = self._sums
        return sums.evaluate(self._extents(inputs)) if sums and len(self._seen) >= _EVIDENCE else None

    def learn(self, inputs: Sequence[Array | None], results: Sequence[Array]) -> None:
        if not self._enabled:
            return
        shapes, extents = [result.shape for result in results], self._extents(inputs)
        with self._lock:
            if self._named and self._named.evaluate(extents) != shapes:
                self._names_hold = False
            if self._sums_hold:
                self._sums = (self._sums or _Sums.all_that_give(extents, shapes)).narrowed(extents, shapes)
                self._sums_hold = self._sums is not None
            if len(self._seen) >= _REMEMBERED:
                self._seen = dict(itertools.islice(self._seen.items(), _EVIDENCE))
            if self._seen.setdefault(_shapes(inputs), shapes) != shapes:
                self._enabled = False

    def give_up(self) -> None:
        """A guess was wrong, and there is no result to learn from."""
        self._enabled = False

    def _extents(self, inputs: Sequence[Array | None]) -> list[int]:
        return [0, *[0 if (array := inputs[index]) is None else array.shape[axis] for index, axis in self._free_axes]]


class _Sums:
    """For each axis of each output, the sums that may give its extent. A cache has many outputs, but few kinds."""

    def __init__(self, outputs: Sequence[tuple[frozenset[_Sum], ...]]) -> None:
        self._outputs = outputs
        self._kinds = list(dict.fromkeys(outputs))
        self._kind_of_output = [self._kinds.index(axes) for axes in outputs]

    @classmethod
    def all_that_give(cls, extents: list[int], shapes: list[Shape]) -> "_Sums":
        pairs = list(itertools.combinations_with_replacement(range(1, len(extents)), 2))
        sums = {
            extent: frozenset(
                [(0, at, extent - each) for at, each in enumerate(extents)]
                + [(a, b, 0) for a, b in pairs if extents[a] + extents[b] == extent]
            )
            for extent in set(itertools.chain(*shapes))
        }
        return cls([tuple(sums[extent] for extent in shape) for shape in shapes])

    def narrowed(self, extents: list[int], shapes: list[Shape]) -> "_Sums | None":
        """Those that give these shapes too, or None if some axis has none left."""
        if list(map(len, shapes)) != list(map(len, self._outputs)):
            return None
        outputs = [
            tuple(
                frozenset((a, b, offset) for a, b, offset in sums if extents[a] + extents[b] + offset == extent)
                for sums, extent in zip(axes, shape, strict=True)
            )
            for axes, shape in zip(self._outputs, shapes, strict=True)
        ]
        return _Sums(outputs) if all(itertools.chain(*outputs)) else None

    def evaluate(self, extents: list[int]) -> list[Shape] | None:
        """None unless the sums of every axis agree."""
        shapes = []
        for axes in self._kinds:
            shape = []
            for sums in axes:
                extent, *others = {extents[a] + extents[b] + offset for a, b, offset in sums}
                if others or extent < 0:
                    return None
                shape.append(extent)
            shapes.append(tuple(shape))
        return [shapes[kind] for kind in self._kind_of_output]


def _by_name(outputs: Sequence[TensorSpec], places: dict[object, int]) -> _Sums | None:
    """None unless every axis is fixed, or has the name of an input's."""
    declared = []
    for spec in outputs:
        if spec.shape is None or any(isinstance(extent, str) and extent not in places for extent in spec.shape):
            return None
        sums = [(0, places[extent], 0) if isinstance(extent, str) else (0, 0, extent) for extent in spec.shape]
        declared.append(tuple(frozenset([each]) for each in sums))
    return _Sums(declared)


def _shapes(inputs: Sequence[Array | None]) -> tuple[Shape | None, ...]:
    return tuple([None if array is None else array.shape for array in inputs])
