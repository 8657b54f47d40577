"""Output shapes, foreseen from input shapes so that outputs can be produced in place."""

from collections.abc import Sequence

from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, Shape

_REMEMBERED = 1024


class ShapeOracle:
    """Guesses from the signature and from earlier executions, and drops each source once it has misled.

    A guess is no promise: a symbolic name can lie, and a shape can depend on the data. The engine must check it.
    """

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], enabled: bool) -> None:
        self.inputs, self.outputs = inputs, outputs
        self._enabled = self._names_hold = enabled
        self._seen: dict[tuple[Shape | None, ...], list[Shape]] = {}

    def foresee(self, inputs: Sequence[Array | None]) -> list[Shape] | None:
        if not self._enabled:
            return None
        return self._seen.get(_shapes(inputs)) or (self._declared(inputs) if self._names_hold else None)

    def learn(self, inputs: Sequence[Array | None], results: Sequence[Array]) -> None:
        if not self._enabled:
            return
        key, shapes = _shapes(inputs), [result.shape for result in results]
        if self._names_hold and self._declared(inputs) != shapes:
            self._names_hold = False
        if len(self._seen) >= _REMEMBERED:
            self._seen = {}
        if self._seen.setdefault(key, shapes) != shapes:
            self._enabled = False

    def _declared(self, inputs: Sequence[Array | None]) -> list[Shape] | None:
        named = {
            name: extent
            for spec, array in zip(self.inputs, inputs, strict=True)
            if array is not None and spec.shape
            for name, extent in zip(spec.shape, array.shape, strict=False)
            if name and isinstance(name, str)
        }
        shapes = []
        for spec in self.outputs:
            if spec.shape is None or any(isinstance(extent, str) and extent not in named for extent in spec.shape):
                return None
            shapes.append(tuple(named[extent] if isinstance(extent, str) else extent for extent in spec.shape))
        return shapes


def _shapes(inputs: Sequence[Array | None]) -> tuple[Shape | None, ...]:
    return tuple([None if array is None else array.shape for array in inputs])
