"""Operations that OpenVINO computes or rewrites wrongly, restated so that it gets them right.

Each entry is a function of one node, and says which input shows the fault.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nnservice.engines.openvino import graph
from nnservice.engines.openvino.graph import Model, Node, Port
from nnservice.engines.openvino.library import ops, ov
from nnservice.errors import Unsupported

Workaround = Callable[[Node], None]
_WORKAROUNDS: dict[str, list[Workaround]] = {}


def _workaround(*operations: str) -> Callable[[Workaround], Workaround]:
    def register(function: Workaround) -> Workaround:
        for operation in operations:
            _WORKAROUNDS.setdefault(operation, []).append(function)
        return function

    return register


def apply(model: Model) -> None:
    for node in graph.walk(model):
        for workaround in _WORKAROUNDS.get(node.get_type_name(), ()):
            workaround(node)


@_workaround("Convolution")
def _strided_pointwise_convolution(node: Node) -> None:
    """With stride 2 and padding 1, a 1x1 kernel reads pixels 0, 2, 8, 10 of a 4x4 image instead of 5, 7, 13, 15.

    OpenVINO moves the stride to before the padding, also that of a Pad which it has fused in. So take the pixels first.
    """
    x, kernel, given = node.input_value(0), node.get_input_partial_shape(1), node.get_attributes()
    strides, count = given["strides"], len(given["strides"])
    if max(strides) == 1 or not kernel.is_static or max(list(kernel.to_shape())[2:]) > 1:
        return
    before, after = ([0, 0, *given[side]] for side in ("pads_begin", "pads_end"))
    if given["auto_pad"] in ("explicit", "notset") and any(before + after):
        x = ops.pad(x, graph.integers(*before), graph.integers(*after), "constant")
    ends, axes = graph.integers(*[2**31 - 1] * count), graph.integers(*range(2, 2 + count))
    taken = ops.slice(x, graph.integers(*[0] * count), ends, graph.integers(*strides), axes).output(0)
    plain = {"strides": [1] * count, "pads_begin": [0] * count, "pads_end": [0] * count}
    graph.reroute(node.output(0), lambda: graph.again(node, {0: taken}, **plain))


@_workaround("Convolution", "GroupConvolution")
def _padding_wider_than_the_kernel(node: Node) -> None:
    """Windows that are all padding get wrong sums: in 8 bits, and with 3 columns before one channel and a 2x2 kernel.

    So the padding is made a step of its own. That of a Pad counts too, since OpenVINO fuses it in.
    """
    x, kernel, given = node.input_value(0), node.get_input_partial_shape(1), node.get_attributes()
    if kernel.is_dynamic or not graph.readers(node.output(0)):
        return
    count, explicit = len(given["strides"]), given["auto_pad"] in ("explicit", "notset")
    own = np.array([given["pads_begin"], given["pads_end"]] if explicit else np.zeros((2, count)), int)
    earlier = [graph.constant(port) for port in x.node.input_values()[1:3]] if graph.kind(x) == "Pad" else []
    total = own + [np.zeros(count) if side is None else side[-count:] for side in earlier or (None, None)]
    if (total < (np.array(list(kernel.to_shape())[-count:]) - 1) * given["dilations"] + 1).all():
        return
    if own.any():
        x = ops.pad(x, graph.integers(0, 0, *own[0]), graph.integers(0, 0, *own[1]), "constant").output(0)
        graph.reroute(node.output(0), lambda: graph.again(node, {0: x}, pads_begin=[0] * count, pads_end=[0] * count))
    graph.hide(x)


@_workaround("Convolution", "GroupConvolution", "ConvolutionBackpropData", "GroupConvolutionBackpropData")
def _scale_for_each_pixel(node: Node) -> None:
    """x[2, 3, 3] times a constant [3, 3] is folded into a depthwise kernel of width 3, though it varies by pixel."""
    x, count = node.input_value(0), len(node.get_attributes()["strides"])
    for factor in filter(graph.is_constant, x.node.input_values()) if graph.kind(x) in ("Multiply", "Divide") else ():
        if factor.partial_shape.is_static and math.prod(list(factor.shape)[-count:]) > 1:
            graph.hide(x)
            return


@_workaround("MaxPool")
def _activation_after_a_pool(node: Node) -> None:
    """In Conv, MaxPool, Abs, the activation is moved before the pool, so [-3, 1] gives 3. GELU and swish move too.

    That is harmless after a Relu, since they all rise from 0 on.
    """
    y = node.output(0)
    if y.element_type.is_real() and graph.kind(node.input_value(0)) != "Relu" and _may_be_activated(y):
        graph.hide(y)


def _may_be_activated(port: Port) -> bool:
    """By anything but a Relu. An activation may be spelt out in arithmetic, so this lists what is none."""
    others = (*graph.PRODUCTS, "AvgPool", "Concat", "FakeQuantize", "MaxPool", "Relu", "Result", "ShapeOf")
    return any(
        reader.get_type_name() not in graph.MOVES or any(map(_may_be_activated, reader.outputs()))
        for reader in graph.readers(port)
        if reader.get_type_name() not in others
    )


@_workaround("IsNaN", "IsInf", "IsFinite")
def _test_of_a_float(node: Node) -> None:
    """These overwrite their operand when fused: Where(IsNaN(-x), 2, -x) gives 0 for every number."""
    x, name, given = node.input_value(0), node.get_type_name(), node.get_attributes()
    infinity = graph.number(math.inf, x)

    def compare() -> Node:
        if name != "IsInf":
            return graph.is_nan(x) if name == "IsNaN" else ops.less(ops.abs(x), infinity)
        # Nothing equals NaN.
        above = infinity if given["detect_positive"] else graph.number(math.nan, x)
        below = graph.number(-math.inf if given["detect_negative"] else math.nan, x)
        return ops.logical_or(ops.equal(x, above), ops.equal(x, below))

    graph.reroute(node.output(0), compare)


@_workaround("Convert")
def _float_to_boolean(node: Node) -> None:
    """NaN becomes false."""
    x = node.input_value(0)
    if x.get_element_type().is_real() and graph.type_name(node.output(0)) == "boolean":
        graph.reroute(node.output(0), lambda: ops.not_equal(x, graph.number(0, x)))


@_workaround("Convert")
def _double_precision(node: Node) -> None:
    """float64 is computed in float32, so (x + 1e9) - 1e9 loses x. Exports that only scale a size in it still run."""
    if graph.type_name(node.output(0)) == "f64" and graph.depends_on_values(node.output(0)):
        raise Unsupported(f"OpenVINO computes float64 in float32, and {graph.label(node)} asks for float64")


@_workaround("Erf")
def _error_function_of_integers(node: Node) -> None:
    """Erf(1) is rounded to 1, where a cast would give 0."""
    if node.get_element_type().is_integral():
        raise Unsupported(f"OpenVINO cannot compute {graph.label(node)} on integers")


@_workaround("Divide", "ReduceMean")
def _division_of_bytes(node: Node) -> None:
    """With a constant divisor, uint8 5 / 3 rounds to 2."""
    y = node.output(0)
    if graph.type_name(y) in ("i8", "u8"):
        operands = node.input_values()[: 2 if node.get_type_name() == "Divide" else 1]
        wide = {position: ops.convert(port, ov.Type.i32).output(0) for position, port in enumerate(operands)}
        graph.reroute(y, lambda: ops.convert(graph.again(node, wide), y.element_type))


@_workaround("Pad")
def _padding_value_that_varies(node: Node) -> None:
    """A padding value that is an input is taken for 0."""
    x, *_, value = node.input_values()
    if node.get_input_size() == 4 and node.get_attributes()["pad_mode"] == "constant" and not graph.is_constant(value):
        ones = ops.broadcast(graph.number(1), ops.shape_of(x)).output(0)
        inside = ops.greater(graph.again(node, {0: ones, 3: graph.number(0)}), graph.number(0))
        graph.reroute(node.output(0), lambda: ops.select(inside, graph.again(node, {3: graph.number(0, x)}), value))


@_workaround("ReduceMean")
def _mean_that_drops_its_axis(node: Node) -> None:
    """x / Sqrt(variance) is fused into a normalisation even if the variance has lost its axis: [3, 1, 4] / [3, 1]."""
    if not node.get_attributes()["keep_dims"] and node.get_element_type().is_real():
        graph.hide(node.output(0))


@_workaround("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
def _constant_for_each_channel_of_a_reduction(node: Node) -> None:
    """Fused into the sum of x[4, 4, 4] over its last axis, a bias or scale of shape [4] goes along the wrong axis."""
    if any(shape.is_dynamic or math.prod(shape.to_shape()) > 1 for shape in _fusable_constants(node.output(0))):
        graph.hide(node.output(0))


@_workaround("MatMul")
def _constant_for_each_channel_of_a_product(node: Node) -> None:
    """Fused into x[N, 4, 4, 4] times weights, a constant of shape [4, 1, 1] goes along the last axis."""
    y = node.output(0)
    if graph.rank(y) not in range(4) and any(map(graph.is_constant, node.input_values())):
        shapes = _fusable_constants(y)
        if any(shape.is_dynamic or math.prod(list(shape.to_shape())[:-1]) > 1 for shape in shapes):
            graph.hide(y)


def _fusable_constants(port: Port) -> Iterator[Any]:
    """Their shapes. Fusion passes activations and changes of shape, but no step that reads another tensor."""
    waiting, reached = [port] if port.element_type.is_real() else [], {graph.key(port)}
    while waiting:
        for reader in graph.readers(waiting.pop()):
            others = [x for x in reader.input_values() if x.element_type.is_real() and graph.key(x) not in reached]
            if reader.get_type_name() in (*graph.PRODUCTS, "ShapeOf") or any(map(graph.depends_on_values, others)):
                continue
            yield from (x.partial_shape for x in others)
            waiting += [y for y in reader.outputs() if graph.key(y) not in reached]
            reached.update(map(graph.key, reader.outputs()))


@_workaround("MatMul")
def _product_with_a_vector(node: Node) -> None:
    """A scale that is fused into [1, 4, 1] x [1] brings the vector's axis back, and the result is [1, 4, 4]."""
    a, b = node.input_values()
    ranks, given = (graph.rank(a), graph.rank(b)), node.get_attributes()
    if 1 not in ranks:
        return
    matrices, added = {}, []
    for position, axis, flag in (0, -2, "transpose_a"), (1, -1, "transpose_b"):
        if ranks[position] == 1:
            matrices[position] = ops.unsqueeze(node.input_value(position), graph.integers(axis)).output(0)
            added.append(axis)
            given[flag] = False
    graph.reroute(node.output(0), lambda: ops.squeeze(graph.again(node, matrices, **given), graph.integers(*added)))


