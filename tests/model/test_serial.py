import json

import numpy as np
import pytest
from onnx import helper

from nnservice import errors
from nnservice.memory.sealed import MAIN, WEIGHTS, SealedFile, close_files
from nnservice.model import Builder, Lifetime, Location, Model, Op, Operand, OperandType, Operation, Subgraph, is_nnapi
from nnservice.v1.graph_pb2 import Graph
from tests.model import graphs

T = OperandType

# Put together from protobuf's encoding rules. Every later release must read these bytes as the model below.
VERSION_1 = bytes.fromhex(
    "c83e 01"  # version
    "d23e 44"  # the main graph
    "0a12 080e 12020102 1801 250000003f 2805 520178"  # operand 0
    "0a15 080b 12020101 1803 3208 0801 120400000040 3a0107"  # operand 1
    "0a06 080f 1806 4801"  # operand 2
    "1209 0860 12020102 1a0100"  # the operation
    "1a0100 220102"  # inputs and outputs
    "d23e 00"  # an empty subgraph
    "d83e 01"  # relaxed
)


def round_trip(pieces):
    files = {name: SealedFile.of(parts) for name, parts in pieces.items()}
    try:
        return Model.from_files(files)
    finally:
        close_files(files)


def test_version_1_stays_readable(tmp_path):
    per_channel = T.TENSOR_QUANT8_SYMM_PER_CHANNEL
    operands = (
        Operand(T.TENSOR_QUANT8_ASYMM_SIGNED, (1, 2), Lifetime.SUBGRAPH_INPUT, 0.5, -3, name="x"),
        Operand(per_channel, (1, 1), Lifetime.CONSTANT_COPY, channel_scales=(2.0,), channel_dim=1, data=b"\x07"),
        Operand(T.SUBGRAPH, lifetime=Lifetime.SUBGRAPH, subgraph=1),
    )
    model = Model((Subgraph(operands, (Operation(Op.IF, (1, 2), (0,)),), (0,), (2,)), Subgraph((), (), (), ())), True)
    (tmp_path / "old.nnapi").write_bytes(VERSION_1)

    assert Model.load(tmp_path / "old.nnapi") == model
    assert is_nnapi(VERSION_1)


@pytest.mark.parametrize("make", [graphs.arithmetic, graphs.convolution, graphs.branch])
def test_a_model_survives_both_forms(make, tmp_path):
    make().save(tmp_path / "model.nnapi")

    assert round_trip(make().to_files()) == make()
    assert Model.load(tmp_path / "model.nnapi") == make()
    assert round_trip({MAIN: [(tmp_path / "model.nnapi").read_bytes()]}) == make()


def test_large_constants_are_aligned_in_the_weights_and_not_copied():
    b = Builder()
    model = b.build(b.op(Op.ADD, np.ones(33, np.float32), np.full(33, 2, np.float32), 0))

    files = model.to_files()

    assert files[WEIGHTS][0].obj is model.main.operands[0].data
    assert b"".join(files[WEIGHTS]) == b"\0\0\x80\x3f" * 33 + bytes(60) + b"\0\0\0\x40" * 33


def located(offset, length):
    return graphs.with_operand(graphs.arithmetic(), 1, data=None, location=Location(offset, length)).to_files()


def test_a_constant_may_lie_anywhere_in_weights_that_the_caller_supplies():
    weights = b"!" + np.array([4, 5, 6], "<f4").tobytes()

    assert round_trip({**located(1, 12), WEIGHTS: [weights]}).main.operands[1].value.tolist() == [4, 5, 6]


@pytest.mark.parametrize(("offset", "length"), [(1, 12), (13, 0), (2**64 - 4, 12), (4, 2**64 - 1)])
def test_a_range_outside_the_weights_is_refused(offset, length):
    with pytest.raises(errors.InvalidModel, match=f"operand 1: lies at bytes {offset} to .* weights have 12"):
        round_trip({**located(offset, length), WEIGHTS: [bytes(12)]})


def test_missing_weights_are_named():
    with pytest.raises(errors.MissingFiles) as caught:
        round_trip(located(0, 12))

    assert caught.value.names == (WEIGHTS,)


def test_numbers_outside_the_enumerations_survive():
    model = graphs.with_operation(graphs.arithmetic(), 0, type=Op(10_000))
    model = graphs.with_operand(model, 0, type=T(-1), lifetime=Lifetime(7), channel_scales=(), data=b"")

    assert round_trip(model.to_files()) == model


@pytest.mark.parametrize("change", [{"dims": (-1,)}, {"dims": (2**32,)}, {"zero_point": 2**31}, {"scale": "big"}])
def test_what_the_format_cannot_hold_is_an_invalid_model(change):
    with pytest.raises(errors.InvalidModel, match="operand 3: a field does not fit"):
        graphs.with_operand(graphs.arithmetic(), 3, **change).to_files()


@pytest.mark.parametrize(
    ("content", "error", "text"),
    [
        (VERSION_1[:-9], errors.InvalidModel, r"model\.nnapi: the NNAPI model is damaged"),
        (VERSION_1[3:], errors.InvalidModel, "no format version"),
        (b"\xc8\x3e\x02", errors.Unsupported, "version 2, but this release reads up to 1"),
        (None, errors.InvalidArgument, "cannot read .* No such file"),
    ],
    ids=["cut short", "no version", "newer", "absent"],
)
def test_an_unreadable_file_says_why(tmp_path, content, error, text):
    if content:
        (tmp_path / "model.nnapi").write_bytes(content)

    with pytest.raises(error, match=text):
        Model.load(tmp_path / "model.nnapi")


def test_a_graph_is_recognised_whichever_field_comes_first():
    others = [
        helper.make_model(helper.make_graph([], "g", [], [])).SerializeToString(),
        b"\x1c\0\0\0TFL3",
        b"<?xml",
        b"",
    ]

    assert all(is_nnapi(VERSION_1[start:]) for start in (0, 3, len(VERSION_1) - 3))
    assert not any(map(is_nnapi, others))


def test_the_proto_has_the_same_enumerations():
    assert dict(Graph.Operation.Type.items()) == Op.__members__
    assert dict(Graph.Operand.Type.items()) == T.__members__
    assert dict(Graph.Operand.Lifetime.items()) == {f"LIFETIME_{member}": member for member in Lifetime}


def test_the_enumerations_are_androids(shared):
    android = json.loads((shared / "cts/enums.json").read_text())

    assert [android[name] for name in ("OperationType", "OperandType", "OperandLifeTime")] == [
        members.__members__ for members in (Op, T, Lifetime)
    ]


def test_unnamed_inputs_and_outputs_are_numbered():
    model = graphs.with_operand(graphs.unary(Op.NEG), 0, name="", dims=(0, 2))

    assert [(spec.name, spec.shape, spec.optional) for spec in model.inputs + model.outputs] == [
        ("input_0", ("", 2), True),
        ("output_0", (2,), False),
    ]
