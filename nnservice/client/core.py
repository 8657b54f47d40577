"""What a client does, as coroutines on the background loop. `Client` and `AsyncClient` only wait for them."""

import asyncio
import contextlib
import json
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, Unpack

from nnservice.channel.wire import pack_order
from nnservice.client import background
from nnservice.client.binding import HasDescriptor
from nnservice.client.connection import Connection, Descriptor
from nnservice.client.credentials import Security
from nnservice.client.model import BaseModel
from nnservice.client.options import ModelOptions, Priority, deadline_of, prepare_request
from nnservice.client.pools import BaseBuffer, Pool
from nnservice.client.private import TARGET_VARIABLE
from nnservice.client.reference import ModelRef, snapshot_of, upload
from nnservice.client.runner import close_runners
from nnservice.client.source import ModelSource, Samples
from nnservice.client.streams import end_streams
from nnservice.errors import InvalidArgument, NotFound, UnknownModel
from nnservice.memory import pool
from nnservice.numerics.elements import ByteOrder, Bytes
from nnservice.v1 import service_pb2 as pb

M = TypeVar("M", bound=BaseModel)
B = TypeVar("B", bound=BaseBuffer)
Role = tuple[BaseModel, str]


def new_connection(
    target: str | os.PathLike[str] | None = None,
    *,
    shared_memory: bool = True,
    wait: float = 10.0,
    **security: Unpack[Security],
) -> Connection:
    target = f"unix:{os.fspath(target)}" if isinstance(target, os.PathLike) else target
    if not (target := target or os.environ.get(TARGET_VARIABLE, "")):
        raise InvalidArgument(f"give the client a target, or set {TARGET_VARIABLE}")
    return Connection(target, shared_memory, float(wait), security)


