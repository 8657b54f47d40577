"""ONNX operators that OpenVINO's reader translates wrongly, built again from the tensors that they take.

Each entry gets the ONNX node, and OpenVINO's ports for its inputs and its first output. It gives the node that replaces
that output, or None to leave it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnx

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Model, Node, Port
from nnservice.engines.openvino.library import ops
from nnservice.errors import Unsupported


def apply(model: Model, proto: onnx.ModelProto) -> None:
    nodes = [node for node in _nodes(proto.graph) if node.op_type in _WORKAROUNDS and not node.domain]
    for ports in _ports_by_name(model) if nodes else ():
        for node in nodes:
            names = [name for name in (*node.input, node.output[0]) if name]
            if all(name in ports for name in names):
                attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
                *inputs, y = (ports[name] for name in names)
                new = graph.reroute(y, partial(_WORKAROUNDS[node.op_type], attributes, y, *inputs))
                if new != y:
                    ports.update(dict.fromkeys(y.get_names(), new))
                    model.validate_nodes_and_infer_types()  # later entries look at ranks


def _nodes(body: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in body.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _ports_by_name(model: Model) -> Iterator[dict[str, Port]]:
    """For the main graph, and for each body of If and Loop."""
    nodes = model.get_ordered_ops()
    ports = [port for node in nodes if node.get_type_name() != "Result" for port in node.outputs()]
    yield {name: port for port in ports for name in port.get_names()}
    for node in nodes:
        for body in graph.bodies(node):
            yield from _ports_by_name(body)


def _layer_normalization(given: dict[str, Any], y: Port, x: Port, *factors: Port) -> Node | None:
    """It reshapes the scale and the bias to the normalised axes, so one of shape [1] fails for want of elements."""
    rank, axis = graph.rank(x), given.get("axis", -1)
    if rank is None or all(port.partial_shape == x.partial_shape[axis % rank :] for port in factors):
        return None
    axes = graph.integers(*range(axis % rank, rank))
    normal = ops.mvn(graph.to_float(x), axes, True, given.get("epsilon", 1e-5), "inside_sqrt")
    scaled = ops.multiply(ops.convert(normal, x.element_type), factors[0])
    return ops.add(scaled, factors[1]) if factors[1:] else scaled


def _integer_product(given: dict[str, Any], y: Port, a: Port, b: Port, *zeros: Port) -> Node | None:
    """A vector keeps the axis that it was lent: [3] x [3, 2] has shape [1, 2]."""
    if 1 not in (graph.rank(a), graph.rank(b)):
        return None
    ones = (ops.broadcast(graph.number(1), ops.shape_of(port)) for port in (a, b))
    return ops.reshape(y, ops.shape_of(ops.matmul(*ones, False, False)), False)


def _thresholded_relu(given: dict[str, Any], y: Port, x: Port) -> Node:
    """It multiplies by a mask, so NaN and minus infinity give NaN instead of 0."""
    return ops.select(ops.greater(x, graph.number(given.get("alpha", 1.0), x)), x, graph.number(0, x))


def _log_sum_exp(given: dict[str, Any], y: Port, x: Port, *axes: Port) -> Node | None:
    """It subtracts the largest element, so [inf, 1] gives NaN instead of inf."""
    where = axes[0] if axes else graph.integers(*given.get("axes", ()))
    rank = graph.rank(x)
    if not x.element_type.is_real() or rank is None or where.partial_shape.is_dynamic:
        return None
    if not math.prod(where.shape) and not given.get("noop_with_empty_axes"):
        where = graph.integers(*range(rank))
    largest = ops.reduce_max(x, where, bool(given.get("keepdims", 1)))
    return ops.select(ops.equal(ops.abs(largest), graph.number(math.inf, x)), largest, y)


def _gemm(given: dict[str, Any], y: Port, *operands: Port) -> None:
    """For integers, it truncates alpha and beta, so that 0.5 becomes 0."""
    if y.element_type.is_integral() and (given.get("alpha", 1) % 1 or given.get("beta", 1) % 1):
        raise Unsupported("OpenVINO cannot compute a Gemm of integers whose alpha or beta is a fraction")


def _power(given: dict[str, Any], y: Port, x: Port, exponent: Port) -> Node | None:
    """With a float exponent, int32 4735 squared is 1 too small. An added integer step gets a guard against that."""
    mixed = x.element_type.is_integral() and exponent.element_type.is_real()
    return ops.power(y, graph.number(1, y)) if mixed else None


_WORKAROUNDS: dict[str, Callable[..., Node | None]] = {
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "MatMulInteger": _integer_product,
    "Pow": _power,
    "ThresholdedRelu": _thresholded_relu,
    "ReduceLogSumExp": _log_sum_exp,
}
