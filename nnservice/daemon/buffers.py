"""Driver-held buffers: tensors in the daemon's own memory, so that state can stay here between executions."""

import os
from collections.abc import Iterable, Iterator

from nnservice.daemon.leases import Lease
from nnservice.daemon.models import ModelTable
from nnservice.daemon.pools import PoolEntry, PoolTable
from nnservice.errors import InvalidArgument
from nnservice.memory.pool import BUFFER_HEADER
from nnservice.memory.sealed import read_range
from nnservice.model.signature import index_of
from nnservice.numerics.elements import ElementType
from nnservice.v1 import service_pb2 as pb

_MAX_ROLES = 256


def allocate(pools: PoolTable, models: ModelTable, lease: Lease, request: pb.AllocateRequest) -> pb.BufferInfo:
    if not 0 < len(request.roles) <= _MAX_ROLES:
        raise InvalidArgument(f"a buffer needs 1 to {_MAX_ROLES} roles, but has {len(request.roles)}")
    specs = []
    for role in request.roles:
        model = models.find(role.model)
        role.model = model.id
        candidates = model.signature.outputs if role.output else model.signature.inputs
        specs.append(candidates[index_of(candidates, role.name, "output" if role.output else "input")])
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

    with pools.allocate(lease, BUFFER_HEADER + first.type.nbytes(shape), staging=False) as entry:
        entry.buffer = pb.BufferInfo(id=entry.spec.id, type=first.pack().type, shape=shape)
        entry.roles = tuple(request.roles)
        return entry.buffer


def copy_in(pools: PoolTable, lease: Lease, buffer: int, chunks: Iterable[bytes]) -> None:
    with pools.borrow(lease, buffer) as (entry, fd):
        entry.await_writer()
        size, at = _size(entry), 0
        os.pwrite(fd, b"\0", 0)
        for chunk in chunks:
            if at + len(chunk) <= size:
                os.pwrite(fd, chunk, BUFFER_HEADER + at)
            at += len(chunk)
            if at > size:
                break
        if at != size:
            raise InvalidArgument(f"{'over ' * (at > size)}{min(at, size)} bytes were sent to a buffer of {size}")
        os.pwrite(fd, b"\1", 0)


def copy_out(pools: PoolTable, lease: Lease, buffer: int) -> Iterator[bytes]:
    with pools.borrow(lease, buffer) as (entry, fd):
        entry.await_writer()
        size = _size(entry)
        if os.pread(fd, 1, 0) != b"\1":
            raise InvalidArgument("the buffer has not been written, or its last write failed")
        yield from read_range(fd, BUFFER_HEADER, size)


def _size(entry: PoolEntry) -> int:
    if entry.buffer is None:
        raise InvalidArgument(f"{entry.spec.id} is a pool, not a buffer")
    return entry.spec.size - BUFFER_HEADER
