"""BERT's embeddings and attention as exporters write them, which optimisers turn into one node each."""

import math

import numpy as np
from onnx import TensorProto


def normalized(g, x):
    scale, bias = (g.weights(x.shape[-1:]) for _ in range(2))
    if g.opset >= 17:
        return g.op("LayerNormalization", x, scale, bias, epsilon=g.pick(None, 0.5))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", centred, g.fixed(2, x.dtype)), axes=[-1])
    deviation = g.op("Sqrt", g.op("Add", variance, g.fixed(g.pick(1e-5, 0.5), x.dtype)))
    return g.op("Add", g.op("Mul", g.op("Div", centred, deviation), scale), bias)


def embeddings(g, batch, length, width):
    words, segments = (g.input(g.numbers.integers(0, 4, (batch, length))) for _ in range(2))
    order = g.vary(np.arange(length), np.arange(length)[::-1], np.arange(length) + 1)
    positions = g.fixed(np.tile(order, (g.pick(1, batch), 1)))
    if g.pick(False, True):
        count = g.op("Gather", g.op("Shape", words), g.fixed(g.vary(1, 0)))
        start = g.vary(0, 1)
        counted = g.op("Range", g.fixed(start), g.op("Add", count, g.fixed(1)) if start else count, g.fixed(1))
        positions = g.op("Expand", g.op("Unsqueeze", counted, axes=[0]), g.op("Shape", words))
    ids = (words, positions, segments)[: g.pick(2, 3)]
    total, *others = (g.op("Gather", g.weights((4, width)), each) for each in ids)
    for other in others:
        total = g.ordered("Add", total, other)
    return total


def encoder(g):
    batch, length, heads, size = g.pick(1, 2), g.pick(2, 3), 2, g.pick(2, 4)
    width, g.style = heads * size, g.pick("batch", "named", g.style)  # with fixed shapes, other rewrites come first
    x = normalized(g, embeddings(g, batch, length, width) if g.pick(False, True) else g.tensor((batch, length, width)))

    def dense(x):
        return g.ordered("Add", g.op("MatMul", x, g.weights((width, width))), g.weights(g.vary((width,), (1,))))

    def split(perm):
        return g.op("Transpose", g.op("Reshape", dense(x), shape=[0, 0, heads, size]), perm=g.vary(perm, [0, 1, 2, 3]))

    mask = g.input(g.numbers.integers(0, g.vary(2, 3), (batch, length)))
    mask.array[:, 0] = g.vary(1, 0)
    mask = g.op("Unsqueeze", g.op("Unsqueeze", mask, axes=[1]), axes=[g.vary(2, 3)])
    mask = g.ordered("Sub", g.fixed(g.vary(1, 2), g.dtype), g.op("Cast", mask, to=TensorProto.FLOAT))
    mask = g.op("Mul", mask, g.fixed(g.vary(-10000, -1, -30), g.dtype))
    scores = g.op("MatMul", split([0, 2, 1, 3]), split([0, 2, 3, 1]))
    scores = g.op("Add", g.op("Div", scores, g.fixed(g.vary(math.sqrt(size), 1.5, size), g.dtype)), mask)
    mixed = g.op("MatMul", g.op("Softmax", scores, axis=g.vary(3, -1, 2, None)), split([0, 2, 1, 3]))
    joined = g.op("Reshape", g.op("Transpose", mixed, perm=[0, 2, 1, 3]), shape=[0, 0, width])
    return normalized(g, g.ordered("Add", dense(joined), x))
