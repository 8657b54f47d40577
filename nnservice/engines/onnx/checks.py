"""What ONNX's own checker and shape inference can tell about a model."""

import math
import sys

import onnx
from onnx import ModelProto

from nnservice.engines.limits import translate
from nnservice.errors import InvalidModel, Unsupported

# Both are C++ that reads a constant's bytes in the machine's order, so neither is asked on a big-endian one.
_TRUSTED = sys.byteorder == "little"
_WEIGHT_ELEMENTS = 4096  # larger constants decide no shape

DEFAULT_DOMAIN = ("", "ai.onnx")


def opset_of(proto: ModelProto) -> int:
    """That of the standard operators, or 0."""
    return max((entry.version for entry in proto.opset_import if entry.domain in DEFAULT_DOMAIN), default=0)


def skeleton(proto: ModelProto) -> ModelProto:
    """A copy whose weights are inputs: quick to analyse whatever the model's size, and free of references to files."""
    source = proto.graph
    graph = onnx.helper.make_graph(
        source.node, source.name or "model", source.input, source.output, value_info=source.value_info
    )
    inputs = {value.name for value in source.input}
    for tensor in source.initializer:
        if tensor.data_location != tensor.EXTERNAL and math.prod(tensor.dims) <= _WEIGHT_ELEMENTS:
            if tensor.name not in inputs or proto.ir_version < 4:  # a default may be replaced, so decides nothing
                graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.input.extend(
        onnx.helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims)
        for sparse in source.sparse_initializer
        if sparse.values.name not in inputs
    )
    return ModelProto(
        ir_version=max(proto.ir_version, 4), opset_import=proto.opset_import, functions=proto.functions, graph=graph
    )


def inferred(proto: ModelProto) -> ModelProto:
    """The skeleton, with whatever types and shapes can be worked out. Faults are left for an engine to report."""
    bare = skeleton(proto)
    try:
        return onnx.shape_inference.infer_shapes(bare) if _TRUSTED else bare
    except Exception:
        return bare


def validate(proto: ModelProto) -> None:
    """For the reference engine, which would compute something for many an invalid model."""
    if not _TRUSTED:
        return
    opset = opset_of(proto)
    if proto.ir_version > onnx.IR_VERSION or opset > onnx.defs.onnx_opset_version():
        raise Unsupported(
            f"the model has IR version {proto.ir_version} and opset {opset}, but the installed onnx knows "
            f"{onnx.IR_VERSION} and {onnx.defs.onnx_opset_version()}: export it for an older opset, or upgrade onnx"
        )
    bare = skeleton(proto)
    try:
        for value in (*bare.graph.input, *bare.graph.output):
            value.type.tensor_type.shape.SetInParent()  # the checker wants a rank and a type; engines do not
            value.type.tensor_type.elem_type = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        onnx.checker.check_model(bare)
        onnx.shape_inference.infer_shapes(skeleton(proto), check_type=True, strict_mode=True)
    except Exception as error:
        raise translate(error, InvalidModel, "the ONNX model is invalid") from None
