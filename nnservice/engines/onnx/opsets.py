"""Models of opsets 1 to 10, restated in opset 11. Engines lack the older operators, or give them today's meaning."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

import onnx
from onnx import ModelProto, TensorProto

from nnservice.engines.onnx.checks import DEFAULT_DOMAIN, opset_of, validate
from nnservice.engines.onnx.editing import Replacement, Restate, inlined, restated
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnx.scope import attribute, operand
from nnservice.errors import Unsupported

TARGET = 11
_MAX_RANK = 16
_HINTS = ("consumed_inputs", "output_sequence", "broadcast")  # they never changed a result by themselves
_CHANGES: dict[str, tuple[int, Restate]] = {}


def upgraded(model: OnnxModel) -> OnnxModel:
    """The same model in opset 11 or later, or `Unsupported` with the operator and the opset."""
    if not 0 < opset_of(model.proto) < TARGET:
        return model
    validate(model.proto)
    model = inlined(model)
    proto = ModelProto()
    proto.CopyFrom(restated(model, _upgrade, "opset").proto)
    for entry in proto.opset_import:
        entry.version = TARGET if entry.domain in DEFAULT_DOMAIN else entry.version
    return replace(model, proto=proto, file=None)


def _upgrade(new: Replacement) -> None:
    changed_in, restate = _CHANGES.get(new.node.op_type, (0, None))
    if not onnx.defs.has(new.node.op_type, new.scope.opset):
        _refuse(new, "it was experimental, and has left the standard")
    if restate and new.scope.opset < changed_in:
        restate(new)
    if not new.nodes and any(each.name in _HINTS for each in new.node.attribute):
        new.again()
    for node in new.nodes:
        for position in reversed(range(len(node.attribute))):
            if node.attribute[position].name in _HINTS:
                del node.attribute[position]


def _before(opset: int, *kinds: str) -> Callable[[Restate], Restate]:
    def register(restate: Restate) -> Restate:
        _CHANGES.update(dict.fromkeys(kinds, (opset, restate)))
        return restate

    return register


def _refuse(new: Replacement, reason: str) -> NoReturn:
    raise Unsupported(f"{new.node.op_type} of opset {new.scope.opset} is not supported: {reason}")


def _like_input(new: Replacement, value: float | None) -> str:
    if value is None:
        return ""
    element = new.scope.element(new.node.input[0]) or _refuse(new, "the type of its input is not known")
    return new.constant(value, element)


def _aligned(new: Replacement, axis: int) -> None:
    """Make the second input begin at an axis of the first, by appending axes of extent 1."""
    a, b = new.node.input
    rank_a, rank_b = (new.op("Shape", new.op("Shape", name)) for name in (a, b))
    unneeded = new.op("Add", new.op("Sub", rank_b, rank_a), new.constant([_MAX_RANK + axis]))
    ones = new.op("Slice", new.constant([1] * _MAX_RANK), unneeded, new.constant([_MAX_RANK]))
    new.again(a, new.op("Reshape", b, new.op("Concat", new.op("Shape", b), ones, axis=0)), without=["axis"])


@_before(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
def _broadcast(new: Replacement) -> None:
    if (axis := attribute(new.node, "axis", -1)) >= 0 and attribute(new.node, "broadcast"):
        _aligned(new, axis)
    else:
        new.again(without=["axis"])


@_before(7, "PRelu")
def _slope_per_channel(new: Replacement) -> None:
    _aligned(new, 1)


@_before(9, "BatchNormalization")
def _batch_normalization(new: Replacement) -> None:
    if any(new.node.output[1:]) or (new.scope.opset < 7 and not attribute(new.node, "is_test")):
        _refuse(new, "it is in training mode; export the model for inference")
    if new.scope.opset < 7 or attribute(new.node, "spatial", 1):
        new.again(without=["is_test", "spatial"])
        return
    x, scale, bias, mean, variance = new.node.input  # with a value for each element of a sample
    deviation = new.op("Sqrt", new.op("Add", variance, _like_input(new, attribute(new.node, "epsilon", 1e-5))))
    new.op("Add", new.op("Mul", new.op("Div", new.op("Sub", x, mean), deviation), scale), bias)


@_before(10, "Dropout")
def _dropout(new: Replacement) -> None:
    if new.scope.opset < 7 and not attribute(new.node, "is_test") and attribute(new.node, "ratio", 0.5):
        _refuse(new, "it is in training mode; export the model for inference")
    for mask in filter(None, new.node.output[1:]):  # it had the input's type
        new.op("Expand", _like_input(new, 1), new.op("Shape", new.node.input[0]))
        new.nodes[-1].output[0] = mask
    new.op("Dropout", new.node.input[0])


@_before(6, "Cast")
def _cast(new: Replacement) -> None:
    new.again(to=new.scope.element(new.node.output[0]) or _refuse(new, "it names no known type"))


@_before(11, "Clip")
def _clip(new: Replacement) -> None:
    new.op("Clip", new.node.input[0], *(_like_input(new, attribute(new.node, name)) for name in ("min", "max")))


@_before(4, "Concat")
def _concat(new: Replacement) -> None:
    new.again(axis=attribute(new.node, "axis", 1))


@_before(2, "LpPool", "GlobalLpPool")
def _lp_pool(new: Replacement) -> None:
    if (p := attribute(new.node, "p", 2)) % 1:
        _refuse(new, f"its p of {p} is not a whole number")
    new.again(p=int(p))


@_before(11, "Pad")
def _pad(new: Replacement) -> None:
    pads = new.constant(attribute(new.node, "pads") or attribute(new.node, "paddings"))
    value = _like_input(new, attribute(new.node, "value") or None)
    new.again(new.node.input[0], pads, *filter(None, [value]), without=["pads", "paddings", "value"])


@_before(5, "Reshape")
def _reshape(new: Replacement) -> None:
    new.op("Reshape", new.node.input[0], new.constant(attribute(new.node, "shape", [])))


@_before(6, "Selu")
def _selu(new: Replacement) -> None:
    new.again(alpha=attribute(new.node, "alpha", 1.6732), gamma=attribute(new.node, "gamma", 1.0507))


@_before(10, "Slice")
def _slice(new: Replacement) -> None:
    given = (attribute(new.node, name) for name in ("starts", "ends", "axes"))
    new.op("Slice", new.node.input[0], *(new.constant(each) for each in given if each is not None))


@_before(2, "Split")
def _split(new: Replacement) -> None:
    lengths = attribute(new.node, "split")
    if name := operand(new.node, 1):
        if (given := new.scope.constant(name)) is None:
            _refuse(new, "its lengths are not constant")
        lengths = given.astype(int).tolist()
    new.op("Split", new.node.input[0], axis=attribute(new.node, "axis", 0), split=lengths)


@_before(6, "Tile")
def _tile(new: Replacement) -> None:
    x, one = new.node.input[0], new.constant(1)
    tiles, axis = (new.cast(name, TensorProto.INT64) for name in new.node.input[1:])
    axes = new.op("Range", new.constant(0), new.op("Size", new.op("Shape", x)), one)
    new.op("Tile", x, new.op("Where", new.op("Equal", axes, axis), tiles, one))


@_before(10, "TopK")
def _top(new: Replacement) -> None:
    new.again(new.node.input[0], new.constant([attribute(new.node, "k")]), without=["k"])


@_before(11, "Upsample", "Resize")
def _resize(new: Replacement) -> None:
    mode = attribute(new.node, "mode", b"nearest").replace(b"bilinear", b"linear")
    if not (scales := operand(new.node, 1)):
        image = [1, 1, attribute(new.node, "height_scale"), attribute(new.node, "width_scale")]
        scales = new.constant(attribute(new.node, "scales", image), TensorProto.FLOAT)
    elif new.node.op_type == "Resize" and mode == b"nearest":
        known = new.scope.constant(scales)
        if known is None or known.min() < 1:
            _refuse(new, "that opset does not say which neighbour is nearest when it shrinks")
    rules = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    new.op("Resize", new.node.input[0], new.constant([], TensorProto.FLOAT), scales, mode=mode, **rules)


@_before(11, "Scatter")
def _scatter(new: Replacement) -> None:
    new.again(kind="ScatterElements")


@_before(9, "Scan")
def _scan(new: Replacement) -> None:
    _refuse(new, "it scans a batch of sequences; export the model for a later opset")
