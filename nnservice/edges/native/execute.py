"""Execute and ExecuteStream: from a message to an InferenceRequest, and from its layout to a Result."""

from collections.abc import AsyncIterable, AsyncIterator
from time import monotonic

from nnservice.channel.layout import Layout
from nnservice.channel.wire import LEASE_KEY, Rounding, unpack_type
from nnservice.daemon.caller import Caller
from nnservice.daemon.request import AwaitedRequest, Description, InferenceRequest, NumberedStep, Place, Tensor
from nnservice.edges.calls import MAX_MESSAGE
from nnservice.edges.transport.call import Call
from nnservice.edges.wire_format import as_field, check_count, split, take_tensors
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.memory.sealed import CHUNK
from nnservice.numerics.elements import Bytes, ElementType
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1.service_pb2 import ExecuteRequest, StreamReply, StreamRequest

_LEASE = LEASE_KEY.encode()
_LARGEST_INSIDE = 1 << 16  # on a stream, a larger output follows its Result in `data` messages


def caller_of(call: Call) -> Caller:
    token = call.headers.get(_LEASE)
    return Caller(call.caller.user, call.caller.rights, token.decode("latin-1")) if token else call.caller


class _Request(InferenceRequest):
    def _read(self, call: Call, message: Bytes, on_stream: bool) -> None:
        request, data = take_tensors(ExecuteRequest, message, "inputs")
        self._call, self._message, self._data = call, request, data
        self.caller, self.deadline = caller_of(call), call.deadline
        if request.HasField("control"):  # these differ each time, so they are not in the key
            if (control := request.control).timeout_ns:
                self.deadline = min(monotonic() + control.timeout_ns / 1e9, call.deadline or float("inf"))
                control.timeout_ns = 0
            if control.HasField("step"):
                self.step_of = NumberedStep(control.step.stream, control.step.number, control.step.after)
                control.ClearField("step")
        self.key = (on_stream, header := request.SerializeToString(), *map(len, data))  # unlike any other edge's
        self.key_size = len(header)
        self.data = data
        if not all(data):
            self.data = [
                self._follow(given.streamed) if given.streamed else raw
                for given, raw in zip(request.inputs, data, strict=True)
                if given.WhichOneof("source") in ("data", "streamed")
            ]

    def _follow(self, length: int) -> AsyncIterable[Bytes]:
        raise InvalidArgument("streamed inputs need ExecuteStream")

    def header(self, name: bytes) -> bytes | None:
        return self._call.headers.get(name)

    def describe(self) -> Description:
        request, control = self._message, self._message.control
        check_count(request.outputs)
        if control.alone or control.fenced or control.deliver or control.nice:
            raise InvalidArgument("`alone`, `fenced`, `deliver` and `nice` are for burst channels only")
        return Description(
            request.model,
            [_tensor(given, len(raw), True) for given, raw in zip(request.inputs, self._data, strict=True)],
            [_tensor(given, 0, False) for given in request.outputs],
            priority=request.priority,
            loop_timeout=control.loop_timeout_ns / 1e9 or None,
            measure=control.measure,
            bind_only=control.bind_only,
        )

    def _result(self, layout: Layout, largest: float) -> tuple[list[Bytes], list[Bytes]]:
        """The pieces of a serialised Result with the outputs that were asked for, and those too large to be in it."""
        whole, pieces, large = layout.result, list[Bytes](), list[Bytes]()
        for index, name in self.plan.requested if whole.outputs else ():
            output = pb.Output(name=name)
            output.MergeFrom(whole.outputs[index])
            data = b"" if layout.insufficient else layout.outputs[index] or b""
            inside = as_field(pb.Output.DATA_FIELD_NUMBER, [data]) if 0 < len(data) <= largest else []
            pieces += as_field(pb.Result.OUTPUTS_FIELD_NUMBER, [output.SerializeToString(), *inside])
            if len(data) > largest:
                large.append(data)
        rest = {name: getattr(whole, name) for name in ("error", "timing") if whole.HasField(name)}
        return [pb.Result(**rest).SerializeToString(), *pieces], large


class UnaryRequest(_Request):
    def __init__(self, call: Call, message: Bytes) -> None:
        self._read(call, message, False)
        call.on_cancel = self.cancel

    def respond(self) -> None:
        layout = self.layout
        if layout.response is None:
            pieces, _ = self._result(layout, float("inf"))
            if sum(map(len, pieces)) > MAX_MESSAGE:
                raise ResourceExhausted("the outputs do not fit in one message; use ExecuteStream")
            layout.response = pieces
        self._call.finish(layout.response, self.release)

    def fail(self, error: Exception) -> None:
        self._call.fail(error)


class StreamedRequest(AwaitedRequest, _Request):
    def __init__(self, call: Call, message: Bytes) -> None:
        super().__init__()
        self._read(call, message, True)

    async def send_outputs(self, layout: Layout) -> None:
        if layout.response is None:
            pieces, large = self._result(layout, _LARGEST_INSIDE)
            layout.response = as_field(StreamReply.RESULT_FIELD_NUMBER, pieces), large
        pieces, large = layout.response
        await self._call.write(pieces)
        for memory in large:
            for at in range(0, len(memory), CHUNK):
                await self._call.write(as_field(StreamReply.DATA_FIELD_NUMBER, [memory[at : at + CHUNK]]))

    def _follow(self, length: int) -> AsyncIterable[Bytes]:
        self.streamed = True
        return _chunks(self._call, length)


def step_of(message: Bytes) -> tuple[str | None, Bytes]:
    """Which step a StreamRequest is, and that field's bytes."""
    for name in ("execute", "data"):
        rest, values = split(message, StreamRequest.DESCRIPTOR.fields_by_name[name].number, smallest=0)
        if len(values) == 1 and not rest:
            return name, values[0]
    step = StreamRequest.FromString(message)  # type: ignore[arg-type]
    kind = step.WhichOneof("step")
    return kind, step.data if kind in ("data", None) else getattr(step, kind).SerializeToString()


async def _chunks(call: Call, length: int) -> AsyncIterator[Bytes]:
    while length > 0 and (message := await call.read()) is not None:
        kind, data = step_of(message)
        if kind != "data":
            return
        length -= len(data)
        yield data


def _tensor(given: pb.Argument, length: int, is_input: bool) -> Tensor:
    rounding = Rounding.unpack(given.conversion) if given.HasField("conversion") else None
    element = unpack_type(given.type, ElementType.FLOAT32) if given.type else None
    tensor = Tensor(given.name, element, tuple(given.shape) if is_input else (), rounding=rounding)
    if given.HasField("location"):
        if not (place := given.location).pool:
            raise InvalidArgument(f"the location of {repr(given.name) if given.name else 'an argument'} names no pool")
        return tensor._replace(length=place.length, place=Place(place.pool, place.offset))
    if is_input:
        return tensor._replace(length=given.streamed or length, omitted=not given.WhichOneof("source"))
    return tensor