@_workaround("MatMul")
def _weights_for_each_batch(node: Node) -> None:
    """With weights of shape [2, 3, 3], an x[N, 3, 3] is not broadcast to their batch, and N = 1 fails."""
    x, weights = node.input_values()
    batch = list(weights.shape)[:-2] if weights.partial_shape.is_static else []
    if math.prod(batch) > 1 and x.partial_shape.is_dynamic and graph.rank(x) != 1 and graph.is_constant(weights):
        wide = ops.broadcast(x, graph.integers(*batch, 1, 1), broadcast_spec="BIDIRECTIONAL")
        node.input(0).replace_source_output(wide.output(0))


@_workaround("MatMul")
def _product_with_one_column(node: Node) -> None:
    """If an addition broadcasts the one column to three, a scale of three is still fused in, and the run fails."""
    y = node.output(0)
    if graph.rank(y) and y.partial_shape[-1] == 1:
        widened = (r for r in graph.readers(y) if r.get_type_name() in ("Add", "Subtract") and graph.rank(r.output(0)))
        if any(reader.output(0).partial_shape[-1] != 1 for reader in widened):
            graph.hide(y)


@_workaround("MatMul")
def _weights_scaled_along_the_sum(node: Node) -> None:
    """Square 8-bit weights with a scale for each input are read as if it were for each output."""
    weights, transposed = node.input_value(1), node.get_attributes()["transpose_b"]
    if graph.kind(weights) == "Transpose":
        weights, transposed = weights.node.input_value(0), not transposed
    if graph.rank(weights) == 2 and _is_dequantized(weights):
        scales = weights.node.get_input_partial_shape(1)
        if scales.is_static and [1, 1, *scales.to_shape()][-1 if transposed else -2] > 1:
            graph.hide(weights)


