import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Activation, Builder, Lifetime, Op, OperandType, describe
from tests.model import graphs

T = OperandType


def test_a_graph_of_unknown_batch_runs(client):
    b = Builder()
    hidden = b.op(Op.FULLY_CONNECTED, b.input("x", (None, 2)), [[1.0, 1.0], [1.0, -1.0]], [0.0, 0.5], Activation.RELU)
    values, places = b.op(Op.TOPK_V2, hidden, 1)

    with client.prepare(b.build(values=values, places=places)) as model:
        outputs = model.run({"x": np.float32([[1, 2], [3, -1]])})

    assert {name: array.tolist() for name, array in outputs.items()} == {"values": [[3], [4.5]], "places": [[0], [1]]}


def test_branches_nest(client):
    with client.prepare(graphs.branch(graphs.unary(Op.ABS), graphs.branch(otherwise=graphs.unary(Op.SQRT)))) as model:
        assert model.run([np.float32([-1, -4])])["y"].tolist() == [1, 4]
        assert model.run([np.float32([1, 4])])["y"].tolist() == [1, 2]


def test_a_saved_loop_runs(client, tmp_path):
    graphs.counting(3.0).save(tmp_path / "loop.nnapi")

    with client.prepare(tmp_path / "loop.nnapi") as model:
        assert model.run([np.float32([0])])["y"].tolist() == [12]


@pytest.mark.parametrize(("dtype", "scalar"), [(np.float32, T.FLOAT32), (np.float16, T.FLOAT16)])
def test_python_values_take_the_operations_float_type(dtype, scalar):
    b = Builder()
    x = b.input("x", (1,), dtype)

    _, *operands, _ = b.build(b.op(Op.ADD, x, 0.5, [0.5], None, 2, [2], True)).main.operands

    tensor = describe(None, dtype).type
    assert [operand.type for operand in operands] == [scalar, tensor, tensor, T.INT32, T.TENSOR_INT32, T.BOOL]
    assert operands[2].lifetime is Lifetime.NO_VALUE


def test_quantisation_that_the_specification_fixes_is_filled_in():
    b = Builder()
    x = b.input("x", (1, 1), np.int8, scale=0.5, zero_point=-3)
    y = b.op(Op.FULLY_CONNECTED, x, b.constant([[1]], np.int8, scale=0.25), [8], Activation.NONE, scale=2.0)

    model = b.build(y, b.op(Op.TANH, y), b.op(Op.LOGISTIC, y))

    assert model.main.operands[2].scale == 0.125
    assert [(spec.scale, spec.zero_point) for spec in model.outputs] == [(2, -3), (1 / 128, 0), (1 / 256, -128)]


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda b, x: b.constant([256], np.uint8, scale=1.0), "256 does not fit TENSOR_QUANT8_ASYMM"),
        (lambda b, x: b.constant([0.5], np.int32), "0.5 does not fit TENSOR_INT32"),
        (lambda b, x: b.constant([1e6], np.float16), "does not fit TENSOR_FLOAT16"),
        (lambda b, x: b.op(Op.RESHAPE, x, [2**40]), "does not fit TENSOR_INT32"),
        (lambda b, x: b.op(Op.ADD, x, [], 0), "at least one number"),
        (lambda b, x: b.input("z", (1,), np.complex64), "NNAPI has no complex64 operand"),
        (lambda b, x: Builder().op(Op.NEG, x), "operand of this builder"),
        (lambda b, x: b.op(Op.SPLIT, x, 0), "cannot tell the outputs of SPLIT"),
        (lambda b, x: b.build(x), "output 0 is already a SUBGRAPH_INPUT"),
    ],
)
def test_a_mistake_is_explained(mistake, text):
    b = Builder()

    with pytest.raises(errors.InvalidModel, match=text):
        mistake(b, b.input("x", (2,)))
