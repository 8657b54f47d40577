"""Single operators on the values that kernels mishandle: integers that no float holds, NaN and infinity."""

import numpy as np
from onnx import helper

from tests.differential import patterns

_INTEGERS = (np.int64, np.int64, np.int64, np.int32, np.int32, np.uint64, np.uint32, np.int16, np.int8, np.uint8)


def scatter(g, x, updates):
    axis, kinds = g.chance.randrange(x.rank), ("add", "mul", "max", "min")[: 4 if g.opset >= 18 else 2]
    indices = g.input(g.numbers.integers(0, x.shape[axis], x.shape))
    return g.op("ScatterElements", x, indices, updates, axis=axis, reduction=g.pick(*kinds))


def integers(g):
    dtype = np.dtype(g.pick(*_INTEGERS))
    most = 8 * dtype.itemsize - (dtype.kind == "i")

    def large(shape):
        """Numbers of any size; in some tensors so close together that a float cannot tell them apart."""
        top = 2 ** g.pick(most, most - 2, most - 4, most // 2, most // 2 - 2, 3)
        low = g.pick(-top * (dtype.kind == "i"), 0, max(top - 8, 0))
        return np.asarray(g.numbers.integers(low, top, shape, dtype))

    def other(shape):
        return g.pick(g.input, g.fixed)(large(shape))

    def counted(start, step):
        return g.op("Range", *(g.input(np.array(n, dtype)) for n in (start, start + 3 * step + g.pick(0, 1), step)))

    x = g.input(large(g.vary(g.shape(), (2, 40))))
    arithmetic = ("Add", "Sub", "Mul", "Div", "Div", "Mod", "Max", "Min", "PRelu", "Equal", "Less", "GreaterOrEqual")
    exponent = g.numbers.integers(0, g.pick(3, 4, 22), g.pick((), x.shape)).astype(g.pick(dtype, np.int64, np.float32))
    return g.pick(
        *[lambda: g.op(g.pick(*arithmetic), x, other(g.pick((), x.shape, x.shape[-1:])))] * 3,
        *[lambda: patterns.reduce(g, x)] * 4,
        lambda: g.op("Mod", x, other(g.pick((), x.shape)), fmod=1),
        lambda: g.op("Pow", x, g.pick(g.input, g.fixed)(exponent)),
        lambda: g.op("MatMul", x, other((x.shape[-1], 2))),
        lambda: g.op("Einsum", x, other(x.shape[-1:]), equation="...i,i->..."),
        lambda: g.op(g.pick("Abs", "Neg", "Sign", "Relu"), x),
        lambda: g.op("Clip", x, min=large(()), max=g.pick(None, np.iinfo(dtype).max - 2)),
        lambda: g.op("Pad", x, pads=[1] * 2 * x.rank, constant_value=large(())),
        lambda: g.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(g.pick(*_INTEGERS)))),
        lambda: scatter(g, x, other(x.shape)),
        lambda: counted(int(large(())), g.pick(1, -3, int(large(())) // 16)),
        lambda: patterns.along_axis(g, x),
        lambda: patterns.move(g, x),
    )()


def not_finite(g):
    def spoiled(shape):
        array = g.random(shape)
        for _ in range(g.pick(1, 1, 2, array.size)):
            array.flat[g.chance.randrange(array.size)] = g.pick(np.nan, np.nan, np.nan, np.inf, -np.inf)
        return g.input(array)

    if g.pick(False, False, False, True):
        return patterns.pool(g, spoiled((1, g.pick(1, 3, 16), *[g.pick(3, 5, 9)] * g.pick(1, 2, 2, 3))))
    x = spoiled(g.pick(g.shape(), (2, 40), (40, 2)))
    return g.pick(
        *[lambda: patterns.reduce(g, x)] * 3,
        lambda: g.op(g.pick("ReduceMax", "ReduceMin"), x, axes=g.pick(None, [g.axis(x)]), keepdims=g.pick(0, 1)),
        lambda: g.either(g.pick("Max", "Min"), x, g.pick(spoiled, g.weights)(g.pick((), x.shape, x.shape[-1:]))),
        lambda: g.op(g.pick("ArgMax", "ArgMin"), x, axis=g.axis(x), select_last_index=g.pick(None, 1)),
        lambda: g.op(g.pick("Softmax", "LogSoftmax"), x, axis=g.axis(x)),
        lambda: g.op(g.pick("Equal", "Less", "GreaterOrEqual"), x, spoiled(x.shape)),
        lambda: scatter(g, x, spoiled(x.shape)),
        lambda: g.op("CumSum", x, axis=g.axis(x)),
        lambda: patterns.activation(g, x),
        lambda: patterns.unary(g, x),
    )()
