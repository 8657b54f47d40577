"""From a model's files to OpenVINO's graph, and the names of its inputs and outputs."""

import copy
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import onnx

from nnservice.engines.onnx.editing import inlined
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnx.opsets import upgraded
from nnservice.engines.openvino.graph import Model, Port, type_name
from nnservice.engines.openvino.library import TYPES, core, explain, ov, writable_view
from nnservice.engines.openvino.workarounds import onnx_reader
from nnservice.errors import InvalidModel, Unsupported
from nnservice.memory.sealed import MAIN, WEIGHTS, Files, SealedFile
from nnservice.model.signature import TensorSpec, with_names

# Converters leave names like 473, /fc/Gemm_output_0, aten::add/Add, input.1 and Identity:0.
_INTERNAL = re.compile(r"^\d+$|[/:]|\.\d+$|^Result_\d+$")


class Source(NamedTuple):
    model: Model
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    backing: object = None  # the model points into it
    own_format: bool = False


def read_ir(files: Files) -> Source:
    source = parse_ir(files)
    model = source.model
    return source._replace(inputs=_describe("input", model.inputs), outputs=_describe("output", model.outputs))


def parse_ir(files: Files) -> Source:
    """Without its inputs and outputs, whose types may be unsupported."""
    text = bytes(files[MAIN].view())
    weights = writable_view(files[WEIGHTS]) if WEIGHTS in files and files[WEIGHTS].size else None
    try:
        tensor = ov.Tensor(ov.Type.u8, [0]) if weights is None else ov.Tensor(weights, shared_memory=True)
        model = core().read_model(text, tensor)
    except Exception as error:
        context = "OpenVINO refuses the model" + (", whose .bin file was not sent" if weights is None else "")
        raise explain(error, InvalidModel, context) from None
    return Source(model, (), (), weights, own_format=True)


def read_tflite(content: bytes, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]) -> Source:
    """LiteRT has verified the content, found that it names no other file, and given these inputs and outputs."""
    try:
        with closing(SealedFile.of([content])) as file, tempfile.TemporaryDirectory(prefix="nnservice-") as folder:
            link = f"{folder}/model.tflite"  # OpenVINO reads the format only from a path with this ending
            os.symlink(file.path, link)
            model = core().read_model(link)
        for ports, specs in ((model.inputs, inputs), (model.outputs, outputs)):
            if len(ports) != len(specs) or not all(map(_is_port_of, ports, specs)):
                raise ValueError("it reads other inputs or outputs than LiteRT does")
    except Exception as error:
        raise explain(error, Unsupported, "OpenVINO cannot read the .tflite file") from None
    return Source(model, inputs, outputs)


def _is_port_of(port: Port, spec: TensorSpec) -> bool:
    shape = ov.PartialShape([extent if isinstance(extent, int) else -1 for extent in spec.shape or ()])
    return (
        not port.get_names().isdisjoint([spec.name, *spec.aliases])
        and TYPES.get(type_name(port)) is spec.type
        and shape.compatible(port.get_partial_shape())
        and (port.get_partial_shape().is_static or shape.is_dynamic)
    )


def read_onnx(source: OnnxModel) -> Source:
    """An initialiser that is also an input becomes a constant."""
    source = upgraded(inlined(source))
    inputs, outputs = tuple(spec for spec in source.inputs if not spec.optional), source.outputs
    for spec in inputs:
        if spec.shape is None:  # OpenVINO would refuse it too, unless a Conv and then a Clip crash its reader first
            raise Unsupported(f"input {spec.name!r} has no declared rank, which the openvino engine needs")
    try:
        model = core().read_model(_self_contained(source).SerializeToString())
        if (len(model.inputs), len(model.outputs)) != (len(inputs), len(outputs)):
            raise ValueError("it reads other inputs or outputs than the graph has")
        onnx_reader.apply(model, source.proto)
    except Exception as error:
        raise explain(error, Unsupported, "OpenVINO cannot read the ONNX model") from None
    for port, spec in zip(model.inputs, inputs, strict=True):
        spec_of("input", port, spec.name)
    found = tuple(spec_of("output", port, spec.name) for port, spec in zip(model.outputs, outputs, strict=True))
    return Source(model, inputs, found)


def _self_contained(source: OnnxModel) -> onnx.ModelProto:
    """OpenVINO would look for external data on disk."""
    if not source.data:
        return source.proto
    if source.weight_bytes >= onnx.checker.MAXIMUM_PROTOBUF:
        raise Unsupported("the openvino engine reads ONNX models of up to 2 GB: convert this one to OpenVINO's IR")
    proto = copy.deepcopy(source.proto)
    for tensor in proto.graph.initializer:
        if tensor.data_location == tensor.EXTERNAL:
            tensor.raw_data = bytes(source.external_bytes(tensor))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    return proto


def _describe(role: str, ports: Sequence[Port]) -> tuple[TensorSpec, ...]:
    names = list(map(_names, ports))
    return with_names([spec_of(role, port, own[0]) for port, own in zip(ports, names, strict=True)], names, role)


def _names(port: Port) -> list[str]:
    """A tensor's names, the one that its author most likely gave first. Without any, its layer's."""
    layer = port.get_node().get_friendly_name()
    chosen = layer.removesuffix("/sink_port_0")
    return sorted(port.get_names(), key=lambda name: (bool(_INTERNAL.search(name)), name != chosen, name)) or [layer]


def spec_of(role: str, port: Port, name: str) -> TensorSpec:
    kind, shape = type_name(port), port.get_partial_shape()
    if kind not in TYPES:
        raise Unsupported(f"{role} {name!r} is {kind}, which the openvino engine does not take or compute exactly")
    extents = tuple(d.get_length() if d.is_static else "" for d in shape) if shape.rank.is_static else None
    return TensorSpec(name, TYPES[kind], extents)
