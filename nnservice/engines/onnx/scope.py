"""Questions about the values of an ONNX graph: their types, their shapes, and the nodes that write and read them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from nnservice.engines.onnx.checks import DEFAULT_DOMAIN, opset_of
from nnservice.engines.onnx.model import OnnxModel
from nnservice.numerics.elements import Array

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
REARRANGING = frozenset(
    {"Identity", "Dropout", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Tile"}
    | {"Slice", "Split", "Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"}
)
"""Operators whose results hold only elements of their first input."""

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Where", "Expand", "Concat"}
_SAME_RANK = {"Identity", "Dropout", "Cast", "Transpose", "Slice", "Split", "Softmax", "Neg", "Sqrt", "Erf", "Tanh"}
_SAME_RANK |= {"Relu", "Gelu", "Sigmoid", "QuantizeLinear", "DequantizeLinear", "LayerNormalization", "Unsqueeze"}
_SAME_RANK |= {"DynamicQuantizeLinear", "Conv", "Gemm", "Pad", "Tile"}
_ELEMENTS: dict[str, int] = dict(TensorProto.DataType.items())
_SIZED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot", "Unique")
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_MAX_CONSTANT = 1 << 16  # elements; nothing larger is a scale, a bias or a shape
_MAX_FOLDING = 6  # nodes deep


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def operand(node: NodeProto, position: int) -> str:
    """Empty if it is left out."""
    return node.input[position] if position < len(node.input) else ""


def element_named(name: str) -> int:
    """From `FLOAT` or `tensor(float)`; 0 for anything else."""
    return _ELEMENTS.get(name.removeprefix("tensor(").removesuffix(")").upper(), 0)


def depends_on_caller(model: OnnxModel) -> bool:
    """Whether a request has any say in a shape or an index. If not, a failure to run is never the caller's fault."""
    if any(spec.fixed_shape is None or int(spec.type) not in FLOATS for spec in model.inputs):
        return True
    varying, scope = {spec.name for spec in model.inputs}, Scope.of(model)
    for node in model.proto.graph.node:
        if any(each.HasField("g") for each in node.attribute):
            return True
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(node.input):
            sized_by_floats = node.op_type in _SIZED_BY_FLOATS and not varying.isdisjoint(node.input[1:] or node.input)
            if sized_by_floats or any(name and scope.element(name) not in FLOATS for name in node.output):
                return True
            varying.update(filter(None, node.output))
    return False


def is_standard(node: NodeProto) -> bool:
    return node.domain in DEFAULT_DOMAIN and bool(node.input) and bool(node.output)


