"""Reading an ONNX graph for operations through which one row of a batch could reach another.

A trial sees only what its own values set off; the graph also shows a branch that is rarely taken. Every tensor's
shape is inferred for two batch sizes, and the axis that differs is its batch axis. A tensor that is computed from
the rows must have exactly one, and no operation may combine values along it. Where shapes cannot be inferred, as
after a vendor's operator, the trial alone decides.
"""

import contextlib
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from nnservice.engines.trial import Inputs
from nnservice.numerics.elements import Shape
from nnservice.worker.batching.layout import ROWS, BatchLayout

_SMALL = 64  # elements; larger constants decide no shape
_MOST_ROWS = 4096
_RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
_ONE_SCALE = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_SHAPED_BY_VALUES = {"NonZero", "Unique", "Compress", "NonMaxSuppression", "StringSplit", "StringNormalizer"}
_INDEXING = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND", "RoiAlign"}
_REARRANGING = {"Reshape", "Slice", "Pad", "Tile", "Squeeze", "Unsqueeze"}
_ALONG_AN_AXIS = {"Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK"}
_FROM_AN_AXIS_ON = {"LayerNormalization", "RMSNormalization"}
_SPATIAL = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "InstanceNormalization"}


@dataclass(frozen=True)
class _Known:
    """What is known of a tensor at one batch size."""

    type: TypeProto
    content: TensorProto | None = None

    @property
    def shape(self) -> list[int | None] | None:
        tensor = self.type.tensor_type
        extents = [d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim]
        return extents if tensor.HasField("shape") else None


_NOTHING = _Known(TypeProto())


@dataclass(frozen=True)
class _Value:
    small: _Known = _NOTHING
    large: _Known = _NOTHING
    from_rows: bool = False
    problem: str = ""
    """How it came to depend on more than one row."""
    from_shared: bool = False
    """Whether it depends on a shared input, whose other values no trial has seen."""

    @property
    def batch_axes(self) -> list[int]:
        pairs = zip(self.small.shape or (), self.large.shape or (), strict=False)
        return [axis for axis, (few, many) in enumerate(pairs) if None not in (few, many) and few != many]

    @property
    def is_shaped(self) -> bool:
        return all(known.shape is not None and None not in known.shape for known in (self.small, self.large))

    @property
    def constant(self) -> Any:
        content = self.small.content
        return numpy_helper.to_array(content) if content and content == self.large.content else None


def find_interaction(proto: ModelProto, layout: BatchLayout, example: Inputs, names: Sequence[str], most: int) -> str:
    """Why rows may interact in batches of up to `most` rows like `example`, or "" if the graph shows no way."""
    if proto.functions:
        with contextlib.suppress(Exception):  # a function that stays is one more operator of unknown shapes
            proto = onnx.inliner.inline_local_functions(proto)
    tracer = _Tracer(proto, (3, min(max(5, most), _MOST_ROWS)))
    given = {}
    for name, tensor, array in zip(names, layout.inputs, example, strict=True):
        if tensor and array is not None:
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            pairs = list(zip(tensor.roles, array.shape, strict=True))
            small, large = (
                _typed(element, tuple(rows if role == ROWS else extent for role, extent in pairs))
                for rows in tracer.sizes
            )
            given[name] = _Value(small, large, from_rows=tensor.axis is not None, from_shared=tensor.axis is None)
    return next((value.problem for value in tracer.trace(proto.graph, {}, given) if value.problem), "")


