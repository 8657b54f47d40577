"""ModelInfer: from a message to an InferenceRequest, and from its outputs to a response."""

import functools
from typing import Any

from nnservice.daemon.request import Description, InferenceRequest, SequenceStep
from nnservice.edges.calls import MAX_MESSAGE
from nnservice.edges.open_inference.description import REGION, describe, take_sequence
from nnservice.edges.open_inference.protocol import LargeContents, datatype, pb, raw_contents
from nnservice.edges.transport.call import Call
from nnservice.edges.wire_format import WORTH_SPLITTING, as_field, check_count, field_head, split
from nnservice.errors import ResourceExhausted
from nnservice.numerics.elements import Bytes

_parse = pb.ModelInferRequest.FromString
_RAW_INPUT = pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUT = pb.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_ID = pb.ModelInferResponse.ID_FIELD_NUMBER
_MAX_REMEMBERED = 1024


def parse_request(message: Bytes) -> tuple[Any, list[Bytes | LargeContents]]:
    """A ModelInferRequest without its raw_input_contents, and those."""
    if len(message) <= WORTH_SPLITTING:
        request = _parse(message)
        data = request.raw_input_contents[:]
    else:
        rest, views = split(message, _RAW_INPUT)
        request = _parse(rest)
        check_count(request.inputs, request.outputs)
        check_count(request.raw_input_contents)
        data = [*views, *request.raw_input_contents]
    request.ClearField("raw_input_contents")
    return request, data


def _split_sequence(header: bytes) -> tuple[bytes, SequenceStep | None]:
    """A request without the parameters of its sequence, and those."""
    sequence = take_sequence(request := _parse(header))
    return request.SerializeToString(), sequence and SequenceStep(request.model_name, request.model_version, *sequence)


_remembered_split = functools.lru_cache(8192)(_split_sequence)


class GrpcRequest(InferenceRequest):
    message: Any
    """The ModelInferRequest, without its id and its tensors' bytes."""

    def read(self, call: Call, message: Bytes) -> None:
        self._call, self.caller, self.deadline = call, call.caller, call.deadline
        request, data = parse_request(message)
        self.message = request
        if id_ := request.id:
            self.id, request.id = id_, ""
        if not data:
            for tensor in request.inputs:
                if REGION not in tensor.parameters:
                    data.append(raw_contents(tensor))
                    tensor.ClearField("contents")
        header = request.SerializeToString()
        if b"sequence_id" in header:
            header, self.step_of = (_remembered_split if len(header) <= _MAX_REMEMBERED else _split_sequence)(header)
        self.key = (header, *map(len, data))
        self.key_size, self.data = len(header), data

    def header(self, name: bytes) -> bytes | None:
        return self._call.headers.get(name)

    def describe(self) -> Description:
        return describe(self.message, [len(raw) for raw in self.data])  # type: ignore[arg-type]

    def response(self) -> list[Bytes]:
        """The pieces of a serialised ModelInferResponse. Protobuf merges messages that are joined."""
        pieces: list[Bytes] = self.layout.response or self._make_response()
        if self.id:
            id_ = self.id.encode()
            return [*pieces, field_head(_ID, len(id_)), id_]
        return pieces

    def _make_response(self) -> list[Bytes]:
        served: Any = self.plan.target
        response, pieces = pb.ModelInferResponse(model_name=served.name, model_version=str(served.version)), []
        for output in self.outputs():
            response.outputs.add(name=output.name, datatype=datatype(output.name, output.type), shape=output.shape)
            pieces += as_field(_RAW_OUTPUT, [output.data or b""])
        if (size := sum(map(len, pieces))) > MAX_MESSAGE:
            raise ResourceExhausted(f"{size} bytes of outputs do not fit in one message; use shared memory")
        pieces.insert(0, response.SerializeToString())
        if not self.plan.classifies:
            self.layout.response = pieces
        return pieces


class UnaryRequest(GrpcRequest):
    def __init__(self, call: Call, message: Bytes) -> None:
        self.read(call, message)
        call.on_cancel = self.cancel

    def respond(self) -> None:
        self._call.finish(self.response(), self.release)

    def fail(self, error: Exception) -> None:
        self._call.fail(error)
