"""An execution's inputs and outputs: in the caller's own memory, in an ANeuralNetworksMemory, or omitted."""

from dataclasses import dataclass, replace
from typing import Any

from nnservice.client import Buffer, Region
from nnservice.errors import Error, InvalidArgument
from nnservice.model import Operand
from nnservice.ndk import operands
from nnservice.ndk.exports import Pointer
from nnservice.ndk.memory import Memory
from nnservice.numerics.elements import Array, Shape, view
from nnservice.ops.call import fits


@dataclass(slots=True)
class Argument:
    name: str
    operand: Operand
    """The model's, with the dimensions that the execution has given it."""
    data: memoryview | None = None
    """The caller's own memory, which is copied for each run."""
    memory: Memory | None = None
    place: Region | Buffer | None = None
    """Where it lies in `memory`."""
    shape: Shape | None = None
    """An output's shape in the last run."""
    sufficient: bool = True
    array: Array | None = None
    """A view of `data` with the tensor's shape, once that is known and if it fits."""

    @property
    def omitted(self) -> bool:
        return self.data is None and self.place is None

    def check_length(self, length: int, padded: bool) -> None:
        size = operands.size_of(self.operand)
        if size is not None and (length < size or (length > size and not padded)):
            raise InvalidArgument(f"{self.name} is given {length} bytes, but {self.operand} takes {size}")

    def as_input(self) -> Any:
        """What the client takes for it."""
        if self.omitted or isinstance(self.place, Buffer):
            return self.place
        if self.place is not None:
            return self.place.pool.tensor(self.place.offset, self.operand.dims, self.operand.type.element.dtype)
        self.array = self._view(self.operand.dims)
        return self.array

    def take_shape(self, shape: Shape) -> None:
        """Record the shape that a run gave this output."""
        self.shape, self.array = None, None
        size = self.operand.type.element.nbytes(shape)
        if isinstance(self.place, Region):
            self.sufficient = size <= self.place.length
        elif self.data is not None:
            self.sufficient = size <= len(self.data)
            self.array = self._view(shape) if self.sufficient else None
        if not (self.omitted or fits(self.operand, shape)):
            raise Error(f"{self.name} was set as {self.operand}, but has shape {list(shape)}")
        self.shape = shape

    def _view(self, shape: Shape) -> Array:
        assert self.data is not None
        return view(self.data, self.operand.type.element, shape)


def typed(operand: Operand, given: Pointer, needs_shape: bool) -> Operand:
    """A model's input or output, with the dimensions of the ANeuralNetworksOperandType, which may be NULL."""
    if given:
        dims = operands.read_type(given).dims
        if dims != operand.dims:
            if not fits(operand, dims):
                raise InvalidArgument(f"the type has dimensions {list(dims)}, but the model has {operand}")
            operand = replace(operand, dims=dims)
    if needs_shape and operand.fixed_shape is None:
        raise InvalidArgument(f"the input is {operand}, so it needs a type with all of its dimensions")
    return operand
