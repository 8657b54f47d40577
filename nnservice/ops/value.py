"""An operand as an operation sees it: with its exact shape, and its data or its name in an ONNX graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnservice.model import Operand, OperandType
from nnservice.numerics.elements import Array, ElementType, Shape


@dataclass(eq=False, slots=True)
class Value:
    type: OperandType
    element: ElementType
    """How it is held here, which inside a graph need not be how its type is stored."""
    shape: Shape
    scale: float = 0.0
    zero_point: int = 0
    channel_scales: Array | None = None
    channel_dim: int = 0
    data: Array | None = None
    """In a kernel, always. In a lowering, for a constant."""
    name: str = ""
    permutation: Shape = ()
    """A transposition still owed by the named tensor. One that the next operation undoes is never emitted."""
    index: int = -1
    """The operand's number, for error messages."""

    @staticmethod
    def of(operand: Operand, index: int, shape: Shape, data: Array | None = None) -> "Value":
        scales = np.array(operand.channel_scales, np.float32) if operand.channel_scales else None
        kind, dim = operand.type, operand.channel_dim
        return Value(kind, kind.element, shape, operand.scale, operand.zero_point, scales, dim, data, index=index)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> Array:
        """The stored values."""
        assert self.data is not None
        return self.data

    @property
    def real(self) -> Array:
        """The values as float32, dequantised if they are quantised."""
        values = self.array.astype(np.float32, copy=False)
        if not self.type.is_quantized:
            return values
        scale: Array | np.float32 = np.float32(self.scale)
        if self.channel_scales is not None:
            scale = self.channel_scales.reshape(-1, *[1] * (self.rank - 1 - self.channel_dim))
        return (values - np.float32(self.zero_point)) * scale

    def encode(self, values: Array) -> Array:
        """Values in this one's storage. Floats bound for a quantised type are quantised; integers are stored ones."""
        dtype = self.element.dtype
        if self.type.is_quantized and values.dtype.kind == "f":
            steps = values / values.dtype.type(self.scale)
            rounded = np.trunc(steps + np.copysign(0.5, steps, dtype=steps.dtype))
            values = np.clip(rounded + self.zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(values, dtype, order="C")

    def quantized_like(self, other: "Value") -> bool:
        return not self.type.is_quantized or (self.scale, self.zero_point) == (other.scale, other.zero_point)

    def transposed(self, order: Sequence[int]) -> "Value":
        owed = tuple(self.permutation[axis] for axis in order) if self.permutation else tuple(order)
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            channel_dim=list(order).index(self.channel_dim) if self.channel_scales is not None else 0,
            data=None if self.data is None else self.data.transpose(order),
            permutation=owed if self.name and owed != tuple(range(self.rank)) else (),
        )

    @property
    def lying(self) -> list[int]:
        """The axes in the order that the named tensor has them: transposed by this, the value owes nothing."""
        return sorted(range(self.rank), key=self.named_axis)

    def named_axis(self, axis: int) -> int:
        return self.permutation[axis] if self.permutation else axis

    def renamed(self, name: str, extents: Mapping[int, int]) -> "Value":
        """The tensor `name`, which lies as this one does but has other extents along some axes."""
        return replace(self, name=name, shape=tuple(extents.get(axis, own) for axis, own in enumerate(self.shape)))

    def holding(self, content: "str | Array", shape: Shape | None = None) -> "Value":
        """A value of the same type and quantisation: the named tensor of a graph, or the given stored values."""
        if isinstance(content, str):
            return replace(self, shape=self.shape if shape is None else shape, data=None, name=content, permutation=())
        return replace(self, shape=content.shape, data=content, name="", permutation=())


class Fault(Exception):
    """An operand breaks a rule of its operation. Whoever catches this knows the operation, and says where it is."""

    def __init__(self, culprit: str | Value, message: str) -> None:
        """The culprit is an input or output, as its name in the declaration or as its value."""
        super().__init__(message)
        self.culprit = culprit


def require(holds: object, culprit: str | Value, message: str) -> None:
    if not holds:
        raise Fault(culprit, message)


def require_shape(value: Value, shape: Sequence[int], why: str = "") -> None:
    if value.shape != tuple(shape):
        raise Fault(value, f"has shape {list(value.shape)}, but must have {list(shape)}{why and ', ' + why}")


def resolve_axis(axis: int, rank: int, culprit: str = "axis") -> int:
    """Counted from the front."""
    require(-rank <= axis < rank, culprit, f"is {axis}, but must be in [{-rank}, {rank})")
    return axis % rank
