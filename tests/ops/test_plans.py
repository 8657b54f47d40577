"""Shapes and settings that only a request decides, and tensors with no elements."""

import numpy as np
import pytest

from nnservice.engines import Options, open_onnx
from nnservice.engines.interface import nowhere
from nnservice.engines.nnapi import open_nnapi, plans
from nnservice.engines.nnapi.execution import Execution
from nnservice.model import Builder, Op
from nnservice.ops import graph, stages
from tests.ops.support import NONE, RELU, RELU1, RELU6, SAME


def floats(*values):
    return np.array(values, np.float32)


def late_activation():
    b = Builder()
    return b.build(y=b.op(Op.ADD, b.input("x", None), [1.0], b.input("activation", (), np.int32)))


def test_a_reusable_execution_follows_a_setting_that_changes_in_place(client):
    inputs = {"x": floats(-3, 8), "activation": np.int32(NONE)}
    with client.prepare(late_activation()) as model, model.bind(inputs) as execution:
        for activation, y in (NONE, [-2, 9]), (RELU6, [0, 6]), (RELU1, [-1, 1]), (NONE, [-2, 9]):
            execution.inputs["activation"][...] = activation
            execution.run()
            assert execution.outputs["y"].tolist() == y


def test_one_model_takes_any_rank_and_more_shapes_than_it_keeps_plans_for(client):
    with client.prepare(late_activation()) as model:
        for n in [*range(1, plans.MAX_SPECIALIZED + 10), 1]:
            x = np.full((n,) + (1,) * (n % 4), -2, np.float32)
            np.testing.assert_array_equal(model.run([x, np.int32(RELU)])["y"], np.zeros_like(x), strict=True)


def test_a_shape_may_be_computed_by_the_model(client):
    b = Builder()
    doubled = b.op(Op.MUL, b.input("n", (2,), np.int32), [2, 1], NONE)
    filled = b.op(Op.FILL, doubled, b.op(Op.RANK, b.input("x", None)))
    with client.prepare(b.build(y=b.op(Op.NEG, filled))) as model:
        assert model.run([[1, 3], floats([[0]])])["y"].tolist() == [[-3] * 3] * 2
        assert model.run([[2, 1], floats(0)])["y"].tolist() == [[-1]] * 4


def test_an_optional_input_may_come_in_one_request_and_not_the_next(client):
    b = Builder()
    with client.prepare(b.build(y=b.op(Op.SQUEEZE, b.input("x", (1, 2, 1)), b.input("axes", (1,), np.int32)))) as model:
        x = np.ones((1, 2, 1), np.float32)
        assert [model.run([x, axes])["y"].shape for axes in ([0], None, [2])] == [(2, 1), (2,), (1, 2)]


@pytest.mark.parametrize("count", [0, 2])
def test_an_empty_batch_flows_through_a_network(client, count):
    b = Builder()
    x = b.op(Op.SLICE, b.input("x", (2, 2, 2, 1)), [0, 0, 0, 0], b.input("size", (4,), np.int32))
    pooled = b.op(
        Op.MAX_POOL_2D, b.op(Op.CONV_2D, x, np.ones((1, 1, 1, 1)), [1.0], SAME, 1, 1, NONE), SAME, 2, 2, 2, 2, NONE
    )
    rows = b.op(Op.RESHAPE, pooled, [-1, 1])
    outputs = {
        "rows": rows,
        "joined": b.op(Op.CONCATENATION, rows, [[7.0]], 0),
        "padded": b.op(Op.PAD_V2, rows, [[1, 0], [0, 0]], 5.0),
        "sum": b.op(Op.REDUCE_SUM, rows, [0], False),
        "product": b.op(Op.REDUCE_PROD, rows, [0], False),
        "all": b.op(Op.REDUCE_ALL, b.op(Op.LESS, rows, [0.0]), [0], False),
    }
    with client.prepare(b.build(**outputs)) as model:
        results = model.run([np.full((2, 2, 2, 1), 2, np.float32), [count, -1, -1, -1]])
    assert results["rows"].shape == (count, 1)
    assert {name: result.ravel().tolist() for name, result in results.items()} == {
        "rows": [3] * count,
        "joined": [3] * count + [7],
        "padded": [5] + [3] * count,
        "sum": [3 * count],
        "product": [3**count],
        "all": [count == 0],
    }


def test_outputs_may_be_copies_of_inputs_of_constants_or_of_each_other(client):
    b = Builder()
    x = b.input("x", (2,))
    negated = b.op(Op.NEG, x)
    model = b.build(
        b.op(Op.RESHAPE, x, [2]), b.op(Op.RESHAPE, negated, [2]), negated, b.op(Op.REVERSE, [5.0, 6.0], [0])
    )
    with client.prepare(model) as prepared:
        assert [y.tolist() for y in prepared.run([floats(1, 2)]).values()] == [[1, 2], [-1, -2], [-1, -2], [6, 5]]


def test_a_graph_longer_than_one_segment(client):
    b = Builder()
    y = x = b.input("x", (1,))
    for _ in range(stages.MAX_SEGMENT + 1):
        y = b.op(Op.ADD, y, x, NONE)
    with client.prepare(b.build(y=y)) as model:
        assert model.run([floats(2)])["y"].tolist() == [2 * (stages.MAX_SEGMENT + 2)]


def test_plans_are_made_once_and_a_plain_graph_runs_with_nothing_of_ours_around_it():
    opened = []

    def counting(proto, options):
        opened.append(proto)
        return open_onnx(proto, options)

    b = Builder()
    session = open_nnapi(b.build(b.op(Op.NEG, b.input("x", (None,)))), Options(), counting)
    runs = [session.bind([np.ones(n, np.float32)], [nowhere]) for n in (2, 3, 2, 3)]

    assert len(opened) == 2
    assert not any(isinstance(run, Execution) for run in runs)
    assert [run()[0].sum() for run in runs] == [-2, -3, -2, -3]


def test_constants_too_large_for_a_protobuf_are_fed_as_inputs(monkeypatch):
    monkeypatch.setattr(graph, "_MAX_EMBEDDED", 100)
    b = Builder()
    model = b.build(b.op(Op.ADD, b.input("x", (1,)), np.arange(50.0), NONE))
    assert open_nnapi(model, Options(), open_onnx).run([floats(1)])[0].tolist() == list(range(1, 51))


def test_threads_the_optimised_graph_and_profiles_cover_every_stage():
    b = Builder()
    picked = b.op(Op.GATHER, b.op(Op.EXP, b.input("x", (3,))), 0, [2, 0])
    session = open_nnapi(b.build(b.op(Op.LOG, picked)), Options(), open_onnx).with_threads(2)
    x = floats(1, 2, 3)

    assert session.run([x])[0].tolist() == pytest.approx([3, 1])
    assert [node.kind for node in session.optimized()] == ["Exp", "GATHER", "Log"]
    events = session.profile([x], 2)
    assert [event["cat"] for event in events] == ["Exp", "Exp", "GATHER", "GATHER", "Log", "Log"]
    assert [event["ts"] for event in events] == sorted(event["ts"] for event in events)
