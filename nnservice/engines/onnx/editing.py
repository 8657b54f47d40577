"""Replacing nodes of an ONNX model by others that compute the same, in subgraphs too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx.inliner
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nnservice.engines.limits import translate
from nnservice.engines.onnx.model import OnnxModel, all_nodes
from nnservice.engines.onnx.scope import Scope, is_standard
from nnservice.errors import InvalidModel


class Replacement:
    """The nodes that take one node's place. The last of them writes its results."""

    def __init__(self, node: NodeProto, scope: Scope, label: str) -> None:
        self.node, self.scope = node, scope
        self.nodes: list[NodeProto] = []
        self._prefix = f"nnservice/{label}/{next(filter(None, node.output), '')}"

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, element: int = TensorProto.INT64) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(element))
        return self.op("Constant", value=numpy_helper.from_array(array))

    def cast(self, name: str, element: int) -> str:
        return self.op("Cast", name, to=element)

    def again(self, *inputs: str, kind: str = "", without: Sequence[str] = (), **attributes: Any) -> str:
        """The node itself with its first inputs replaced, and perhaps as another operator or with other attributes."""
        name = self.op(kind or self.node.op_type, *inputs, *self.node.input[len(inputs) :], **attributes)
        dropped = {*without, *attributes}
        self.nodes[-1].attribute.extend(each for each in self.node.attribute if each.name not in dropped)
        return name

    def finish(self) -> list[NodeProto]:
        last = self.nodes[-1]
        last.name = last.name or self.node.name
        written = {name for node in self.nodes for name in node.output}
        last.output[:] = [name for name in self.node.output if not name or name not in written]
        return self.nodes


Restate: TypeAlias = Callable[[Replacement], object]
"""Adds nodes to the replacement, or none to leave the node as it is."""


def restated(model: OnnxModel, restate: Restate, label: str) -> OnnxModel:
    """The label keeps the new values' names apart from those of other passes."""
    try:
        nodes = _restated(Scope.of(model), restate, label)
    except Exception as error:  # the model has not been checked yet, and an attribute or constant may be anything
        raise translate(error, InvalidModel, "the ONNX model is invalid") from None
    if nodes is None:
        return model
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.node[:]
    proto.graph.node.extend(nodes)
    return replace(model, proto=proto, file=None)


def _restated(scope: Scope, restate: Restate, label: str) -> list[NodeProto] | None:
    nodes, changed = [], False
    for index, node in enumerate(scope.graph.node):
        for position, inner in scope.inner(index):
            if (body := _restated(inner, restate, label)) is not None:
                node, changed = NodeProto.FromString(node.SerializeToString()), True
                del node.attribute[position].g.node[:]
                node.attribute[position].g.node.extend(body)
        replacement = Replacement(node, scope, label)
        if is_standard(node):
            restate(replacement)
        changed |= bool(replacement.nodes)
        nodes += replacement.finish() if replacement.nodes else [node]
    return nodes if changed else None


def inlined(model: OnnxModel) -> OnnxModel:
    """With its functions' bodies in place of their calls, where their values have types."""
    if not model.proto.functions:
        return model
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in proto.functions}
    for node in all_nodes(proto):  # the inliner ignores the default values of a function's attributes
        given = {each.name for each in node.attribute}
        called = node.domain, node.op_type, node.overload
        node.attribute.extend(each for each in defaults.get(called, ()) if each.name not in given)
    try:
        return replace(model, proto=onnx.inliner.inline_local_functions(proto), file=None)
    except Exception as error:
        raise translate(error, InvalidModel, "the ONNX model's functions are invalid") from None