class Scope:
    """One graph: a model's own, or a branch or loop body, which also sees the values of the graphs around it."""

    def __init__(self, model: OnnxModel, graph: GraphProto, typed: Callable[[], GraphProto], outer: "Scope | None"):
        self.model, self.graph, self._typed, self._outer = model, graph, typed, outer
        self.opset: int = outer.opset if outer else opset_of(model.proto)
        self.outputs = {value.name for value in graph.output}
        self._writers = {name: node for node in graph.node for name in node.output if name}
        replaceable = {value.name for value in graph.input} if model.proto.ir_version >= 4 else set()
        self._stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in replaceable}
        self._own = {*self._writers, *self._stored, *(value.name for value in graph.input)}

    @classmethod
    def of(cls, model: OnnxModel) -> "Scope":
        """Types are inferred only once one is asked for."""
        return cls(model, model.proto.graph, lambda: model.typed.graph, None)

    def inner(self, index: int) -> Iterator[tuple[int, "Scope"]]:
        """The subgraphs of a node, each with its position among the node's attributes."""

        def typed(position: int) -> GraphProto:
            return self._typed().node[index].attribute[position].g

        for position, each in enumerate(self.graph.node[index].attribute):
            if each.HasField("g"):
                yield position, Scope(self.model, each.g, functools.partial(typed, position), self)

    def walk(self) -> Iterator[tuple[NodeProto, "Scope"]]:
        """Every standard node, in subgraphs too."""
        for index, node in enumerate(self.graph.node):
            if is_standard(node):
                yield node, self
            for _, scope in self.inner(index):
                yield from scope.walk()

    def element(self, name: str) -> int:
        """0 if it is not known."""
        return self._home(name)._elements.get(name, 0)

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        return self._home(name)._shapes.get(name)

    def least_rank(self, name: str) -> int:
        """The rank, or a lower bound for it."""
        return self._home(name)._ranks.get(name, 0)

    def stored(self, name: str) -> TensorProto | None:
        """An initialiser that no request can replace."""
        return self._home(name)._stored.get(name)

    def writer(self, name: str) -> NodeProto | None:
        node = self._home(name)._writers.get(name)
        return node if node is not None and node.domain in DEFAULT_DOMAIN else None

    def constant(self, name: str, depth: int = _MAX_FOLDING) -> Array | None:
        """A small constant, also where exporters spell it with a few nodes."""
        tensor, node = self.stored(name), self.writer(name)
        if node is not None and node.op_type == "Constant" and node.attribute:
            value = helper.get_attribute_value(node.attribute[0])
            if not isinstance(value, TensorProto):
                return np.array(value) if node.attribute[0].name.startswith(("value_int", "value_float")) else None
            tensor = value
        if tensor is not None:
            small = tensor.data_location != tensor.EXTERNAL and math.prod(tensor.dims) <= _MAX_CONSTANT
            return numpy_helper.to_array(tensor) if small else None
        if node is None or not depth or node.op_type not in ("Identity", "Cast", "ConstantOfShape", "Mul"):
            return None
        arrays = [array for each in node.input if (array := self.constant(each, depth - 1)) is not None]
        return _folded(node, arrays) if arrays and len(arrays) == len(node.input) else None

    def number(self, name: str) -> float | None:
        """The value of a constant with one element."""
        array = self.constant(name)
        return float(array.item()) if array is not None and array.size == 1 and array.dtype != object else None

    def origin(self, name: str, through: Collection[str] = ()) -> str:
        """Follow a value back through these operators, and through nodes that an optimiser may drop."""
        for _ in range(len(self._writers) + 100):  # an invalid graph may have a cycle
            node = self.writer(name)
            if node is None or not (earlier := self._passed_on(node) or (node.op_type in through and operand(node, 0))):
                break
            name = earlier
        return name

    def source(self, name: str, kind: str, through: Collection[str] = ()) -> NodeProto | None:
        """The node that writes the value's origin, if it is of this kind."""
        node = self.writer(self.origin(name, through))
        return node if node is not None and node.op_type == kind else None

    def readers(self, node: NodeProto, through: Collection[str] = ()) -> list[NodeProto]:
        """The nodes of this graph that read a node's first result, directly or by way of what `origin` skips.

        An output of the graph counts as a node of the kind `Output`.
        """
        found, pending, seen = [], [node.output[0]], set()
        while pending:
            for reader in self._readers.get(name := pending.pop(), ()):
                if self._passed_on(reader) != name and not (reader.op_type in through and reader.input[0] == name):
                    found.append(reader)
                elif reader.output[0] not in seen:
                    seen.add(reader.output[0])
                    pending.append(reader.output[0])
        return found

    def depends_on(self, name: str, kind: str) -> bool:
        """Whether a node of this kind has any part in the value."""
        pending, seen = [name], {name}
        while pending:
            if (node := self.writer(pending.pop())) is not None:
                if node.op_type == kind:
                    return True
                pending += set(node.input) - seen
                seen.update(node.input)
        return False

    def _passed_on(self, node: NodeProto) -> str:
        """The input that the node may leave as it is."""
        if not is_standard(node):
            return ""
        if node.op_type in ("Identity", "Dropout") or (node.op_type == "Cast" and attribute(node, "to") in FLOATS):
            return node.input[0] if node.op_type != "Cast" or self.element(node.input[0]) in FLOATS else ""
        if node.op_type in _NEUTRAL and len(node.input) == 2:
            for kept, other in ((0, 1), (1, 0))[: 2 if node.op_type in ("Add", "Mul") else 1]:
                if self.number(node.input[other]) == _NEUTRAL[node.op_type]:
                    return node.input[kept]
        return ""

    def _home(self, name: str) -> "Scope":
        return self if name in self._own or self._outer is None else self._outer._home(name)

    @functools.cached_property
    def _readers(self) -> dict[str, list[NodeProto]]:
        readers = defaultdict(list, {name: [helper.make_node("Output", [name], [""])] for name in self.outputs})
        for node in self.graph.node:
            for name in dict.fromkeys(node.input if node.output else ()):
                readers[name].append(node)
        return readers

    @functools.cached_property
    def _types(self) -> dict[str, onnx.TypeProto.Tensor]:
        graph = self._typed()
        types = {value.name: value.type.tensor_type for value in (*graph.output, *graph.value_info, *graph.input)}
        for tensor in self._stored.values():
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
        return types

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {
            name: tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in each.shape.dim)
            for name, each in self._types.items()
            if each.HasField("shape")
        }

    @functools.cached_property
    def _elements(self) -> dict[str, int]:
        """Inference does not know the oldest operators, but their schemas say enough."""
        self._elements = elements = {name: each.elem_type for name, each in self._types.items()}
        for node in self.graph.node:
            for position, name in enumerate(node.output):
                if name and not elements.get(name):
                    elements[name] = self._result_type(node, position)
        return elements

    def _result_type(self, node: NodeProto, position: int) -> int:
        if node.op_type == "Cast":
            to = attribute(node, "to", 0)
            return element_named(to.decode()) if isinstance(to, bytes) else int(to)
        if node.domain not in DEFAULT_DOMAIN:
            return 0
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opset)
        except onnx.defs.SchemaError:
            return 0
        variable = schema.outputs[min(position, len(schema.outputs) - 1)].type_str
        for formal, name in zip(schema.inputs, node.input, strict=False):
            if formal.type_str == variable and name:
                return self.element(name)
        allowed = [each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == variable]
        only, *others = allowed[0] if allowed else [variable]
        return 0 if others else element_named(only)

    @functools.cached_property
    def _ranks(self) -> dict[str, int]:
        self._ranks = ranks = {name: len(shape) for name, shape in self._shapes.items()}
        for node in self.graph.node:
            if is_standard(node) and node.output[0] not in ranks:
                ranks[node.output[0]] = self._result_rank(node)
        return ranks

    def _result_rank(self, node: NodeProto) -> int:
        ranks = [self.least_rank(name) for name in node.input]
        if node.op_type == "Reshape":
            return (self.shape(operand(node, 1)) or (0,))[0] or 0
        if node.op_type in ("MatMul", "MatMulInteger"):
            return max(ranks[:2]) if min(ranks[:2]) > 1 else 0
        if node.op_type in _BROADCASTING:
            return max(ranks)
        least = {"Conv": 3, "Gemm": 2, "Flatten": 2, "Transpose": len(attribute(node, "perm", ()))}.get(node.op_type, 0)
        return max(least, ranks[0] if node.op_type in _SAME_RANK else 0)


def _folded(node: NodeProto, arrays: list[Array]) -> Array | None:
    if node.op_type == "Cast":
        to = attribute(node, "to")
        return arrays[0].astype(helper.tensor_dtype_to_np_dtype(to)) if isinstance(to, int) else None
    if node.op_type == "ConstantOfShape":
        fill = numpy_helper.to_array(value).ravel()[0] if (value := attribute(node, "value")) else np.float32(0)
        return np.full(arrays[0], fill) if math.prod(arrays[0].tolist()) <= _MAX_CONSTANT else None
    if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > _MAX_CONSTANT:
        return None
    return np.asarray(functools.reduce(np.multiply, arrays))