class _Tracer:
    def __init__(self, proto: ModelProto, sizes: tuple[int, int]) -> None:
        self.sizes, self._imports = sizes, list(proto.opset_import)
        self._opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in self._imports}

    def trace(self, graph: GraphProto, outer: MutableMapping[str, _Value], given: Mapping[str, _Value]) -> list[_Value]:
        values = ChainMap({tensor.name: _constant(tensor) for tensor in graph.initializer} | dict(given), outer)
        for node in graph.node:
            inputs = [values.get(name, _Value()) for name in node.input]
            values.update((n, v) for n, v in zip(node.output, self._step(node, inputs, values), strict=False) if n)
        return [values.get(output.name, _Value()) for output in graph.output]

    def _step(self, node: NodeProto, inputs: list[_Value], scope: MutableMapping[str, _Value]) -> list[_Value]:
        inherited = next((value.problem for value in inputs if value.problem), "")
        if bodies := {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}:
            outputs = self._control_flow(node, inputs, bodies, scope)
            return [replace(value, problem=inherited or value.problem) for value in outputs]
        small = self._infer(node, [value.small for value in inputs])
        same = all(value.small is value.large for value in inputs)
        large = small if same else self._infer(node, [value.large for value in inputs])
        if node.op_type in ("Shape", "Size"):
            problem = "" if inputs and inputs[0].is_shaped else inherited
            return [_Value(few, many, problem=problem) for few, many in zip(small, large, strict=True)]
        from_rows = any(value.from_rows for value in (inputs[:1] if node.op_type == "CastLike" else inputs))
        from_shared = any(value.from_shared for value in inputs)
        outputs = [
            _Value(few, many, from_rows, from_shared=from_shared) for few, many in zip(small, large, strict=True)
        ]
        mixing = "draws random numbers" if node.op_type in _RANDOM else from_rows and self._mixing(node, inputs)
        where = f"{node.op_type} (output {next(iter(node.output), '')!r})"
        problems = [mixing or (from_rows and self._loses_rows(value)) for value in outputs]
        return [
            replace(value, problem=inherited or (f"{where} {problem}" if problem else ""))
            for value, problem in zip(outputs, problems, strict=True)
        ]

    def _loses_rows(self, value: _Value) -> str:
        axes, few, many = value.batch_axes, value.small.shape or [], value.large.shape or []
        if not axes:
            return "combines the rows, or picks among them" if value.is_shaped else ""
        if len(axes) > 1 or (few[axes[0]] or 0) * self.sizes[1] != (many[axes[0]] or 0) * self.sizes[0]:
            return "gives a tensor that is not in proportion to the rows"
        return ""

    def _mixing(self, node: NodeProto, inputs: list[_Value]) -> str:
        """For the operations whose output can look like a batch although its rows are not independent."""
        kind, data = node.op_type, inputs[0]
        attributes: dict[str, Any] = {attribute.name: attribute.ints or attribute.i for attribute in node.attribute}
        if kind in _ONE_SCALE:
            return "quantises all rows with one scale"
        if kind in _SHAPED_BY_VALUES:
            return "gives a shape that depends on the values in all rows"
        if kind == "BatchNormalization" and attributes.get("training_mode"):
            return "normalises over the batch"
        if (kind.startswith("Reduce") or kind == "CumSum") and inputs[1:] and node.input[1]:
            if inputs[1].constant is None:
                return "works along an axis that each request chooses"
            attributes["axes"] = inputs[1].constant.ravel().tolist()
        is_lost = not data.is_shaped and not data.batch_axes
        if is_lost and kind.startswith("Reduce") and 0 in attributes.get("axes", [0]):
            return "reduces along what may be the batch axis"
        rank = len(data.small.shape or ())
        if not data.from_rows or not data.batch_axes:
            return ""
        if kind in _REARRANGING and any(value.from_shared for value in inputs[1:]):
            axes = inputs[3].constant if kind in ("Slice", "Pad") and inputs[3:] else None
            if axes is None or set(axes % rank) & set(data.batch_axes):
                return "rearranges the batch as each request chooses"
        if kind in _INDEXING and any(value.from_rows for value in inputs[1 : 3 if kind == "RoiAlign" else 2]):
            # Even an index that is added to its own row's offset can be out of range, and then reads a neighbour.
            first = attributes.get("batch_dims", attributes.get("axis", 0))
            count = (inputs[1].small.shape or [rank])[-1] or rank if kind.endswith("ND") else 1
            if any((axis - first) % rank < count for axis in data.batch_axes):
                return "indexes the batch axis by values from a request"
        combined = self._combined_axes(kind, attributes, rank)
        return "works along the batch axis" if {axis % rank for axis in combined} & set(data.batch_axes) else ""

    def _combined_axes(self, kind: str, attributes: Mapping[str, Any], rank: int) -> Sequence[int]:
        if kind.endswith("max") and self._opsets.get("", 0) < 13:
            return range(attributes.get("axis", 1) % rank, rank)
        if kind in _ALONG_AN_AXIS:
            return [attributes.get("axis", -1)]
        if kind in _FROM_AN_AXIS_ON:
            return range(attributes.get("axis", -1) % rank, rank)
        if kind in _SPATIAL:
            return range(2, rank)
        if kind in ("LSTM", "GRU", "RNN"):
            return [attributes.get("layout", 0)]
        if kind in ("CumSum", "MeanVarianceNormalization"):
            return list(attributes.get("axes", (0, 2, 3)))
        return ()

    def _control_flow(
        self, node: NodeProto, inputs: list[_Value], bodies: dict[str, GraphProto], scope: MutableMapping[str, _Value]
    ) -> list[_Value]:
        if node.op_type == "If" and inputs:
            if (taken := inputs[0].constant) is not None:
                bodies.pop("else_branch" if taken.all() else "then_branch", None)
            branches = [self.trace(body, scope, {}) for body in bodies.values()]
            return [_either(*values) for values in zip(*branches, strict=False)]
        body = next(iter(bodies.values()))
        names = [value.name for value in body.input]
        if node.op_type != "Loop":
            results, carried = self.trace(body, scope, dict.fromkeys(names, _Value(from_rows=True))), []
        else:
            counters = [_Value(known, known) for known in (_typed(TensorProto.INT64, ()), _typed(TensorProto.BOOL, ()))]
            carried, before, results = inputs[2:], None, []
            while carried != before:  # each turn can only make less known of them, so this ends
                results = self.trace(body, scope, dict(zip(names, counters + carried, strict=False)))
                before, carried = carried, [_either(*pair) for pair in zip(carried, results[1:], strict=False)]
        problem = next((value.problem for value in results if value.problem), "")
        outputs = carried + [_Value(from_rows=True)] * (len(node.output) - len(carried))
        return [replace(value, problem=problem) for value in outputs]

    def _infer(self, node: NodeProto, inputs: list[_Known]) -> list[_Known]:
        """The outputs' types, and their contents if they are small and follow from shapes and constants."""
        types = {name: known.type for name, known in zip(node.input, inputs, strict=True) if name}
        contents = {name: known.content for name, known in zip(node.input, inputs, strict=True) if known.content}
        outputs = [_NOTHING] * len(node.output)
        # ONNX raises many kinds of exception for an operator or a shape that it does not know.
        with contextlib.suppress(Exception):
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                return [_constant(node.attribute[0].t).small]
            schema = onnx.defs.get_schema(node.op_type, self._opsets[node.domain], node.domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, contents, None, self._imports)
            outputs = [_Known(found.get(name, TypeProto())) for name in node.output]
            feeds = {name: numpy_helper.to_array(content) for name, content in contents.items()}
            if node.op_type in ("Shape", "Size"):
                feeds = {node.input[0]: np.broadcast_to(0, inputs[0].shape)}  # type: ignore[arg-type]
            if feeds.keys() == types.keys() and all(math.prod(known.shape) <= _SMALL for known in outputs):  # type: ignore[arg-type]
                # Given a bare node, the evaluator would ignore the opset.
                given, wanted = ([onnx.ValueInfoProto(name=n) for n in side] for side in (feeds, node.output))
                graph = helper.make_graph([node], "", given, wanted)
                results: Any = ReferenceEvaluator(graph, self._opsets).run(None, feeds)
                pairs = zip(outputs, results, strict=True)
                return [_Known(known.type, numpy_helper.from_array(np.asarray(result))) for known, result in pairs]
        return outputs


def _typed(element: int, shape: Shape) -> _Known:
    return _Known(helper.make_tensor_type_proto(element, shape))


def _constant(tensor: TensorProto) -> _Value:
    known = _typed(tensor.data_type, tuple(tensor.dims))
    if math.prod(tensor.dims) <= _SMALL and tensor.data_location != TensorProto.EXTERNAL:
        known = replace(known, content=tensor)
    return _Value(known, known)


def _either(first: _Value, *others: _Value) -> _Value:
    """What is known of a value that may be any of these."""
    for other in others:
        small, large = (
            a if a == b else _Known(a.type) if a.type == b.type else _NOTHING
            for a, b in ((first.small, other.small), (first.large, other.large))
        )
        from_rows, from_shared = first.from_rows or other.from_rows, first.from_shared or other.from_shared
        first = _Value(small, large, from_rows, first.problem or other.problem, from_shared)
    return first
