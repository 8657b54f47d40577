"""On x86 without VNNI, kernels that multiply uint8 by int8 add pairs of products in 16 bits, and saturate."""

import functools
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto

from nnservice.engines.onnx.editing import Replacement, restated
from nnservice.engines.onnx.model import OnnxModel, all_nodes
from nnservice.engines.onnx.scope import REARRANGING, Scope, attribute, operand

# The positions of the weights and of their zero point.
_INTEGER_KERNELS = {"MatMulInteger": (1, 3), "QLinearMatMul": (3, 5), "QLinearConv": (3, 5)}
_POSITIONS = _INTEGER_KERNELS | {"DequantizeLinear": (0, 2)}
_FUSED = ("MatMul", "Gemm", "Conv")  # on dequantised operands, these become the integer kernels
_SAFE_WEIGHT = 64  # 2 * 255 * 64 fits in 16 bits


@functools.cache
def saturates() -> bool:
    flags = Path("/proc/cpuinfo").read_text()
    return "avx2" in flags and "vnni" not in flags


def with_unsigned_weights(model: OnnxModel) -> OnnxModel:
    """Add 128 to int8 weights and their zero points: the same numbers, for kernels that do not saturate."""
    if not saturates() or not any(node.op_type in _POSITIONS for node in all_nodes(model.proto)):
        return model
    exposed = functools.cache(lambda: _exposed(model))
    return restated(model, lambda new: new.node.output[0] in exposed() and _shift(new), "unsigned")


def needs_engine_guard(model: OnnxModel) -> bool:
    """Whether weights may hide in ONNX Runtime's own operators, and so need its own guard.

    That guard is not used otherwise: it misses or refuses weights and zero points that nodes share, and leaves an
    int8 by int8 QLinearConv without a kernel.
    """
    nodes = list(all_nodes(model.proto))
    signed = {tensor.name for tensor in model.proto.graph.initializer if tensor.data_type == TensorProto.INT8}
    hidden = bool(model.proto.functions) or any(node.domain == "com.microsoft" for node in nodes)
    return hidden and all(signed.isdisjoint(node.input[2:3]) for node in nodes if node.op_type == "QLinearConv")


def _exposed(model: OnnxModel) -> set[str]:
    """The results of the nodes whose int8 weights could reach such a kernel."""
    nodes, exposed = list(Scope.of(model).walk()), set()
    fusable = any(node.op_type == "DequantizeLinear" and not scope.stored(node.input[0]) for node, scope in nodes)
    for node, scope in nodes:
        if node.op_type in _INTEGER_KERNELS:
            weights = operand(node, _INTEGER_KERNELS[node.op_type][0])
            if _risky(node, weights, scope) and scope.element(node.input[0]) != TensorProto.INT8:
                exposed.add(node.output[0])
        elif node.op_type in _FUSED and fusable:
            source = scope.source(operand(node, 1), "DequantizeLinear", REARRANGING)
            if source and _risky(node, source.input[0], scope):
                exposed.add(source.output[0])
    return exposed


def _risky(product: NodeProto, weights: str, scope: Scope) -> bool:
    if (tensor := scope.stored(weights)) is None:
        return scope.element(weights) == TensorProto.INT8
    groups = attribute(product, "group", 1)
    # Depthwise kernels widen before they multiply, and are faster on int8 weights.
    if tensor.data_type != TensorProto.INT8 or (groups > 1 and tensor.dims[:2] == [groups, 1]):
        return False
    raw = scope.model.external_bytes(tensor) if tensor.data_location == tensor.EXTERNAL else tensor.raw_data
    values = np.frombuffer(raw, np.int8) if raw else np.array(tensor.int32_data, np.int32)
    return bool(values.size and (values.min() < -_SAFE_WEIGHT or values.max() > _SAFE_WEIGHT))


def _shift(new: Replacement) -> str:
    if new.node.op_type not in _POSITIONS:
        return ""  # a node of the same name in another branch
    weights, zero_point = _POSITIONS[new.node.op_type]
    inputs = [*new.node.input, *[""] * (zero_point + 1 - len(new.node.input))]
    if new.scope.element(inputs[weights]) != TensorProto.INT8:
        return ""
    shift = new.constant(128, TensorProto.INT32)
    for position in (weights, zero_point):
        if inputs[position]:
            wide = new.op("Add", new.cast(inputs[position], TensorProto.INT32), shift)
        elif new.node.op_type == "DequantizeLinear":  # its zero point must have the scale's shape
            wide = new.op("Expand", shift, new.op("Shape", inputs[1]))
        else:
            wide = shift
        inputs[position] = new.cast(wide, TensorProto.UINT8)
    return new.again(*inputs)
