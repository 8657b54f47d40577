"""Memory that the caller places tensors in: pools, regions of them, and buffers that the daemon holds."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnservice.client import background
from nnservice.client.casting import cast
from nnservice.client.connection import Connection
from nnservice.client.handle import Closing
from nnservice.client.misuse import guarded
from nnservice.errors import InvalidArgument, LeaseLost
from nnservice.memory.pool import Mapping
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Array, ElementType, Shape, decode, encode, view
from nnservice.v1 import service_pb2 as pb


class Pool(Closing):
    """Shared with the workers where that is possible; otherwise its id is 0, and its tensors travel as bytes."""

    def __init__(self, connection: Connection, mapping: Mapping, id_: int) -> None:
        async def release() -> None:
            if id_:
                await connection.release_pool(id_)

        super().__init__(connection, release)
        self.mapping, self.memory, self.size, self.id = mapping, mapping.memory, len(mapping.memory), id_

    @guarded
    def tensor(self, offset: int, shape: Sequence[int], dtype: DTypeLike) -> "Region":
        """An input, or an output whose size is known."""
        element, extents = ElementType.of(dtype), tuple(map(operator.index, shape))
        if element is ElementType.STRING or min(extents, default=0) < 0:
            raise InvalidArgument(f"{element}{list(extents)} has no fixed size in a pool")
        return Region(self, operator.index(offset), element.nbytes(extents), element, extents)

    @guarded
    def region(self, offset: int, length: int) -> "Region":
        """Room for an output of any shape, or the bytes of an input whose type and shape the model fixes."""
        return Region(self, operator.index(offset), operator.index(length))


@dataclass(frozen=True)
class Region:
    pool: Pool
    offset: int
    length: int
    type: ElementType | None = None
    shape: Shape | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.offset <= self.offset + self.length <= self.pool.size:
            raise InvalidArgument(f"{self.length} bytes at {self.offset} do not lie in a pool of {self.pool.size}")

    @property
    def memory(self) -> memoryview:
        return self.pool.memory[self.offset : self.offset + self.length]

    @property
    def array(self) -> Array:
        """A view of a tensor, in the pool's byte order."""
        if self.type is None or self.shape is None:
            raise InvalidArgument("only a region made by `tensor` has an array")
        return self.read(self.type, self.shape, self.length)

    def read(self, element: ElementType, shape: Sequence[int], length: int) -> Array:
        if element is ElementType.STRING:
            return decode(self.memory[:length], element, shape)
        array = view(self.memory, element, shape)
        return array if self.pool.mapping.native else array.view(array.dtype.newbyteorder())


class BaseBuffer(Closing):
    """A tensor that stays in the daemon. It does not survive the daemon: after a restart, using it is an error."""

    def __init__(self, connection: Connection, info: pb.BufferInfo) -> None:
        super().__init__(connection, lambda: connection.release("ReleasePool", pb.PoolId(id=info.id)))
        self.id, self.type, self.shape = info.id, ElementType(info.type), tuple(info.shape)
        self._lease = connection.token

    def check(self) -> None:
        super().check()
        if self._lease != self.connection.token:
            raise LeaseLost("the buffer was lost with its daemon or its lease; allocate it again")

    def _encode(self, value: ArrayLike) -> memoryview:
        array = cast(value, self.type, "the value")
        if array.shape != self.shape:
            raise InvalidArgument(f"the value has shape {list(array.shape)}, but the buffer has {list(self.shape)}")
        return encode(array)

    async def _copy_in(self, data: memoryview) -> None:
        async def attempt() -> None:
            self.check()
            starts = range(0, len(data) or 1, CHUNK)
            chunks = (pb.BufferChunk(id=self.id, data=bytes(data[at : at + CHUNK])) for at in starts)
            await self.connection.attempt("CopyToBuffer", chunks, pb.Empty)

        await self.connection.retrying(attempt)

    async def _copy_out(self) -> Array:
        def attempt() -> bytearray:
            self.check()
            connection, request = self.connection, pb.PoolId(id=self.id).SerializeToString()
            with connection.stub.replies("CopyFromBuffer", request, connection.metadata()) as chunks:
                return bytearray().join(pb.BufferChunk.FromString(chunk).data for chunk in chunks)

        data = await self.connection.retrying(lambda: background.in_thread(attempt))
        return np.asarray(decode(data, self.type, self.shape))


class Buffer(BaseBuffer):
    def write(self, value: ArrayLike) -> None:
        background.run(self._copy_in(self._encode(value)))

    def read(self) -> Array:
        return background.run(self._copy_out())
