"""Integer results are exact, or the execution is refused.

OpenVINO holds 64-bit and unsigned 32-bit integers as int32, computes most operations in float32, and saturates 8-bit
arithmetic: 123456789 % 1000 gives 792. Small numbers come out right. So every integer tensor gets a range from its
type, its constants and the operations before it. Where that does not prove an operation exact, a guard in the graph
looks at the values as they pass.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import MOVES, Node, Port, key, type_name
from nnservice.engines.openvino.library import ops, ov
from nnservice.engines.openvino.workarounds.guards import Guards, Refusal


class Range(NamedTuple):
    low: float
    high: float

    def within(self, other: "Range") -> bool:
        return other.low <= self.low and self.high <= other.high

    def clipped(self, other: "Range") -> "Range":
        return Range(*(min(max(end, other.low), other.high) for end in self))

    @property
    def size(self) -> float:
        return max(-self.low, self.high)


def _around(size: float) -> Range:
    return Range(-size, size)


NARROWED = ("i64", "u32", "u64")
INT32 = _around(2**31 - 2**10)  # a little less, so that a guard in float32 can tell it from a saturated value
_FLOAT32 = _around(2**24 - 1)
_ANY = _around(math.inf)

_CHOICES = ("Maximum", "Minimum")
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
_WRAPPING = ("Add", "Subtract", "Multiply", "Negative", "Abs", "ReduceProd")  # exact in int32, and modulo 2^32 beyond
_BITWISE = ("BitwiseAnd", "BitwiseOr", "BitwiseXor")
# These give positions or counts, which int32 holds.
_COUNTING = ("ShapeOf", "NonZero", "NonMaxSuppression", "Bucketize", "SearchSorted", "StringTensorUnpack")
# These add up in float32, from the inputs at the positions given. Partial sums are at most the sum of the magnitudes.
_SUMMING = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceMean", "CumSum"), (0,)),
    **dict.fromkeys(("MatMul", "Convolution", "GroupConvolution", "ConvolutionBackpropData"), (0, 1)),
    **dict.fromkeys(("ScatterElementsUpdate", "ScatterNDUpdate"), (0, 2)),
    "Einsum": tuple(range(26)),
}
# These compute in float32 too. So may any operation that this module does not name.
_NO_LARGER = ("Relu", "Clamp", "Pad", "ReduceMax", "ReduceMin", "MaxPool", "TopK", "Range", "Sign", "OneHot", "Unique")
_DIVIDING = ("Divide", "Mod", "FloorMod")


def guard(nodes: list[Node], guards: Guards) -> None:
    analysis = _Analysis(nodes, guards)
    for node in nodes:
        analysis.visit(node)


def _is_integer(port: Port) -> bool:
    return bool(port.get_element_type().is_integral_number()) and type_name(port) != "string"


def _of_type(port: Port) -> Range:
    if not _is_integer(port):
        return Range(0, 1) if type_name(port) == "boolean" else _ANY
    bits = port.get_element_type().bitwidth
    return Range(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if type_name(port)[0] == "i" else Range(0, 2**bits - 1)


def _held(port: Port) -> Range:
    """The values of its type that OpenVINO can hold."""
    return _of_type(port).clipped(INT32) if type_name(port) in NARROWED else _of_type(port)


def _hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return Range(min(lows), max(highs))


class _Analysis:
    def __init__(self, nodes: list[Node], guards: Guards) -> None:
        self._guards, self._sizes = guards, _size_arithmetic(nodes)
        self._ranges: dict[tuple[int, int], Range] = {}
        self._watched: dict[tuple[int, int], Range] = {}

    def _range(self, port: Port) -> Range:
        return self._ranges.get(key(port)) or _held(port)

    def visit(self, node: Node) -> None:
        name, inputs = node.get_type_name(), node.input_values()
        bodies = graph.bodies(node)
        if bodies or name in ("Result", "Assign", "Convert", *_COMPARISONS):
            # A constant beyond int32 is saturated. That serves as the end of a slice, or in comparing with an input.
            large = [port for port in inputs if type_name(port) in NARROWED and not self._range(port).within(INT32)]
            for port in large if name not in _COMPARISONS or len(large) > 1 else ():
                self._watch(port.get_node(), port, INT32)
        outputs = [port for port in node.outputs() if _is_integer(port)]
        if outputs and not bodies and name not in ("Result", "Assign", "Parameter", "ReadValue"):
            for port, found in zip(outputs, self._compute(node, name, inputs, outputs), strict=False):
                self._ranges[key(port)] = found

    def _compute(self, node: Node, name: str, inputs: list[Port], outputs: list[Port]) -> list[Range]:
        """Guard the node, and give the ranges of its first outputs."""
        y = outputs[0]
        if name == "Constant":
            values = node.get_data() if y.get_element_type().bitwidth >= 8 else np.empty(0)
            return [Range(int(values.min()), int(values.max())) if values.size else _of_type(y).clipped(_FLOAT32)]
        if name in MOVES or name in _CHOICES:
            ranges = list(map(self._range, graph.moved(node) if name in MOVES else inputs))
            pick = {"Maximum": max, "Minimum": min}.get(name)
            return [Range(*map(pick, zip(*ranges, strict=True))) if pick else _hull(ranges)] * len(outputs)
        if name == "ShapeOf" and (shape := inputs[0].get_partial_shape()).is_static:
            return [Range(0, max(shape.to_shape(), default=0))]
        if name in _COUNTING:
            return [Range(0, INT32.high).clipped(_held(port)) for port in outputs]
        if name == "Convert":
            return [self._convert(node, inputs[0], y)]
        if name in _WRAPPING:
            return [self._wrapping(node, name, inputs, y)]
        if name in _BITWISE:
            for port in inputs:
                self._watch(node, port, _held(port))
            return []
        return self._in_float32(node, name, inputs, outputs)

    def _convert(self, node: Node, x: Port, y: Port) -> Range:
        """A cast to 8 or 32 bits wraps as it should. Others are dropped, since both sides are int32."""
        if type_name(y) in NARROWED or y.get_element_type().bitwidth == 16:
            wanted = _held(y) if type_name(x) != "i32" or type_name(y) != "i64" else INT32
            self._watch(node, x, wanted if _is_integer(x) else Range(wanted.low - 0.99, wanted.high + 0.99), "cast")
            return self._range(x).clipped(wanted)
        return self._range(x) if self._range(x).within(_held(y)) else _held(y)

    def _wrapping(self, node: Node, name: str, inputs: list[Port], y: Port) -> Range:
        operands = inputs[:1] if name == "ReduceProd" else inputs
        a, b = self._range(operands[0]), self._range(operands[-1])
        products = [p * q for p in a for q in b]
        exact = {
            "Add": Range(a.low + b.low, a.high + b.high),
            "Subtract": Range(a.low - b.high, a.high - b.low),
            "Multiply": Range(min(products), max(products)),
            "Negative": Range(-a.high, -a.low),
            "Abs": Range(0, a.size),
        }.get(name, _ANY)
        if exact.within(_held(y)) and _hull([a, b]).within(_held(y)):
            return exact
        if type_name(y) != "i32" and node.get_instance_id() not in self._sizes:
            for port in operands:
                self._watch(node, port, _held(y))
            shadow = graph.again(node, dict(enumerate(map(graph.to_float, operands))))
            self._watch(node, shadow.output(0), _held(y), found=exact)
            if name == "Subtract" and not _held(y).low:  # float32 cannot tell that a small difference is negative
                self._watch(node, y, _held(y), found=exact)
        return _held(y) if type_name(y) == "i32" else exact.clipped(_held(y))

    def _in_float32(self, node: Node, name: str, inputs: list[Port], outputs: list[Port]) -> list[Range]:
        operands = [port for port in inputs if _is_integer(port)]
        if name in _SUMMING:
            operands = [port for position, port in enumerate(inputs) if position in _SUMMING[name]]
        elif name in ("TopK", "MaxPool", "Unique", "ReduceMax", "ReduceMin"):
            operands, outputs = operands[: _is_integer(inputs[0])], outputs[: _is_integer(inputs[0])]
        size = max((self._range(port).size for port in operands), default=math.inf)
        if name == "MatMul" and size < 1 << 9 and all(map(_makes_floats, graph.readers(outputs[0]))):
            return []  # MatMulInteger and then a scale: float32 would round the sum in any case
        for port in operands:
            self._watch(node, port, _FLOAT32)
        if name in _SUMMING and node.get_attributes().get("reduction") != "none":
            self._watch(node, _sum_of_magnitudes(node, name), _FLOAT32.clipped(_held(outputs[0])))
        safe = name in _NO_LARGER or (name in _DIVIDING and self._range(inputs[1]).low > 0)
        ranges = []
        for port in outputs:
            # This also keeps the next operation from being fused in, which would move it to float32 as well.
            found = _around(size).clipped(_held(port)) if safe else _of_type(port)
            self._watch(node, port, _FLOAT32, found=found)
            ranges.append(found.clipped(_FLOAT32))
        return ranges

    def _watch(self, node: Node, port: Port, allowed: Range, verb: str = "compute", found: Range | None = None) -> None:
        """Refuse executions in which the port has a value outside `allowed`."""
        found = found or self._range(port)
        if found.within(allowed) or self._watched.get(key(port), _ANY).within(allowed):
            return
        self._watched[key(port)] = allowed
        text = (
            f"OpenVINO cannot {verb} {graph.label(node)} exactly on these inputs: it needs "
            f"{type_name(node.output(0))} values beyond {allowed.low:.0f} to {allowed.high:.0f}"
        )
        self._guards.require(port, *allowed, Refusal(text))


def _makes_floats(node: Node) -> bool:
    return bool(node.get_type_name() == "Convert" and node.get_element_type() == ov.Type.f32)


def _sum_of_magnitudes(node: Node, name: str) -> Port:
    inputs = node.input_values()
    sizes = {at: ops.abs(graph.to_float(inputs[at])).output(0) for at in _SUMMING[name] if at < len(inputs)}
    if name in ("ReduceL2", "ReduceMean"):
        terms = ops.multiply(sizes[0], sizes[0]) if name == "ReduceL2" else sizes[0]
        return ops.reduce_sum(terms, inputs[1]).output(0)
    return graph.again(node, sizes).output(0)


def _size_arithmetic(nodes: list[Node]) -> set[int]:
    """The sums and products of extents that serve only as other extents, and so overflow only with 2^31 elements."""
    from_shapes: set[int] = set()
    for node in nodes:
        name = node.get_type_name()
        sources = (port.get_node().get_instance_id() in from_shapes for port in node.input_values())
        if name in ("ShapeOf", "Constant") or (name not in ("Parameter", "ReadValue") and all(sources)):
            from_shapes.add(node.get_instance_id())
    found: set[int] = set()

    def as_extent(target: Port) -> bool:
        reader = target.get_node()
        name = reader.get_type_name()
        return reader.get_instance_id() in found or (name in MOVES and target.get_index() not in MOVES[name])

    for node in reversed(nodes):
        name = node.get_type_name()
        if (
            node.get_instance_id() in from_shapes
            and (name in MOVES or name in _WRAPPING)
            and all(as_extent(target) for port in node.outputs() for target in port.get_target_inputs())
        ):
            found.add(node.get_instance_id())
    return found
