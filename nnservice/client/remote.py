"""Executing by gRPC: for a daemon on TCP, for a model that has no worker, and for `execute`.

Most calls are one `Execute`. `ExecuteStream` carries large tensors in pieces, and lets a model be prepared again on the
very replica that lacks it; it needs a thread to read it.
"""

import asyncio
import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any

import numpy as np

from nnservice.channel.options import DEFAULT_OPTIONS, RunOptions, time_left
from nnservice.channel.plans import LARGEST_KEPT
from nnservice.channel.wire import OMITTED, STAGED, Argument, pack_error, unpack_error
from nnservice.client import background, stub
from nnservice.client.arguments import Request
from nnservice.client.pools import BaseBuffer, Region
from nnservice.client.reference import ModelRef, pieces
from nnservice.client.runner import Answer, Runner
from nnservice.client.window import Window
from nnservice.errors import Cancelled, LeaseLost, OutputInsufficientSize, ResourceExhausted, Unavailable, UnknownModel
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Array, Bytes, ElementType, decode, encode
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

_LARGEST_AWAITED = 256 << 20  # as one message, which holds no thread but is copied whole
_STREAMS_AFTER_A_MISS = 16  # a balancer sends the stream that follows a miss to another replica
_MAX_IN_FLIGHT, _MAX_IN_FLIGHT_OF_PROCESS = 64, 256
_WORTH_CANCELLING = 0.005  # a call that closing its binding can cancel costs a thread's start
_MAX_RENEWALS = 64  # a model whose files we lack is renewed on whichever replica the balancer picks
_WORTH_ANOTHER_TRY = (Unavailable, LeaseLost, UnknownModel, ResourceExhausted)

_Reply = tuple[execution_pb2.Result, list[Bytes]]


class _Execution:
    """One request, in the forms in which it can be sent. Any thread may cancel it."""

    def __init__(self, runner: "RemoteRunner", request: Request, options: RunOptions) -> None:
        self._runner, self._connection, self._request, self._options = runner, runner.connection, request, options
        self._call: Any = None
        self._cancelled = False
        self.interruptible = not (runner.connection.local and request.places)
        """Ending a call does not wait for a worker that writes our pools, so there the daemon keeps the deadline."""

    def by_message(self, cancellable: bool) -> _Reply:
        if cancellable:
            return _inline(stub.result_of(self._start()))
        message, metadata = self._message().SerializeToString(), self._connection.metadata()
        return _inline(self._connection.stub.call("Execute", message, metadata, self._timeout()))

    async def by_awaited_message(self) -> _Reply:
        large = self._request.plan.size > LARGEST_KEPT  # copying it would hold up the loop
        call = await background.in_thread(self._start, self.cancel) if large else self._start()
        parse = partial(_inline, await stub.reply_to(call, self.interruptible))
        return await background.in_thread(parse) if large else parse()

    def by_stream(self) -> _Reply:
        runner, ref = self._runner, self._runner.ref
        queue = SimpleQueue[Iterable[pb.StreamRequest] | None]()
        steps = (step.SerializeToString() for step in itertools.chain.from_iterable(iter(queue.get, None)))
        replies = self._connection.stub.replies("ExecuteStream", steps, self._connection.metadata(), self._timeout())
        with contextlib.ExitStack() as stack:
            call = self._watch(stack.enter_context(replies))
            stack.callback(queue.put, None)
            for _ in range(_MAX_RENEWALS):
                info, large = ref.info, list[memoryview]()
                queue.put(itertools.chain([pb.StreamRequest(execute=self._message(large))], *map(_chunks, large)))
                result = _receive(call).result
                if not result.HasField("error") or result.outputs:
                    wanted = [argument for argument in self._request.plan.outputs if argument.pool != OMITTED]
                    pairs = () if result.HasField("error") else zip(wanted, result.outputs, strict=False)
                    data = [_streamed(call, output) if each.pool == STAGED else b"" for each, output in pairs]
                    queue.put(None)
                    next(call, None)
                    return result, data
                if not isinstance(error := unpack_error(result.error), UnknownModel):
                    break
                runner.streams_left = _STREAMS_AFTER_A_MISS
                if not (contents := ref.contents):
                    background.run(background.within(self._options.deadline, ref.renew(info)))
                    continue
                queue.put(pb.StreamRequest(prepare=piece) for piece in pieces(ref.head, contents))
                if (prepared := _receive(call)).HasField("result"):
                    raise unpack_error(prepared.result.error)
                ref.adopt(prepared.model)
            raise error

    def cancel(self) -> None:
        if self.interruptible:
            self._cancelled = True
            if self._call is not None:
                self._call.cancel()

    def _start(self) -> Any:
        message, metadata = self._message().SerializeToString(), self._connection.metadata()
        return self._watch(self._connection.stub.start("Execute", message, metadata, self._timeout()))

    def _watch(self, call: Any) -> Any:
        self._call = call
        if self._cancelled:
            call.cancel()
        return call

    def _timeout(self) -> float | None:
        return time_left(self._options.deadline) if self.interruptible else None

    def _message(self, large: list[memoryview] | None = None) -> pb.ExecuteRequest:
        """With `large`, inputs that are worth sending in pieces are put there instead."""
        runner, (plan, values, places) = self._runner, self._request
        runner.check()
        if self._cancelled:
            raise Cancelled("the execution was cancelled")
        for place in (*values, *(places or ())):
            if isinstance(place, BaseBuffer):
                place.check()  # again, since the lease may have been renewed
        if plan.message is None:
            named = zip(runner.describer.signature.outputs, plan.outputs, strict=True)
            outputs = [(spec.name, argument.pack()) for spec, argument in named if argument.pool != OMITTED]
            for name, output in outputs:
                output.name = name
            inputs = map(Argument.pack, plan.inputs)
            plan.message = pb.ExecuteRequest(inputs=inputs, outputs=[output for _, output in outputs])
        message = pb.ExecuteRequest(model=runner.info.id, priority=runner.ref.head.priority)
        message.MergeFrom(plan.message)
        if self._options is not DEFAULT_OPTIONS:
            message.control.CopyFrom(self._options.control())
        for packed, argument, value in zip(message.inputs, plan.inputs, values, strict=True):
            if argument.pool == STAGED:
                data = _bytes_of(argument, value)
                if large is not None and len(data) > CHUNK // 16:
                    packed.streamed = len(data)
                    large.append(data)
                else:
                    packed.data = bytes(data)
        return message


