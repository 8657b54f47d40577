"""Driver-held buffers: tensors in the daemon's own memory, so that they can stay here between executions."""

import os
from collections.abc import AsyncIterable, Awaitable, Callable

from nnservice.daemon.background import in_thread
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.resources.pools import PoolEntry, PoolTable
from nnservice.errors import InvalidArgument
from nnservice.memory.pool import BUFFER_HEADER
from nnservice.memory.sealed import CHUNK
from nnservice.model.signature import index_of
from nnservice.numerics.elements import Bytes, ElementType
from nnservice.v1 import service_pb2 as pb

_MAX_ROLES = 256


async def allocate(
    pools: PoolTable,
    find_model: Callable[[str], Prepared],
    make_room: Callable[[int], None],
    lease: Lease,
    request: pb.AllocateRequest,
) -> pb.BufferInfo:
    if not 0 < len(request.roles) <= _MAX_ROLES:
        raise InvalidArgument(f"a buffer needs 1 to {_MAX_ROLES} roles, but has {len(request.roles)}")
    specs = []
    for role in request.roles:
        model = find_model(role.model)
        candidates = model.signature.outputs if role.output else model.signature.inputs
        specs.append(candidates[index_of(candidates, role.name, "output" if role.output else "input")])
        role.model, role.name = model.identity.lineage, specs[-1].name
    first = specs[0]
    fixed = [spec.fixed_shape for spec in specs if spec.fixed_shape is not None]
    if not request.shape and not fixed:
        raise InvalidArgument(f"{first.name!r} is {first}, so its buffer needs a shape")
    shape = tuple(request.shape) or fixed[0]
    for spec in specs:
        if spec.type is ElementType.STRING:
            raise InvalidArgument(f"{spec.name!r} holds strings, which a buffer cannot")
        if (spec.type, spec.scale, spec.zero_point) != (first.type, first.scale, first.zero_point):
            raise InvalidArgument(f"{spec.name!r} and {first.name!r} differ in type or quantisation")
        if not spec.admits(shape):
            raise InvalidArgument(f"the buffer has shape {list(shape)}, but {spec.name!r} is {spec}")

    make_room(size := BUFFER_HEADER + first.type.nbytes(shape))
    entry = await pools.allocate(lease, size)
    entry.buffer = pb.BufferInfo(id=entry.spec.id, type=first.pack().type, shape=shape)
    entry.roles = tuple(request.roles)
    return entry.buffer


async def copy_in(pools: PoolTable, lease: Lease, buffer: int, chunks: AsyncIterable[Bytes]) -> None:
    with pools.borrow(lease, buffer) as (entry, fd):
        await entry.await_writer()
        size, at = _size(entry), 0
        os.pwrite(fd, b"\0", 0)
        async for chunk in chunks:
            if at + len(chunk) > size:
                raise InvalidArgument(f"over {size} bytes were sent to a buffer of {size}")
            await in_thread(os.pwrite, fd, chunk, BUFFER_HEADER + at)
            at += len(chunk)
        if at != size:
            raise InvalidArgument(f"{at} bytes were sent to a buffer of {size}")
        os.pwrite(fd, b"\1", 0)


async def copy_out(pools: PoolTable, lease: Lease, buffer: int, write: Callable[[bytes], Awaitable[None]]) -> None:
    with pools.borrow(lease, buffer) as (entry, fd):
        await entry.await_writer()
        size = _size(entry)
        if os.pread(fd, 1, 0) != b"\1":
            raise InvalidArgument("the buffer has not been written, or its last write failed")
        for at in range(0, size, CHUNK):
            await write(await in_thread(os.pread, fd, min(CHUNK, size - at), BUFFER_HEADER + at))


def _size(entry: PoolEntry) -> int:
    if entry.buffer is None:
        raise InvalidArgument(f"{entry.spec.id} is a pool, not a buffer")
    return entry.spec.size - BUFFER_HEADER
