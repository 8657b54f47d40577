"""An ONNX graph under construction, and the conversions between operand types and float32."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from nnservice.model import Activation, OperandType
from nnservice.numerics.elements import Array, ElementType, Shape, encode
from nnservice.ops.value import Value

OPSET = 19
_IR_VERSION = 9
_MAX_EMBEDDED = 1 << 30  # bytes of constants in one model, which protobuf limits to 2 GiB
_SMALL = 64  # bytes up to which equal constants are stored once

Term: TypeAlias = Value | str | Array | np.generic | float | Sequence[int] | None
"""A node's input: a value, a tensor's name, a constant (a float is float32, a list int64), or None to skip one."""

ACTIVATION_RANGES: dict[int, tuple[float, float]] = {
    Activation.RELU: (0.0, np.inf),
    Activation.RELU1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


def held(value: Value) -> Value:
    """Inside a graph every 8-bit type is unsigned, 128 above its signed values: engines have most kernels for that."""
    if value.element is not ElementType.INT8:
        return value
    return replace(value, element=ElementType.UINT8, zero_point=value.zero_point + 128)


def flip(array: Array) -> Array:
    """int8 to uint8 or back, moved by 128."""
    flipped: Array = array.view(np.uint8) ^ np.uint8(128)
    return flipped.view(np.int8) if array.dtype == np.uint8 else flipped


def known(term: Term) -> Array | None:
    """The values of a constant tensor."""
    return term.data if isinstance(term, Value) else term if isinstance(term, np.ndarray) else None


class Graph:
    def __init__(self) -> None:
        self._nodes: list[tuple[str, list[str], list[str], dict[str, Any]]] = []
        self._constants: dict[str, Array] = {}
        self._inputs: dict[str, Value] = {}
        self._memo: dict[Hashable, Any] = {}
        self._transposes: dict[tuple[str, Shape], str] = {}
        self.zero_padded: dict[str, tuple[Value, Sequence[Sequence[int]]]] = {}
        """Named tensors that are another with zeros around it, which a convolution can read in their place."""

    def op(self, kind: str, *inputs: Term, **attributes: Any) -> str:
        return self.multi(kind, 1, *inputs, **attributes)[0]

    def multi(self, kind: str, count: int, *inputs: Term, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        names = [self.name(term) for term in inputs]
        outputs = [f"{kind}{len(self._nodes)}" + (f".{n}" if n else "") for n in range(count)]
        self._nodes.append((kind, names, outputs, attributes))
        return outputs

    def scan(
        self, step: Callable[..., Sequence[Term]], states: Sequence[tuple[Term, Shape]], sequence: tuple[Term, Shape]
    ) -> list[str]:
        """Run `step(*states, item)`, which gives the next states, along the sequence's first axis, all in float32.

        The results are the last states, then the first state after every step.
        """
        # A Loop and not a Scan, whose body OpenVINO does not let read the weights around it.
        *initial, items = (self.name(term) for term, _ in (*states, sequence))
        first, shapes, count = len(self._nodes), [shape for _, shape in states], sequence[1][0]
        index, going, *inputs = (f"step{first}.{n}" for n in range(2 + len(states)))
        outer, self._transposes = self._transposes, {}  # what the step computes is not visible outside it
        results = step(*inputs, self.op("Gather", items, index))
        still_going, *outputs = (self.op("Identity", term) for term in (going, *results, results[0]))
        self._transposes = outer
        # The step's nodes also stay in the list, to keep names unique, but nothing there reads them.
        body = helper.make_graph(
            [_proto(*node) for node in self._nodes[first:]],
            f"step{first}",
            [_info(index, ElementType.INT64, ()), _info(going, ElementType.BOOL, ()), *_floats(inputs, shapes)],
            [_info(still_going, ElementType.BOOL, ()), *_floats(outputs, [*shapes, shapes[0]])],
        )
        *last, every = self.multi("Loop", len(outputs), np.int64(count), np.True_, *initial, body=body)
        return [*last, self.op("Reshape", every, (count, *shapes[0]))]  # onnx.reference merges the first two axes

    def name(self, term: Term) -> str:
        if term is None or isinstance(term, str):
            return term or ""
        if not isinstance(term, Value):
            dtype = np.float32 if type(term) is float else np.int64 if isinstance(term, Sequence) else None
            return self._constant(np.asarray(term, dtype))
        if term.data is not None:
            return self._constant(term.data)
        if not term.permutation:
            return term.name
        key = term.name, term.permutation
        if key not in self._transposes:
            self._transposes[key] = self.op("Transpose", term.name, perm=term.permutation)
        return self._transposes[key]

    def _constant(self, array: Array) -> str:
        name: str = self.derived(array, "name", lambda _: f"constant{len(self._constants)}")
        self._constants[name] = array
        return name

    def derived(self, array: Array, purpose: Hashable, make: Callable[[Array], Any]) -> Any:
        """`make(array)`, once however many operations share the constant."""
        content = array.tobytes() if array.nbytes <= _SMALL else (array.ctypes.data, array.strides)
        key = purpose, array.dtype, array.shape, content
        if key not in self._memo:
            self._memo[key] = make(array), array  # the array is kept so that its address is not used again
        return self._memo[key][0]

    def value(self, term: Term, like: Value, shape: Shape) -> Value:
        """The term, known to have this shape and the type of `like`."""
        if (data := known(term)) is not None:
            return like.holding(data)
        if isinstance(term, Value):
            return replace(like, shape=shape, data=None, name=term.name, permutation=term.permutation)
        return like.holding(self.name(term), shape)

    # These five move a constant's values at once, and leave owing any transposition that they can.

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        named = next((part for part in parts if part.data is None), None)
        if len(parts) == 1:
            return parts[0]
        if named is None:
            return parts[0].holding(np.concatenate([part.array for part in parts], axis))
        name = self.op("Concat", *(part.transposed(named.lying) for part in parts), axis=named.named_axis(axis))
        return named.renamed(name, {axis: sum(part.shape[axis] for part in parts)})

    def reshape(self, x: Term, shape: Sequence[int]) -> Term:
        if isinstance(x, Value) and x.shape == tuple(shape):
            return x
        # Moving axes of extent 1 moves no data. Integer kernels want it all the same, to cancel one of their own.
        if isinstance(x, Value) and x.permutation and not x.type.is_quantized:
            moved = [axis for axis, extent in zip(x.permutation, x.shape, strict=True) if extent != 1]
            x = x.name if moved == sorted(moved) else x
        return self.op("Reshape", x, shape) if (data := known(x)) is None else data.reshape(shape)

    def transpose(self, x: Term, order: Sequence[int]) -> Term:
        if isinstance(x, Value):
            return x.transposed(order)
        return self.op("Transpose", x, perm=order) if (data := known(x)) is None else data.transpose(order)

    def take(self, x: Value, indices: Array, axis: int) -> Value:
        """`indices` has rank 1."""
        if x.data is not None:
            return x.holding(x.data.take(indices, axis))
        return x.renamed(self.op("Gather", x.name, indices, axis=x.named_axis(axis)), {axis: indices.size})

    def slice(self, x: Term, ranges: dict[int, range]) -> Term:
        """The given indices, which are in bounds and not none, of each given axis."""
        if (data := known(x)) is not None:
            cuts = {axis: slice(r.start, r.stop if r.stop >= 0 else None, r.step) for axis, r in ranges.items()}
            return data[tuple(cuts.get(axis, slice(None)) for axis in range(data.ndim))]
        if not ranges:
            return x
        starts, steps = [r.start for r in ranges.values()], [r.step for r in ranges.values()]
        stops = [r.stop if r.stop >= 0 else -(1 << 62) for r in ranges.values()]
        if not isinstance(x, Value):
            return self.op("Slice", x, starts, stops, list(ranges), steps)
        name = self.op("Slice", x.name, starts, stops, [x.named_axis(axis) for axis in ranges], steps)
        return x.renamed(name, {axis: len(taken) for axis, taken in ranges.items()})

    def reshaped(self, x: Value, shape: Shape) -> Value:
        return self.value(self.reshape(x, shape), x, shape)

    def cast(self, x: Term, to: ElementType) -> str:
        return self.op("Cast", x, to=int(to))

    def real(self, x: Value) -> Value:
        """A float16 or quantised value as float32, in the form that an engine turns into an integer kernel."""
        result: str | Array
        if x.element is not ElementType.FLOAT16 and not x.type.is_quantized:
            return x
        if not x.size:
            result = np.zeros(x.shape, np.float32)
        elif x.data is not None and x.element is ElementType.FLOAT16:
            result = self.derived(x.data, "float32", lambda _: x.real)
        elif x.element is ElementType.FLOAT16:
            result = self.cast(x, ElementType.FLOAT32)
        elif x.element.dtype.itemsize > 1:
            result = self.op("Mul", self.op("Sub", self.cast(x, ElementType.FLOAT32), float(x.zero_point)), x.scale)
        elif x.channel_scales is not None and x.channel_scales.size > 1:
            zeros = np.full(x.channel_scales.shape, x.zero_point, x.element.dtype)
            result = self.op("DequantizeLinear", x, x.channel_scales, zeros, axis=x.channel_dim)
        else:
            scale = x.scale if x.channel_scales is None else x.channel_scales[0]
            result = self.op("DequantizeLinear", x, np.float32(scale), x.element.dtype.type(x.zero_point))
        return Value(OperandType.TENSOR_FLOAT32, ElementType.FLOAT32, x.shape, index=x.index).holding(result)

    def dequantize(self, x: Value) -> Term:
        """Like `real`, for what must really be computed in float32."""
        if x.data is not None:
            floats: Array = self.derived(x.data, ("float32", x.index), lambda _: x.real)
            return floats
        if not x.type.is_quantized:
            return self.real(x)
        # ONNX Runtime rounds the float weights of a convolution to 8 bits if it reads a DequantizeLinear directly.
        halved = replace(
            x, scale=x.scale / 2, channel_scales=None if x.channel_scales is None else x.channel_scales / 2
        )
        return self.op("Mul", self.real(halved), 2.0)

    def store(self, real: Term, like: Value) -> Term:
        """The inverse of `real`."""
        if like.element is ElementType.FLOAT16:
            return self.cast(real, like.element)
        if not like.type.is_quantized:
            return real
        if like.element.dtype.itemsize == 1:
            return self.op("QuantizeLinear", real, np.float32(like.scale), np.uint8(like.zero_point))
        steps = self.op("Add", self.op("Round", self.op("Div", real, like.scale)), float(like.zero_point))
        limits = np.iinfo(like.element.dtype)
        return self.cast(self.op("Clip", steps, float(limits.min), float(limits.max)), like.element)

    def saturate(self, real: Term, like: Value) -> Term:
        """Within the range of a quantised value. Not every engine can quantise an infinity."""
        if not like.type.is_quantized:
            return real
        return self.op("Clip", real, *((end - like.zero_point) * like.scale for end in (0, 255)))

    def requantize(self, x: Value, like: Value) -> Value:
        if x.quantized_like(like):
            return x
        name = self.name(self.store(self.real(x.transposed(x.lying)), like))
        return replace(like, shape=x.shape, data=None, name=name, permutation=x.permutation)

    def activate(self, x: Term, activation: int, like: Value | None = None) -> Term:
        """On float32, or on values held as `like` is."""
        if activation == Activation.NONE:
            return x
        bounds = np.array(ACTIVATION_RANGES[activation], np.float32)
        if like is not None:
            bounds = like.encode(bounds)
        if bounds.dtype == np.uint8 and bounds.tolist() == [0, 255]:
            return x
        return self.op("Relu", x) if bounds[1] == np.inf else self.op("Clip", x, bounds[0], bounds[1])

    def load(self, value: Value) -> Value:
        """An operand from outside, as it is held in the graph: a constant, or a new input named after its index."""
        if not value.size:
            return held(value).holding(np.zeros(value.shape, held(value).element.dtype))
        if value.data is not None:
            signed = value.element is ElementType.INT8
            return held(value).holding(self.derived(value.data, "flip", flip)) if signed else value
        name = f"operand{value.index}"
        self._inputs[name] = value
        if value.element is ElementType.INT8:
            name = self._shift(name, np.int8(0), np.uint8(128))
        elif value.element is ElementType.BOOL:
            name = self.cast(name, ElementType.BOOL)  # it is fed as bytes, since any but 0 means true
        return held(value).holding(name)

    def _shift(self, x: Term, zero_from: np.generic, zero_to: np.generic) -> str:
        return self.op("QuantizeLinear", self.op("DequantizeLinear", x, 1.0, zero_from), 1.0, zero_to)

    def finish(self, outputs: Sequence[Value]) -> tuple[onnx.ModelProto, list[int | Array]]:
        """The model that computes `outputs`, and what to feed it: operands by number, and the largest constants."""
        names = dict[str, None]()
        for value in outputs:
            signed = value.type.element is ElementType.INT8
            name = self._shift(value, np.uint8(128), np.int8(0)) if signed else self.name(value)
            names[self.op("Identity", name) if name in names or name in self._inputs else name] = None
        needed, nodes = set(names), []
        for kind, inputs, results, attributes in reversed(self._nodes):
            if not needed.isdisjoint(results):
                needed.update(inputs)
                nodes.append(_proto(kind, inputs, results, attributes))
                if body := attributes.get("body"):  # it reads the graph around it
                    written = {name for node in body.node for name in node.output}
                    needed.update(name for node in body.node for name in node.input if name not in written)
        model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        graph = model.graph
        graph.name = "nnapi"
        graph.node.extend(reversed(nodes))
        fed, room = list[int | Array](), _MAX_EMBEDDED
        for name, value in self._inputs.items():
            if name in needed:
                element = ElementType.UINT8 if value.element is ElementType.BOOL else value.element
                graph.input.append(_info(name, element, value.shape))
                fed.append(value.index)
        for name, array in self._constants.items():
            if name in needed and array.nbytes > max(room, _SMALL):
                graph.input.append(_info(name, ElementType.of(array.dtype), array.shape))
                fed.append(np.require(array, requirements=["C", "A"]))
            elif name in needed:
                room -= array.nbytes
                graph.initializer.add(
                    name=name, data_type=ElementType.of(array.dtype), dims=array.shape, raw_data=bytes(encode(array))
                )
        graph.output.extend(_info(name, v.type.element, v.shape) for name, v in zip(names, outputs, strict=True))
        return model, fed


def _proto(kind: str, inputs: list[str], outputs: list[str], attributes: dict[str, Any]) -> onnx.NodeProto:
    return helper.make_node(kind, inputs, outputs, outputs[0], **attributes)


def _info(name: str, element: ElementType, shape: Shape) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, int(element), shape)


def _floats(names: Sequence[str], shapes: Sequence[Shape]) -> list[onnx.ValueInfoProto]:
    return [_info(name, ElementType.FLOAT32, shape) for name, shape in zip(names, shapes, strict=True)]
