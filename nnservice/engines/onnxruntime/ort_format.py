"""`.ort` files, ONNX Runtime's own format. Their graphs are optimised already, and no workaround can reach them."""

import re
from typing import Any

from onnx import helper

from nnservice.engines.interface import Node
from nnservice.engines.onnx.model import describe
from nnservice.engines.onnx.scope import element_named
from nnservice.engines.onnxruntime.loadable import Loadable
from nnservice.errors import Unsupported
from nnservice.memory.sealed import SealedFile
from nnservice.model.signature import TensorSpec
from nnservice.v1 import service_pb2

FORMAT = "ORT"
_NAMING_FILES = re.compile(rb"(EPContext|StringNormalizer)\0")  # as a flatbuffer holds an operator's name


def loadable(file: SealedFile) -> Loadable:
    if found := _NAMING_FILES.search(file.view()):
        raise Unsupported(f"the .ort file has an operator that can name a path, {found[1].decode()}: send its .onnx")
    return Loadable(file.path, {}, format=FORMAT)


def signature(parsed: Any) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    inputs = [_spec("input", value) for value in parsed.inputs_meta]
    inputs += [_spec("input", value, optional=True) for value in parsed.overridable_initializers]
    return tuple(inputs), tuple(_spec("output", value) for value in parsed.outputs_meta)


def _spec(role: str, value: Any, optional: bool = False) -> TensorSpec:
    """ONNX Runtime shows a scalar as it shows an unknown rank."""
    if not (element := element_named(value.type)):
        raise Unsupported(f"{role} {value.name!r} is a {value.type}, but only tensors cross the API")
    return describe(role, helper.make_tensor_value_info(value.name, element, value.shape or None), optional)


def metadata(parsed: Any) -> service_pb2.ModelMetadata:
    found = parsed.model_meta
    return service_pb2.ModelMetadata(
        producer=found.producer_name,
        graph_name=found.graph_name,
        domain=found.domain,
        description=found.description,
        graph_description=found.graph_description,
        version=found.version,
        properties=found.custom_metadata_map,
    )


def nodes(content: bytes) -> list[Node]:
    """Those of the main graph, from a file that ONNX Runtime has verified."""
    from onnxruntime.tools.ort_format_model.ort_flatbuffers_py.fbs.InferenceSession import InferenceSession

    graph = InferenceSession.GetRootAs(content).Model().Graph()
    return [
        Node(
            node.OpType().decode(),
            tuple(node.Inputs(index).decode() for index in range(node.InputsLength())),
            tuple(node.Outputs(index).decode() for index in range(node.OutputsLength())),
        )
        for node in map(graph.Nodes, range(graph.NodesLength()))
    ]
