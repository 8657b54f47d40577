"""Operators that `onnx.reference` gets wrong, or gives their newest meaning in every opset from 11 on."""

import math
from typing import Any

import numpy as np
import onnx
from onnx.reference.ops import load_op, op_max_pool

from nnservice.numerics.elements import Array

_FIRST_DEQUANTIZE = 19  # the evaluator has no older one, though later opsets only added types


def corrected(kind: str, opset: int) -> Any:
    """The class for an operator's steps, or None where the evaluator's own is right."""
    if kind == "DequantizeLinear":
        return load_op("", kind, max(opset, _FIRST_DEQUANTIZE))
    if kind not in _CORRECTIONS:
        return None
    original = _PaddedMaxPool if kind == "MaxPool" else load_op("", kind, opset)
    return type(original.__name__, (_CORRECTIONS[kind], original), {"opset": opset})


class _Correction:
    """Mixed in before the evaluator's class, whose result `original` gives."""

    opset: int
    onnx_node: onnx.NodeProto

    def original(self, *inputs: Any, **given: Any) -> tuple[Array, ...]:
        return super()._run(*inputs, **given)  # type: ignore[misc, no-any-return]

    def states(self, name: str) -> bool:
        """Whether the node has the attribute. If not, the evaluator passes the default of the newest opset."""
        return any(each.name == name for each in self.onnx_node.attribute)


class _Softmax(_Correction):
    """Before opset 13, the axes from `axis` on count as one. LogSoftmax must not underflow on the way."""

    axis: int

    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:
        shape, kind, axis = x.shape, self.onnx_node.op_type, self.axis
        if not x.size:
            return (x,)
        if self.opset < 13:
            x, axis = x.reshape(math.prod(shape[: axis if self.states("axis") else 1]), -1), -1
        if kind == "Hardmax":
            y = np.zeros_like(x)
            np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
        else:
            shifted = x - x.max(axis, keepdims=True)
            total = np.exp(shifted).sum(axis, keepdims=True)
            y = np.exp(shifted) / total if kind == "Softmax" else shifted - np.log(total)
        return (y.astype(x.dtype).reshape(shape),)


class _BatchNormalization(_Correction):
    """Before opset 14, the original mixes the batch's own statistics into the stored ones."""

    def _run(self, x: Array, *statistics: Array, **given: Any) -> tuple[Array, ...]:
        if self.opset >= 14:
            return self.original(x, *statistics, **given)
        if any(self.onnx_node.output[1:]):
            raise NotImplementedError(f"BatchNormalization of opset {self.opset} is in training mode")
        scale, bias, mean, variance = (each.reshape(-1, *[1] * (x.ndim - 2)) for each in statistics)
        return (((x - mean) / np.sqrt(variance + given["epsilon"]) * scale + bias).astype(x.dtype),)


class _RoiAlign(_Correction):
    def _run(self, *inputs: Array, **given: Any) -> tuple[Array, ...]:
        if self.opset < 16:
            given["coordinate_transformation_mode"] = "output_half_pixel"
        return self.original(*inputs, **given)


class _Pool(_Correction):
    """The original pads with NaN and then passes over every NaN, the input's too."""

    def _run(self, x: Array, **given: Any) -> tuple[Array, ...]:
        nan = x != x
        if not nan.any():
            return self.original(x, **given)
        y, *others = self.original(np.where(nan, 0, x).astype(x.dtype), **given)
        return (np.where(self.original(nan.astype(np.float32), **given)[0] > 0, np.nan, y).astype(x.dtype), *others)


class _Scatter(_Correction):
    """The original takes Python's `max` and `min`, which keep whichever comes first."""

    def _run(self, x: Array, indices: Array, updates: Array, **given: Any) -> tuple[Array, ...]:
        (y,) = self.original(x, indices, updates, **given)
        if given.get("reduction") in ("max", "min") and x.dtype.kind not in "iub":
            (nan,) = self.original(x != x, indices, updates != updates, **given | {"reduction": "max"})
            y = np.where(nan, np.nan, y).astype(x.dtype)
        return (y,)


