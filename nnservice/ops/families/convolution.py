"""Convolutions and matrix products."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnservice.model import Op, OperandType, Padding
from nnservice.numerics.elements import ElementType, Shape
from nnservice.ops.declare import (
    ACTIVATION,
    FLOAT,
    INT,
    LAYOUT,
    QUANT8,
    Param,
    T,
    Types,
    image,
    numbers,
    operation,
    scalar,
    tensor,
    trailing,
)
from nnservice.ops.graph import Graph, Term, flip
from nnservice.ops.value import Value, require, require_shape
from nnservice.ops.window import (
    DILATIONS,
    EXPLICIT_PADDING,
    IMPLICIT_PADDING,
    STRIDES,
    Window,
    margins,
    pair,
    require_image,
    slide,
)

# Converters round the product of two scales in various ways.
_BIAS_SCALE_TOLERANCE = 1e-5


def kernel_types(kind: OperandType) -> Types:
    return frozenset({kind, T.TENSOR_QUANT8_SYMM_PER_CHANNEL} if kind in QUANT8 else {kind})


def bias_type(kind: OperandType) -> OperandType:
    return T.TENSOR_INT32 if kind in QUANT8 else kind


BIAS = tensor("bias", bias_type, 1, stored=True)
_TENSORS = [image("x", stored=True), tensor("kernel", kernel_types, 4, stored=True), BIAS]


def check_scales(x: Value, kernel: Value, bias: Value, channel_dim: int = 0) -> None:
    if kernel.channel_scales is not None:
        found = f"has its scales along axis {kernel.channel_dim}"
        require(kernel.channel_dim == channel_dim, kernel, f"{found}, but must have them along axis {channel_dim}")
        require(bias.scale == 0, bias, f"has scale {bias.scale:.9g}, but must have 0 beside a per-channel kernel")
    elif x.type.is_quantized:
        product = x.scale * kernel.scale
        found = f"has scale {bias.scale:.9g}, but must have {product:.9g}, the product of the other inputs' scales"
        require(math.isclose(bias.scale, product, rel_tol=_BIAS_SCALE_TOLERANCE), bias, found)


def _require_bias(bias: Value, kernel: Value, channels: int) -> None:
    require(kernel.size, kernel, f"has shape {list(kernel.shape)}, but must not be empty")
    require(bias.size == channels, bias, f"has {bias.size} elements, but there are {channels} output channels")


def _real_bias(g: Graph, x: Value, kernel: Value, bias: Value, fold: bool = False) -> Term:
    if not x.type.is_quantized:
        return g.real(bias)
    scale = np.float32(x.scale) * (np.float32(kernel.scale) if kernel.channel_scales is None else kernel.channel_scales)
    if fold and bias.data is not None:
        return bias.real * scale
    if scale.size == 1:
        return g.op("DequantizeLinear", bias, scale.reshape(()), np.int32(0))
    return g.op("DequantizeLinear", bias, scale, np.zeros(scale.shape, np.int32), axis=0)


def _real_weights(g: Graph, kernel: Value) -> Value:
    """The fastest integer kernels multiply unsigned activations by signed weights.

    Where those kernels saturate, the engine turns constant weights back. It cannot turn others, so they stay unsigned.
    """
    if kernel.type.is_quantized and kernel.data is not None:
        data = g.derived(kernel.data, "flip", flip)
        kernel = replace(kernel, element=ElementType.INT8, zero_point=kernel.zero_point - 128, data=data)
    return g.real(kernel)


def _convolve(g: Graph, x: Value, kernel: Value, bias: Value, window: Window, groups: int) -> Term:
    """`kernel` is in OIHW order."""
    if x.name in g.zero_padded:
        source, amounts = g.zero_padded[x.name]
        order = x.permutation or range(4)
        batch, channels, rows, columns = (amounts[axis] for axis in order)
        if source.quantized_like(x) and not any((*batch, *channels)):  # a CAST may have moved the zero point
            x = source.transposed(order)
            before = window.before[0] + rows[0], window.before[1] + columns[0]
            window = replace(window, before=before, after=(window.after[0] + rows[1], window.after[1] + columns[1]))
    operands = g.real(x), _real_weights(g, kernel), _real_bias(g, x, kernel, bias)
    return g.op("Conv", *operands, dilations=window.dilations, group=groups, **window.attributes())


def _convolution(*extra: Param, tail: list[Any], **rest: Any) -> dict[str, Any]:
    return {
        "types": FLOAT | QUANT8,
        "inputs": [*_TENSORS, *EXPLICIT_PADDING, *STRIDES, *extra, ACTIVATION, *tail],
        "alternative": [*_TENSORS, IMPLICIT_PADDING, *STRIDES, *extra, ACTIVATION, *tail],
        "outputs": [image("y")],
        "check": lambda x, kernel, bias: check_scales(x, kernel, bias),
        "derive": {"window": lambda x, kernel, **settings: slide(x, kernel.shape[1:3], settings)},
        **rest,
    }


_OPTIONS = [trailing(LAYOUT), trailing(*DILATIONS)]


def grouped_shape(x: Value, kernel: Value, bias: Value, window: Window, groups: int) -> Shape:
    channels, depth = kernel.shape[0], kernel.shape[3]
    wanted = f"{x.shape[1]} channels" + f" in {groups} groups" * (groups > 1)
    require(depth * groups == x.shape[1], kernel, f"has depth {depth}, but 'x' has {wanted}")
    require(channels % groups == 0, kernel, f"has {channels} output channels, but needs a multiple of {groups} groups")
    _require_bias(bias, kernel, channels)
    return x.shape[0], channels, *window.output


@operation(
    Op.CONV_2D,
    **_convolution(tail=_OPTIONS, shape=lambda x, kernel, bias, window: grouped_shape(x, kernel, bias, window, 1)),
)
def conv_2d(g: Graph, x: Value, kernel: Value, bias: Value, window: Window) -> Term:
    return _convolve(g, x, kernel.transposed((0, 3, 1, 2)), bias, window, 1)


@operation(Op.GROUPED_CONV_2D, **_convolution(scalar("groups", least=1), tail=[LAYOUT], shape=grouped_shape))
def grouped_conv_2d(g: Graph, x: Value, kernel: Value, bias: Value, window: Window, groups: int) -> Term:
    return _convolve(g, x, kernel.transposed((0, 3, 1, 2)), bias, window, groups)


def depthwise_shape(x: Value, kernel: Value, bias: Value, window: Window, multiplier: int) -> Shape:
    channels = x.shape[1] * multiplier
    require_shape(kernel, (1, *window.size, channels), f"for {x.shape[1]} channels and a multiplier of {multiplier}")
    _require_bias(bias, kernel, channels)
    return x.shape[0], channels, *window.output


@operation(
    Op.DEPTHWISE_CONV_2D,
    **_convolution(
        scalar("multiplier", least=1),
        tail=_OPTIONS,
        shape=depthwise_shape,
        check=lambda x, kernel, bias: check_scales(x, kernel, bias, channel_dim=3),
    ),
)
def depthwise_conv_2d(g: Graph, x: Value, kernel: Value, bias: Value, window: Window) -> Term:
    return _convolve(g, x, kernel.transposed((3, 0, 1, 2)), bias, window, x.shape[1])


def spread(x: Value, kernel: Value, output_shape: list[int] | None, nchw: bool, **settings: Any) -> Window:
    """The window of the convolution whose transpose this is. Negative padding adds cells that only the bias reaches."""
    require_image(x)
    size, strides, axes = (kernel.shape[1], kernel.shape[2]), pair("stride", settings), []
    if output_shape is not None:
        require(len(output_shape) == 4, "output_shape", f"has {len(output_shape)} elements, but must have 4")
    for axis, name in enumerate(("height", "width")):
        full = (x.shape[2 + axis] - 1) * strides[axis] + size[axis]
        if output_shape is None:
            before, after = margins(settings, axis, 0, 0)
            extent = full - before - after
            require(extent > 0, x, f"spreads to {name} {full}, but the padding takes away {before + after}")
        else:
            extent = output_shape[axis + (2 if nchw else 1)]
            least = full if settings["padding"] == Padding.VALID else full - size[axis] + 1
            most = least + strides[axis] - 1
            require(least <= extent <= most, "output_shape", f"has {name} {extent}, but must have {least} to {most}")
            before = margins(settings, axis, extent, size[axis])[0]
        axes.append((before, full - before - extent, extent))
    return Window(size, strides, (1, 1), *zip(*axes, strict=True))


@operation(
    Op.TRANSPOSE_CONV_2D,
    **_convolution(
        tail=[LAYOUT],
        alternative=[*_TENSORS, numbers("output_shape"), IMPLICIT_PADDING, *STRIDES, ACTIVATION, LAYOUT],
        derive={"window": spread},
        shape=lambda x, kernel, bias, window: grouped_shape(x, kernel, bias, window, 1),
    ),
)
def transpose_conv_2d(g: Graph, x: Value, kernel: Value, bias: Value, window: Window) -> Term:
    # Engines have no integer kernel for this, so constants are dequantised once, here.
    weights = g.dequantize(kernel.transposed((3, 0, 1, 2)))
    cropped = replace(window, after=(max(window.after[0], 0), max(window.after[1], 0)))
    extra = [max(-after, 0) for after in window.after]
    offsets = _real_bias(g, x, kernel, bias, fold=True)
    return g.op("ConvTranspose", g.dequantize(x), weights, offsets, output_padding=extra, **cropped.attributes())


def fully_connected_shape(x: Value, weights: Value, bias: Value) -> Shape:
    units, depth = weights.shape
    _require_bias(bias, weights, units)
    require(x.size % depth == 0, x, f"has {x.size} elements, but needs a multiple of {depth}, the depth of 'weights'")
    return x.size // depth, units


@operation(
    Op.FULLY_CONNECTED,
    types=FLOAT | QUANT8,
    inputs=[tensor("x", rank=(2, 4), stored=True), tensor("weights", rank=2, stored=True), BIAS, ACTIVATION],
    outputs=[tensor("y", rank=2)],
    check=lambda x, weights, bias: check_scales(x, weights, bias),
    shape=fully_connected_shape,
)
def fully_connected(g: Graph, x: Value, weights: Value, bias: Value, y: Value) -> Term:
    rows = g.reshaped(x, (y.shape[0], weights.shape[1]))
    return g.op("Gemm", g.real(rows), _real_weights(g, weights), _real_bias(g, x, weights, bias), transB=1)


def _adjoint(x: Value, wanted: bool) -> Value:
    return x.transposed((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if wanted else x


def batch_matmul_shape(a: Value, b: Value, adjoint_a: bool, adjoint_b: bool) -> Shape:
    left, right = _adjoint(a, adjoint_a).shape, _adjoint(b, adjoint_b).shape
    require(left[:-2] == right[:-2], b, f"has batch shape {list(right[:-2])}, but 'a' has {list(left[:-2])}")
    require(left[-1] == right[-2], b, f"gives matrices of {right[-2]} rows, but 'a' gives ones of {left[-1]} columns")
    return *left[:-1], right[-1]


@operation(
    Op.BATCH_MATMUL,
    types=FLOAT | INT | {T.TENSOR_QUANT8_ASYMM_SIGNED},
    inputs=[
        tensor("a", rank=(2, 4), stored=True),
        tensor("b", rank=(2, 4), stored=True),
        trailing(scalar("adjoint_a", T.BOOL, default=False)),
        trailing(scalar("adjoint_b", T.BOOL, default=False)),
    ],
    outputs=[tensor("y")],
    shape=batch_matmul_shape,
)
def batch_matmul(g: Graph, a: Value, b: Value, adjoint_a: bool, adjoint_b: bool, y: Value) -> Term:
    if not a.size:
        return np.zeros(y.shape, np.int32 if a.type in INT else np.float32)
    return g.op("MatMul", g.real(_adjoint(a, adjoint_a)), g.real(_adjoint(b, adjoint_b)))
