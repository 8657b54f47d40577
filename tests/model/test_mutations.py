"""The ways in which Android's driver tests break a valid model, at random places. The daemon must refuse each."""

import random
from dataclasses import replace

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Lifetime, Location, Op, Operand, OperandType
from tests.model import graphs
from tests.model.graphs import put, with_graph, with_operand, with_operation

T = OperandType
MODELS = [graphs.arithmetic(), graphs.convolution(), graphs.branch(), graphs.counting(1.0)]
ZERO_POINTS = {T.TENSOR_QUANT8_ASYMM: (-1, 256)}

# Each takes a model and the number of one of its subgraphs, and yields every such mutant.


def each_operand(change):
    def mutate(model, n):
        for index, operand in enumerate(model.subgraphs[n].operands):
            yield from (with_operand(model, index, n, **fields) for fields in change(operand))

    return mutate


def each_operation(change):
    def mutate(model, n):
        graph = model.subgraphs[n]
        for index, operation in enumerate(graph.operations):
            yield from (with_operation(model, index, n, **fields) for fields in change(operation, graph))

    return mutate


def reordered(model, n):
    operations = model.subgraphs[n].operations
    for index, operation in enumerate(operations):
        if any(set(earlier.outputs) & set(operation.inputs) for earlier in operations[:index]):
            yield with_graph(model, n, operations=(operation, *put(operations, index)))


def repeated(times):
    def mutate(model, n):
        operations = model.subgraphs[n].operations
        return (with_graph(model, n, operations=put(operations, i, *[op] * times)) for i, op in enumerate(operations))

    return mutate


def removed_operand(model, n):
    graph = model.subgraphs[n]
    for gone in range(len(graph.operands)):

        def renumber(indexes, gone=gone):
            return tuple(index - (index > gone) for index in indexes if index != gone)

        operations = tuple(
            replace(op, inputs=renumber(op.inputs), outputs=renumber(op.outputs)) for op in graph.operations
        )
        yield with_graph(
            model,
            n,
            operands=put(graph.operands, gone),
            operations=operations,
            inputs=renumber(graph.inputs),
            outputs=renumber(graph.outputs),
        )


def added(side, operand):
    def mutate(model, n):
        graph = model.subgraphs[n]
        grown = with_graph(model, n, operands=(*graph.operands, operand))
        for index, operation in enumerate(graph.operations):
            yield with_operation(grown, index, n, **{side: (*getattr(operation, side), len(graph.operands))})

    return mutate


def boundary(model, n):
    graph = model.subgraphs[n]
    for side in ("inputs", "outputs"):
        indexes = getattr(graph, side)
        for wrong in (indexes[1:], indexes * 2, (*indexes, 1), (*indexes[1:], len(graph.operands))):
            yield with_graph(model, n, **{side: wrong})


def subgraph_cycle(model, n):
    operands = (*model.subgraphs[n].operands, Operand(T.SUBGRAPH, lifetime=Lifetime.SUBGRAPH, subgraph=n))
    yield with_graph(model, n, operands=operands)


def unfit_type(operand):
    """A type that is sound by itself, but that no operation of these models takes."""
    if operand.type is not T.SUBGRAPH:
        kind = T.TENSOR_QUANT16_ASYMM if operand.type.is_tensor else T.UINT32
        data = operand.data and bytes(kind.element.nbytes(operand.dims))
        yield {"type": kind, "scale": float(kind.is_quantized), "zero_point": 0, "channel_scales": None, "data": data}


def other_lifetimes(operand):
    others = set(Lifetime) - {operand.lifetime} - ({Lifetime.CONSTANT_REFERENCE} if operand.data else set())
    return ({"lifetime": lifetime} for lifetime in sorted(others))


def channel_scales(operand):
    scales = operand.channel_scales
    wrong = (None, scales[1:], (0.0, *scales[1:]), (-1.0, *scales[1:])) if scales else ((1.0,),)
    return ({"channel_scales": scales} for scales in wrong)


