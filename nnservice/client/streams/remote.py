"""A stream whose state the daemon keeps. Its steps are gRPC calls, numbered so that each applies exactly once."""

from collections.abc import Iterator
from typing import Self

import numpy as np

from nnservice.channel.options import RunOptions
from nnservice.client import background
from nnservice.client.arguments import Request
from nnservice.client.reference import ModelRef
from nnservice.client.remote import RemoteRunner
from nnservice.client.runner import Answer
from nnservice.client.streams.host import Backend, Host, PinnedRef, Values, Wait
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Array, Shape, decode, encode
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb


class RemoteHost(Host):
    def __init__(self, ref: ModelRef, info: pb.ModelInfo) -> None:
        super().__init__(ref, info)
        self.runner = RemoteRunner(PinnedRef(ref, info, self.describer.signature))

    def new_stream(self, id_: str) -> "RemoteStream":
        return RemoteStream(self, id_)


class _StepOptions(RunOptions):
    stream: "RemoteStream"

    def control(self) -> execution_pb2.Control:
        """It is called for each attempt."""
        control, stream = super().control(), self.stream
        stream.attempts += 1
        control.step.stream, control.step.number, control.step.after = stream.id, stream.attempts, stream.applied
        return control


class RemoteStream(Backend):
    attempts = 0
    applied = 0
    """The last attempt that the caller saw succeed. The daemon takes back any that succeeded after it."""

    def run(self, request: Request, options: RunOptions, wait: Wait) -> Answer:
        answer = self.host.runner.run(request, self._numbered(options))
        self.applied = self.attempts
        return answer

    async def run_async(self, request: Request, options: RunOptions) -> Answer:
        answer = await self.host.runner.run_async(request, self._numbered(options))
        self.applied = self.attempts
        return answer

    async def load(self, values: Values) -> None:
        def chunks() -> Iterator[pb.StateChunk]:
            yield pb.StateChunk(stream=self.id)
            for position, array in values.items():
                yield pb.StateChunk(name=self.host.pairs.specs[position].name, shape=array.shape)
                data = encode(array)
                for start in range(0, len(data), CHUNK):
                    yield pb.StateChunk(data=bytes(data[start : start + CHUNK]))

        connection = self.host.connection
        async with self.host.calls:
            await connection.retrying(lambda: connection.attempt("WriteState", chunks(), pb.Empty))
        self.applied = 0

    async def read(self) -> dict[str, Array]:
        connection, pairs = self.host.connection, self.host.pairs

        def attempt() -> dict[str, Array]:
            tensors, data = dict[str, tuple[Shape, bytearray]](), bytearray()
            with connection.stub.replies("ReadState", self._at().SerializeToString(), connection.metadata()) as chunks:
                for chunk in map(pb.StateChunk.FromString, chunks):
                    if chunk.name:
                        tensors[chunk.name] = tuple(chunk.shape), (data := bytearray())
                    data += chunk.data
            return {
                name: np.asarray(decode(data, pairs.specs[pairs.position(name)].type, shape))
                for name, (shape, data) in tensors.items()
            }

        async with self.host.calls:
            return await connection.retrying(lambda: background.in_thread(attempt))

    async def fork(self) -> Self:
        async with self.host.calls:
            return type(self)(
                self.host, (await self.host.connection.request("ForkStream", self._at(), pb.StreamInfo)).id
            )

    def _at(self) -> pb.StreamId:
        return pb.StreamId(id=self.id, after=self.applied)

    def _numbered(self, options: RunOptions) -> RunOptions:
        numbered = _StepOptions(*options)
        numbered.stream = self
        return numbered