@_workaround("Add", "Subtract")
def _second_bias(node: Node) -> None:
    """In Gemm, Transpose of [1, 1], Sub of a constant, the second constant takes the place of the Gemm's bias."""
    if not graph.is_constant(node.input_value(1)) and not graph.is_constant(node.input_value(0)):
        return
    for port in node.input_values():
        source = port
        while graph.kind(source) in ("Transpose", "Reshape", "Squeeze", "Unsqueeze"):
            source = source.get_node().input_value(0)
        if source != port and graph.kind(source) == "Add" and any(map(_is_product, source.node.input_values())):
            graph.hide(port)


def _is_product(port: Port) -> bool:
    """Whether a MatMul gives it, perhaps scaled as Gemm's is."""
    return graph.kind(port.node.input_value(0) if graph.kind(port) == "Multiply" else port) == "MatMul"


@_workaround("Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum")
def _constant_of_higher_rank(node: Node) -> None:
    """Fusions lose the axes that a constant adds, as an epsilon of shape [1, 1, 1] does to a matrix's variance."""
    ranks = [graph.rank(port) for port in node.input_values()]
    if ranks[0] is None or ranks[1] is None or ranks[0] == ranks[1]:
        return
    lower = int(ranks[1] < ranks[0])
    x, other = node.input_value(lower), node.input_value(1 - lower)
    if graph.is_constant(other) and not graph.is_constant(x) and node.get_attributes()["auto_broadcast"] == "numpy":
        axes = graph.integers(*range(abs(ranks[0] - ranks[1])))
        node.input(lower).replace_source_output(ops.unsqueeze(x, axes).output(0))


