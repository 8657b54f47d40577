"""Memory that the caller places tensors in: pools, regions of them, and buffers that the daemon holds."""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nnservice.channel.wire import pack_order
from nnservice.client.casting import cast
from nnservice.client.connection import Connection
from nnservice.client.misuse import guarded
from nnservice.errors import InvalidArgument, LeaseLost
from nnservice.memory.pool import Mapping
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Array, ByteOrder, ElementType, Shape, decode, encode, view
from nnservice.v1 import service_pb2 as pb


class Handle:
    """Something held in the daemon, released by `close`. One that is just dropped goes at the next prepare or bind."""

    def __init__(self, connection: Connection, release: Callable[[], None]) -> None:
        self._connection, self._release = connection, release
        self._finalizer = weakref.finalize(self, connection.abandoned.append, release)
        self.closed = False

    def check(self) -> None:
        self._connection.check()
        if self.closed:
            raise InvalidArgument(f"this {type(self).__name__} is closed")

    def close(self) -> None:
        self.closed = True
        if self._finalizer.detach():
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pool(Handle):
    """Shared with the workers where that is possible; otherwise its tensors travel as bytes."""

    def __init__(
        self, connection: Connection, kind: str, fd: int, size: int, offset: int, writable: bool, order: ByteOrder
    ) -> None:
        spec = pb.Pool(kind=kind, size=size, offset=offset, read_only=not writable, byte_order=pack_order(order))
        self.mapping = Mapping(fd, size, offset, writable=writable, order=order)
        self.memory, self.size = self.mapping.memory, size
        self.id = id_ = connection.add_pool(spec, fd) if connection.local else 0
        super().__init__(connection, lambda: connection.drop_pool(id_))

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


class Buffer(Handle):
    """A tensor that stays in the daemon. It does not survive the daemon: after a restart, using it is an error."""

    def __init__(self, connection: Connection, info: pb.BufferInfo) -> None:
        super().__init__(connection, lambda: connection.release("ReleasePool", pb.PoolId(id=info.id)))
        self.id, self.type, self.shape = info.id, ElementType(info.type), tuple(info.shape)
        self._lease = connection.token

    def check(self) -> None:
        super().check()
        if self._lease != self._connection.token:
            raise LeaseLost("the buffer was lost with its daemon or its lease; allocate it again")

    def write(self, value: ArrayLike) -> None:
        array = cast(value, self.type, "the value")
        if array.shape != self.shape:
            raise InvalidArgument(f"the value has shape {list(array.shape)}, but the buffer has {list(self.shape)}")
        data = encode(array)

        def attempt() -> None:
            self.check()
            starts = range(0, len(data) or 1, CHUNK)
            chunks = (pb.BufferChunk(id=self.id, data=bytes(data[at : at + CHUNK])) for at in starts)
            self._connection.call("CopyToBuffer", chunks)

        self._connection.retrying(attempt)

    def read(self) -> Array:
        def attempt() -> bytearray:
            self.check()
            return bytearray().join(
                each.data for each in self._connection.call("CopyFromBuffer", pb.PoolId(id=self.id))
            )

        return np.asarray(decode(self._connection.retrying(attempt), self.type, self.shape))
