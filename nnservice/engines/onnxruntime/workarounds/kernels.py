"""Kernels that are inexact, refuse valid inputs, or compute against the standard."""

import math
from typing import Any

from onnx import NodeProto, TensorProto

from nnservice.engines.onnx.editing import Replacement
from nnservice.engines.onnx.scope import Scope, attribute, operand
from nnservice.engines.onnxruntime.workarounds.table import avoids, restates

_ENGLISH = (b"", b"en_US", b"en_US.UTF-8", b"en_US.utf8")
_MASKED_SCORES = 2


def _widen(new: Replacement, narrow: int, wide: int) -> None:
    """Compute in another type. Only inputs of the narrow one are cast."""
    if new.scope.element(new.node.input[0]) == narrow:
        inputs = [new.cast(name, wide) if new.scope.element(name) == narrow else name for name in new.node.input]
        new.cast(new.again(*inputs), narrow)


@restates("DFT", "STFT")
def inexact_transform(new: Replacement) -> None:
    """A float32 transform of length 400 is off by 1e-4 of its largest value, and one of 10,000 by 2e-3."""
    _widen(new, TensorProto.FLOAT, TensorProto.DOUBLE)


@restates("ReduceMax", "ReduceMin")
def no_booleans(new: Replacement) -> None:
    """An empty set of booleans is refused."""
    _widen(new, TensorProto.BOOL, TensorProto.UINT8)


@restates("Sign")
def sign_of_nan(new: Replacement) -> None:
    """The sign of a float16 NaN is 0."""
    if new.scope.element(x := new.node.input[0]) == TensorProto.FLOAT16:
        new.op("Where", new.op("IsNaN", x), x, new.again())


@restates("ScatterElements", "ScatterND")
def scatter_in_float16(new: Replacement) -> None:
    """With reduction="add", float16 loads, and fails when it runs."""
    if attribute(new.node, "reduction") in (b"add", b"mul"):
        _widen(new, TensorProto.FLOAT16, TensorProto.FLOAT)


@restates("StringNormalizer")
def missing_locale(new: Replacement) -> None:
    """Its default locale is missing from most containers. C.UTF-8 is not, and has the same letter cases."""
    if attribute(new.node, "locale", b"") in _ENGLISH:
        new.again(locale="C.UTF-8")


def _is_dilated_and_same(node: NodeProto) -> bool:
    return max(attribute(node, "dilations") or [1]) > 1 and bytes(attribute(node, "auto_pad", b"")).startswith(b"SAME")


def _fixed_padding(node: NodeProto, scope: Scope) -> list[int] | None:
    """What SAME stands for where the strides are 1, and so it does not depend on the input's size."""
    kernel: Any = attribute(node, "kernel_shape") or (scope.shape(operand(node, 1)) or ())[2:]
    if not kernel or None in kernel or max(attribute(node, "strides") or [1]) > 1:
        return None
    totals = [(extent - 1) * step for extent, step in zip(kernel, attribute(node, "dilations"), strict=True)]
    before = [(total + (attribute(node, "auto_pad") == b"SAME_LOWER")) // 2 for total in totals]
    return before + [total - each for total, each in zip(totals, before, strict=True)]


@restates("Conv", "MaxPool")
def dilated_same(new: Replacement) -> None:
    """With dilations of 2 and SAME padding, a Conv fails when it runs, and a MaxPool's result is too short."""
    if _is_dilated_and_same(new.node) and (pads := _fixed_padding(new.node, new.scope)):
        new.again(without=["auto_pad"], pads=pads)


@avoids("Conv", "MaxPool")
def dilated_same_with_strides(node: NodeProto, scope: Scope) -> str:
    """The same with strides of 2, where the padding depends on the input's size."""
    wrong = _is_dilated_and_same(node) and not _fixed_padding(node, scope)
    return f"a dilated and strided {node.op_type} with SAME padding" if wrong else ""


@avoids("AveragePool")
def dilated_average(node: NodeProto, scope: Scope) -> str:
    """[1, 2, 3, 4] with a kernel of 2, dilations of 2 and SAME padding does not give [2, 2, 3, 3]."""
    if _is_dilated_and_same(node):
        return "a dilated AveragePool with SAME padding"
    padded = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
    padded = padded and max(attribute(node, "dilations") or [1]) > 1
    return "a dilated AveragePool with ceil_mode and count_include_pad" if padded else ""


@avoids("AveragePool", "LpPool", "MaxPool", "MaxUnpool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def pool_of_high_rank(node: NodeProto, scope: Scope) -> str:
    """A kernel of four dimensions loads, and fails when it runs."""
    rank = len(attribute(node, "kernel_shape", ())) or scope.least_rank(node.input[0]) - 2
    return f"{node.op_type} in over three dimensions" if rank > 3 else ""


@avoids("ConvInteger")
def zero_point_per_channel(node: NodeProto, scope: Scope) -> str:
    """Two output channels with a zero point each load, and fail when they run."""
    several = math.prod(extent or 1 for extent in scope.shape(operand(node, 3)) or ()) > 1
    return "a ConvInteger with a zero point for each channel" if several else ""


@avoids("Attention")
def masked_scores(node: NodeProto, scope: Scope) -> str:
    """With is_causal, the scores that are masked out are the lowest finite number, not -inf."""
    given = any(node.output[3:]) and attribute(node, "qk_matmul_output_mode") == _MASKED_SCORES
    return "an Attention that gives its masked scores" if given else ""


@avoids("Attention")
def short_mask(node: NodeProto, scope: Scope) -> str:
    """A mask of 2 over 3 keys fails when it runs. Where the lengths are not known beforehand, that stands."""

    def length(position: int, axis: int) -> int:
        shape = scope.shape(operand(node, position)) or ()
        return (shape[axis] or 0) if len(shape) >= -axis else 0

    short = operand(node, 3) and 0 < length(3, -1) < length(1, -2) + length(4, -2)
    return "an Attention whose mask is shorter than its keys" if short else ""
