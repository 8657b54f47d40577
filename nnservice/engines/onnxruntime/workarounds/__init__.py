"""What ONNX Runtime gets wrong, and how each fault is avoided. docs/correctness.md lists them."""

from typing import NamedTuple

from nnservice.engines.limits import translate
from nnservice.engines.onnx.editing import Replacement, restated
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnx.scope import Scope
from nnservice.engines.onnxruntime.workarounds import integers, kernels, nans, quantized, rewrites  # noqa: F401
from nnservice.engines.onnxruntime.workarounds.table import WORKAROUNDS, Gap, Restatement, UnsoundRewrite
from nnservice.errors import InvalidModel, Unsupported


class Mended(NamedTuple):
    model: OnnxModel
    disabled: frozenset[str]  # the names of optimisers


def mended(model: OnnxModel) -> Mended:
    """Raises `Unsupported` for a model that no workaround makes right."""
    disabled, gaps = set[str](), []
    try:
        for node, scope in Scope.of(model).walk():
            for entry in WORKAROUNDS.values():
                if node.op_type not in entry.operators:
                    continue
                if isinstance(entry, Gap) and (gap := entry.applies(node, scope)):
                    gaps.append(gap)
                elif isinstance(entry, UnsoundRewrite) and entry.applies(node, scope):
                    disabled.update(entry.optimizers)
    except Exception as error:  # the model has not been checked yet, and an attribute or constant may be anything
        raise translate(error, InvalidModel, "the ONNX model is invalid") from None
    if gaps:
        raise Unsupported(f"ONNX Runtime gets {gaps[0]} wrong")
    return Mended(restated(model, _restate, "workaround"), frozenset(disabled))


def _restate(new: Replacement) -> None:
    for entry in WORKAROUNDS.values():
        if isinstance(entry, Restatement) and new.node.op_type in entry.operators and not new.nodes:
            entry.restate(new)
