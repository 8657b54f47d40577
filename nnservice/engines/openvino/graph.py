"""Small tools for reading and editing OpenVINO's graphs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnservice.engines.openvino.library import ops, ov
from nnservice.numerics.elements import Array

Node: TypeAlias = Any
Port: TypeAlias = Any  # one output of a node
Model: TypeAlias = Any

_SMALL = 1 << 12  # elements
_PLAIN = ("f32", "i32", "i64")
_FIRST, _ALL = (0,), range(1 << 16)
PRODUCTS = ("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData")
# Operations that only move or choose values, with the positions of the inputs that those come from.
MOVES: dict[str, Sequence[int]] = {
    **dict.fromkeys(
        """BatchToSpace Broadcast DepthToSpace Gather GatherElements GatherND Identity Reshape Reverse ReverseSequence
        Roll ShuffleChannels Slice SpaceToBatch SpaceToDepth Split Squeeze StridedSlice Tile Transpose Unsqueeze
        VariadicSplit""".split(),  # noqa: SIM905
        _FIRST,
    ),
    "Concat": _ALL,
    "Select": (1, 2),
    "ScatterUpdate": (0, 2),
}


def kind(port: Port) -> str:
    """The operation that gives it."""
    return str(port.get_node().get_type_name())


def key(port: Port) -> tuple[int, int]:
    return port.get_node().get_instance_id(), port.get_index()


def type_name(port: Port) -> str:
    return str(port.get_element_type().get_type_name())


def rank(port: Port) -> int | None:
    found = port.get_partial_shape().rank
    return int(found.get_length()) if found.is_static else None


def moved(node: Node) -> list[Port]:
    """The inputs whose values one of MOVES passes on."""
    return [port for position, port in enumerate(node.input_values()) if position in MOVES[node.get_type_name()]]


def readers(port: Port) -> list[Node]:
    return [target.get_node() for target in port.get_target_inputs()]


def makes_integers(node: Node) -> bool:
    return bool(node.get_type_name() == "Convert" and node.get_element_type().is_integral_number())


def label(node: Node) -> str:
    return f"{node.get_type_name()} {node.get_friendly_name()!r}"


def is_constant(port: Port, depth: int = 8) -> bool:
    """Whether it is made from constants alone, in a few steps."""
    node = port.get_node()
    if not node.get_input_size() or not depth or node.get_type_name() in ("ReadValue", "RandomUniform", "Multinomial"):
        return bool(node.get_type_name() == "Constant")
    return all(is_constant(source, depth - 1) for source in node.input_values())


def depends_on_values(port: Port) -> bool:
    """Whether it varies with more than the shapes of the inputs."""
    waiting, seen = [port.get_node()], set()
    while waiting:
        node = waiting.pop()
        if node.get_type_name() in ("Parameter", "ReadValue"):
            return True
        if node.get_type_name() != "ShapeOf" and node.get_instance_id() not in seen:
            seen.add(node.get_instance_id())
            waiting += [source.get_node() for source in node.input_values()]
    return False


def constant(port: Port) -> Array | None:
    """The values, in float64, of a constant tensor that is no table of weights."""
    shape = port.get_partial_shape()
    if not shape.is_static or math.prod(shape.to_shape()) > _SMALL or type_name(port) == "string":
        return None
    if kind(port) == "Constant":
        return np.asarray(port.get_node().get_data(dtype=np.float64, copy=True))
    if not is_constant(port):
        return None
    node = port.get_node()
    if node.get_type_name() == "Convert" and port.get_element_type().is_real():
        return constant(node.input_value(0))
    tensors = [ov.Tensor(each.element_type, each.shape) for each in node.outputs() if each.partial_shape.is_static]
    operands = [(source, constant(source)) for source in node.input_values()]
    if len(tensors) != node.get_output_size() or any(v is None or type_name(s) not in _PLAIN for s, v in operands):
        return None
    given = [ov.Tensor(np.array(values, source.element_type.to_dtype())) for source, values in operands]
    known = type_name(port) in _PLAIN and node.evaluate(tensors, given)
    return tensors[port.get_index()].data.astype(np.float64) if known else None


def number(value: float, like: Port | None = None) -> Port:
    """A float32 scalar, or one of the type of `like`."""
    node = ops.constant(np.float32(value))
    return (node if like is None or type_name(like) == "f32" else ops.convert(node, like.element_type)).output(0)


def integers(*values: float) -> Port:
    return ops.constant(np.array(values, np.int64)).output(0)


def to_float(port: Port) -> Port:
    return port if type_name(port) == "f32" else ops.convert(port, ov.Type.f32).output(0)


def is_nan(port: Port) -> Node:
    """Without IsNaN, which is among the workarounds."""
    return ops.not_equal(port, port)


def again(node: Node, replaced: dict[int, Port], **attributes: Any) -> Node:
    """The same operation, with other inputs at some positions and perhaps other attributes."""
    inputs = [replaced.get(position, port) for position, port in enumerate(node.input_values())]
    factory = ov.utils.node_factory.NodeFactory(node.get_type_info().version_id)
    return factory.create(node.get_type_name(), inputs, node.get_attributes() | attributes)


def reroute(port: Port, make: Callable[[], Node | None]) -> Port:
    """What reads the port now will read the new node, if one is made. That may itself read the port."""
    targets = port.get_target_inputs()
    if (new := make()) is None:
        return port
    for target in targets:
        target.replace_source_output(new.output(0))
    return new.output(0)


def hide(port: Port) -> None:
    """Put a step after the tensor that changes no number, and that no fusion sees through."""
    reroute(port, lambda: ops.select(is_nan(port), ops.abs(port), port))


def walk(model: Model) -> Iterator[Node]:
    """The nodes that it has now, also inside If and Loop."""
    for node in model.get_ordered_ops():
        for body in bodies(node):
            yield from walk(body)
        yield node


def bodies(node: Node) -> list[Model]:
    name = node.get_type_name()
    if name == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if name in ("Loop", "TensorIterator") else []
