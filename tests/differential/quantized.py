"""Quantised patterns: operators between DequantizeLinear and QuantizeLinear, and dynamic quantisation."""

import numpy as np
from onnx import TensorProto

from tests.differential import patterns


def grid(g):
    """A scale and a zero point."""
    dtype = g.vary(g.pick(np.uint8, np.int8), np.uint8, np.int8, np.uint16, np.int16)
    middle = 128 if np.dtype(dtype).kind == "u" else 0
    scale = g.constant(g.pick(0.02, 0.031, 0.0437, 0.11, 0.5, 1 / 256), np.float32)
    zero = g.constant(g.pick(middle, middle, middle - 128, middle + 9), dtype)
    return g.vary([scale, zero], [scale, zero], [scale])


def pair(g, x, on=None):
    on = on or grid(g)
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *on), *g.vary(on, on, [grid(g)[0], *on[1:]]))


def pairs(g, x):
    first = grid(g)
    return pair(g, pair(g, x, first), g.pick(first, None))


def clamped(g, x):
    return pair(g, patterns.activation(g, patterns.maybe(g, x, pair)))


def around(g, x):
    """One operator between two pairs, or with a pair on one side only."""
    first = grid(g)
    x = g.vary(pair(g, x, first), x)
    inner = [patterns.move, patterns.transpose, patterns.activation, patterns.along_axis, patterns.reduce, joined]
    y = g.pick(*inner, joined, *[patterns.pool] * 6 * (x.rank > 3))(g, x)
    return g.vary(pair(g, y, g.pick(first, None)), y)


def joined(g, x):
    other = pair(g, g.tensor(g.broadcastable(x, x.shape)))
    return g.pick(
        lambda: g.either(g.pick("Add", "Mul"), x, other),
        lambda: g.op("Concat", x, other, axis=g.axis(x)),
        lambda: g.op("Where", g.input(g.random(x.shape) > 0), x, g.pick(other, g.fixed(g.pick(0.3, 99), np.float32))),
    )()


def weights(g, shape, axis, input_scale):
    """Quantised weights and their bias; as near misses, float ones and a bias on another scale."""
    channels, axis = shape[axis], g.vary(axis, 0, 1)
    count = (shape[axis],) if g.opset >= 13 and g.pick(False, True) else ()
    scale, dtype = g.numbers.uniform(0.002, 0.02, count).astype(np.float32), g.pick(np.int8, np.int8, np.uint8)
    zero = g.vary(np.full(count, 128 * (dtype == np.uint8)), g.random(count, dtype))
    operands = g.weights(shape, dtype), g.fixed(scale), g.fixed(zero, dtype)
    w = g.op("DequantizeLinear", *operands, axis=axis if count else None)
    scale, count = (scale, count) if shape[axis] == channels else (scale.max(), ())
    bias = g.fixed(g.numbers.integers(-3000, 3000, channels), np.int32)
    bias_scale = g.fixed(scale * input_scale.array * g.vary(1, 2, 1.005), np.float32)
    bias_zero = g.vary([], [g.fixed(np.full(count, g.pick(0, 500)), np.int32)])
    b = g.op("DequantizeLinear", bias, bias_scale, *bias_zero, axis=0 if count else None)
    return g.vary(w, g.weights(shape)), g.vary(b, g.weights((channels,)))


def product(g, x):
    on, n = grid(g), g.pick(1, 3, 4)
    a = g.vary(pair(g, x, on), x)
    if a.rank == 2 and g.pick(False, True):
        flipped = g.pick(0, 1)
        w, b = weights(g, (n, a.shape[1]) if flipped else (a.shape[1], n), 1 - flipped, on[0])
        y = g.op("Gemm", a, w, b, transB=flipped, alpha=g.vary(None, 0.5), beta=g.vary(None, 2.0))
    else:
        w, b = weights(g, (a.shape[-1], n), 1, on[0])
        y = g.op("MatMul", a, w)
        y = g.either("Add", y, b) if g.pick(False, True) else y
    return patterns.maybe(g, y, patterns.activation, pair, pair, pair)


def convolution(g, x):
    on = grid(g)
    y = patterns.convolution(g, pair(g, x, on), lambda shape: weights(g, shape, 0, on[0]))
    return g.vary(pair(g, patterns.maybe(g, y, patterns.activation)), y)


def dynamic(g, x):
    """As onnxruntime.quantization.quantize_dynamic writes a MatMul."""
    a, scale, zero = g.op("DynamicQuantizeLinear", x)
    n, dtype = g.pick(1, 3, x.shape[-1]), g.pick(np.int8, np.uint8)
    count = g.pick((), (n,))
    zeros = g.vary([zero, g.weights(count, dtype)], [], [zero], [g.fixed(7, np.uint8)])
    w = g.weights(g.vary((x.shape[-1], n), (2,) * (not count) + (x.shape[-1], n)), dtype)
    y = g.op("Cast", g.op("MatMulInteger", a, w, *zeros), to=TensorProto.FLOAT)
    factor = g.constant(g.numbers.uniform(0.002, 0.02, g.broadcastable(y, count)), np.float32)
    y = g.either("Mul", y, g.either("Mul", g.vary(scale, g.tensor(g.broadcastable(y, ()))), factor))
    return patterns.maybe(g, y, patterns.biased, patterns.biased)


ON_TENSORS = [pairs, clamped, around, around, product, product, dynamic]
ON_IMAGES = [convolution, convolution, around]
