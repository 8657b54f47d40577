"""On x86 without VNNI, kernels that multiply uint8 by int8 add pairs of products in 16 bits, and saturate."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nnservice.engines.onnx.checks import element_types
from nnservice.engines.onnx.model import OnnxModel

# The positions of the weights and of their zero point.
_INTEGER_KERNELS = {"MatMulInteger": (1, 3), "QLinearMatMul": (3, 5), "QLinearConv": (3, 5)}
_POSITIONS = _INTEGER_KERNELS | {"DequantizeLinear": (0, 2)}
_FUSED = ("MatMul", "Gemm", "Conv")  # on dequantised operands, these become the integer kernels
_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Identity")
_SAFE_WEIGHT = 64  # 2 * 255 * 64 fits in 16 bits


@functools.cache
def saturates() -> bool:
    flags = Path("/proc/cpuinfo").read_text()
    return "avx2" in flags and "vnni" not in flags


def with_unsigned_weights(model: OnnxModel) -> OnnxModel:
    """Add 128 to int8 weights and their zero points: the same numbers, for kernels that do not saturate."""
    if not saturates() or not (exposed := set(_exposed(model))):
        return model
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    nodes = list(model.proto.graph.node)
    del proto.graph.node[:]
    for index, node in enumerate(nodes):
        if index in exposed:
            _append_shifted(proto.graph, node, f"nnservice/unsigned{index}")
        else:
            proto.graph.node.append(node)
    return replace(model, proto=proto, file=None)


def needs_engine_guard(model: OnnxModel) -> bool:
    """Whether weights may hide where `with_unsigned_weights` does not look, and ONNX Runtime's own guard should.

    That guard is not used otherwise: it misses or refuses weights and zero points that nodes share, and leaves an
    int8 by int8 QLinearConv without a kernel.
    """
    proto = model.proto
    nested = (attribute.HasField("g") for node in proto.graph.node for attribute in node.attribute)
    hidden = bool(proto.functions) or any(node.domain == "com.microsoft" for node in proto.graph.node) or any(nested)
    signed = {tensor.name for tensor in proto.graph.initializer if tensor.data_type == TensorProto.INT8}
    return hidden and all(signed.isdisjoint(n.input[2:3]) for n in proto.graph.node if n.op_type == "QLinearConv")


def _exposed(model: OnnxModel) -> Iterator[int]:
    """The nodes whose int8 weights could reach such a kernel."""
    graph = model.proto.graph
    nodes = [(index, node) for index, node in enumerate(graph.node) if not node.domain and node.input]
    if not any(node.op_type in _POSITIONS for _, node in nodes):
        return
    inputs = {spec.name for spec in model.inputs}
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in inputs}
    dequantized = {node.output[0]: (i, node) for i, node in nodes if node.op_type == "DequantizeLinear" and node.output}
    fusable = any(node.input[0] not in constants for _, node in dequantized.values())
    types = functools.cache(lambda: element_types(model.proto))

    def element(name: str) -> int:
        return constants[name].data_type if name in constants else types().get(name, 0)

    def risky(product: NodeProto, weights: str) -> bool:
        if weights not in constants:
            return element(weights) == TensorProto.INT8
        tensor = constants[weights]
        return tensor.data_type == TensorProto.INT8 and not _depthwise(product, tensor) and _wide(model, tensor)

    for index, node in nodes:
        if node.op_type in _INTEGER_KERNELS and len(node.input) > (at := _INTEGER_KERNELS[node.op_type][0]):
            if risky(node, node.input[at]) and element(node.input[0]) != TensorProto.INT8:
                yield index
        elif node.op_type in _REARRANGING and node.input[0] in dequantized and node.output:
            dequantized[node.output[0]] = dequantized[node.input[0]]
        elif node.op_type in _FUSED and fusable and node.input[1:] and node.input[1] in dequantized:
            position, source = dequantized[node.input[1]]
            if len(source.input) > 1 and risky(node, source.input[0]):
                yield position


def _depthwise(node: NodeProto, weights: TensorProto) -> bool:
    """Depthwise kernels widen before they multiply, and are faster on int8 weights."""
    groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
    return groups > 1 and weights.dims[:2] == [groups, 1]


def _wide(model: OnnxModel, weights: TensorProto) -> bool:
    raw = model.external_bytes(weights) if weights.data_location == weights.EXTERNAL else weights.raw_data
    values = np.frombuffer(raw, np.int8) if raw else np.array(weights.int32_data, np.int32)
    return bool(values.size and (values.min() < -_SAFE_WEIGHT or values.max() > _SAFE_WEIGHT))


def _append_shifted(graph: GraphProto, node: NodeProto, prefix: str) -> None:
    def add(kind: str, *inputs: str, **attributes: object) -> str:
        name = f"{prefix}/{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    shift = add("Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
    weights, zero_point = _POSITIONS[node.op_type]
    inputs = [*node.input, *[""] * (zero_point + 1 - len(node.input))]
    for position in (weights, zero_point):
        if inputs[position]:
            wide = add("Add", add("Cast", inputs[position], to=TensorProto.INT32), shift)
        elif node.op_type == "DequantizeLinear":  # its zero point must have the scale's shape
            wide = add("Expand", shift, add("Shape", inputs[1]))
        else:
            wide = shift
        inputs[position] = add("Cast", wide, to=TensorProto.UINT8)
    graph.node.append(node)
    graph.node[-1].input[:] = inputs
