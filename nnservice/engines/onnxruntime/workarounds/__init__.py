"""What ONNX Runtime gets wrong, and how each fault is avoided. docs/correctness.md lists them."""

from collections import defaultdict
from typing import NamedTuple

from nnservice.engines.onnx.editing import Replacement, restated
from nnservice.engines.onnx.model import OnnxModel
from nnservice.engines.onnxruntime.workarounds import integers, kernels, nans, quantized, rewrites  # noqa: F401
from nnservice.engines.onnxruntime.workarounds.table import WORKAROUNDS, Gap, Restatement, UnsoundRewrite
from nnservice.errors import Unsupported


class Mended(NamedTuple):
    model: OnnxModel
    disabled: frozenset[str]  # the names of optimisers


def mended(model: OnnxModel) -> Mended:
    """Raises `Unsupported` for a model that no workaround makes right."""
    disabled, gaps = set[str](), []
    entries = defaultdict[str, list[Restatement | UnsoundRewrite | Gap]](list)
    for entry in WORKAROUNDS.values():
        for operator in entry.operators:
            entries[operator].append(entry)

    def restate(new: Replacement) -> None:
        node, scope = new.node, new.scope
        for entry in entries[node.op_type]:
            if isinstance(entry, Restatement):
                if not new.nodes:
                    entry.restate(new)
                if len(new.nodes) == 1:  # only attributes changed, and later entries may still apply
                    new.node = new.finish().pop()
            elif isinstance(entry, Gap):
                gaps.append(entry.applies(node, scope))
            elif not disabled.issuperset(entry.optimizers) and entry.applies(node, scope):
                disabled.update(entry.optimizers)
        if new.node is not node and not new.nodes:
            new.again()

    model = restated(model, restate, "workaround")
    if gap := next(filter(None, gaps), None):
        raise Unsupported(f"ONNX Runtime gets {gap} wrong")
    return Mended(model, frozenset(disabled))
