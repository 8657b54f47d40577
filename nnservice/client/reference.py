"""A model as the daemon knows it, and what it takes to make the daemon know it again."""

import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from nnservice.client import background
from nnservice.client.connection import Connection, Descriptor
from nnservice.client.source import ModelSource, Samples, Snapshot
from nnservice.errors import MissingFiles, NotFound
from nnservice.memory import pool
from nnservice.memory.sealed import CHUNK, SealedFile
from nnservice.model.signature import Signature
from nnservice.numerics.elements import Bytes
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

M = TypeVar("M", bound=Message)
Contents = Mapping[str, memoryview | execution_pb2.Location]

_WORTH_A_POOL = 1 << 16


class ModelRef:
    """It comes from files, from a name in --models, or else from the cache token in `head`."""

    info: pb.ModelInfo
    signature: Signature

    def __init__(self, connection: Connection, head: pb.PrepareRequest, served: pb.ModelId | None = None) -> None:
        self.connection, self.head, self.served = connection, head, served
        self.contents: Contents = {}
        """Our copy of its files. They are mapped, so that they take no descriptors."""
        self._send_again: Callable[[], Awaitable[pb.ModelInfo]] | None = None

    async def prepare(
        self, source: ModelSource, files: Mapping[str, Bytes] | None, samples: Samples | None, copy: bool
    ) -> None:
        async def send() -> pb.ModelInfo:
            async with snapshot_of(source, files, samples) as snapshot:
                info = await upload(self.connection, "PrepareModel", self.head, snapshot, pb.ModelInfo)
                self.contents = {name: _mapped(file) for name, file in snapshot.files.items() if copy}
            return info

        self.adopt(await send())
        self._send_again = None if copy else send

    async def fetch(self) -> pb.ModelInfo:
        """Have the daemon find the model, or load it."""
        connection, head = self.connection, self.head
        if self.contents:
            return await connection.retrying(
                lambda: connection.attempt("PrepareModel", pieces(head, self.contents), pb.ModelInfo)
            )
        if self._send_again:
            return await self._send_again()
        if self.served:
            return await connection.request("GetModel", self.served, pb.ModelInfo)
        await connection.verify_lease()
        request = pb.PrepareFromCacheRequest(cache_token=head.cache_token, priority=head.priority)
        return await connection.request("PrepareModelFromCache", request, pb.ModelInfo)

    async def renew(self, known: pb.ModelInfo) -> None:
        """The daemon may no longer have the model that `known` describes."""
        async with self.connection.lock(self):
            if self.info is known:  # or another caller has seen to it
                info = await self.fetch()
                if not self.contents and not self.served and info.id != known.id:
                    await self.connection.release("ReleaseModel", pb.ModelId(id=info.id))
                    origin = "source" if self._send_again else "cache token"
                    raise NotFound(f"the model is gone, and its {origin} now gives another; prepare it again")
                self.adopt(info)

    def adopt(self, info: pb.ModelInfo) -> None:
        self.signature, self.info = Signature.unpack(info), info

    async def release(self) -> None:
        async with self.connection.lock(self):  # after any renewal, which takes a hold too
            if not self.served:
                await self.connection.release("ReleaseModel", pb.ModelId(id=self.info.id))
            self.contents, self._send_again = {}, None


@contextlib.asynccontextmanager
async def snapshot_of(
    source: ModelSource, files: Mapping[str, Bytes] | None, samples: Samples | None = None
) -> AsyncIterator[Snapshot]:
    with contextlib.ExitStack() as stack:
        yield await background.in_thread(
            lambda: stack.enter_context(contextlib.closing(Snapshot(source, files, samples)))
        )


async def upload(connection: Connection, method: str, head: pb.PrepareRequest, snapshot: Snapshot, reply: type[M]) -> M:
    """Send a model's files: as pools where memory can be shared, and in chunks where it cannot."""

    async def attempt() -> M:
        contents: dict[str, memoryview | execution_pb2.Location] = {}
        with contextlib.ExitStack() as pools:
            for name, file in snapshot.files.items():
                if connection.local and file.size >= _WORTH_A_POOL:
                    spec = pb.Pool(kind=pool.ASHMEM, size=file.size, read_only=True)
                    id_ = await connection.register_pool(spec, Descriptor(os.dup(file.fd)), durable=False)
                    pools.callback(connection.release_pool, id_)
                    contents[name] = execution_pb2.Location(pool=id_, length=file.size)
                else:
                    contents[name] = _mapped(file)
            return await connection.attempt(method, pieces(head, contents), reply)

    await connection.verify_lease()  # or nothing would hold the model
    while True:
        try:
            return await connection.retrying(attempt)
        except MissingFiles as missing:
            await background.in_thread(partial(snapshot.add_missing, missing))


def pieces(head: pb.PrepareRequest, contents: Contents) -> Iterator[pb.PrepareRequest]:
    sizes = (len(each) if isinstance(each, memoryview) else each.length for each in contents.values())
    first = pb.PrepareRequest(total_size=sum(sizes))
    first.MergeFrom(head)
    yield first
    for name, content in contents.items():
        if isinstance(content, memoryview):
            for at in range(0, len(content) or 1, CHUNK):
                yield pb.PrepareRequest(file=name, data=bytes(content[at : at + CHUNK]))
        else:
            yield pb.PrepareRequest(file=name, location=content)
    yield pb.PrepareRequest(last=True)


def _mapped(file: SealedFile) -> memoryview:
    if not file.size:
        return memoryview(b"")
    return pool.Mapping(file.fd, file.size, writable=False, order="little", shared=False).memory
