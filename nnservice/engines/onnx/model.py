"""An ONNX model as engines receive it: parsed, within limits, and naming no file but those sent with it."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from nnservice.engines.limits import check_size
from nnservice.engines.onnx.checks import inferred, opset_of
from nnservice.engines.onnx.weights import Span, parse_sparing
from nnservice.errors import InvalidModel, MissingFiles, Unsupported
from nnservice.memory.sealed import MAIN, Files, SealedFile
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import ElementType
from nnservice.v1 import service_pb2

# Shape inference reads small constants, and only finds them inside the model.
_INLINE_BYTES = 1 << 16
WORTH_MAPPING = 4 << 20  # bytes of weights; below this, a copy costs less than arranging to do without
_OWN_FILE = "model"
_CAST_OPSET = 13
_FIRST_IR_WITH_DEFAULTS = 4  # before it, every constant had to be listed as an input

PACKED_BITS = {
    ElementType.UINT4: 4,
    ElementType.INT4: 4,
    ElementType.FLOAT4_E2M1FN: 4,
    ElementType.UINT2: 2,
    ElementType.INT2: 2,
    ElementType.FLOAT6_E2M3FN: 6,
    ElementType.FLOAT6_E3M2FN: 6,
}


@dataclass(frozen=True)
class OnnxModel:
    proto: ModelProto
    data: dict[str, memoryview] = field(default_factory=dict)
    """What the large initialisers of the main graph refer to, by location."""
    file: SealedFile | None = None
    """Holds exactly `proto`, if nothing had to be changed."""
    note: str = ""
    """What was changed that a caller can see."""
    labels: dict[str, service_pb2.Labels] = field(default_factory=dict)
    """By output, the classes of a classifier whose ZipMap was taken out."""

    @classmethod
    def read(cls, files: Files, max_tensor_bytes: int) -> "OnnxModel":
        content = files[MAIN].view()
        try:
            proto, spared = parse_sparing(content, _INLINE_BYTES if len(content) >= WORTH_MAPPING else len(content))
        except DecodeError:
            proto, spared = ModelProto(), {}
        if not proto.HasField("graph"):
            raise InvalidModel("the model is damaged, or is not ONNX, .tflite, OpenVINO XML or a saved NNAPI graph")
        if not all(isinstance(value.name, str) for value in (*proto.graph.input, *proto.graph.output)):
            raise InvalidModel("the name of one of the ONNX graph's inputs or outputs is not UTF-8")
        if not proto.graph.output:
            raise InvalidModel("the ONNX graph has no outputs")
        _check_constants(proto, max_tensor_bytes)
        _refuse_paths(proto)
        data = _locate_weights(proto, files, content, spared)
        labels, cleared = _unzip_maps(proto), _clear_undefined_types(proto.graph)
        notes = (f"output {name!r} is a tensor with a column for each class, not ZipMap's maps" for name in labels)
        unchanged = data is None and not labels and not cleared
        model = cls(proto, data or {}, files[MAIN] if unchanged else None, "; ".join(notes), labels)
        _check_values(model.typed, max_tensor_bytes)
        return model

    @functools.cached_property
    def typed(self) -> ModelProto:
        """Without its weights, and with whatever types and shapes can be worked out."""
        return inferred(self.proto)

    @property
    def metadata(self) -> service_pb2.ModelMetadata:
        proto = self.proto
        return service_pb2.ModelMetadata(
            producer=_text(proto.producer_name),
            graph_name=_text(proto.graph.name),
            domain=_text(proto.domain),
            description=_text(proto.doc_string),
            graph_description=_text(proto.graph.doc_string),
            version=proto.model_version,
            properties={_text(entry.key): _text(entry.value) for entry in proto.metadata_props},
            labels=self.labels,
        )

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        graph = self.proto.graph
        constants = {tensor.name for tensor in graph.initializer}
        constants.update(sparse.values.name for sparse in graph.sparse_initializer)
        defaults = self.proto.ir_version >= _FIRST_IR_WITH_DEFAULTS
        return tuple(
            describe("input", value, optional=value.name in constants)
            for value in graph.input
            if defaults or value.name not in constants
        )

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        values = self.proto.graph.output
        if not all(value.type.WhichOneof("value") for value in values):
            values = self.typed.graph.output
        return tuple(describe("output", value) for value in values)

    def outputs_are_computed(self) -> bool:
        """Whether each output is the result of a node, and appears once. Only then may it be bound in place."""
        graph = self.proto.graph
        computed = {name for node in graph.node if node.op_type != "Constant" for name in node.output}
        return len(computed & {value.name for value in graph.output}) == len(graph.output)

    @property
    def has_own_weights(self) -> bool:
        """Whether they came inside the model's file, and so lie at any alignment."""
        return self.data.keys() <= {_OWN_FILE}

    @property
    def weight_bytes(self) -> int:
        return sum(_stored_size(tensor.data_type, tensor.dims) for tensor in self.proto.graph.initializer)

    def external_bytes(self, tensor: TensorProto) -> memoryview:
        entries = _entries(tensor)
        start = int(entries["offset"])
        return self.data[entries["location"]][start : start + int(entries["length"])]


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def describe(role: str, value: ValueInfoProto, optional: bool = False) -> TensorSpec:
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise Unsupported(
            f"{role} {value.name!r} is of {str(kind).replace('_', ' ')}, but only tensors cross the API: export the "
            f"model with tensor {role}s (ConcatFromSequence joins a sequence; for scikit-learn, set zipmap=False)"
        )
    tensor = value.type.tensor_type
    try:
        element = ElementType(tensor.elem_type)
    except ValueError:
        raise InvalidModel(
            f"{role} {value.name!r} has no known element type (it says {tensor.elem_type}): declare one in the graph"
        ) from None
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim
    )
    return TensorSpec(value.name, element, shape if tensor.HasField("shape") else None, optional)


