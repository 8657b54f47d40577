"""The parts of an NNAPI model as plain data, shaped like the HAL's."""

from dataclasses import dataclass
from typing import NamedTuple

from nnservice.model.enums import Lifetime, Op, OperandType
from nnservice.model.signature import TensorSpec
from nnservice.numerics import elements
from nnservice.numerics.elements import Array, Bytes, Shape


class Location(NamedTuple):
    """A range of the model's weights file."""

    offset: int
    length: int


@dataclass(frozen=True, slots=True)
class Operand:
    type: OperandType
    dims: Shape = ()
    """0 is an unknown extent, and a tensor without any has an unknown rank."""
    lifetime: Lifetime = Lifetime.TEMPORARY_VARIABLE
    scale: float = 0.0
    zero_point: int = 0
    channel_scales: tuple[float, ...] | None = None
    channel_dim: int = 0
    data: Bytes | None = None
    """A constant's value, little-endian and row-major."""
    location: Location | None = None
    """Instead of `data`, in a model about to be sent: where the value lies in the weights. Parsing resolves it."""
    subgraph: int = 0
    """What a SUBGRAPH operand refers to, as an index of `Model.subgraphs`; never 0, the main graph."""
    name: str = ""

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The dimensions with None for what is unknown, be it an extent or the rank."""
        return None if self.type.is_tensor and not self.dims else tuple(extent or None for extent in self.dims)

    @property
    def fixed_shape(self) -> Shape | None:
        """The shape, if all of it is known."""
        return None if 0 in self.dims or (self.type.is_tensor and not self.dims) else self.dims

    @property
    def value(self) -> Array | None:
        """A constant's value in this machine's byte order, or None for any other operand."""
        return None if self.data is None else elements.decode(self.data, self.type.element, self.dims)

    def spec(self, name: str, optional: bool = False) -> TensorSpec:
        shape = None if self.shape is None else tuple(extent or "" for extent in self.dims)
        return TensorSpec(name, self.type.element, shape, optional, self.scale, self.zero_point)

    def __str__(self) -> str:
        extents = ", ".join(str(extent or "?") for extent in self.dims) or "..."
        return f"{self.type}[{extents}]" if self.type.is_tensor else str(self.type)


@dataclass(frozen=True, slots=True)
class Operation:
    type: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Subgraph:
    """Operations are in execution order. Every index is one of `operands`."""

    operands: tuple[Operand, ...]
    operations: tuple[Operation, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self.operands[index].name or f"input_{n}" for n, index in enumerate(self.inputs))

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.operands[index].name or f"output_{n}" for n, index in enumerate(self.outputs))
