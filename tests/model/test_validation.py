import math

import pytest

from nnservice import errors
from nnservice.model import Builder, Lifetime, Model, Op, Operand, OperandType, limits
from nnservice.model.validation import validate
from tests.model.graphs import (
    arithmetic,
    branch,
    convolution,
    counting,
    unary,
    with_graph,
    with_operand,
    with_operation,
)

T = OperandType
A, C, B = arithmetic(), convolution(), branch()
THEN = B.main.operations[-1].inputs[1]

BROKEN = {
    "the model has no main graph": Model(()),
    "the graph has no operations": with_graph(A, operations=()),
    "the graph has no outputs": with_graph(A, outputs=()),
    "operation 0 (ADD), input 0 (operand 0 'x'): has type 16, but operand types go from 0 to 15": with_operand(
        A, 0, type=T(16)
    ),
    "has lifetime 7, but lifetimes go from 0 to 6": with_operand(A, 0, lifetime=Lifetime(7)),
    "operation 1: has type 106, but operation types go from 0 to 105": with_operation(A, 1, type=Op(106)),
    "input 2 (operand 2): has rank 1, but INT32 is a scalar": with_operand(A, 2, dims=(1,)),
    "has scale 1.0, but the scale of TENSOR_FLOAT32 must be 0": with_operand(A, 0, scale=1.0),
    "has scale 0.0, but TENSOR_QUANT8_ASYMM needs a finite scale above 0": with_operand(C, 0, scale=0.0),
    "has scale nan, but": with_operand(C, 0, scale=math.nan),
    "has scale inf, but": with_operand(C, 0, scale=math.inf),
    "has scale -1.0, but TENSOR_INT32 needs": with_operand(C, 2, scale=-1.0),
    "has zero point 256, but the zero point of TENSOR_QUANT8_ASYMM must be from 0 to 255": with_operand(
        C, 0, zero_point=256
    ),
    "has zero point 1, but the zero point of TENSOR_INT32 must be 0": with_operand(C, 2, zero_point=1),
    "has no channel scales": with_operand(C, 1, channel_scales=None),
    "has channel scales, but TENSOR_QUANT8_ASYMM takes none": with_operand(C, 0, channel_scales=(1.0,)),
    "has channel dimension 4, but it must be below the rank, 4": with_operand(C, 1, channel_dim=4),
    "has 2 channel scales, but the extent of dimension 1 is 3": with_operand(C, 1, channel_dim=1),
    "has scale 0.0 for channel 1": with_operand(C, 1, channel_scales=(1.0, 0.0)),
    "is a constant of 11 bytes, but TENSOR_FLOAT32[3] takes 12": with_operand(A, 1, data=bytes(11)),
    "is a constant of 0 bytes": with_operand(A, 1, data=None),
    "is a constant TENSOR_FLOAT32[?], but": with_operand(A, 1, dims=(0,)),
    "is a constant TENSOR_FLOAT32[...], but": with_operand(A, 1, dims=()),
    "has a value, but its lifetime is SUBGRAPH_INPUT": with_operand(A, 0, data=bytes(24)),
    "whose size in bytes overflows 64 bits": with_operand(A, 3, dims=(2**31, 2**31, 4)),
    "operation 0 (ADD), input 1: is operand 6, but the graph has 6 operands": with_operation(A, 0, inputs=(0, 6, 2)),
    "graph input 0: is operand -1": with_graph(A, inputs=(-1,)),
    "graph input 1 (operand 0): is already input 0": with_graph(A, inputs=(0, 0)),
    "graph output 0 (operand 3): has lifetime TEMPORARY_VARIABLE, but must have": with_graph(A, outputs=(3,)),
    "has lifetime SUBGRAPH_INPUT, but is not among the graph's inputs": with_graph(A, inputs=()),
    "operation 0 (ADD), input 0 (operand 5): is read before it is written": with_operation(A, 0, inputs=(5, 1, 2)),
    "operation 1 (MUL), output 0 (operand 3): is already written by operation 0": with_operation(A, 1, outputs=(3,)),
    "output 0 (operand 1): has lifetime CONSTANT_COPY, but an operation writes only": with_operation(
        A, 0, outputs=(1,)
    ),
    "operand 5: has lifetime SUBGRAPH_OUTPUT, but no operation writes it": with_operation(A, 1, outputs=()),
    "operands 0 and 5 are both named 'x'": with_operand(A, 5, name="x"),
    "both named 'output_0'": with_operand(unary(Op.NEG), 0, name="output_0"),
    "but both or neither must be SUBGRAPH": with_operand(B, THEN, lifetime=Lifetime.NO_VALUE),
    "refers to subgraph 3, but the model has 2": with_operand(B, THEN, subgraph=3),
    "refers to subgraph 0": with_operand(B, THEN, subgraph=0),
    "refers to subgraph 1, but has type INT32": with_operand(A, 2, subgraph=1),
    "subgraph 2, operation 0 (EXP), input 0 (operand 0 'x'): has zero point": with_operand(B, 0, 2, zero_point=1),
    "in a cycle (1 -> 1)": with_operand(branch(B), THEN, 1, subgraph=1),
}


@pytest.mark.parametrize("model", [A, C, B, branch(B, B), counting(1.0)])
def test_a_valid_model_passes(model):
    assert validate(model) is None


@pytest.mark.parametrize("text", BROKEN)
def test_a_broken_rule_is_named(text):
    with pytest.raises(errors.InvalidModel) as caught:
        validate(BROKEN[text])

    assert text in str(caught.value)


def nested(depth):
    return branch(nested(depth - 1)) if depth else unary(Op.NEG)


def test_nesting_is_allowed_up_to_its_limit():
    validate(nested(limits.MAX_NESTING))

    with pytest.raises(errors.ResourceExhausted, match="nest more than 16 deep"):
        validate(nested(limits.MAX_NESTING + 1))


def test_a_subgraph_counts_at_each_use():
    model = unary(Op.NEG)
    for _ in range(6):
        b = Builder()
        x = b.input("x", (2,))
        model = b.build(b.op(Op.IF, [True], model, unary(Op.NEG), x))
        model = with_operation(model, 0, inputs=model.main.operations[0].inputs * 10)

    with pytest.raises(errors.ResourceExhausted, match="counting a subgraph at each use"):
        validate(model)


@pytest.mark.parametrize(
    ("model", "text"),
    [
        (with_operand(A, 3, dims=(2**20, 0, 2**18)), "takes 1099511627776 bytes, but the limit for a tensor is 1000"),
        (with_operand(A, 3, dims=(1,) * 33), "has rank 33, but the limit is 32"),
        (with_graph(A, operands=(Operand(T.INT32),) * 1_000_001), "1000001 operands, but the limit is 1000000"),
        (with_graph(A, operations=A.main.operations * 100_001), "200002 operations"),
        (Model(A.subgraphs * 10_001), "10001 subgraphs"),
    ],
    ids=["terabyte", "rank", "operands", "operations", "subgraphs"],
)
def test_a_model_past_a_limit_is_refused(model, text):
    with pytest.raises(errors.ResourceExhausted, match=text):
        validate(model, 1000)