# The constants of GELU's and hard swish's formulas, and how near to them OpenVINO's fusions want a constant to be.
_FORMULAS = (math.sqrt(2 / math.pi), 0.044715, math.sqrt(2), math.sqrt(0.5), 1 / 6, 0.5, 1, 3, 6)
_MATCHED, _ROUNDED = 1e-2, 1e-5


@_workaround("Add", "Multiply", "Divide", "Power", "Minimum", "Maximum")
def _near_miss_of_a_formula(node: Node) -> None:
    """GELU's formula with 0.8 in place of 0.79788 is still replaced by GELU."""
    y = node.output(0)
    for port in node.input_values() if y.get_element_type().is_real() else ():
        values = graph.constant(port)
        if values is not None and values.size == 1:
            misses = [(abs(abs(values.item()) - exact), exact) for exact in _FORMULAS]
            if any(_ROUNDED * exact < miss <= _MATCHED for miss, exact in misses) and _near_activation(node):
                graph.hide(y)


def _near_activation(node: Node, steps: int = 4) -> bool:
    """Whether a fusable activation lies within a few elementwise steps, either way."""
    name = node.get_type_name()
    if name in ("Tanh", "Erf", "Relu", "Clamp", "Minimum", "Sigmoid"):
        return True
    if not steps or name not in ("Add", "Multiply", "Divide", "Power", "Maximum"):
        return False
    around = [*graph.readers(node.output(0)), *(port.get_node() for port in node.input_values())]
    return any(_near_activation(other, steps - 1) for other in around)


@_workaround("FakeQuantize")
def _unusual_quantization(node: Node) -> None:
    """QuantizeLinear is restated in arithmetic, except where it takes fresh floats to 8 bits by a constant scale.

    To uint16 and back before a convolution, values are cut to 8 bits. Of two quantisations in a row, one is dropped.
    Fused into a Conv, scales along axis 2 are applied along axis 1.
    """
    x, low, high, first, _ = node.input_values()
    y, steps = node.output(0), node.get_attributes()["levels"] - 1
    if not all(map(graph.makes_integers, graph.readers(y))):
        return
    usual = steps == 255 and graph.is_constant(low) and graph.is_constant(high)
    if usual and not _is_dequantized(x) and not _along_another_axis(node):
        return
    scale = ops.divide(ops.subtract(high, low), graph.number(steps, x))
    zero = ops.round(ops.divide(ops.negative(low), scale), "half_to_even")
    rounded = ops.add(ops.round(ops.divide(x, scale), "half_to_even"), zero)
    graph.reroute(y, lambda: ops.add(ops.clamp(rounded, 0, steps), first))


@_workaround("FakeQuantize")
def _fake_quantization_along_another_axis(node: Node) -> None:
    """The same fault in an IR, where the operation gives floats. It is restated as its specification has it."""
    x, low, high, first, last = node.input_values()
    if all(map(graph.makes_integers, graph.readers(node.output(0)))) or not _along_another_axis(node):
        return
    steps = graph.number(node.get_attributes()["levels"] - 1, x)
    level = ops.round(ops.multiply(ops.divide(ops.subtract(x, low), ops.subtract(high, low)), steps), "half_to_even")
    inside = ops.add(ops.multiply(ops.divide(level, steps), ops.subtract(last, first)), first)
    below, above = ops.less_equal(x, ops.minimum(low, high)), ops.greater(x, ops.maximum(low, high))
    graph.reroute(node.output(0), lambda: ops.select(below, first, ops.select(above, last, inside)))


def _along_another_axis(node: Node) -> bool:
    """Whether a FakeQuantize has ranges along an axis that the kernel before it may not take for its channels."""
    x, *ranges = node.input_values()
    if graph.is_constant(x) or not all(port.partial_shape.is_static for port in ranges):
        return False
    axes = {axis - len(port.shape) for port in ranges for axis, extent in enumerate(port.shape) if extent > 1}
    return bool(axes) and (axes != {1 - (graph.rank(x) or 0)} or _follows_matmul(x))


def _follows_matmul(port: Port, steps: int = 6) -> bool:
    if graph.kind(port) in graph.PRODUCTS:
        return graph.kind(port) == "MatMul"
    return bool(steps) and any(_follows_matmul(source, steps - 1) for source in port.node.input_values())


def _is_dequantized(port: Port) -> bool:
    node = port.get_node()
    if node.get_type_name() != "Multiply":
        return False
    source = node.input_value(0)
    source = source.get_node().input_value(0) if graph.kind(source) == "Subtract" else source
    return graph.kind(source) == "Convert" and bool(source.get_node().get_input_element_type(0).is_integral())