def indexes_set_to(value):
    return each_operation(
        lambda op, graph: (
            {side: put(getattr(op, side), position, value(op, graph))}
            for side in ("inputs", "outputs")
            for position in range(len(getattr(op, side)))
            if getattr(op, side)[position] != value(op, graph)
        )
    )


MUTATIONS = {
    "read before written": reordered,
    "written twice": repeated(2),
    "operation removed": repeated(0),
    "cycle": indexes_set_to(lambda op, graph: graph.outputs[0]),
    "index out of range": indexes_set_to(lambda op, graph: len(graph.operands)),
    "operand type outside its enum": each_operand(lambda o: ({"type": T(n)} for n in (-1, 16, 10_000))),
    "lifetime outside its enum": each_operand(lambda o: ({"lifetime": Lifetime(n)} for n in (-1, 7))),
    "operation outside its enum": each_operation(lambda op, graph: ({"type": Op(n)} for n in (-1, 106, 10_000))),
    "scalar with a rank": each_operand(lambda o: [] if o.type.is_tensor else [{"dims": (1,)}]),
    "forbidden scale": each_operand(
        lambda o: [{"scale": -1.0}, *[{"scale": float(not o.scale)}] * (o.type is not T.TENSOR_INT32)]
    ),
    "forbidden zero point": each_operand(lambda o: ({"zero_point": n} for n in ZERO_POINTS.get(o.type, (-1, 1)))),
    "contradictory lifetime": each_operand(other_lifetimes),
    "type that does not fit": each_operand(unfit_type),
    "operand removed": removed_operand,
    "operation input removed": each_operation(
        lambda op, graph: ({"inputs": put(op.inputs, n)} for n in range(len(op.inputs)))
    ),
    "operation output removed": each_operation(lambda op, graph: [{"outputs": ()}]),
    "operation input added": added("inputs", Operand(T.UINT32, lifetime=Lifetime.CONSTANT_COPY, data=bytes(4))),
    "operation output added": added("outputs", Operand(T.TENSOR_FLOAT32)),
    "graph input or output changed": boundary,
    "constant of another length": each_operand(
        lambda o: [{"data": o.data + b"\0"}, {"data": o.data[1:]}] if o.data else []
    ),
    "overflowing dimensions": each_operand(lambda o: [{"dims": (2**32 - 1,) * 4}]),
    "channel scales": each_operand(channel_scales),
    "subgraph cycle": subgraph_cycle,
}


def mutants(name):
    return [mutant for model in MODELS for n in range(len(model.subgraphs)) for mutant in MUTATIONS[name](model, n)]


@pytest.mark.parametrize("model", MODELS)
def test_the_models_are_valid_to_begin_with(client, model):
    assert all(answer.supported for answer in client.supported_operations(model))
    client.prepare(model).close()


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutant_is_refused(client, name):
    first, *rest = random.Random(name).sample(mutants(name), 5)

    with pytest.raises(errors.InvalidArgument):
        client.supported_operations(first)
    for mutant in rest:
        with pytest.raises(errors.InvalidArgument):
            client.prepare(mutant)


def test_a_constant_must_lie_inside_the_weights(client):
    weights = {"weights": np.array([0, 4, 5, 6], "<f4").tobytes()}

    def prepare(offset, length):
        return client.prepare(with_operand(MODELS[0], 1, data=None, location=Location(offset, length)), files=weights)

    with prepare(4, 12) as model:
        assert model.run([np.ones((2, 3))])["y"].tolist() == [[5, 6, 7]] * 2
    for offset, length in [(5, 12), (4, 8), (2**64 - 8, 12)]:
        with pytest.raises(errors.InvalidModel, match="operand 1"):
            prepare(offset, length)


def test_a_tiny_model_cannot_claim_a_terabyte(client):
    with pytest.raises(errors.ResourceExhausted, match="takes 1099511627776 bytes"):
        client.prepare(with_operand(MODELS[0], 0, dims=(2**19, 2**19)))
