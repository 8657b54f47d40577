"""ModelInfer and ModelStreamInfer: from a message to an InferenceRequest, and from its layout to a response."""

from typing import Any

from nnservice.channel.layout import Layout
from nnservice.daemon.request import AwaitedRequest, Description, InferenceRequest, Place, Tensor
from nnservice.daemon.resources.leases import NICE_PER_PRIORITY
from nnservice.edges.calls import MAX_MESSAGE
from nnservice.edges.open_inference.protocol import datatype, element_of, pb, raw_contents, read_parameters
from nnservice.edges.transport.call import Call
from nnservice.edges.wire_format import WORTH_SPLITTING, as_field, field_head, split
from nnservice.errors import InvalidArgument, ResourceExhausted
from nnservice.numerics.elements import Bytes

_REGION, _SIZE, _OFFSET = "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
_PLACE = {_REGION: str, _SIZE: int, _OFFSET: int}
# KServe's clients also send those about binary data, which over gRPC say what is so anyway.
_OF_INPUT = _PLACE | {"binary_data_size": int}
_OF_OUTPUT = _PLACE | {"binary_data": bool}
_OF_REQUEST = {"timeout": int, "priority": int, "triton_enable_empty_final_response": bool, "binary_data_output": bool}

_parse = pb.ModelInferRequest.FromString
_RAW_INPUT = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_ID = pb.ModelInferResponse.ID_FIELD_NUMBER
_IN_STREAM = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = pb.ModelInferResponse(parameters={"triton_final_response": {"bool_param": True}}).SerializeToString()


def parse_request(message: Bytes) -> tuple[Any, list[Bytes]]:
    """A ModelInferRequest without its tensors' bytes, and those."""
    if len(message) <= WORTH_SPLITTING:
        request = _parse(message)
        data = request.raw_input_contents[:]
    else:
        rest, data = split(message, _RAW_INPUT)
        request = _parse(rest)
        data += request.raw_input_contents[:]
    if data:
        request.ClearField("raw_input_contents")
    else:
        for tensor in request.inputs:
            if _REGION not in tensor.parameters:
                data.append(raw_contents(tensor))
                tensor.ClearField("contents")
    return request, data


def describe(request: Any, lengths: list[int]) -> Description:
    """`lengths` are those of the inputs that are not in shared memory."""
    inline = sum(_REGION not in tensor.parameters for tensor in request.inputs)
    if inline != len(lengths):
        raise InvalidArgument(
            f"the request has {len(lengths)} raw_input_contents, but {inline} inputs outside shared memory"
        )
    unused = iter(lengths)
    parameters = read_parameters(request.parameters, _OF_REQUEST, "the request")
    return Description(
        request.model_name,
        [_input(tensor, 0 if _REGION in tensor.parameters else next(unused)) for tensor in request.inputs],
        [_placed(Tensor(tensor.name), tensor, _OF_OUTPUT, "output") for tensor in request.outputs],
        request.model_version,
        # As on the native service, a client can lower its own work, but not raise it above that of others.
        nice=NICE_PER_PRIORITY * min(max(parameters.get("priority", 0) - 1, 0), 2),
        timeout=parameters.get("timeout", 0) / 1e6,
        served=True,
    )


class _Request(InferenceRequest):
    def _read(self, call: Call, message: Bytes) -> None:
        request, data = parse_request(message)
        if id_ := request.id:
            self.id, request.id = id_, ""
        self.key = (header := request.SerializeToString(), *map(len, data))
        self.key_size, self.data, self.caller, self.deadline = len(header), data, call.caller, call.deadline
        self._call, self.message = call, request

    def header(self, name: bytes) -> bytes | None:
        return self._call.headers.get(name)

    def describe(self) -> Description:
        return describe(self.message, [len(raw) for raw in self.data])  # type: ignore[arg-type]

    def _response(self, layout: Layout) -> list[Bytes]:
        """The pieces of a serialised ModelInferResponse. Protobuf merges messages that are joined."""
        pieces: list[Bytes] = layout.response or self._make_response(layout)
        if self.id:
            id_ = self.id.encode()
            return [*pieces, field_head(_ID, len(id_)), id_]
        return pieces

    def _make_response(self, layout: Layout) -> list[Bytes]:
        if layout.insufficient:
            raise InvalidArgument(f"the shared memory is too small: {layout.result.error.message}")
        served: Any = self.plan.target
        response, pieces = pb.ModelInferResponse(model_name=served.name, model_version=str(served.version)), []
        for index, name in self.plan.requested:
            kind = datatype(self.plan.model.signature.outputs[index])
            response.outputs.add(name=name, datatype=kind, shape=layout.result.outputs[index].shape)
            pieces += as_field(_RAW_OUTPUT, [layout.outputs[index] or b""])
        if (size := sum(map(len, pieces))) > MAX_MESSAGE:
            raise ResourceExhausted(f"{size} bytes of outputs do not fit in one message; use shared memory")
        layout.response = pieces = [response.SerializeToString(), *pieces]
        return pieces


class UnaryRequest(_Request):
    def __init__(self, call: Call, message: Bytes) -> None:
        self._read(call, message)
        call.on_cancel = self.cancel

    def respond(self) -> None:
        self._call.finish(self._response(self.layout), self.release)

    def fail(self, error: Exception) -> None:
        self._call.fail(error)


class StreamedRequest(AwaitedRequest, _Request):
    def __init__(self, call: Call, message: Bytes) -> None:
        super().__init__()
        self._read(call, message)

    async def send_outputs(self, layout: Layout) -> None:
        await self._call.write(as_field(_IN_STREAM, [*self._response(layout), _FINAL]))


def _input(tensor: Any, length: int) -> Tensor:
    if tensor.contents.ListFields():
        raise InvalidArgument(f"input {tensor.name!r} has typed contents beside raw contents or shared memory")
    return _placed(Tensor(tensor.name, element_of(tensor), tuple(tensor.shape), length), tensor, _OF_INPUT, "input")


def _placed(inline: Tensor, tensor: Any, known: dict[str, type], role: str) -> Tensor:
    where = f"{role} {tensor.name!r}"
    parameters = read_parameters(tensor.parameters, known, where)
    if not tensor.name:
        raise InvalidArgument(f"an {role} has no name")
    if not parameters.keys() & _PLACE.keys():
        return inline
    if _REGION not in parameters or _SIZE not in parameters:
        raise InvalidArgument(f"{where} needs both {_REGION} and {_SIZE} to lie in shared memory")
    return inline._replace(length=parameters[_SIZE], place=Place(parameters[_REGION], parameters.get(_OFFSET, 0)))
