"""Small valid models, the ways to break them, and their form as cases."""

import base64
from dataclasses import replace

import numpy as np

from nnservice.model import Activation, Builder, Lifetime, Model, Op, Operand, OperandType, Padding, describe
from nnservice.numerics.elements import encode

T = OperandType


def arithmetic():
    """y = relu(x + [1, 2, 3]) * x, with operands x, [1, 2, 3], RELU, the sum, NONE, y."""
    b = Builder()
    x = b.input("x", (2, 3))
    total = b.op(Op.ADD, x, [1.0, 2.0, 3.0], Activation.RELU, out=describe((2, 3)))
    return b.build(y=b.op(Op.MUL, total, x, Activation.NONE, out=describe((2, 3))))


def convolution():
    b = Builder()
    x = b.input("x", (1, 4, 4, 8), np.uint8, scale=0.5, zero_point=128)
    kernel = b.constant(np.arange(144).reshape(2, 3, 3, 8) % 7 - 3, np.int8, scale=[0.25, 0.5])
    y = b.op(Op.CONV_2D, x, kernel, [4, -4], Padding.VALID, 1, 1, Activation.NONE, scale=8.0)
    return b.build(y=b.op(Op.SOFTMAX, b.op(Op.RESHAPE, y, [1, 8]), 1.0))


def unary(op):
    b = Builder()
    return b.build(b.op(op, b.input("x", (2,)), out=describe((2,))))


def branch(then=None, otherwise=None):
    """y = -x if x[0] < 0 else exp(x), unless other branches are given."""
    b = Builder()
    x = b.input("x", (2,))
    negative = b.op(Op.LESS, b.op(Op.SLICE, x, [0], [1]), [0.0], out=describe((1,), bool))
    return b.build(y=b.op(Op.IF, negative, then or unary(Op.NEG), otherwise or unary(Op.EXP), x))


def counting(step):
    """Adds `step` to n for as long as n < 10."""
    condition, body, b = Builder(), Builder(), Builder()
    go = condition.op(Op.LESS, condition.input("n", (1,)), [10.0], out=describe((1,), bool))
    more = body.op(Op.ADD, body.input("n", (1,)), [step], Activation.NONE, out=describe((1,)))
    return b.build(y=b.op(Op.WHILE, condition.build(go), body.build(more), b.input("n", (1,))))


def with_graph(model, number=0, **changes):
    return replace(model, subgraphs=put(model.subgraphs, number, replace(model.subgraphs[number], **changes)))


def with_operand(model, index, number=0, **changes):
    operands = model.subgraphs[number].operands
    return with_graph(model, number, operands=put(operands, index, replace(operands[index], **changes)))


def with_operation(model, index, number=0, **changes):
    operations = model.subgraphs[number].operations
    return with_graph(model, number, operations=put(operations, index, replace(operations[index], **changes)))


def put(items, index, *new):
    """The items with one replaced by any number of others."""
    return (*items[:index], *new, *items[index + 1 :])


def as_case(name, model: Model, inputs, expected, **fields):
    """One line of a case file, before it is turned into JSON."""
    given = dict(zip(model.main.inputs + model.main.outputs, [*inputs, *expected], strict=True))

    def operand(o: Operand, values):
        if o.lifetime is Lifetime.SUBGRAPH:
            data = (o.subgraph - 1).to_bytes(4, "little")
        elif o.lifetime in (Lifetime.SUBGRAPH_INPUT, Lifetime.SUBGRAPH_OUTPUT):
            data = b"" if values is None else encode(np.asarray(values, o.type.element.dtype))
        else:
            data = o.data
        return {
            "type": o.type.name,
            "dims": list(o.dims if values is None else np.shape(values)),
            "scale": o.scale,
            "zero_point": o.zero_point,
            "lifetime": o.lifetime.name,
            "channel_scales": o.channel_scales and list(o.channel_scales),
            "channel_dim": o.channel_dim if o.channel_scales else None,
            "is_ignored": False,
            "data": None if data is None else base64.b64encode(data).decode(),
        }

    subgraphs = [
        {
            "operands": [operand(o, None if number else given.get(i)) for i, o in enumerate(graph.operands)],
            "operations": [
                {"type": op.type.name, "inputs": list(op.inputs), "outputs": list(op.outputs)}
                for op in graph.operations
            ],
            "input_indexes": list(graph.inputs),
            "output_indexes": list(graph.outputs),
        }
        for number, graph in enumerate(model.subgraphs)
    ]
    return {"name": name, "relaxed": model.relaxed, "expect_failure": False, "subgraphs": subgraphs, **fields}