def all_nodes(proto: ModelProto) -> Iterator[NodeProto]:
    """Those of subgraphs and functions too."""
    for graph in _graphs(proto):
        yield from graph.node
    for function in proto.functions:
        yield from function.node


def _graphs(proto: ModelProto) -> Iterator[GraphProto]:
    pending = [proto.graph]
    for function in proto.functions:
        pending += _subgraphs(function.attribute_proto)
        pending += _subgraphs(attribute for node in function.node for attribute in node.attribute)
    while pending:
        graph = pending.pop()
        yield graph
        pending += _subgraphs(attribute for node in graph.node for attribute in node.attribute)


def _subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _attributes(proto: ModelProto) -> Iterator[onnx.AttributeProto]:
    for node in all_nodes(proto):
        yield from node.attribute
    for function in proto.functions:
        yield from function.attribute_proto


def _constants(proto: ModelProto) -> Iterator[TensorProto | onnx.SparseTensorProto]:
    for graph in _graphs(proto):
        yield from graph.initializer
        yield from graph.sparse_initializer
    for attribute in _attributes(proto):
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield attribute.sparse_tensor
        yield from attribute.tensors
        yield from attribute.sparse_tensors


def _tensors(proto: ModelProto) -> Iterator[TensorProto]:
    for constant in _constants(proto):
        yield from (constant,) if isinstance(constant, TensorProto) else (constant.values, constant.indices)


def _stored_size(data_type: int, dims: Iterable[int]) -> int:
    """Counts a byte an element for types that we cannot name, which the engine will refuse."""
    try:
        element = ElementType(data_type)
        bits = PACKED_BITS.get(element) or 8 * element.dtype.itemsize
    except (ValueError, ImportError):
        bits = 8
    return (math.prod(dims) * bits + 7) // 8


def _check_constants(proto: ModelProto, limit: int) -> None:
    for constant in _constants(proto):
        tensor = constant if isinstance(constant, TensorProto) else constant.values
        check_size(tensor.name, constant.dims, _stored_size(tensor.data_type, constant.dims), limit)


def _check_values(proto: ModelProto, limit: int) -> None:
    for graph in _graphs(proto):
        for value in (*graph.input, *graph.output, *graph.value_info):
            tensor_type = value.type.tensor_type
            dims = [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else 1 for d in tensor_type.shape.dim]
            check_size(value.name, dims, _stored_size(tensor_type.elem_type, dims), limit)