class Core(Generic[M, B]):
    def __init__(self, connection: Connection, model: type[M], buffer: type[B]) -> None:
        self.connection, self._model, self._buffer = connection, model, buffer

    async def connect(self) -> None:
        await self.connection.retrying(partial(asyncio.sleep, 0))

    async def capabilities(self) -> pb.Capabilities:
        return await self.connection.request("GetCapabilities", pb.Empty(), pb.Capabilities)

    async def status(self) -> pb.Status:
        return await self.connection.request("GetStatus", pb.Empty(), pb.Status)

    async def supported_operations(
        self, source: ModelSource, *, files: Mapping[str, Bytes] | None = None, **options: Unpack[ModelOptions]
    ) -> list[pb.SupportedOperations.Answer]:
        """For each operation of the main graph: its name, whether it is supported, and if not, why."""
        head = prepare_request("medium", options)
        async with snapshot_of(source, files) as snapshot:
            answer = await upload(self.connection, "GetSupportedOperations", head, snapshot, pb.SupportedOperations)
        return list(answer.operations)

    async def inspect(
        self,
        source: ModelSource,
        *,
        files: Mapping[str, Bytes] | None = None,
        optimized: bool = False,
        samples: Samples | None = None,
        profiled_runs: int = 0,
        **options: Unpack[ModelOptions],
    ) -> dict[str, Any]:
        """What `nnservice inspect --json` prints; with `profiled_runs`, a trace of that many runs on `samples`."""
        head = prepare_request("medium", options)
        head.inspect.optimized, head.inspect.profiled_runs = optimized, profiled_runs
        async with snapshot_of(source, files, samples) as snapshot:
            return dict(json.loads((await upload(self.connection, "Inspect", head, snapshot, pb.Inspection)).json))

    async def prepare(
        self,
        source: ModelSource,
        *,
        files: Mapping[str, Bytes] | None = None,
        samples: Samples | None = None,
        priority: Priority = "medium",
        cache_token: bytes | None = None,
        name: str | None = None,
        copy: bool = True,
        timeout: float | None = None,
        **options: Unpack[ModelOptions],
    ) -> M:
        """Load a model: a path, bytes, an `onnx.ModelProto` or a `Model`.

        `files` gives what a model that has no path refers to, and `samples` the inputs on which the daemon tries it.
        Without `copy`, the client reads the source again if the daemon has lost the model.
        """
        self.connection.check()
        ref = ModelRef(self.connection, prepare_request(priority, options, cache_token, name))
        await background.within(deadline_of(timeout), ref.prepare(source, files, samples, copy))
        return self._model(ref)

    async def prepare_from_cache(
        self, cache_token: bytes, *, priority: Priority = "medium", timeout: float | None = None
    ) -> M:
        """The model that this user last prepared with this token. `NotFound` means that it must be prepared again."""
        ref = ModelRef(self.connection, prepare_request(priority, {}, cache_token))
        ref.adopt(await background.within(deadline_of(timeout), ref.fetch()))
        return self._model(ref)

    async def model(self, name: str, *, version: int | str | None = None, priority: Priority = "medium") -> M:
        """A model that the daemon serves from --models. Without a `version`, the handle follows it to each new one."""
        if not name:
            raise NotFound("a model's name cannot be empty")
        served = pb.ModelId(id=name, version="" if version is None else str(version))
        ref = ModelRef(self.connection, prepare_request(priority, {}), served)
        ref.adopt(await ref.fetch())
        return self._model(ref)

    async def create_pool(self, size: int, *, byte_order: ByteOrder = sys.byteorder) -> Pool:
        """An ashmem pool: new, zeroed memory."""
        size = _positive(size, "size")
        file = await background.in_thread(lambda: Descriptor(pool.create_ashmem(size)))
        return await self._pool(pool.ASHMEM, file, size, 0, True, byte_order)

    async def map_pool(
        self,
        file: int | HasDescriptor,
        size: int,
        offset: int = 0,
        *,
        writable: bool = True,
        byte_order: ByteOrder = sys.byteorder,
    ) -> Pool:
        """An mmap_fd pool: a range of an open file, which the caller may then close."""
        fd, size, offset = (
            file if isinstance(file, int) else file.fileno(),
            _positive(size, "size"),
            operator.index(offset),
        )
        if fd < 0 or offset < 0:
            raise InvalidArgument(f"a pool cannot lie at offset {offset} of descriptor {fd}")
        return await self._pool(pool.MMAP_FD, Descriptor(os.dup(fd)), size, offset, writable, byte_order)

    async def allocate(
        self, *, inputs: Sequence[Role] = (), outputs: Sequence[Role] = (), shape: Sequence[int] = ()
    ) -> B:
        """A buffer in the daemon, for these (model, name) inputs and outputs. `shape` is needed if none fixes it."""
        if not all(isinstance(role, tuple | list) and len(role) == 2 for role in (*inputs, *outputs)):
            raise InvalidArgument("a buffer's inputs and outputs are lists of (model, name) pairs")
        roles = [(model, name, False) for model, name in inputs] + [(model, name, True) for model, name in outputs]
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"a buffer cannot have shape {list(shape)}")

        async def attempt() -> B:
            for model, _, _ in roles:
                model.check()
            packed = [pb.AllocateRequest.Role(model=model.id, name=name, output=out) for model, name, out in roles]
            request = pb.AllocateRequest(roles=packed, shape=shape)
            info = await self.connection.attempt("AllocateBuffer", request, pb.BufferInfo)
            return self._buffer(self.connection, info)

        for doublings in range(6):
            with contextlib.suppress(UnknownModel):
                return await self.connection.retrying(attempt)
            # Behind a balancer it may take several tries to prepare a model on the replica that has our lease.
            for ref in {model.ref for model, _, _ in roles}:
                for _ in range(2**doublings):
                    await ref.renew(ref.info)
        return await self.connection.retrying(attempt)

    async def close(self) -> None:
        await end_streams(self.connection)
        await self.connection.close()
        for runner in await close_runners(lambda runner: runner.connection is self.connection):
            runner.ref.contents = {}

    async def _pool(
        self, kind: str, file: Descriptor, size: int, offset: int, writable: bool, order: ByteOrder
    ) -> Pool:
        connection = self.connection
        connection.check()
        spec = pb.Pool(kind=kind, size=size, offset=offset, read_only=not writable, byte_order=pack_order(order))
        mapping = pool.Mapping(file.fd, size, offset, writable=writable, order=order)
        id_ = await connection.retrying(lambda: connection.register_pool(spec, file, True)) if connection.local else 0
        return Pool(connection, mapping, id_)


def _positive(value: int, name: str) -> int:
    if operator.index(value) < 1:
        raise InvalidArgument(f"{name} is {value}, but must be at least 1")
    return operator.index(value)