class RemoteRunner(Runner):
    def __init__(self, ref: ModelRef, durable: bool = False) -> None:
        super().__init__(ref, durable)
        self._windows = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Window]()
        self._executions: set[_Execution] = set()
        self.streams_left = 0
        self._slow = durable

    def run(self, request: Request, options: RunOptions) -> Answer:
        self.used, began = True, monotonic()
        self._executions.add(execution := _Execution(self, request, options))
        try:
            try:
                reply = execution.by_stream() if self._streams(request, CHUNK) else execution.by_message(self._slow)
            except _WORTH_ANOTHER_TRY as error:
                reply = background.run(self._retry(execution, request, options, error))
        finally:
            self._executions.discard(execution)
        self._slow = self.durable and (options.bind_only or monotonic() - began > _WORTH_CANCELLING)
        return self._unpack(request, options, *reply)

    async def run_async(self, request: Request, options: RunOptions) -> Answer:
        self.used, loop = True, asyncio.get_running_loop()
        if not (window := self._windows.get(loop)):
            size = min(_MAX_IN_FLIGHT, self.connection.max_queue // 2)
            self._windows[loop] = window = Window(size, lambda: stub.calls_in_flight() < _MAX_IN_FLIGHT_OF_PROCESS)
        if not window.try_enter():
            await window.wait_to_enter(options.deadline)
        self._executions.add(execution := _Execution(self, request, options))
        try:
            try:
                reply = await self._attempt(execution, request)
            except _WORTH_ANOTHER_TRY as error:
                reply = await background.wait(self._retry(execution, request, options, error))
        finally:
            self._executions.discard(execution)
            window.leave()
        unpack = partial(self._unpack, request, options, *reply)
        return await background.in_thread(unpack) if request.places else unpack()  # which may sync a file

    async def close(self) -> None:
        await super().close()
        for execution in list(self._executions):
            execution.cancel()

    def _is_empty(self) -> bool:
        return not self._executions

    def _streams(self, request: Request, largest: int) -> bool:
        self.streams_left = max(0, (left := self.streams_left) - 1)
        return left > 0 or request.plan.size > largest

    async def _attempt(self, execution: _Execution, request: Request, stream: bool = False) -> _Reply:
        if stream or self._streams(request, _LARGEST_AWAITED):
            return await background.in_thread(execution.by_stream, execution.cancel)
        return await execution.by_awaited_message()

    async def _retry(self, execution: _Execution, request: Request, options: RunOptions, error: Exception) -> _Reply:
        """On the background loop, after a first attempt has failed with `error`."""

        async def attempts() -> _Reply:
            if not isinstance(error, Unavailable | LeaseLost):
                return await by_stream(error)
            try:
                return await self.connection.retrying(partial(self._attempt, execution, request))
            except (UnknownModel, ResourceExhausted) as next_error:
                return await by_stream(next_error)

        async def by_stream(cause: Exception) -> _Reply:
            if isinstance(cause, UnknownModel):
                self.streams_left = _STREAMS_AFTER_A_MISS
                await self.connection.verify_lease()  # or nothing would hold the model
            elif "ExecuteStream" not in str(cause):  # which the daemon recommends for outputs beyond one message
                raise cause
            return await self.connection.retrying(partial(self._attempt, execution, request, stream=True))

        return await background.within(options.deadline, attempts())

    def _unpack(self, request: Request, options: RunOptions, result: execution_pb2.Result, data: list[Bytes]) -> Answer:
        if options.bind_only:
            return {}, result
        self.describer.check_sufficient(result)
        received = zip(data, result.outputs, strict=True)
        arrays: list[Array | None] = []
        for argument in request.plan.outputs:
            content, output = (b"", None) if argument.pool == OMITTED else next(received)
            arrays.append(decode(content, argument.type, output.shape) if output and argument.pool == STAGED else None)
        if request.places:
            self._fill_regions(request.places, result, arrays)
        return self.describer.name_outputs(request, result, arrays), result

    def _fill_regions(self, places: list[Any], result: execution_pb2.Result, arrays: list[Array | None]) -> None:
        """Do for pools that could not be shared what a worker does for those that are."""
        rows = zip(self.describer.signature.outputs, places, result.outputs, arrays, strict=True)
        regions = [row for row in rows if isinstance(row[1], Region) and row[3] is not None]
        short = []
        for spec, region, output, _ in regions:
            if output.length > region.length:
                output.insufficient = True
                short.append(
                    f"output {spec.name!r} of shape {output.shape} takes {output.length} bytes, but has {region.length}"
                )
        if short:
            result.error.CopyFrom(pack_error(OutputInsufficientSize("; ".join(short))))
        self.describer.check_sufficient(result)
        for _, region, output, array in regions:
            mapping = region.pool.mapping
            mapping.reserve(region.offset, output.length)
            region.memory[: output.length] = encode(np.asarray(array), mapping.order)
            mapping.sync(region.offset, output.length)


def _bytes_of(argument: Argument, value: Any) -> memoryview:
    if isinstance(value, Region):
        value.pool.mapping.check_size()
        if argument.type is ElementType.STRING or value.length != argument.type.nbytes(argument.shape):
            return value.memory  # the daemon will say what is wrong with a length
        return encode(decode(value.memory, argument.type, argument.shape, value.pool.mapping.order))
    return value if isinstance(value, memoryview) else encode(value)


def _inline(reply: bytes) -> _Reply:
    result = execution_pb2.Result.FromString(reply)
    return result, [bytearray(output.data) for output in result.outputs]


def _chunks(data: memoryview) -> Iterator[pb.StreamRequest]:
    for at in range(0, len(data), CHUNK):
        yield pb.StreamRequest(data=bytes(data[at : at + CHUNK]))


def _receive(call: Iterator[bytes]) -> pb.StreamReply:
    if (reply := next(call, None)) is None:
        raise Unavailable("the daemon ended the stream")
    return pb.StreamReply.FromString(reply)


def _streamed(call: Iterator[bytes], output: execution_pb2.Output) -> Bytes:
    if len(inline := output.data) == output.length:
        return bytearray(inline)
    memory, at = np.empty(output.length, np.uint8).data, 0
    while at < len(memory):
        chunk = _receive(call).data
        memory[at : at + len(chunk)] = chunk
        at += len(chunk)
    return memory
