"""Execute and ExecuteStream: from a request's arguments to the relay, and from its layout to a reply."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import Any

from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import Lease
from nnservice.errors import InvalidArgument, LeaseLost, ResourceExhausted, UnknownModel
from nnservice.memory.cancellation import Cancellation
from nnservice.memory.lane import NO_TERMS, Terms
from nnservice.memory.layout import Layout
from nnservice.memory.sealed import CHUNK
from nnservice.memory.wire import OMITTED, STAGED, Argument, Rounding, unpack_type
from nnservice.model.signature import TensorSpec, positions_of
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2

_MAX_MESSAGE = (2 << 30) - (1 << 20)
_SMALL_OUTPUT = 1 << 16


def require(lease: Lease | None) -> Lease:
    if lease is None:
        raise LeaseLost(
            "this daemon knows no such lease: none was sent, it has ended, the daemon has restarted, "
            "or its pools and buffers are in another replica"
        )
    return lease


class Executions:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._nobody = Lease(daemon.settings)

    def answer(
        self, request: service_pb2.ExecuteRequest, lease: Lease | None, deadline: float | None, cancel: Cancellation
    ) -> pb.Result:
        if any(argument.HasField("streamed") for argument in request.inputs):
            raise InvalidArgument("streamed inputs need ExecuteStream")
        with ExitStack() as stack:
            result, outputs = self._enter(stack, request, iter(()), lease, deadline, cancel)
            if sum(len(memory or b"") for memory in outputs) > _MAX_MESSAGE:
                raise ResourceExhausted("the outputs do not fit in one message; use ExecuteStream")
            for output, memory in zip(result.outputs, outputs, strict=True):
                if memory:
                    output.data = bytes(memory)
            return result

    def stream(
        self,
        request: service_pb2.ExecuteRequest,
        steps: Iterator[service_pb2.StreamRequest],
        lease: Lease | None,
        deadline: float | None,
        cancel: Cancellation,
    ) -> Iterator[service_pb2.StreamReply]:
        with ExitStack() as stack:
            result, outputs = self._enter(stack, request, steps, lease, deadline, cancel)
            large = []
            for output, memory in zip(result.outputs, outputs, strict=True):
                if memory and len(memory) <= _SMALL_OUTPUT:
                    output.data = bytes(memory)
                elif memory:
                    large.append(memory)
            yield service_pb2.StreamReply(result=result)
            for memory in large:
                for at in range(0, len(memory), CHUNK):
                    yield service_pb2.StreamReply(data=bytes(memory[at : at + CHUNK]))

    def _enter(
        self, stack: ExitStack, request: service_pb2.ExecuteRequest, *rest: Any
    ) -> tuple[pb.Result, list[memoryview | None]]:
        """A request by name follows its model to a new version, unless its streamed inputs have been used up."""
        while True:
            try:
                return stack.enter_context(self._run(request, *rest))
            except UnknownModel:
                if request.model not in self._daemon.models.names or any(given.streamed for given in request.inputs):
                    raise

    @contextmanager
    def _run(
        self,
        request: service_pb2.ExecuteRequest,
        steps: Iterator[service_pb2.StreamRequest],
        lease: Lease | None,
        deadline: float | None,
        cancellation: Cancellation,
    ) -> Iterator[tuple[pb.Result, list[memoryview | None]]]:
        """The result has the outputs that were asked for, in that order; the list has the bytes to send for each."""
        with self._daemon.admit():
            model = self._daemon.models.find(request.model)
            specs = model.signature
            inputs = [Argument(spec.type, pool=OMITTED) for spec in specs.inputs]
            data: list[Iterable[bytes] | None] = [None] * len(inputs)
            order = _positions(specs.inputs, request.inputs, "input")
            for index, packed in zip(order, request.inputs, strict=True):
                inputs[index], data[index] = _input(specs.inputs[index], packed, steps)
            streamed = [index for index, packed in zip(order, request.inputs, strict=True) if packed.streamed]
            if streamed != sorted(streamed):
                raise InvalidArgument("streamed inputs must come in the model's order")

            asked = request.outputs or [pb.Argument()] * len(specs.outputs)
            outputs = [Argument(spec.type, pool=OMITTED) for spec in specs.outputs]
            order = _positions(specs.outputs, asked, "output")
            for index, packed in zip(order, asked, strict=True):
                outputs[index] = _argument(specs.outputs[index], packed, (), 0)
            if any(argument.pool > OMITTED for argument in (*inputs, *outputs)):
                require(lease)

            with self._daemon.relay.execute(
                model,
                tuple(inputs),
                tuple(outputs),
                data,
                lease=lease,
                terms=_terms(request.control, deadline),
                nice=(lease or self._nobody).nice(request.priority),
                cancellation=cancellation,
            ) as layout:
                yield _result(layout, specs.outputs, order if layout.result.outputs else [])


def _positions(specs: Sequence[TensorSpec], given: Sequence[pb.Argument], role: str) -> list[int]:
    if given and not any(argument.name for argument in given):
        if len(given) != len(specs):
            raise InvalidArgument(f"the request has {len(given)} {role}s, but the model has {len(specs)}")
        return list(range(len(specs)))
    return positions_of(specs, given, role)


def _input(
    spec: TensorSpec, packed: pb.Argument, steps: Iterator[service_pb2.StreamRequest]
) -> tuple[Argument, Iterable[bytes] | None]:
    shape = tuple(packed.shape)
    match packed.WhichOneof("source"):
        case "data":
            data = packed.data
            return _argument(spec, packed, shape, len(data)), [data]
        case "streamed":
            return _argument(spec, packed, shape, packed.streamed), _chunks(steps, packed.streamed)
        case "location":
            return _argument(spec, packed, shape, 0), None
    return Argument(spec.type, pool=OMITTED), None


def _argument(spec: TensorSpec, packed: pb.Argument, shape: tuple[int, ...], length: int) -> Argument:
    rounding = Rounding.unpack(packed.conversion) if packed.HasField("conversion") else None
    element = unpack_type(packed.type, spec.type)
    if not packed.HasField("location"):
        return Argument(element, shape, length, STAGED, 0, rounding)
    place = packed.location
    if not place.pool:
        raise InvalidArgument(f"the location of {spec.name!r} names no pool")
    return Argument(element, shape, place.length, place.pool, place.offset, rounding)


def _chunks(steps: Iterator[service_pb2.StreamRequest], length: int) -> Iterator[bytes]:
    while length > 0 and (step := next(steps, None)) and step.HasField("data"):
        data = step.data
        length -= len(data)
        yield data


def _terms(control: pb.Control, deadline: float | None) -> Terms:
    if control.alone or control.fenced:
        raise InvalidArgument("`alone` and `fenced` are for burst channels only")
    if control.timeout_ns:
        deadline = min(monotonic() + control.timeout_ns / 1e9, deadline or float("inf"))
    terms = Terms(deadline, control.loop_timeout_ns / 1e9 or None, control.measure, control.bind_only)
    return NO_TERMS if terms == NO_TERMS else terms


def _result(layout: Layout, specs: Sequence[TensorSpec], order: list[int]) -> tuple[pb.Result, list[memoryview | None]]:
    whole = layout.result
    result = pb.Result(outputs=[whole.outputs[index] for index in order])
    for output, index in zip(result.outputs, order, strict=True):
        output.name = specs[index].name
    if whole.HasField("timing"):
        result.timing.CopyFrom(whole.timing)
    if whole.HasField("error"):
        result.error.CopyFrom(whole.error)
        return result, [None] * len(order)
    return result, [layout.outputs[index] for index in order]
