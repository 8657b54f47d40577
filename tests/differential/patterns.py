"""The float patterns that optimisers rewrite. `Graph.vary` turns each into its near misses."""

import math

import numpy as np
from onnx import TensorProto

from tests.differential.operators import require

_BIG = 2**63 - 1


def activation(g, x):
    kind = g.pick("Relu", "Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Elu", "Softplus")
    options = {
        "Clip": {"min": g.pick(0, -1, 0.5, None), "max": g.pick(6, 1, -0.25, None)},
        "LeakyRelu": {"alpha": g.pick(None, 0.2, 2.0, -1.0)},
        "HardSigmoid": {"alpha": g.pick(None, 1 / 6, 0.7), "beta": g.pick(None, 0.1)},
    }
    return g.op(kind, x, **options.get(kind, {}))


def activations(g, x):
    return activation(g, activation(g, x))


def unary(g, x):
    return g.op(g.pick("Abs", "Neg", "Exp", "Erf", "Floor", "Ceil", "Round", "Sign", "Identity", "Dropout"), x)


def binary(g, x):
    """With the numbers for which an operator seems to do nothing."""
    kind = g.pick("Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "PRelu", "Sum", "Mean")
    shape = g.broadcastable(x, g.pick(x.shape[-1:], x.shape[1:2] + (1,) * (x.rank - 2)))
    other = g.pick(
        lambda: g.scalar(x, g.pick(0, 1, 1, 2, -1, 0.5)),
        lambda: g.weights(shape, x.dtype),
        lambda: g.tensor(shape, x.dtype),
        lambda: g.pick(*(value for value in g.values.values() if value.dtype == x.dtype)),
    )
    return g.either(kind, x, other())


def reciprocal(g, x):
    return g.either("Mul", g.op("Div", g.scalar(x, 1, 2, -1), x), g.tensor(g.broadcastable(x, x.shape), x.dtype))


def transpose(g, x):
    order = list(range(x.rank))
    swapped, rotated = order[:-2] + order[-2:][::-1], order[1:-1] + order[:1] + order[-1:]
    perm = g.pick(swapped, swapped, rotated, order[1:] + order[:1], g.chance.sample(order, x.rank), None)
    require(x.rank)
    return g.op("Transpose", x, perm=perm)


def reduce(g, x):
    kind = g.pick("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp")
    require(kind != "LogSumExp" or x.dtype.kind == "f")
    axes = list({axis % x.rank: axis for axis in (g.axis(x), g.axis(x))[: g.pick(1, 2)]}.values())
    return g.op(f"Reduce{kind}", x, axes=g.pick(axes, axes, None), keepdims=g.pick(0, 1))


def move(g, x):
    axis = g.axis(x)
    extent, steps = x.shape[axis], g.pick(None, [1], [2], [-1])
    starts, ends = [g.pick(0, 0, 1, -1)], [g.pick(_BIG, _BIG, extent, -1, 2**31 - 1, -_BIG)]
    require(steps != [-1] or ends[0] <= extent)  # runtimes take the largest numbers to mean "to the end"
    pads = [g.pick(0, 0, 1, 2, -1) for _ in range(2 * x.rank)]
    return g.pick(
        lambda: g.op("Slice", x, starts=starts, ends=ends, axes=[axis], steps=steps),
        lambda: g.op("Gather", x, g.constant(g.pick(0, -1, [0], [extent - 1, 0], [[0]])), axis=axis),
        lambda: g.op("Concat", x, g.pick(x, g.weights(x.shape, x.dtype)), axis=axis),
        lambda: g.op("Unsqueeze", x, axes=[axis]),
        lambda: g.op("Squeeze", x, axes=[axis]),
        lambda: g.op("Flatten", x, axis=axis),
        lambda: g.op("Reshape", x, shape=g.pick([-1], [0, -1], [-1, extent], x.shape[::-1], [1, *x.shape])),
        lambda: g.op("Expand", x, shape=g.broadcastable(x, (2, *x.shape)) or [1]),
        lambda: g.op("Tile", x, repeats=[g.pick(1, 1, 2) for _ in x.shape]),
        lambda: g.op("Pad", x, pads=pads, mode=g.pick("constant", "constant", "edge", "reflect")),
        lambda: g.pick(*g.op("Split", x, split=[1, extent - 1], axis=axis)),
    )()


def along_axis(g, x):
    axis = g.axis(x)
    return g.pick(
        lambda: g.op(g.pick("Softmax", "LogSoftmax"), x, axis=g.pick(axis, None)),
        lambda: g.op(g.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=g.pick(0, 1)),
        lambda: g.op("CumSum", x, axis=axis, exclusive=g.pick(0, 1), reverse=g.pick(0, 1)),
        lambda: g.op("TopK", x, k=[g.pick(1, 2)], axis=axis, largest=g.pick(0, 1))[0],
    )()


def between_transposes(g, x):
    return transpose(g, g.pick(activation, binary, reduce, move, move, along_axis, transpose)(g, transpose(g, x)))


def casts(g, x):
    types = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
    x = g.op("Mul", x, g.fixed(g.pick(1, 5, 40), x.dtype))
    for _ in range(g.pick(1, 2)):
        x = g.op("Cast", x, to=g.pick(*types, TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8))
    return g.op("Cast", x, to=g.pick(TensorProto.FLOAT, *types))


def choice(g, x):
    condition = g.op(g.pick("Greater", "Less", "Equal", "LessOrEqual"), x, g.scalar(x, 0, 1))
    return g.op("Where", g.vary(g.op("Not", condition), condition), x, g.weights(g.broadcastable(x, ()), x.dtype))


def scaled(g, x):
    return g.ordered(g.pick("Mul", "Div"), x, g.scalar(x, g.pick(2, 0.125), 0, -3))


def batch_norm(g, x):
    statistics = [g.weights(x.shape[1:2], x.dtype) for _ in range(3)]
    variance = g.constant(abs(g.random(x.shape[1:2], x.dtype)) + 0.5, x.dtype)
    return g.op("BatchNormalization", x, *statistics, variance, epsilon=g.pick(None, 0.5))


def biased(g, x):
    return g.either(g.vary("Add", "Sum", "Sub"), x, g.weights(g.broadcastable(x, x.shape[-1:]), x.dtype))


def maybe(g, x, *patterns):
    for pattern in patterns:
        x = pattern(g, x) if g.pick(False, False, True) else x
    return x


def product(g, x):
    a, n, first = maybe(g, x, transpose, transpose, scaled), g.pick(1, 2, 3, 4), g.pick(True, True, False)
    k = a.shape[-1 if first or a.rank == 1 else -2]
    matrix = (k, n) if first else (n, k)
    shape = g.vary(matrix, (k,), (k,), (*a.shape[:-2], *matrix), (1, *matrix))
    if g.pick(False, True):
        b = g.weights(shape, x.dtype)
    else:
        perm = g.chance.sample(range(len(shape)), len(shape))
        b = g.op("Transpose", g.tensor([shape[perm.index(i)] for i in range(len(shape))], x.dtype), perm=perm)
    y = g.op("MatMul", *((a, maybe(g, b, scaled)) if first else (b, a)))
    return maybe(g, y, scaled, biased, biased, batch_norm, activation, transpose)


def gemm(g, x):
    a, n = maybe(g, g.op("Flatten", x) if x.rank != 2 else x, transpose), g.pick(1, 2, 3)
    flips = {"transA": g.pick(0, 1), "transB": g.pick(0, 1)}
    m, k = a.shape[::-1] if flips["transA"] else a.shape
    b = g.weights((n, k) if flips["transB"] else (k, n), x.dtype)
    c = [g.weights(g.pick((n,), (m, n), (m, 1), ()), x.dtype)] * (g.opset < 11 or g.pick(0, 1))
    y = g.op("Gemm", a, b, *c, alpha=g.vary(None, 0.5, 2.0), beta=g.vary(None, 0.0, 2.0), **flips)
    if g.pick(False, True):
        y = g.either("Sum", y, g.tensor(g.broadcastable(y, y.shape), x.dtype))
    return maybe(g, y, transpose, biased, activation)


def image(g):
    """Blocked layouts begin at 8 or 16 channels."""
    return g.tensor((g.pick(1, 1, 2), g.pick(1, 3, 4, 16, 32), *(g.pick(3, 4, 5) for _ in range(g.vary(2, 1, 3)))))


def window(g, x):
    require(x.rank > 2)
    kernel = [g.pick(1, 2, 3)] * (x.rank - 2)
    pads = g.pick(None, [g.pick(0, 1) for _ in kernel * 2], [1] * 2 * len(kernel))
    padding = g.vary({"pads": pads}, *({"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")))
    return kernel, {"strides": g.pick(None, [2] * len(kernel), [g.pick(1, 2) for _ in kernel]), **padding}


def padded(g, x):
    before, after = ([0, g.vary(0, 0, 1), *(g.vary(g.pick(0, 1, 2), -1) for _ in x.shape[2:])] for _ in range(2))
    fill = g.vary(None, 0, 1.5) if g.opset >= 11 else None
    return g.op("Pad", x, pads=before + after, constant_value=fill, mode=g.vary("constant", "edge", "reflect"))


def convolution(g, x, make_weights=None):
    kernel, options = window(g, x)
    group = g.pick(1, 1, x.shape[1])
    shape = (group * g.pick(1, 1, 2) if group > 1 else g.pick(1, 3, x.shape[1], 16), x.shape[1] // group, *kernel)
    operands = make_weights(shape) if make_weights else [g.weights(each, x.dtype) for each in (shape, shape[:1])]
    dilations = None if "auto_pad" in options else g.vary(None, [2] * len(kernel))
    return g.op("Conv", x, *operands[: g.pick(1, 2)], group=group, dilations=dilations, **options)


def pool(g, x):
    kernel, options = window(g, x)
    if "pads" in options:
        options |= {"pads": options["pads"] if kernel[0] > 1 else None, "ceil_mode": g.vary(None, 1)}
    return g.pick(
        lambda: g.op("MaxPool", x, kernel_shape=kernel, **options),
        lambda: g.op("AveragePool", x, kernel_shape=kernel, count_include_pad=g.pick(0, 1), **options),
        lambda: g.op(g.pick("GlobalMaxPool", "GlobalAveragePool"), x),
    )()


def upsample(g, x):
    scales = [1, 1, *(g.vary(2, 1, 3, 4) for _ in x.shape[2:])]
    mode = g.pick("nearest", "linear")
    rule = g.vary("asymmetric", "half_pixel", "align_corners" if mode == "linear" else "half_pixel")
    options = {"coordinate_transformation_mode": rule, "nearest_mode": g.vary("floor", "round_prefer_floor")}
    return g.op("Resize", x, g.fixed([], np.float32), g.fixed(scales, np.float32), mode=mode, **options)


def per_channel(g, x):
    shape = g.broadcastable(x, (x.shape[1], *[1] * (x.rank - 2)))
    return g.either(g.pick("Add", "Mul"), x, g.weights(shape, x.dtype))


def convolutions(g, x):
    y = maybe(g, convolution(g, maybe(g, x, padded)), batch_norm, per_channel, per_channel)
    if g.pick(False, True):
        other = g.pick(lambda: x, lambda: convolution(g, x), lambda: g.tensor(g.broadcastable(y, y.shape)))()
        y = g.either(g.pick("Add", "Add", "Sum", "Mul"), y, other)
    return maybe(g, y, activation, activation, pool, upsample, convolution, move)


def pooling(g, x):
    return pool(g, g.pick(padded, padded, activation)(g, x))


def space_to_depth(g, x):
    require(x.rank == 4)
    corners = g.vary([(0, 0), (0, 1), (1, 0), (1, 1)], [(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 0), (0, 1), (1, 1)] * 2)
    ends, axes = g.vary([_BIG, _BIG], [2, 2], [4, 4]), g.vary([2, 3], [3, 2], [1, 2])
    parts = [g.op("Slice", x, starts=list(corner), ends=ends, axes=axes, steps=[2, 2]) for corner in corners[:4]]
    return g.op("Concat", *parts, axis=g.vary(1, 0, 2))


def layer_norm(g, x):
    """As exporters spell it out; without the mean it is an RMS norm."""
    axes = g.vary([-1], [g.axis(x)], [x.rank - 1], [-2, -1], [0, -1])
    shape = x.shape[-len(axes) :]
    centred = x
    if subtracts := g.pick(True, True, False):
        centred = g.ordered("Sub", g.vary(x, x, g.tensor(x.shape)), g.op("ReduceMean", x, axes=axes))
    squares = g.vary(g.op("Pow", centred, g.scalar(x, 2, 4, 1, 3)), g.op("Mul", centred, centred))
    variance = g.op("ReduceMean", squares, axes=g.vary(axes, axes, [g.axis(x)]), keepdims=g.vary(1, 1, 0))
    deviation = g.op("Sqrt", g.either("Add", variance, g.scalar(x, g.pick(1e-5, 0.5), 0)))
    numerator = g.vary(centred, centred, x)
    if g.pick(True, True, True, False):
        y = g.ordered("Div", numerator, deviation)
    else:
        y = g.either("Mul", numerator, g.pick(g.op("Reciprocal", deviation), g.op("Div", g.scalar(x, 1, 2), deviation)))
    y = g.either("Mul", y, g.weights(g.broadcastable(y, shape), x.dtype))
    return g.either("Add", y, g.weights(g.broadcastable(y, shape), x.dtype)) if subtracts else y


def skip_layer_norm(g, x):
    x = g.either("Add", maybe(g, x, biased), g.tensor(g.broadcastable(x, x.shape), x.dtype))
    if g.opset < 17:
        return layer_norm(g, x)
    axis = g.vary(-1, g.axis(x))
    weights = [g.weights(g.vary(x.shape[axis:], x.shape[-1:], (1,), x.shape), x.dtype) for _ in range(g.vary(2, 1))]
    return g.op("LayerNormalization", x, *weights, axis=axis, epsilon=g.pick(None, 0.5))


def gelu(g, x):
    x = maybe(g, x, biased)
    if g.pick(True, False):
        curve = g.op("Erf", g.ordered("Div", x, g.scalar(x, math.sqrt(2), 1.41, 2)))
    else:
        cube = g.either("Mul", g.op("Pow", x, g.scalar(x, 3, 2)), g.scalar(x, 0.044715, 0.045, 1))
        inner = g.either("Add", g.vary(x, g.tensor(x.shape, x.dtype)), cube)
        curve = g.op("Tanh", g.either("Mul", inner, g.scalar(x, math.sqrt(2 / math.pi), 0.8)))
    factors = [g.vary(x, g.tensor(x.shape, x.dtype)), g.scalar(x, 0.5, 0.51), g.either("Add", curve, g.scalar(x, 1, 2))]
    g.chance.shuffle(factors)
    return g.either("Mul", g.either("Mul", *factors[:2]), factors[2])


def swish(g, x):
    inner = g.pick(x, g.either("Mul", x, g.scalar(x, 1.702, -1, 0)))
    gate = g.op("Sigmoid", inner) if g.pick(True, True, False) else g.op("HardSigmoid", inner, alpha=g.vary(1 / 6, 0.2))
    y = g.either("Mul", g.vary(x, inner, g.tensor(x.shape, x.dtype)), gate)
    return g.pick(y, g.either("Mul", y, g.tensor(g.broadcastable(y, y.shape), x.dtype)))


def attention(g, x):
    keys, values = (g.op("MatMul", x, g.weights(x.shape[-1:] * 2, x.dtype)) for _ in range(2))
    scores = scaled(g, g.op("MatMul", x, transpose(g, keys)))
    masked = g.either("Add", scores, g.tensor(g.broadcastable(scores, scores.shape[-1:]), x.dtype))
    return g.op("MatMul", g.op("Softmax", masked, axis=g.vary(x.rank - 1, g.axis(x))), values)


def computed_shape(g, x):
    """A Reshape to extents that are read from a tensor as the graph runs."""
    source = g.vary(x, g.tensor(x.shape[::-1]), transpose(g, x), g.op("Cast", x, to=TensorProto.FLOAT))
    extents = []
    for axis in range(g.pick(1, 2)):
        extent = g.op("Gather", g.op("Shape", source), g.fixed(g.vary(axis, 0, 1, -1)))
        extent = g.vary(extent, g.op(g.pick("Mul", "Div"), extent, g.fixed(g.pick(1, 2))))
        extents.append(g.op("Unsqueeze", extent, axes=[0]))
    extents.insert(g.vary(len(extents), 0), g.fixed(g.vary([-1], [1, -1], x.shape[-1:] or [1])))
    return g.op("Reshape", x, g.op("Concat", *extents, axis=0))


def pieces(g, x):
    """Gathers and slices that together look like a Split."""
    axis = g.axis(x)
    parts = [
        g.op("Gather", x, g.fixed(g.vary(index, 0, -1, [index])), axis=g.vary(axis, axis, g.axis(x)))
        if g.pick(True, True, False)
        else g.op("Slice", x, starts=[index], ends=[index + g.vary(1, 2)], axes=[axis], steps=g.vary(None, [2]))
        for index in g.chance.sample(range(x.shape[axis]), x.shape[axis])
    ]
    g.outputs += [g.op("Neg", part) for part in parts[1:]]
    return parts[0]


def twins(g, x):
    """Two branches that are the same but for a near miss, which must then not be merged."""
    pattern, state = g.pick(activation, scaled, reduce, along_axis, transpose), g.chance.getstate()
    g.outputs.append(g.op("Neg", pattern(g, x)))
    if g.pick(False, True):
        g.chance.setstate(state)
    return pattern(g, x)


ON_TENSORS = [activations, unary, binary, binary, reciprocal, reduce, move, along_axis, between_transposes, casts]
ON_TENSORS += [between_transposes, choice, product, product, product, gemm, gemm, layer_norm, layer_norm, layer_norm]
ON_TENSORS += [skip_layer_norm, skip_layer_norm, gelu, gelu, gelu, swish, attention, computed_shape, pieces, twins]
ON_IMAGES = [convolutions, convolutions, convolutions, pooling, space_to_depth]