class _PaddedMaxPool(op_max_pool.MaxPool):
    """The original is right only with explicit pads, and on the path that it takes for strides over 1."""

    def _run(self, x: Array, **given: Any) -> Any:  # type: ignore[override]
        kernel, mode = np.array(given["kernel_shape"]), given.get("auto_pad") or "NOTSET"
        if len(kernel) > 3:
            return super()._run(x, **given)  # type: ignore[no-untyped-call]
        strides, dilations = (np.array(given.get(name) or [1] * len(kernel)) for name in ("strides", "dilations"))
        pads, ceil_mode = given.get("pads"), given.get("ceil_mode") and mode == "NOTSET"
        if mode.startswith("SAME"):
            extents = np.array(x.shape[2:])
            total = np.maximum(0, (extents - 1) // strides * strides + (kernel - 1) * dilations + 1 - extents)
            before = (total + (mode == "SAME_LOWER")) // 2
            pads = [*before, *(total - before)]
        order = given.get("storage_order")
        return self._max_pool(x, "NOTSET", ceil_mode, dilations, kernel, pads, order, strides)  # type: ignore[no-untyped-call]


class _IntegerReduction(_Correction):
    """The original takes a mean or a length of integers through floats, or overflows on the way."""

    def _run(self, x: Array, axes: Any = None, **given: Any) -> tuple[Array, ...]:
        named = None if axes is None else tuple(np.ravel(axes).tolist())
        if x.dtype.kind not in "iu" or not x.size or (not named and given.get("noop_with_empty_axes")):
            return self.original(x, axes, **given)
        exact, is_mean = x.astype(object), self.onnx_node.op_type == "ReduceMean"
        total = np.sum(exact if is_mean else exact * exact, named or None, keepdims=bool(given["keepdims"]))
        count = x.size // np.size(total)
        finish = (lambda each: each // count if each > 0 else -(-each // count)) if is_mean else math.isqrt
        return (np.array(np.frompyfunc(finish, 1, 1)(total), x.dtype),)


class _Pow(_Correction):
    """NumPy takes an integer through float64 unless the exponent has the same kind, and refuses negative ones."""

    def _run(self, base: Array, exponent: Array) -> tuple[Array, ...]:
        if base.dtype.kind not in "iu":
            return self.original(base, exponent)
        whole = (exponent >= 0) & (exponent < 64) & (exponent % 1 == 0)
        exact = np.power(base, np.where(whole, exponent, 0).astype(base.dtype))
        return (np.where(whole, exact, np.power(base, exponent.astype(float)).astype(base.dtype)),)


class _Division(_Correction):
    """The original gives 0 for an integer divided by 0."""

    def _run(self, a: Array, b: Array, **given: Any) -> tuple[Array, ...]:
        if b.dtype.kind in "iu" and a.size and not b.all():
            raise ZeroDivisionError("integer division by zero")
        return self.original(a, b, **given)


class _Resize(_Correction):
    """The original takes integers through float64, even where it only picks them. So it is given their positions."""

    def _run(self, x: Array, *others: Any, **given: Any) -> tuple[Array, ...]:
        extrapolates = given["coordinate_transformation_mode"] == "tf_crop_and_resize"
        if x.dtype.kind not in "iu" or given["mode"] != "nearest" or extrapolates:
            return self.original(x, *others, **given)
        (positions,) = self.original(np.arange(x.size).reshape(x.shape), *others, **given)
        return (x.ravel()[positions],)


_CORRECTIONS: dict[str, type[_Correction]] = {
    "AveragePool": _Pool,
    "BatchNormalization": _BatchNormalization,
    "Div": _Division,
    "Hardmax": _Softmax,
    "LogSoftmax": _Softmax,
    "LpPool": _Pool,
    "MaxPool": _Pool,
    "Mod": _Division,
    "Pow": _Pow,
    "ReduceL2": _IntegerReduction,
    "ReduceMean": _IntegerReduction,
    "Resize": _Resize,
    "RoiAlign": _RoiAlign,
    "ScatterElements": _Scatter,
    "Softmax": _Softmax,
}
