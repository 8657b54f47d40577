"""The tensors of nn-hal's `getInferResult`, in and out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nnservice.channel.layout import Layout
from nnservice.daemon.request import Tensor
from nnservice.edges.wire_format import as_field, take_tensors
from nnservice.errors import InvalidArgument
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Bytes, ElementType
from nnservice.v1.foreign import Protocol

pb = Protocol("nnhal")

_T = ElementType
CODES = {
    element: pb.DataTensor.DATA_TYPE.Value(name)
    for name, element in {
        "boolean": _T.BOOL, "bf16": _T.BFLOAT16, "f16": _T.FLOAT16, "f32": _T.FLOAT32, "f64": _T.FLOAT64,
        "i8": _T.INT8, "i16": _T.INT16, "i32": _T.INT32, "i64": _T.INT64,
        "u8": _T.UINT8, "u16": _T.UINT16, "u32": _T.UINT32, "u64": _T.UINT64,
    }.items()
}  # fmt: skip
TYPES = {code: element for element, code in CODES.items()}
_DATA = pb.DataTensor.DATA_FIELD_NUMBER


class DataTensor(NamedTuple):
    header: Any  # the message, without its data
    data: Bytes


def parse_request(message: Bytes) -> tuple[int, list[DataTensor]]:
    """The token and the tensors of a RequestDataTensors."""
    request, data = take_tensors(pb.RequestDataTensors, message, "data_tensors")
    return request.token.data, list(map(DataTensor, request.data_tensors, data))


def pack_reply(layout: Layout) -> list[Bytes]:
    """The pieces of a serialised ReplyDataTensors."""
    pieces: list[Bytes] = []
    for index, (output, memory) in enumerate(zip(layout.result.outputs, layout.outputs, strict=True)):
        header = pb.DataTensor(
            node_name=str(index), tensor_shape=output.shape, data_type=CODES[ElementType(output.type)]
        )
        tensor = [header.SerializeToString(), *as_field(_DATA, [memory or b""])]
        pieces += as_field(pb.ReplyDataTensors.DATA_TENSORS_FIELD_NUMBER, tensor)
    return pieces


def latest(tensors: Iterable[DataTensor], count: int) -> list[DataTensor] | None:
    """This execution's inputs in order, or None while some are still to come.

    The driver calls after adding each input. After an output of the wrong size it does not clear its request, so a
    name that comes again starts another execution.
    """
    names = [str(index) for index in range(count)]
    known, found = set(names), dict[str, DataTensor]()
    for tensor in tensors:
        if (name := tensor.header.node_name) not in known:
            raise InvalidArgument(f"there is no input {name[:80]!r}; the model has {count}, named by position from '0'")
        if name in found:
            found.clear()
        found[name] = tensor
    return [found[name] for name in names] if len(found) == count else None


def describe(spec: TensorSpec, given: DataTensor) -> Tensor:
    tensor = given.header
    code, shape = tensor.data_type, tuple(tensor.tensor_shape)
    if code not in TYPES:
        kinds = pb.DataTensor.DATA_TYPE
        name = kinds.Name(code) if code in kinds.values() else code
        raise InvalidArgument(f"input {tensor.node_name} has data type {name}, but the model takes {spec}")
    if min(shape, default=0) < 0:
        raise InvalidArgument(f"input {tensor.node_name} has a negative extent, but the model takes {spec}")
    return Tensor("", TYPES[code], shape, len(given.data))
