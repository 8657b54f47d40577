"""Executing by gRPC, with the tensors as bytes.

Calls go over a stream, which halves the cost of a small one and lets a model be prepared again on the very replica
that lacked it. Streams are renewed often, since proxies and `round_robin` balance by stream.
"""

import itertools
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import grpc
import numpy as np

from nnservice.channel import outline
from nnservice.channel.burst import DEFAULT_OPTIONS, RunOptions
from nnservice.channel.old_layout import Arguments
from nnservice.channel.wire import STAGED, Argument, pack_error, unpack_error
from nnservice.client.arguments import Describer, Request
from nnservice.client.connection import Connection
from nnservice.client.pools import Region
from nnservice.client.subject import Replaced, Subject
from nnservice.client.upload import pieces
from nnservice.errors import Cancelled, OutputInsufficientSize, Unavailable, UnknownModel
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Array, ElementType, decode, encode
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

_LONGEST_STREAM = 128  # calls
_MAX_HABITS = 128
_ARRAYS = {np.ndarray}
_MAX_RENEWALS = 64  # a model that has no snapshot is renewed on whichever replica the balancer picks


class _Stream:
    def __init__(self, connection: Connection, calls: int, deadline: float | None) -> None:
        self.calls_left, self.token = calls, connection.token
        self._queue: SimpleQueue[Iterable[pb.StreamRequest | bytes] | None] = SimpleQueue()
        steps = itertools.chain.from_iterable(iter(self._queue.get, None))
        self.call = connection.call("ExecuteStream", steps, deadline)
        self.send = self._queue.put

    def receive_bytes(self) -> bytes:
        reply: bytes | None = next(self.call, None)
        if reply is None:
            raise Unavailable("the daemon ended the stream")
        return reply

    def receive(self) -> pb.StreamReply:
        return pb.StreamReply.FromString(self.receive_bytes())

    def close(self, finished: bool) -> None:
        self._queue.put(None)
        if finished:  # gRPC cancels a call that is dropped, so have it hold this one until the daemon ends it
            self.call.add_done_callback(lambda call: None)
        else:
            self.call.cancel()


_Key = tuple[str, Arguments, Arguments]
Answer = tuple[execution_pb2.Result, list[Array | None]]


class _Habit:
    """A small request of plain arrays and its result, for those that differ from them only in their data."""

    def __init__(self, execute: pb.ExecuteRequest, result: execution_pb2.Result) -> None:
        self._request, self._result = outline.of_request(execute), result
        self._reply = outline.of_result(result, [output.length for output in result.outputs])
        self._outputs = [(ElementType(output.type), tuple(output.shape)) for output in result.outputs]

    def ask(self, values: list[Array]) -> bytes:
        return self._request.fill(list(map(encode, values)))

    def read(self, reply: bytes) -> Answer | None:
        if (tensors := self._reply.tensors_of(reply)) is None:
            return None
        pairs = zip(tensors, self._outputs, strict=True)
        return self._result, [decode(bytearray(data), *output) for data, output in pairs]


