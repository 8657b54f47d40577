"""Getting a valid ONNX model to run when ONNX Runtime will not take it as it is."""

import contextlib
import functools
import re
from dataclasses import replace

import onnx
import onnx.inliner
from onnx import ModelProto
from onnxruntime.capi import _pybind_state as ort

from nnservice.engines.interface import Options, Session
from nnservice.engines.onnx import opsets
from nnservice.engines.onnx.checks import DEFAULT_DOMAIN, opset_of, validate
from nnservice.engines.onnx.model import OnnxModel, all_nodes
from nnservice.engines.onnxruntime import session as engine
from nnservice.engines.onnxruntime.run import in_numpy
from nnservice.engines.reference import session as reference
from nnservice.errors import InvalidModel, Unsupported
from nnservice.numerics.elements import ElementType

_NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
_NO_KERNEL = re.compile(r"(?:implementation|kernel) for \w+\((\d+)\)")
# Since this opset, new versions of operators add types and attributes, which the converter checks, and no new meaning.
_OLDEST_TARGET = 19
_OLDEST_AS_IT_IS = 9  # ONNX Runtime has few kernels before opset 7, and the workarounds need the operators of 9


def open_onnx(model: OnnxModel, options: Options) -> Session:
    """On ONNX Runtime, converted if need be; failing that on the reference engine, unless the caller chose."""
    _ = model.inputs, model.outputs  # no engine can help a signature that the API cannot carry
    try:
        if any(spec.type is ElementType.STRING for spec in model.inputs) and not all(map(in_numpy, model.outputs)):
            raise Unsupported("ONNX Runtime takes no string inputs beside outputs of a type that NumPy lacks")
        return _open_converting(model, options)
    except (InvalidModel, Unsupported) as refusal:
        if options.device.lower() not in ("", "cpu"):
            raise
        validate(model.proto)
        if options.engine:
            if opset_of(model.proto) < _OLDEST_AS_IT_IS:
                opsets.upgraded(model)  # if that was the obstacle, its refusal says more
            raise Unsupported(f"{refusal}; leave out engine= to let the reference engine try") from None
        try:
            session = reference.ReferenceSession(model)
        except Unsupported as error:
            raise Unsupported(f"{refusal}; and {error}") from None
        session.reason = str(refusal)
        session.warnings = (f"it runs on the slow reference engine, because {refusal}",)
        return session


def _open_converting(model: OnnxModel, options: Options) -> Session:
    changes = {}
    opset = opset_of(model.proto)
    # In opset 10, a sliced axis keeps its symbolic name, and so tensors of different sizes are given one buffer.
    if 0 < opset < _OLDEST_AS_IT_IS or (opset == 10 and any(n.op_type == "Slice" for n in all_nodes(model.proto))):
        with contextlib.suppress(InvalidModel, Unsupported):  # it has kernels for some operators that left the standard
            model, changes["opset"] = opsets.upgraded(model), f"opset {opset} to {opsets.TARGET}"
    original = model
    opset, newest = opset_of(model.proto), newest_opset()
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
            elif kernel and _OLDEST_TARGET < int(kernel[1]) <= opset_of(model.proto):
                target = int(kernel[1]) - 1
            else:
                raise
        else:
            session.reason = f"converted from {' and '.join(changes.values())} for ONNX Runtime" if changes else ""
            return session


@functools.cache
def newest_opset() -> int:
    return int(max(schema.since_version for schema in ort.get_all_operator_schema() if schema.domain == ""))


def _copy(proto: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(proto)
    return result


def _convert(proto: ModelProto, opset: int, target: int) -> ModelProto:
    """The same model in an older opset."""
    try:
        if opset > onnx.defs.onnx_opset_version():
            raise ValueError("the installed onnx does not know it either")
        kinds = {node.op_type for node in all_nodes(proto) if node.domain in DEFAULT_DOMAIN}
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
        if entry.domain in DEFAULT_DOMAIN:
            entry.version = min(entry.version, target)
    return result
