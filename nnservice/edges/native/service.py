"""The `nnservice.v1.NeuralNetworks` service."""

from collections.abc import AsyncIterator

from nnservice.channel.wire import UNKNOWN_LEASE_KEY, pack_error
from nnservice.daemon.caller import Caller
from nnservice.daemon.service import InferenceService
from nnservice.edges.calls import messages, unary
from nnservice.edges.native.execute import StreamedRequest, UnaryRequest, caller_of, step_of
from nnservice.edges.transport.call import Call
from nnservice.edges.wire_format import as_field
from nnservice.errors import Error
from nnservice.numerics.elements import Bytes
from nnservice.v1 import execution_pb2, worker_pb2
from nnservice.v1 import service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["NeuralNetworks"]


class NativeEdge:
    def __init__(self, service: InferenceService) -> None:
        self._service = service

    @unary(pb.Empty)
    async def GetCapabilities(self, call: Call, _: pb.Empty) -> pb.Capabilities:
        return self._service.capabilities()

    @unary(pb.Empty)
    async def GetStatus(self, call: Call, _: pb.Empty) -> pb.Status:
        return self._service.status(caller_of(call))

    @unary(pb.Empty)
    async def OpenLease(self, call: Call, _: pb.Empty) -> pb.Lease:
        return self._service.open_lease(caller_of(call), expires=True).pack()

    @unary(pb.Empty)
    async def HoldLease(self, call: Call, _: pb.Empty) -> None:
        lease = self._service.open_lease(caller_of(call))
        try:
            await call.write([lease.pack().SerializeToString()])
            await lease.closed.wait()
        finally:
            self._service.close_lease(call.caller._replace(lease=lease.token), dropped=True)

    @unary(pb.Empty)
    async def CloseLease(self, call: Call, _: pb.Empty) -> pb.Empty:
        self._service.close_lease(self._releasing(call))
        return pb.Empty()

    @unary(pb.RegisterPoolRequest)
    async def RegisterPool(self, call: Call, request: pb.RegisterPoolRequest) -> pb.PoolId:
        return pb.PoolId(id=await self._service.register_path(caller_of(call), request.pool, request.path))

    @unary(pb.PoolId)
    async def ReleasePool(self, call: Call, request: pb.PoolId) -> pb.Empty:
        self._service.release_pool(self._releasing(call), request.id)
        return pb.Empty()

    async def GetSupportedOperations(self, call: Call) -> pb.SupportedOperations:
        question = worker_pb2.Load(purpose=worker_pb2.Load.PURPOSE_SUPPORTED_OPERATIONS)
        answer = await self._service.examine(caller_of(call), messages(call, pb.PrepareRequest), question)
        return pb.SupportedOperations.FromString(answer)

    async def Inspect(self, call: Call) -> pb.Inspection:
        question = worker_pb2.Load(purpose=worker_pb2.Load.PURPOSE_INSPECTION)
        return pb.Inspection(
            json=await self._service.examine(caller_of(call), messages(call, pb.PrepareRequest), question)
        )

    async def PrepareModel(self, call: Call) -> pb.ModelInfo:
        return await self._service.prepare(caller_of(call), messages(call, pb.PrepareRequest))

    @unary(pb.PrepareFromCacheRequest)
    async def PrepareModelFromCache(self, call: Call, request: pb.PrepareFromCacheRequest) -> pb.ModelInfo:
        return await self._service.prepare_from_cache(caller_of(call), request)

    @unary(pb.ModelId)
    async def GetModel(self, call: Call, request: pb.ModelId) -> pb.ModelInfo:
        return self._service.resolve(caller_of(call), request.id, request.version).info

    @unary(pb.ModelId)
    async def ReleaseModel(self, call: Call, request: pb.ModelId) -> pb.Empty:
        self._service.release_model(self._releasing(call), request.id)
        return pb.Empty()

    def Execute(self, call: Call, message: Bytes) -> None:
        self._service.infer(UnaryRequest(call, message))

    async def ExecuteStream(self, call: Call) -> None:
        with self._service.open_call_stream(call.caller):
            async for message in call:
                kind, step = step_of(message)
                try:
                    if kind == "execute":
                        request = StreamedRequest(call, step)
                        async with request.answered(self._service.infer) as layout:
                            await request.send_outputs(layout)
                    elif kind == "prepare":
                        info = await self._prepare_on_stream(call, pb.PrepareRequest.FromString(bytes(step)))
                        await call.write([pb.StreamReply(model=info).SerializeToString()])
                    # Data that comes by itself is the rest of a request that has already been refused.
                except Error as error:
                    refusal = pb.StreamReply(result=execution_pb2.Result(error=pack_error(error)))
                    await call.write([refusal.SerializeToString()])
                request = layout = message = step = None  # type: ignore[assignment]  # an idle stream holds no tensors

    @unary(pb.AllocateRequest)
    async def AllocateBuffer(self, call: Call, request: pb.AllocateRequest) -> pb.BufferInfo:
        return await self._service.allocate_buffer(caller_of(call), request)

    async def CopyToBuffer(self, call: Call) -> pb.Empty:
        chunks = messages(call, pb.BufferChunk)
        first = await anext(chunks, pb.BufferChunk())

        async def data() -> AsyncIterator[bytes]:
            yield first.data
            async for chunk in chunks:
                yield chunk.data

        await self._service.write_buffer(caller_of(call), first.id, data())
        return pb.Empty()

    @unary(pb.PoolId)
    async def CopyFromBuffer(self, call: Call, request: pb.PoolId) -> None:
        await self._service.read_buffer(
            caller_of(call), request.id, lambda data: call.write(as_field(pb.BufferChunk.DATA_FIELD_NUMBER, [data]))
        )

    @unary(pb.ModelId)
    async def OpenStream(self, call: Call, request: pb.ModelId) -> pb.StreamInfo:
        return self._service.open_stream(caller_of(call), request.id, request.version)

    @unary(pb.StreamId)
    async def ForkStream(self, call: Call, request: pb.StreamId) -> pb.StreamInfo:
        with self._service.admit(caller := caller_of(call)):
            return await self._service.streams.fork(caller, request)

    async def WriteState(self, call: Call) -> pb.Empty:
        with self._service.admit(caller := caller_of(call)):
            await self._service.streams.write(caller, messages(call, pb.StateChunk))
        return pb.Empty()

    @unary(pb.StreamId)
    async def ReadState(self, call: Call, request: pb.StreamId) -> None:
        with self._service.admit(caller := caller_of(call)):
            await self._service.streams.read(caller, request, lambda chunk: call.write([chunk.SerializeToString()]))

    @unary(pb.ReserveStateRequest)
    async def ReserveState(self, call: Call, request: pb.ReserveStateRequest) -> pb.Empty:
        self._service.streams.reserve(caller_of(call), request)
        return pb.Empty()

    @unary(pb.StreamId)
    async def CloseStream(self, call: Call, request: pb.StreamId) -> pb.Empty:
        self._service.streams.close(caller_of(call), request.id)
        return pb.Empty()

    async def _prepare_on_stream(self, call: Call, first: pb.PrepareRequest) -> pb.ModelInfo:
        async def read_pieces() -> AsyncIterator[pb.PrepareRequest]:
            yield (piece := first)
            while not piece.last and (message := await call.read()) is not None:
                yield (piece := pb.StreamRequest.FromString(bytes(message)).prepare)

        pieces = read_pieces()
        try:
            return await self._service.prepare(caller_of(call), pieces)
        except Error:
            async for _ in pieces:  # or the rest would be taken for another model
                pass
            raise

    def _releasing(self, call: Call) -> Caller:
        """A release always succeeds, but its sender may want to know that it has reached the wrong replica."""
        if not self._service.has_lease(caller := caller_of(call)):
            call.trailers.append((UNKNOWN_LEASE_KEY.encode(), b"1"))
        return caller