def _refuse_paths(proto: ModelProto) -> None:
    """Two operators would make an engine open a file that they name."""
    for node in all_nodes(proto):
        if node.op_type == "EPContext":
            raise Unsupported("an EPContext node holds or names code compiled for a device: send the original model")
        if node.op_type == "StringNormalizer":
            for attribute in node.attribute:
                if attribute.name == "locale" and (b"/" in attribute.s or attribute.ref_attr_name):
                    raise InvalidModel("StringNormalizer's locale must be a literal name such as en_US, not a path")


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _locate_weights(
    proto: ModelProto, files: Files, content: memoryview, spared: dict[int, Span]
) -> dict[str, memoryview] | None:
    """Weights that parsing left in the model's file become external data in that file, unless it has some already."""
    tensors = [(proto.graph.initializer[index], span) for index, span in spared.items()]
    plain = all(end - start == _stored_size(tensor.data_type, tensor.dims) for tensor, (start, end) in tensors)
    if not tensors or not plain or any(tensor.data_location == tensor.EXTERNAL for tensor in _tensors(proto)):
        for tensor, (start, end) in tensors:
            tensor.raw_data = bytes(content[start:end])
        return resolve_external_data(proto, files)
    for tensor, (start, end) in tensors:
        _point_at(tensor, _OWN_FILE, start, end - start)
    return {_OWN_FILE: content}


def _point_at(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def resolve_external_data(proto: ModelProto, files: Files) -> dict[str, memoryview] | None:
    """Copy external tensors into the model, but point large initialisers at names of our own. None if it has none."""
    external = [tensor for tensor in _tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
    if not external:
        return None
    locations = dict.fromkeys(_entries(tensor).get("location", "") for tensor in external)
    if MAIN in locations or not all(isinstance(name, str) for name in locations):
        raise InvalidModel("a tensor is marked as external, but names no file")
    if missing := [name for name in locations if name not in files]:
        raise MissingFiles(f"the model keeps tensors in files that were not sent with it: {missing}", missing)

    # The client's names never reach an engine: ONNX Runtime takes some of them for addresses in memory.
    aliases = {name: f"data{index}" for index, name in enumerate(locations)}
    data = {alias: files[name].view() for name, alias in aliases.items()}
    initializers = list(proto.graph.initializer)
    top_level = set(map(id, initializers))
    for tensor in external:
        entries = _entries(tensor)
        alias, length = aliases[entries["location"]], _stored_size(tensor.data_type, tensor.dims)
        offset = entries.get("offset") or "0"
        if not (offset.isascii() and offset.isdigit() and len(offset) < 20) or not (
            0 <= length <= len(data[alias]) - int(offset)
        ):
            raise InvalidModel(
                f"tensor {tensor.name!r} takes {length} bytes from offset {offset!r} of {entries['location']!r}, "
                f"which has {len(data[alias])}"
            )
        if id(tensor) in top_level and length > _INLINE_BYTES:
            _point_at(tensor, alias, int(offset), length)
        else:
            del tensor.external_data[:]
            tensor.ClearField("data_location")
            tensor.raw_data = bytes(data[alias][int(offset) :][:length])
    return data


def _clear_undefined_types(graph: GraphProto) -> bool:
    """An output whose element type is UNDEFINED is like one with no type, for which it is inferred."""
    undefined = [v for v in graph.output if v.type.HasField("tensor_type") and not v.type.tensor_type.elem_type]
    for value in undefined:
        value.ClearField("type")
    return bool(undefined)


def _unzip_maps(proto: ModelProto) -> dict[str, service_pb2.Labels]:
    """scikit-learn's classifiers end in a ZipMap, which only labels the columns of a tensor. Give that tensor."""
    graph = proto.graph
    outputs = {value.name: value for value in graph.output}
    read = {name for node in graph.node for name in node.input}
    labels = {}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output and node.output[0] in outputs and node.output[0] not in read:
            labels[node.output[0]] = service_pb2.Labels(
                names=[_text(name) for attribute in node.attribute for name in attribute.strings],
                numbers=[number for attribute in node.attribute for number in attribute.ints],
            )
            node.op_type, node.domain = "Cast", ""  # the maps hold float32, but a float64 pipeline feeds it float64
            del node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("to", TensorProto.FLOAT))
            outputs[node.output[0]].type.CopyFrom(onnx.helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    if labels and not opset_of(proto):
        proto.opset_import.add(domain="", version=_CAST_OPSET)
    return labels
