"""The `nnservice.v1.NeuralNetworks` service."""

import itertools
from collections.abc import Iterator

from nnservice.api.guard import caller
from nnservice.api.native_execution import Executions, require
from nnservice.api.routing import Context, deadline_of
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.wire import LEASE_KEY, UNKNOWN_LEASE_KEY, pack_error
from nnservice.daemon import buffers
from nnservice.daemon.cache import check_token
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import ANONYMOUS, Lease, check_priority
from nnservice.daemon.quota import Quota
from nnservice.daemon.source import Source
from nnservice.errors import Error, InvalidArgument
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["NeuralNetworks"]


class Native:
    UNPARSED = ("ExecuteStream",)

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._executions = Executions(daemon)
        self._streams = Quota(daemon.settings.max_clients, "execution streams", "max-clients")

    def GetCapabilities(self, _: pb.Empty, context: Context) -> pb.Capabilities:
        return self._daemon.capabilities()

    def GetStatus(self, _: pb.Empty, context: Context) -> pb.Status:
        return self._daemon.status()

    def OpenLease(self, _: pb.Empty, context: Context) -> pb.Lease:
        with self._daemon.admit():
            return self._daemon.leases.open(self._user(context), self._daemon.settings.idle_timeout).pack()

    def HoldLease(self, _: pb.Empty, context: Context) -> Iterator[pb.Lease]:
        with self._daemon.admit():
            lease = self._daemon.leases.open(self._user(context))
        try:
            if context.add_callback(lease.closed.set):
                yield lease.pack()
                lease.closed.wait()
        finally:
            self._daemon.close_lease(lease)

    def CloseLease(self, _: pb.Empty, context: Context) -> pb.Empty:
        if lease := self._releasing(context):
            self._daemon.close_lease(lease)
        return pb.Empty()

    def RegisterPool(self, request: pb.RegisterPoolRequest, context: Context) -> pb.PoolId:
        return pb.PoolId(id=self._daemon.pools.register_path(self._required_lease(context), request.pool, request.path))

    def ReleasePool(self, request: pb.PoolId, context: Context) -> pb.Empty:
        if lease := self._releasing(context):
            self._daemon.pools.release(lease, request.id)
        return pb.Empty()

    def GetSupportedOperations(self, pieces: Iterator[pb.PrepareRequest], context: Context) -> pb.SupportedOperations:
        with self._daemon.admit():
            first, source = self._receive(pieces, context)
            return self._daemon.models.supported_operations(source, first.options, deadline_of(context))

    def PrepareModel(self, pieces: Iterator[pb.PrepareRequest], context: Context) -> pb.ModelInfo:
        with self._daemon.admit():
            lease = self._lease(context)  # now: one that ends during the upload must not pass for none
            first, source = self._receive(pieces, context)
            model = self._daemon.models.prepare(source, first.options, lease, deadline_of(context))
            if first.cache_token:
                self._daemon.models.remember(model, self._user(context), first.cache_token)
            return self._hand_over(model.info, lease, first.priority, context)

    def PrepareModelFromCache(self, request: pb.PrepareFromCacheRequest, context: Context) -> pb.ModelInfo:
        with self._daemon.admit():
            check_priority(request.priority)
            lease, user = self._lease(context), self._user(context)
            model = self._daemon.models.prepare_from_cache(user, request.cache_token, lease, deadline_of(context))
            return self._hand_over(model.info, lease, request.priority, context)

    def GetModel(self, request: pb.ModelId, context: Context) -> pb.ModelInfo:
        return self._daemon.models.find(request.id).info

    def ReleaseModel(self, request: pb.ModelId, context: Context) -> pb.Empty:
        if lease := self._releasing(context):
            self._daemon.release_model(lease, request.id)
        return pb.Empty()

    def Execute(self, request: pb.ExecuteRequest, context: Context) -> execution_pb2.Result:
        cancellation = Cancellation()
        context.add_callback(cancellation.cancel)
        return self._executions.answer(request, self._lease(context), deadline_of(context), cancellation)

    def ExecuteStream(self, messages: Iterator[bytes], context: Context) -> Iterator[pb.StreamReply | bytes]:
        cancellation, deadline = Cancellation(), deadline_of(context)
        steps = map(pb.StreamRequest.FromString, messages)
        context.add_callback(cancellation.cancel)
        with self._streams:
            for message in messages:
                try:
                    lease = self._lease(context)
                    if replies := self._executions.repeat(message, lease, deadline, cancellation):
                        yield from replies
                    elif (step := pb.StreamRequest.FromString(message)).HasField("execute"):
                        yield from self._executions.stream(step.execute, steps, lease, deadline, cancellation)
                    elif step.HasField("prepare"):
                        yield pb.StreamReply(model=self._prepare_on_stream(step, steps, context))
                    # Data that comes by itself is the rest of a request that has already been refused.
                except Error as error:
                    yield pb.StreamReply(result=execution_pb2.Result(error=pack_error(error)))

    def AllocateBuffer(self, request: pb.AllocateRequest, context: Context) -> pb.BufferInfo:
        with self._daemon.admit():
            return buffers.allocate(self._daemon.pools, self._daemon.models, self._required_lease(context), request)

    def CopyToBuffer(self, chunks: Iterator[pb.BufferChunk], context: Context) -> pb.Empty:
        with self._daemon.admit():
            first = next(chunks, pb.BufferChunk())
            data = (chunk.data for chunk in itertools.chain([first], chunks))
            buffers.copy_in(self._daemon.pools, self._required_lease(context), first.id, data)
            return pb.Empty()

    def CopyFromBuffer(self, request: pb.PoolId, context: Context) -> Iterator[pb.BufferChunk]:
        with self._daemon.admit():
            for data in buffers.copy_out(self._daemon.pools, self._required_lease(context), request.id):
                yield pb.BufferChunk(data=data)

    def _prepare_on_stream(
        self, step: pb.StreamRequest, steps: Iterator[pb.StreamRequest], context: Context
    ) -> pb.ModelInfo:
        pieces = _pieces(step, steps)
        try:
            return self.PrepareModel(pieces, context)
        except Error:
            for _ in pieces:  # or the rest would be taken for another model
                pass
            raise

    def _lease(self, context: Context) -> Lease | None:
        """A token that is unknown here counts as none, since it may be another replica's."""
        token = dict(context.invocation_metadata()).get(LEASE_KEY)
        return self._daemon.leases.find(token) if isinstance(token, str) else None

    def _releasing(self, context: Context) -> Lease | None:
        """A release always succeeds, but its sender may want to know that it has reached the wrong replica."""
        if (lease := self._lease(context)) is None:
            context.set_trailing_metadata(((UNKNOWN_LEASE_KEY, "1"),))
        return lease

    def _required_lease(self, context: Context) -> Lease:
        return require(self._lease(context))

    def _user(self, context: Context) -> str:
        lease = self._lease(context)
        return caller.get() or (lease.user if lease else ANONYMOUS)

    def _receive(self, pieces: Iterator[pb.PrepareRequest], context: Context) -> tuple[pb.PrepareRequest, Source]:
        first = next(pieces, pb.PrepareRequest())
        check_priority(first.priority)
        if first.cache_token:
            check_token(first.cache_token)
        source = self._daemon.models.new_source()
        try:
            source.expect(first.total_size)
            self._daemon.models.make_room(first.total_size)
            for piece in itertools.chain([first], pieces):
                if piece.HasField("location"):
                    self._add_from_pool(source, piece.file, piece.location, self._required_lease(context))
                elif piece.HasField("data"):
                    data = piece.data
                    source.add(piece.file, len(data), [data])
                if piece.last:
                    break
        except BaseException:
            source.close()
            raise
        return first, source

    def _add_from_pool(self, source: Source, name: str, place: execution_pb2.Location, lease: Lease) -> None:
        with self._daemon.pools.borrow(lease, place.pool) as (entry, fd):
            if entry.buffer or place.offset + place.length > entry.spec.size:
                end = place.offset + place.length
                raise InvalidArgument(f"a piece of the model ends at byte {end}, outside pool {place.pool}")
            source.add_range(name, fd, entry.spec.offset + place.offset, place.length)

    def _hand_over(self, info: pb.ModelInfo, lease: Lease | None, priority: int, context: Context) -> pb.ModelInfo:
        self._daemon.note_priority(lease, info.id, priority)
        if lease and not context.is_active():  # the caller gave up, and will never release it
            self._daemon.release_model(lease, info.id)
        return info


def _pieces(step: pb.StreamRequest, steps: Iterator[pb.StreamRequest]) -> Iterator[pb.PrepareRequest]:
    for each in itertools.chain([step], steps):
        yield each.prepare
        if each.prepare.last:
            return