class RemoteRunner:
    def __init__(self, subject: Subject, describer: Describer) -> None:
        self._subject, self._connection, self.describer = subject, subject.connection, describer
        self._stream: _Stream | None = None
        self._calls = 0
        self._habits: dict[_Key, _Habit] = {}
        self.cancelled = False

    def run(self, request: Request, terms: RunOptions) -> Answer:
        return self._connection.retrying(lambda: self._attempt(request, terms), terms.deadline, reconnects=False)

    def cancel(self) -> None:
        self.cancelled = True
        if stream := self._stream:
            stream.call.cancel()

    def close(self, finished: bool = True) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close(finished)

    def _attempt(self, request: Request, terms: RunOptions) -> Answer:
        # A deadline belongs to a whole gRPC call, so an execution that has one gets a stream to itself.
        if self._stream and (terms.deadline is not None or self._stream.token != self._connection.token):
            self.close()
        if self._stream is None:
            self._connection.renew_lease()
            calls = 1 if terms.deadline is not None else min(1 + self._calls // 8, _LONGEST_STREAM)
            self._stream = _Stream(self._connection, calls, terms.deadline)
        stream = self._stream
        try:
            if self.cancelled:
                raise Cancelled("the execution was cancelled")
            result, arrays = self._exchange(stream, request, terms)
        except BaseException as error:
            self.close(finished=False)
            if self.cancelled and isinstance(error, grpc.RpcError):
                raise Cancelled("the execution was cancelled") from None
            raise
        self._calls += 1
        stream.calls_left -= 1
        if not stream.calls_left:
            self.close()
        if not terms.bind_only and (any(request.places) or result.HasField("error")):
            _fill_regions(self.describer, request, result, arrays)
        return result, arrays

    def _exchange(self, stream: _Stream, request: Request, terms: RunOptions) -> Answer:
        subject = self._subject
        for _ in range(_MAX_RENEWALS):
            info = subject.info
            if subject.describer is not self.describer:
                raise Replaced
            key = (info.id, request.inputs, request.outputs)
            plain = terms is DEFAULT_OPTIONS and not any(request.places) and {*map(type, request.values)} == _ARRAYS
            if habit := plain and self._habits.get(key):
                stream.send([habit.ask(request.values)])
                if answer := habit.read(reply := stream.receive_bytes()):
                    return answer
                result = pb.StreamReply.FromString(reply).result
            else:
                execute, large = pack(subject, request, terms, outline.LARGEST)
                stream.send(itertools.chain([pb.StreamRequest(execute=execute)], *map(_chunks, large)))
                result = stream.receive().result
                if plain and not large and not result.HasField("error"):
                    self._remember(key, execute, result)
            if not result.HasField("error") or result.outputs:
                return result, _receive_outputs(stream, request, result)
            error = unpack_error(result.error)
            if not isinstance(error, UnknownModel):
                raise error
            if subject.snapshot is None:
                subject.renew(info, terms.deadline)
                continue
            with subject.kept():
                model = pieces(subject.head, subject.snapshot.files, {})
                stream.send(pb.StreamRequest(prepare=piece) for piece in model)
                prepared = stream.receive()
            if prepared.HasField("result"):
                raise unpack_error(prepared.result.error)
            subject.adopt(prepared.model)
        raise error

    def _remember(self, key: _Key, execute: pb.ExecuteRequest, result: execution_pb2.Result) -> None:
        if sum(output.length for output in result.outputs) <= outline.LARGEST:
            if len(self._habits) >= _MAX_HABITS:
                self._habits.clear()
            self._habits[key] = _Habit(execute, result)


def pack(
    subject: Subject, request: Request, terms: RunOptions, largest: float
) -> tuple[pb.ExecuteRequest, list[memoryview]]:
    """The message, and the inputs that were too large to go inside it."""
    execute = pb.ExecuteRequest(
        model=subject.info.id,
        inputs=map(Argument.pack, request.inputs),
        outputs=map(Argument.pack, request.outputs),
        priority=subject.head.priority,
        control=None if terms is DEFAULT_OPTIONS else terms.control(),
    )
    large = []
    for packed, argument, value in zip(execute.inputs, request.inputs, request.values, strict=True):
        if argument.pool == STAGED:
            data = _bytes_of(argument, value)
            if len(data) <= largest:
                packed.data = bytes(data)
            else:
                packed.streamed = len(data)
                large.append(data)
    return execute, large


def _bytes_of(argument: Argument, value: Any) -> memoryview:
    if isinstance(value, Region):
        value.pool.mapping.check_size()
        if argument.type is ElementType.STRING or value.length != argument.type.nbytes(argument.shape):
            return value.memory  # the daemon will say what is wrong with a length
        return encode(decode(value.memory, argument.type, argument.shape, value.pool.mapping.order))
    return value if isinstance(value, memoryview) else encode(value)


def _chunks(data: memoryview) -> Iterator[pb.StreamRequest]:
    for at in range(0, len(data), CHUNK):
        yield pb.StreamRequest(data=bytes(data[at : at + CHUNK]))


def _receive_outputs(stream: _Stream, request: Request, result: execution_pb2.Result) -> list[Array | None]:
    def rest(length: int) -> memoryview:
        memory, at = np.empty(length, np.uint8).data, 0
        while at < length:
            chunk = stream.receive().data
            memory[at : at + len(chunk)] = chunk
            at += len(chunk)
        return memory

    return [
        decode(bytearray(output.data) or rest(output.length), argument.type, output.shape)
        if argument.pool == STAGED and not result.HasField("error")
        else None
        for argument, output in zip(request.outputs, result.outputs, strict=False)
    ]


def _fill_regions(
    describer: Describer, request: Request, result: execution_pb2.Result, arrays: list[Array | None]
) -> None:
    """Do for pools that could not be shared what a worker does for those that are."""
    rows = zip(describer.output_names, request.places, result.outputs, arrays, strict=True)
    regions = [
        (name, place, output, array)
        for name, place, output, array in rows
        if isinstance(place, Region) and array is not None
    ]
    short = []
    for name, region, output, _ in regions:
        if output.length > region.length:
            output.insufficient = True
            short.append(
                f"output {name!r} of shape {output.shape} takes {output.length} bytes, but has {region.length}"
            )
    if short:
        result.error.CopyFrom(pack_error(OutputInsufficientSize("; ".join(short))))
    describer.check_sufficient(result)
    for _, region, output, array in regions:
        mapping = region.pool.mapping
        mapping.reserve(region.offset, output.length)
        region.memory[: output.length] = encode(array, mapping.order)
        mapping.sync(region.offset, output.length)
