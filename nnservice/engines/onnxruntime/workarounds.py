"""Nodes that ONNX Runtime computes badly or refuses, restated so that it gets them right."""

import functools
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper

from nnservice.engines.onnx.checks import element_types
from nnservice.engines.onnx.model import OnnxModel


class _Widening(NamedTuple):
    narrow: int
    wide: int
    operands: tuple[int, ...]  # the positions of the inputs that have the output's type


# A float32 transform whose length is no power of two is off by 1e-4 of its largest value at 400, and 2e-3 at 10,000.
_WIDENINGS = {
    "DFT": _Widening(TensorProto.FLOAT, TensorProto.DOUBLE, (0,)),
    "STFT": _Widening(TensorProto.FLOAT, TensorProto.DOUBLE, (0, 2)),
    "ReduceMax": _Widening(TensorProto.BOOL, TensorProto.UINT8, (0,)),  # it refuses an empty set of booleans
    "ReduceMin": _Widening(TensorProto.BOOL, TensorProto.UINT8, (0,)),
}
# StringNormalizer's default locale is missing from most containers. This one is not, and has the same letter cases.
_ENGLISH, _NEUTRAL = (b"", b"en_US", b"en_US.UTF-8", b"en_US.utf8"), "C.UTF-8"


def mended(model: OnnxModel) -> OnnxModel:
    """Only the main graph's nodes are looked at."""
    types = functools.cache(lambda: element_types(model.proto))
    nodes, replacements = model.proto.graph.node, {}
    for index, node in enumerate(nodes):
        if node.domain or not node.input or not node.output:
            continue
        if (widening := _WIDENINGS.get(node.op_type)) and types().get(node.input[0]) == widening.narrow:
            replacements[index] = _widened(node, widening, f"nnservice/wide{index}")
        elif node.op_type == "StringNormalizer" and all(a.s in _ENGLISH for a in node.attribute if a.name == "locale"):
            replacements[index] = [_in_neutral_locale(node)]
    if not replacements:
        return model
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.node[:]
    for index, node in enumerate(nodes):
        proto.graph.node.extend(replacements.get(index, [node]))
    return replace(model, proto=proto, file=None)


def _in_neutral_locale(node: NodeProto) -> NodeProto:
    result = helper.make_node(node.op_type, node.input, node.output, node.name, locale=_NEUTRAL)
    result.attribute.extend(attribute for attribute in node.attribute if attribute.name != "locale")
    return result


def _widened(node: NodeProto, widening: _Widening, prefix: str) -> list[NodeProto]:
    wide, casts = NodeProto(), []
    wide.CopyFrom(node)
    for position, name in enumerate(node.input):
        if name and position in widening.operands:
            wide.input[position] = f"{prefix}/{position}"
            casts.append(helper.make_node("Cast", [name], [wide.input[position]], to=widening.wide))
    wide.output[0] = prefix
    return [*casts, wide, helper.make_node("Cast", [prefix], node.output[:1], to=widening.narrow)]
