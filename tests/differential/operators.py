"""ONNX's operators in NumPy, written from the specification. They share no code with any engine.

Floats arrive as float64 and integers as Python's own, so nothing here rounds or overflows.
"""

import functools
import itertools
import math

import numpy as np
from onnx import helper


class Invalid(Exception):
    """ONNX does not define the result, so the graph is dropped."""


def require(condition):
    if not (condition.all() if isinstance(condition, np.ndarray) else condition):
        raise Invalid


def divide(a, b):
    if a.dtype != object:
        return a / b
    return np.where((a < 0) == (b < 0), 1, -1).astype(object) * (abs(a) // abs(b))


def modulo(a, b, fmod=0):
    require(fmod or a.dtype == object)
    if a.dtype != object:
        return np.fmod(a, b)
    return a - divide(a, b) * b if fmod else a % b


def power(a, b):
    if a.dtype != object:
        return a ** b.astype(float)
    require((b >= 0) & (b < 70) & (b % 1 == 0))
    return a ** b.astype(int).astype(object)


def cast(x, to):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    return np.frompyfunc(int, 1, 1)(x) if dtype.kind in "iu" else x.astype(float) != 0 if dtype.kind == "b" else x


def reduction(function):
    def reduce(x, axes=None, keepdims=1):
        require(x.ndim)
        return function(x, axis=None if axes is None else tuple(axes), keepdims=bool(keepdims))

    return reduce


def mean(x, **where):
    total = np.asarray(np.sum(x, **where), x.dtype)
    return divide(total, np.array(x.size // total.size, x.dtype))


def length(x, **where):
    return (np.frompyfunc(math.isqrt, 1, 1) if x.dtype == object else np.sqrt)(np.sum(x * x, **where))


def position(function):
    def find(x, axis=0, keepdims=1, select_last_index=0):
        require(x.ndim)
        found = function(np.flip(x, axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return find


def softmax(x, axis, flatten):
    """Before opset 13, the axes from `axis` on count as one."""
    require(-x.ndim <= axis < x.ndim)
    axes = tuple(range(axis % x.ndim, x.ndim)) if flatten else axis
    powers = np.exp(x - x.max(axes, keepdims=True))
    return powers / powers.sum(axes, keepdims=True)


def gemm(a, b, c=None, alpha=1, beta=1, transA=0, transB=0):
    require(a.ndim == b.ndim == 2)
    y = alpha * (a.T if transA else a) @ (b.T if transB else b)
    return y if c is None else y + beta * np.broadcast_to(c, y.shape)


def windows(x, fill, kernel_shape, strides=None, pads=None, dilations=None, auto_pad=None, ceil_mode=0):
    """For each position in the kernel, the elements that it meets."""
    rank = x.ndim - 2
    require(len(kernel_shape) == rank)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    extents, reach = np.array(x.shape[2:]), (np.array(kernel_shape) - 1) * dilations + 1
    before, after = np.array(pads[:rank]), np.array(pads[rank:])
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        total = (extents - 1) // strides * strides + reach - extents
        require(total >= 0)
        before = (total + (auto_pad == "SAME_LOWER")) // 2
        after = total - before
    x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=fill)
    spans = np.array(x.shape[2:]) - reach + 1
    require(spans > 0)
    if ceil_mode:  # one more window, which may reach beyond the padding
        extra = -(spans - 1) % strides
        require(spans + extra <= extents + before)
        x = np.pad(x, [(0, 0), (0, 0), *((0, n) for n in extra)], constant_values=fill)
        spans += extra
    for at in itertools.product(*map(range, kernel_shape)):
        steps = zip(at, dilations, spans, strides, strict=True)
        yield at, x[(..., *(slice(i * d, i * d + span, s) for i, d, span, s in steps))]


def convolve(x, w, b=None, group=1, **window):
    require(x.shape[1] == w.shape[1] * group)
    y = 0
    for at, part in windows(x, 0, w.shape[2:], **window):
        y = y + w[(..., *at)].reshape(group, -1, w.shape[1]) @ part.reshape(len(x), group, w.shape[1], -1)
    y = y.reshape(len(x), len(w), *part.shape[2:])
    return y if b is None else y + along(b, 1, y)


def max_pool(x, **window):
    return functools.reduce(np.maximum, (part for _, part in windows(x.astype(float), -np.inf, **window)))


def average_pool(x, count_include_pad=0, **window):
    require(not (count_include_pad and window.get("ceil_mode")))  # ONNX does not say whether the overhang is padding
    counts = sum(part for _, part in windows(np.ones_like(x), count_include_pad, **window))
    return sum(part for _, part in windows(x, 0, **window)) / counts


def along(values, axis, x):
    """One value, or one for each index of an axis of x."""
    if values.size == 1:
        return values.reshape(())
    require(values.shape == (x.shape[axis],))
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def normalize(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def layer_normalization(x, scale, bias=0, axis=-1, epsilon=1e-5):
    y = normalize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon)
    return y * np.broadcast_to(scale, x.shape) + np.broadcast_to(bias, x.shape)


def batch_normalization(x, *statistics, epsilon=1e-5):
    require(x.ndim > 1 and all(each.shape == x.shape[1:2] for each in statistics))
    scale, bias, average, variance = (along(each, 1, x) for each in statistics)
    return (x - average) / np.sqrt(variance + epsilon) * scale + bias


def quantize(x, scale, zero=None, axis=1, *, limits):
    require(np.isfinite(x))
    steps = np.rint(x / along(scale, axis, x)) + (0 if zero is None else along(zero, axis, x).astype(float))
    return np.clip(steps, limits.min, limits.max)


def dequantize(x, scale, zero=None, axis=1):
    return (x - (0 if zero is None else along(zero, axis, x))) * along(scale, axis, x)


def quantize_dynamically(x):
    low, high = min(x.min(), 0), max(x.max(), 0)
    require(high > low)
    scale = np.array(np.float32((high - low) / 255), float)
    require(abs(low / scale % 1 - 0.5) > 1e-4)  # at such a tie, the zero point and both ends may each go either way
    zero = np.rint(-low / scale)
    return quantize(x, scale, np.array(zero), limits=np.iinfo(np.uint8)), scale, zero


def pad(x, pads, constant_value=0, mode="constant"):
    pairs = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    require(x.ndim and (mode == "constant" or (0 <= min(pads) <= max(pads) < min(x.shape))))
    fill = {"constant_values": np.asarray(constant_value).item()} if mode == "constant" else {}
    y = np.pad(x, np.maximum(pairs, 0), mode, **fill)
    return y[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]


def take_slice(x, starts, ends, axes, steps=None):
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps or [1] * len(axes), strict=True):
        require(step > 0 or start >= -x.shape[axis])
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def reshape(x, shape):
    return x.reshape([n or x.shape[axis] for axis, n in enumerate(shape)])


def running_sum(x, axis, exclusive=0, reverse=0):
    require(x.ndim)
    y = np.flip(np.cumsum(np.flip(x, axis), axis), axis) if reverse else np.cumsum(x, axis)
    return y - x if exclusive else y


def clip(x, min=None, max=None):
    require(None not in (min, max) or not np.isinf(x.astype(float)).any())  # the default bounds may be finite
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def top(x, k, axis=-1, largest=1):
    require(x.ndim and k[0] <= x.shape[axis])
    order = np.argsort(-x if largest else x, axis, kind="stable").take(range(k[0]), axis)
    return np.take_along_axis(x, order, axis), order


def resize(x, roi, scales, mode, coordinate_transformation_mode, nearest_mode):
    for axis, (extent, scale) in enumerate(zip(x.shape, scales, strict=True)):
        at = np.arange(int(extent * scale))
        at = {
            "asymmetric": at / scale,
            "half_pixel": (at + 0.5) / scale - 0.5,
            "align_corners": at * (extent - 1) / max(len(at) - 1, 1),
        }[coordinate_transformation_mode].clip(0, extent - 1)
        low, share = at.astype(int), along(at % 1, axis, np.take(x, at.astype(int), axis))
        if mode == "nearest":
            x = np.take(x, low if nearest_mode == "floor" else np.ceil(at - 0.5).astype(int), axis)
        else:
            x = np.take(x, low, axis) * (1 - share) + np.take(x, np.minimum(low + 1, extent - 1), axis) * share
    return x


def scatter(x, indices, updates, axis, reduction):
    y, combine = x.copy(), {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    for at in np.ndindex(indices.shape):
        target = (*at[:axis], indices[at], *at[axis:][1:])
        y[target] = combine(y[target], updates[at], dtype=x.dtype)
    return y


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def variadic(function):
    return lambda *operands: functools.reduce(function, operands)


# These only move or choose values, so every engine must give the very same ones.
EXACT = {
    "Abs": np.abs,
    "ArgMax": position(np.argmax),
    "ArgMin": position(np.argmin),
    "Cast": cast,
    "Ceil": np.ceil,
    "Clip": clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Dropout": lambda x: x,
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[: range(x.ndim)[axis]]), -1),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices.astype(int), range(x.ndim)[axis]),
    "GlobalMaxPool": lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": lambda x: x,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": variadic(np.maximum),
    "MaxPool": max_pool,
    "Min": variadic(np.minimum),
    "Neg": np.negative,
    "Not": np.logical_not,
    "Pad": pad,
    "ReduceMax": reduction(np.max),
    "ReduceMin": reduction(np.min),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": reshape,
    "Round": np.rint,
    "Shape": lambda x: np.array(x.shape, int),
    "Sign": np.sign,
    "Slice": take_slice,
    "Split": lambda x, split, axis=0: tuple(np.split(x, np.cumsum(split)[:-1], axis)),
    "Squeeze": lambda x, axes: np.squeeze(x, tuple(axes)),
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "TopK": top,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}
# Each float result is rounded, so its error is a share of itself.
ROUNDED = {
    "Add": np.add,
    "DequantizeLinear": dequantize,
    "Div": divide,
    "Exp": np.exp,
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Mod": modulo,
    "Mul": np.multiply,
    "Pow": power,
    "PRelu": lambda x, slope: np.where(x < 0, x * np.broadcast_to(slope, x.shape), x),
    "Range": lambda *bounds: np.array(range(*(each.item() for each in bounds)), object),
    "Reciprocal": lambda x: 1 / x,
    "ReduceProd": reduction(np.prod),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
# Sums and approximations: the error is a share of the largest value that goes in or comes out.
SUMMED = {
    "AveragePool": average_pool,
    "BatchNormalization": batch_normalization,
    "Conv": convolve,
    "CumSum": running_sum,
    "DynamicQuantizeLinear": quantize_dynamically,
    "Einsum": lambda *operands, equation: np.einsum(equation, *operands),
    "Elu": lambda x, alpha=1: np.where(x < 0, alpha * np.expm1(x), x),
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LayerNormalization": layer_normalization,
    "Log": np.log,
    "LogSoftmax": lambda x, axis, flatten: np.log(softmax(x, axis, flatten)),
    "MatMul": np.matmul,
    "MatMulInteger": lambda a, b, a_zero=0, b_zero=0: (a - a_zero) @ (b - b_zero),
    "Mean": lambda *operands: sum(operands) / len(operands),
    "QuantizeLinear": quantize,
    "ReduceL1": reduction(lambda x, **where: np.sum(abs(x), **where)),
    "ReduceL2": reduction(length),
    "ReduceLogSumExp": reduction(lambda x, **where: np.log(np.sum(np.exp(x), **where))),
    "ReduceMean": reduction(mean),
    "ReduceSum": reduction(np.sum),
    "ReduceSumSquare": reduction(lambda x, **where: np.sum(x * x, **where)),
    "Resize": resize,
    "ScatterElements": scatter,
    "Sigmoid": sigmoid,
    "Softmax": softmax,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sum": variadic(np.add),
    "Tanh": np.tanh,
}
OPERATORS = EXACT | ROUNDED | SUMMED
