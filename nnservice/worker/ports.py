"""One argument: checked against its operand and its pool, and copied if it cannot be used in place."""

import math
from collections.abc import Callable

import numpy as np

from nnservice.channel.wire import Rounding, unpack_type
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.memory.pool import BUFFER_HEADER
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape, decode, encode, view
from nnservice.v1 import execution_pb2 as pb
from nnservice.worker.conversion import converter
from nnservice.worker.pools import Attached

_MAX_RANK = 32


class Port:
    role: str

    def __init__(self, spec: TensorSpec, argument: pb.Argument, pool: Attached) -> None:
        self.spec, self.pool, self.mapping = spec, pool, pool.mapping
        self.where = f"{self.role} {spec.name!r}"
        self.type = unpack_type(argument.type, spec.type)
        self.offset, self.length = argument.location.offset, argument.location.length
        size = len(self.mapping.memory)
        if buffer := pool.buffer:
            if spec.name not in getattr(buffer, f"{self.role}s"):
                raise InvalidArgument(f"{self.where} is not among the roles for which its buffer was allocated")
            if self.offset or self.length or self.type.value != buffer.type:
                raise InvalidArgument(f"{self.where} is a buffer, which is used whole and in its own type")
            self.offset, self.length = BUFFER_HEADER, size - BUFFER_HEADER
        if self.offset + self.length > size:
            raise InvalidArgument(
                f"{self.where} ends at byte {self.offset + self.length} of pool {argument.location.pool}, "
                f"which has {size} bytes"
            )
        self.memory = self.mapping.memory[self.offset : self.offset + self.length]
        self.direct = (
            self.type is spec.type is not ElementType.STRING
            and (self.mapping.offset + self.offset) % self.type.dtype.alignment == 0
            and (self.mapping.native or self.type.dtype.itemsize == 1)
        )
        """Whether an engine can use the pool's bytes as they lie."""

    def converter(self, argument: pb.Argument, source: ElementType, target: ElementType) -> Callable[..., None] | None:
        rounding = Rounding.unpack(argument.conversion)
        if source is target and rounding == Rounding():
            return None
        try:
            return converter(source, target, *rounding)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.where} is {self.type}, and the model's is {self.spec}: {error}") from None


class InputPort(Port):
    role = "input"

    def __init__(self, spec: TensorSpec, argument: pb.Argument, pool: Attached, max_bytes: int) -> None:
        super().__init__(spec, argument, pool)
        self._convert = self.converter(argument, self.type, spec.type)
        shape = spec.check_shape(tuple(pool.buffer.shape if pool.buffer else argument.shape))
        if len(shape) > _MAX_RANK or spec.type.nbytes([max(1, extent) for extent in shape]) > max_bytes:
            raise ResourceExhausted(
                f"{self.where} has shape {list(shape)}; the limits are rank {_MAX_RANK} and {max_bytes} bytes"
            )
        strings = self.type is ElementType.STRING
        needed = 4 * math.prod(shape) if strings else self.type.nbytes(shape)
        if self.length < needed or (self.length > needed and not strings):
            raise InvalidArgument(f"{self.where} has {self.length} bytes, but {self.type}{list(shape)} takes {needed}")
        # Engines take a bool's byte for 0 or 1.
        self.direct = self.direct and self.type is not ElementType.BOOL
        self.array = view(self.memory, self.type, shape) if self.direct else np.zeros(shape, spec.type.dtype)

    @property
    def needs_loading(self) -> bool:
        return not self.direct or self.pool.buffer is not None

    def load(self) -> None:
        if self.pool.buffer and not self.mapping.memory[0]:
            raise InvalidArgument(f"{self.where} is a buffer that has not been written, or whose last write failed")
        if self.direct:
            return
        try:
            values = decode(self.memory, self.type, self.array.shape, self.mapping.order)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self.where} {error}") from None
        if self._convert:
            self._convert(values, self.array)
        elif self.type is ElementType.BOOL:
            np.not_equal(values.view(np.uint8), 0, out=self.array)
        else:
            self.array[...] = values


class OutputPort(Port):
    role = "output"

    def __init__(self, spec: TensorSpec, argument: pb.Argument, pool: Attached) -> None:
        super().__init__(spec, argument, pool)
        self._convert = self.converter(argument, spec.type, self.type)
        self.placed: Array | None = None

    @property
    def needs_committing(self) -> bool:
        return self.mapping.fragile or self.pool.buffer is not None

    def slot(self, shape: Shape) -> Array | None:
        if not self.direct or self.type.nbytes(shape) > self.length:
            return None
        if self.placed is None or self.placed.shape != tuple(shape):
            self.placed = view(self.memory, self.type, shape)
        return self.placed

    def invalidate(self) -> None:
        self.mapping.memory[0] = 0

    def store(self, result: Array) -> int:
        """Put a result in the pool if it fits, and return how many bytes it takes."""
        if self.pool.buffer and result.shape != tuple(self.pool.buffer.shape):
            expected = list(self.pool.buffer.shape)
            raise InvalidArgument(f"{self.where} has shape {list(result.shape)}, but its buffer has {expected}")
        if result is self.placed:
            return result.nbytes
        if self.type is not ElementType.STRING and (needed := self.type.nbytes(result.shape)) > self.length:
            return needed
        if self._convert:
            converted = np.empty(result.shape, self.type.dtype)
            self._convert(result, converted)
            result = converted
        elif result.dtype != self.type.dtype:
            result = result.astype(self.type.dtype)
        data = encode(result, self.mapping.order)
        if len(data) <= self.length:
            self.memory[: len(data)] = data
        return len(data)

    def commit(self, written: int) -> None:
        if self.pool.buffer:
            self.mapping.memory[0] = 1
        self.mapping.sync(self.offset, written)
