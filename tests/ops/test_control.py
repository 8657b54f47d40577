"""IF and WHILE."""

import re

import numpy as np
import pytest

from nnservice.errors import InvalidArgument, InvalidModel, MissedDeadline
from nnservice.model import Builder, Op, describe
from tests.ops.support import ALL, FLOAT32, NONE

COUNTER = ((1,), np.int32)


def graph(body, *types):
    """`body` takes a builder and one input of each type, and returns the outputs."""
    b = Builder()
    outputs = body(b, *(b.input(f"in{n}", *given) for n, given in enumerate(types)))
    return b.build(*(outputs if isinstance(outputs, tuple) else [outputs]))


def ints(*values):
    return np.array(values, np.int32)


def below(b, i, limit):
    return b.op(Op.LESS, i, limit, out=describe((1,), bool))


def following(b, i):
    return b.op(Op.ADD, i, [1], NONE)


@pytest.mark.parametrize("variant", [v for v in ALL if not v.late], ids=str)
def test_if_takes_the_branch_that_each_request_chooses(client, variant):
    def branch(op):
        b = Builder()
        x, y = (b.input(n, (2,), variant.dtype, scale=variant.scale, zero_point=variant.zero_point) for n in "xy")
        return b.build(b.op(op, x, y, NONE))

    b = Builder()
    flag = b.input("flag", (1,), bool)
    x = b.input("x", (2,), variant.dtype, scale=variant.scale, zero_point=variant.zero_point)
    y = b.constant(variant.encode([1, 2]), scale=variant.scale, zero_point=variant.zero_point)
    with client.prepare(b.build(z=b.op(Op.IF, flag, branch(Op.ADD), branch(Op.SUB), x, y))) as model:
        for flag, expected in (True, [6, 9]), (False, [4, 5]), (True, [6, 9]):
            assert variant.decode(model.run([np.array([flag]), variant.encode([5, 7])])["z"]).tolist() == expected


def test_if_needs_no_inputs_and_its_branches_may_differ_in_shape(client):
    ones, twos = graph(lambda b: b.op(Op.FILL, [1], 1.0)), graph(lambda b: b.op(Op.FILL, [3], 2.0))
    with client.prepare(graph(lambda b, flag: b.op(Op.NEG, b.op(Op.IF, flag, ones, twos)), ((1,), bool))) as model:
        assert model.run([[True]])["output_0"].tolist() == [-1]
        assert model.run([[False]])["output_0"].tolist() == [-2, -2, -2]


def test_while_carries_outputs_and_state_and_only_reads_the_rest(client):
    types = COUNTER, COUNTER, COUNTER  # the factorial, a counter, and its limit
    condition = graph(lambda b, _, i, n: below(b, i, n), *types)
    body = graph(lambda b, f, i, _: (b.op(Op.MUL, f, following(b, i), NONE), following(b, i)), *types)
    main = graph(lambda b, n: b.op(Op.WHILE, condition, body, [1], [0], n, out=describe(*COUNTER)), COUNTER)
    with client.prepare(main) as model:
        assert [model.run([ints(n)])["output_0"].tolist() for n in (0, 1, 5)] == [[1], [1], [120]]


def test_a_loop_may_slice_by_its_counter_and_grow_its_state(client):
    types = ((None,),), COUNTER, ((300,),)
    condition = graph(lambda b, _, i, __: below(b, i, [300]), *types)
    prepend = lambda b, done, i, x: b.op(Op.CONCATENATION, b.op(Op.SLICE, x, i, [1]), done, 0)  # noqa: E731
    body = graph(lambda b, done, i, x: (prepend(b, done, i, x), following(b, i)), *types)
    main = graph(lambda b, x: b.op(Op.WHILE, condition, body, [-1.0], [0], x, out=describe((None,))), types[2])
    with client.prepare(main) as model:
        result = model.run([np.arange(300, dtype=np.float32)], loop_timeout=15)["output_0"]
    assert result.tolist() == list(range(299, -2, -1))


def counting_loop(step):
    condition = graph(below, COUNTER, COUNTER)
    body = graph(step, COUNTER, COUNTER)
    return graph(lambda b, i, n: b.op(Op.WHILE, condition, body, i, n), COUNTER, COUNTER)


STUCK = counting_loop(lambda b, i, _: b.op(Op.ADD, i, [0], NONE))


def test_a_loop_stops_at_its_timeout_and_the_model_serves_on(client):
    with client.prepare(STUCK) as model:
        with pytest.raises(MissedDeadline, match=r"WHILE loop ran past its timeout of 0\.01 s"):
            model.run([ints(0), ints(1)], loop_timeout=0.01)
        assert model.run([ints(4), ints(1)])["output_0"].tolist() == [4]


def test_a_deadline_cancels_a_loop_inside_a_loop(client):
    inner = graph(below, COUNTER, COUNTER), graph(lambda b, i, _: b.op(Op.ADD, i, [0], NONE), COUNTER, COUNTER)
    with client.prepare(counting_loop(lambda b, i, n: b.op(Op.WHILE, *inner, i, n))) as model:
        with pytest.raises(MissedDeadline) as caught:
            model.run([ints(0), ints(1)], loop_timeout=15, timeout=0.1)
        assert "WHILE" not in str(caught.value)
        assert model.run([ints(1), ints(1)])["output_0"].tolist() == [1]


FLAG, VECTOR = ((1,), bool), ((2,),)
NEGATE = graph(lambda b, x: b.op(Op.NEG, x), VECTOR)


@pytest.mark.parametrize(
    ("body", "types", "message"),
    [
        (lambda b, c, x: b.op(Op.IF, c, NEGATE, NEGATE, x), [((2,), bool), VECTOR], "has shape [2], but must have [1]"),
        (lambda b, c, x: b.op(Op.IF, c, NEGATE, NEGATE, x, x), [FLAG, VECTOR], "has 1 inputs, but must have 2"),
        (lambda b, c, x: b.op(Op.IF, c, NEGATE, NEGATE, x), [FLAG, ((3,),)], "[3], but input 0 of subgraph 1 has [2]"),
        (
            lambda b, c, x: b.op(Op.IF, c, NEGATE, NEGATE, x, out=describe((2,), np.int32)),
            [FLAG, VECTOR],
            "has type TENSOR_INT32, but output 0 of subgraph 1 has TENSOR_FLOAT32",
        ),
        (lambda b, x: b.op(Op.WHILE, NEGATE, NEGATE, x), [VECTOR], "but must give one TENSOR_BOOL8[1]"),
    ],
)
def test_a_subgraph_must_fit_its_operation(client, body, types, message):
    with pytest.raises(InvalidModel, match=re.escape(message)):
        client.prepare(graph(body, *types))


def test_a_shape_that_a_subgraph_does_not_declare_is_refused_when_it_arrives(client):
    main = graph(lambda b, c, x: b.op(Op.IF, c, NEGATE, NEGATE, x), FLAG, (None,))
    with client.prepare(main) as model, pytest.raises(InvalidArgument, match=r"subgraph 1, input 0 .* shape \[3\]"):
        model.run([[True], FLOAT32.encode([1, 2, 3])])
