"""One argument: checked against its operand and its pool, and copied if it cannot be used in place."""

from collections.abc import Callable

import numpy as np

from nnservice.channel.wire import Rounding, unpack_type
from nnservice.errors import InvalidArgument
from nnservice.memory.pool import BUFFER_HEADER
from nnservice.model.arguments import check_input
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape, decode, encode, view
from nnservice.v1 import execution_pb2 as pb
from nnservice.worker.conversion import converter
from nnservice.worker.pools import Pool


class BoundArgument:
    role: str

    def __init__(self, spec: TensorSpec, argument: pb.Argument, pool: Pool) -> None:
        self.spec, self.pool, self.mapping = spec, pool, pool.mapping
        self.type = spec.type if argument.type in (0, spec.type) else unpack_type(argument.type, spec.type)
        location = argument.location
        self.offset, self.length = location.offset, location.length
        size = len(self.mapping.memory)
        if buffer := pool.buffer:
            if spec.name not in getattr(buffer, f"{self.role}s"):
                raise InvalidArgument(f"{self} is not among the roles for which its buffer was allocated")
            if self.offset or self.length or self.type.value != buffer.type:
                raise InvalidArgument(f"{self} is a buffer, which is used whole and in its own type")
            self.offset, self.length = BUFFER_HEADER, size - BUFFER_HEADER
        end = self.offset + self.length
        if end > size:
            raise InvalidArgument(f"{self} ends at byte {end} of pool {location.pool}, which has {size} bytes")
        self.memory = self.mapping.memory[self.offset : end]
        self.direct = (
            self.type is spec.type is not ElementType.STRING
            and (self.mapping.offset + self.offset) % self.type.dtype.alignment == 0
            and (self.mapping.native or self.type.dtype.itemsize == 1)
        )
        """Whether an engine can use the pool's bytes as they lie."""
        self._convert = (
            self._converter(argument) if self.type is not spec.type or argument.HasField("conversion") else None
        )

    def __str__(self) -> str:
        return f"{self.role} {self.spec.name!r}"

    def _converter(self, argument: pb.Argument) -> Callable[..., None] | None:
        source, target = (self.type, self.spec.type) if self.role == "input" else (self.spec.type, self.type)
        rounding = Rounding.unpack(argument.conversion)
        if source is target and rounding == Rounding():
            return None
        try:
            return converter(source, target, *rounding)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self} is {self.type}, and the model's is {self.spec}: {error}") from None


class BoundInput(BoundArgument):
    role = "input"
    array: Array

    def __init__(self, spec: TensorSpec, argument: pb.Argument, pool: Pool, max_bytes: int) -> None:
        super().__init__(spec, argument, pool)
        self.shape = check_input(spec, self.type, tuple((pool.buffer or argument).shape[:]), self.length, max_bytes)
        # Engines expect a bool's byte to be 0 or 1, and a client may send any.
        self.direct = self.direct and self.type is not ElementType.BOOL

    def allocate(self) -> Array:
        """The array that the engine reads: the pool's own bytes, or a private copy that `load` fills."""
        self.array = (
            view(self.memory, self.type, self.shape) if self.direct else np.zeros(self.shape, self.spec.type.dtype)
        )
        return self.array

    def load(self) -> None:
        if self.pool.buffer and not self.mapping.memory[0]:
            raise InvalidArgument(f"{self} is a buffer that has not been written, or whose last write failed")
        if self.direct:
            return
        try:
            values = decode(self.memory, self.type, self.shape, self.mapping.order)
        except InvalidArgument as error:
            raise InvalidArgument(f"{self} {error}") from None
        if self._convert:
            self._convert(values, self.array)
        elif self.type is ElementType.BOOL:
            np.not_equal(values.view(np.uint8), 0, out=self.array)
        else:
            self.array[...] = values


class BoundOutput(BoundArgument):
    role = "output"
    placed: Array | None = None
    """The view of the pool that the engine was last given to write."""

    def slot(self, shape: Shape) -> Array | None:
        if not self.direct or self.type.nbytes(shape) > self.length:
            return None
        placed = self.placed
        if placed is None or placed.shape != tuple(shape):
            placed = self.placed = view(self.memory, self.type, shape)
        return placed

    def invalidate(self) -> None:
        """Mark a buffer as unwritten until `commit`."""
        self.mapping.memory[0] = 0

    def store(self, result: Array) -> int:
        """Put a result in the pool if it fits, and return how many bytes it takes."""
        if self.pool.buffer and result.shape != tuple(self.pool.buffer.shape):
            expected = list(self.pool.buffer.shape)
            raise InvalidArgument(f"{self} has shape {list(result.shape)}, but its buffer has {expected}")
        if result is self.placed:
            return result.nbytes
        if not self._convert and (place := self.slot(result.shape)) is not None:
            place[...] = result
            return place.nbytes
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
