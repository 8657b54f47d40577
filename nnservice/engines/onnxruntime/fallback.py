"""Getting a valid ONNX model to run when ONNX Runtime will not take it as it is."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import onnx
import onnx.inliner
from onnx import ModelProto, NodeProto
from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.interface import Options, Session
from nnservice.engines.onnx.checks import tensor_types, validate
from nnservice.engines.onnx.model import OnnxModel, all_nodes
from nnservice.engines.onnxruntime import session as engine
from nnservice.engines.onnxruntime.run import in_numpy
from nnservice.engines.reference import session as reference
from nnservice.errors import InvalidModel, Unsupported
from nnservice.numerics.elements import ElementType

_DEFAULT_DOMAIN = ("", "ai.onnx")
_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_NO_KERNEL = re.compile(r"(?:implementation|kernel) for \w+\((\d+)\)")
# Since this opset, new versions of operators add types and attributes, which the converter checks, and no new meaning.
_OLDEST_TARGET = 19
_MASKED_SCORES = 2  # ONNX Runtime gives the lowest finite number for them, not -inf


def open_onnx(model: OnnxModel, options: Options) -> Session:
    """On ONNX Runtime, converted if need be; failing that on the reference engine, unless the caller chose."""
    _ = model.inputs, model.outputs  # no engine can help a signature that the API cannot carry
    try:
        if gap := next(_gaps(model), None):
            raise Unsupported(f"ONNX Runtime gets {gap} wrong")
        return _open_converting(model, options)
    except (InvalidModel, Unsupported) as refusal:
        if options.device.lower() not in ("", "cpu"):
            raise
        validate(model.proto)
        if options.engine:
            raise Unsupported(f"{refusal}; leave out engine= to let the reference engine try") from None
        try:
            session = reference.ReferenceSession(model)
        except Unsupported as error:
            raise Unsupported(f"{refusal}; and {error}") from None
        session.reason = str(refusal)
        return session


def _open_converting(model: OnnxModel, options: Options) -> Session:
    original, changes = model, {}
    opset, newest = _opset(model.proto), newest_opset()
    target = newest if opset > newest else None
    while True:
        if target is not None:
            proto = _convert(original.proto, opset, target)
            proto.ir_version = model.proto.ir_version
            model, changes["opset"] = replace(original, proto=proto, file=None), f"opset {opset} to {target}"
        try:
            session = engine.open_onnx(model, options)
        except (InvalidModel, Unsupported) as refusal:
            newest_ir, kernel = _NEWEST_IR.search(str(refusal)), _NO_KERNEL.search(str(refusal))
            if newest_ir and int(newest_ir[1]) < model.proto.ir_version <= onnx.IR_VERSION:
                # IR versions only add features, and ONNX Runtime refuses a model that uses one that it lacks.
                changes["ir"] = f"IR version {model.proto.ir_version} to {newest_ir[1]}"
                model, target = replace(model, proto=_copy(model.proto), file=None), None
                model.proto.ir_version = int(newest_ir[1])
            elif kernel and _OLDEST_TARGET < int(kernel[1]) <= _opset(model.proto):
                target = int(kernel[1]) - 1
            else:
                raise
        else:
            session.reason = f"converted from {' and '.join(changes.values())} for ONNX Runtime" if changes else ""
            return session


@functools.cache
def newest_opset() -> int:
    return int(max(schema.since_version for schema in ort.get_all_operator_schema() if schema.domain == ""))


def _opset(proto: ModelProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAIN), default=0)


def _copy(proto: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(proto)
    return result


def _convert(proto: ModelProto, opset: int, target: int) -> ModelProto:
    """The same model in an older opset."""
    try:
        if opset > onnx.defs.onnx_opset_version():
            raise ValueError("the installed onnx does not know it either")
        kinds = {node.op_type for node in all_nodes(proto) if node.domain in _DEFAULT_DOMAIN}
        if any(onnx.defs.get_schema(kind, opset).since_version > target for kind in kinds):
            if proto.functions:
                proto = onnx.inliner.inline_local_functions(proto)
            # An operator too new to have an older form is replaced by the function that defines it.
            if new := [("", kind) for kind in sorted(kinds) if not onnx.defs.has(kind, target)]:
                typed = onnx.shape_inference.infer_shapes(proto)
                proto = onnx.inliner.inline_selected_functions(typed, new, inline_schema_functions=True)
            return onnx.version_converter.convert_version(proto, target)
    except Exception:
        raise Unsupported(
            f"ONNX Runtime cannot run this model at opset {opset}, and it does not convert to opset {target}"
        ) from None
    # None of its operators changed in between, so only the stamp does.
    result = _copy(proto)
    for entry in (*result.opset_import, *(entry for function in result.functions for entry in function.opset_import)):
        if entry.domain in _DEFAULT_DOMAIN:
            entry.version = min(entry.version, target)
    return result


def _gaps(model: OnnxModel) -> Iterator[str]:
    """What ONNX Runtime accepts, and then computes against the standard or fails to run."""
    if any(spec.type is ElementType.STRING for spec in model.inputs) and not all(map(in_numpy, model.outputs)):
        yield "string inputs beside outputs of a type that NumPy lacks"
    vectors = functools.cache(lambda: _vectors(model))
    types = functools.cache(lambda: tensor_types(model.proto))
    for node in all_nodes(model.proto):
        if node.op_type == "AveragePool" and any(step > 1 for step in _attribute(node, "dilations").ints):
            if _attribute(node, "auto_pad").s.startswith(b"SAME"):
                yield "a dilated AveragePool with SAME padding"
            if _attribute(node, "ceil_mode").i and _attribute(node, "count_include_pad").i:
                yield "a dilated AveragePool with ceil_mode and count_include_pad"
        elif node.op_type == "MaxUnpool" and len(_attribute(node, "kernel_shape").ints) > 3:
            yield "a MaxUnpool of over three dimensions"
        elif node.op_type == "ConvInteger" and len(node.input) > 3 and node.input[3] in vectors():
            yield "a ConvInteger with a zero point for each channel"
        elif node.op_type == "Attention" and node.domain in _DEFAULT_DOMAIN:
            if any(node.output[3:]) and _attribute(node, "qk_matmul_output_mode").i == _MASKED_SCORES:
                yield "an Attention that gives its masked scores"
            if any(node.input[3:4]) and _mask_is_short(node, types()):
                yield "an Attention whose mask is shorter than its keys"


def _mask_is_short(node: NodeProto, types: dict[str, onnx.TypeProto.Tensor]) -> bool:
    """Where the lengths are not known until it runs, ONNX Runtime refuses the execution."""

    def length(position: int, axis: int) -> int:
        name = node.input[position] if position < len(node.input) else ""
        dims = types[name].shape.dim if name in types else ()
        return dims[axis].dim_value if len(dims) >= -axis else 0

    return 0 < length(3, -1) < length(1, -2) + length(4, -2)


def _attribute(node: NodeProto, name: str) -> onnx.AttributeProto:
    return next((attribute for attribute in node.attribute if attribute.name == name), onnx.AttributeProto())


def _vectors(model: OnnxModel) -> set[str]:
    """The constants and inputs known to have more than one element."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.proto.graph.initializer}
    shapes |= {spec.name: spec.fixed_shape or () for spec in model.inputs}
    return {name for name, shape in shapes.items() if math.prod(shape) > 1}
