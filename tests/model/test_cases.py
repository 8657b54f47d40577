import bz2
import gzip
import json
import lzma
from dataclasses import replace

import numpy as np
import pytest

from nnservice import errors
from nnservice.model import Builder, Model, Op, OperandType, conformance
from nnservice.model.cases import Case, read_cases
from tests.model import graphs

X = np.float32([[1, 2, 3], [-4, 5, 6]])
Y = np.float32([[2, 8, 18], [0, 35, 54]])
SUM = graphs.as_case("sum", graphs.arithmetic(), [X], [Y])
LINE = json.dumps(SUM).encode() + b"\n"


@pytest.mark.parametrize(
    ("suffix", "pack"), [("", bytes), (".xz", lzma.compress), (".gz", gzip.compress), (".bz2", bz2.compress)]
)
def test_a_file_may_be_compressed(tmp_path, suffix, pack):
    path = tmp_path / f"cases.jsonl{suffix}"
    path.write_bytes(pack(LINE + b"\n" + LINE))

    first, _ = read_cases(path)

    assert (first.name, first.inputs[0].tolist(), first.expected[0].tolist()) == ("sum", X.tolist(), Y.tolist())


def test_a_model_needs_no_input_or_expected_values():
    model = graphs.branch()
    case = graphs.as_case("branch", model, [None], [None])
    del case["subgraphs"][0]["operands"][0]["data"]

    assert [o.subgraph for o in Model.from_case(case).main.operands] == [o.subgraph for o in model.main.operands]


def test_no_data_is_an_omitted_input_or_an_empty_output():
    case = Case.of(graphs.as_case("empty", graphs.arithmetic(), [None], [np.empty((0, 3))]))

    assert (case.inputs, case.expected[0].shape) == ((None,), (0, 3))


@pytest.mark.parametrize(
    ("old", "new", "text"),
    [
        (b'"sum"', b"sum", "is not JSON"),
        (LINE, b"[]", "is a list, but must be an object"),
        (LINE, b"[" * 100_000, "is not JSON"),
        (b'"name"', b'"title"', "has no 'name'"),
        (b'"MUL"', b'"TIMES"', r"subgraphs\[0\]: operations\[1\]: 'type' is 'TIMES'"),
        (b"[3]", b'["3"]', r"subgraphs\[0\]: operands\[1\]: 'dims' has '3' where"),
        (b'"AQAAAA=="', b'"AQA*"', r".*operands\[2\]: 'data' is not base64"),
        (b"[2, 3]", b"[2, 4]", r".*operands\[0\]: has 24 bytes, but float32\[2, 4\] takes 32"),
        (b'"output_indexes": [5]', b'"output_indexes": [6]', ".*lists operand 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_line_is_located(tmp_path, old, new, text):
    (tmp_path / "bad.jsonl").write_bytes(LINE + LINE.replace(old, new))

    with pytest.raises(errors.InvalidModel, match=rf"bad\.jsonl, line 2: {text}"):
        list(read_cases(tmp_path / "bad.jsonl"))


@pytest.mark.parametrize("content", [lzma.compress(LINE)[:-40], LINE], ids=["cut short", "not compressed"])
def test_a_damaged_archive_is_named(tmp_path, content):
    (tmp_path / "bad.jsonl.xz").write_bytes(content)

    with pytest.raises(errors.InvalidArgument, match=r"bad\.jsonl\.xz, line 1: cannot be read"):
        list(read_cases(tmp_path / "bad.jsonl.xz"))


def quantized_case(op=Op.RELU, name="relu"):
    b = Builder()
    x = b.input("x", (2,), np.uint8, scale=0.5, zero_point=100)
    model = b.build(b.op(op, x, b.constant([0, 255], np.uint8, scale=1.0, zero_point=3)))
    return Case.of(graphs.as_case(name, model, [[0, 200]], [[100, 200]]))


def test_the_tolerance_follows_the_case():
    case = Case.of(SUM)
    relaxed = replace(case, model=replace(case.model, relaxed=True))
    halved = replace(case, model=graphs.with_operand(case.model, 3, type=OperandType.TENSOR_FLOAT16))
    near, far = Y + np.float32(0.004), Y + np.float32(0.006)

    assert not any(conformance.fault(c, [near]) for c in (relaxed, halved, replace(case, ignored=frozenset({0}))))
    assert "6 of 6 elements differ" in conformance.fault(case, [near])
    assert "worst at [1, 0]" in conformance.fault(relaxed, [far])
    assert conformance.fault(quantized_case(), [np.uint8([102, 200])])
    assert not conformance.fault(quantized_case(name="a_mobilenet"), [np.uint8([103, 200])])


def test_even_an_ignored_output_must_have_its_shape():
    case = replace(Case.of(SUM), ignored=frozenset({0}))

    assert conformance.fault(case, [Y.T]) == "output 0: the shape is [3, 2], expected [2, 3]"


def test_samples_are_judged_by_their_shares():
    b = Builder()
    model = b.build(b.op(Op.RANDOM_MULTINOMIAL, b.input("logits", (1, 2)), 4, [1, 2]))
    case = Case.of(graphs.as_case("draw", model, [np.log([[1, 3]])], [[[0] * 4]], multinomial_tolerance=0.1))

    assert not conformance.fault(case, [np.int32([[1, 0, 1, 1]])])
    assert "has 0.5000 of the samples" in conformance.fault(case, [np.int32([[1, 0, 0, 1]])])
    assert "not one of the 2 classes" in conformance.fault(case, [np.int32([[1, 0, 1, 2]])])


def test_dynamic_outputs_keep_only_their_rank():
    loop = Case.of(graphs.as_case("loop", graphs.counting(1.0), [[0]], [[10]]))

    assert conformance.dynamic_outputs(Case.of(SUM)).model.outputs[0].shape == ("", "")
    assert conformance.dynamic_outputs(loop) is None
    assert conformance.dynamic_outputs(replace(Case.of(SUM), expect_failure=True)) is None
    assert conformance.insufficient_buffer(replace(Case.of(SUM), expected=(np.uint8([1]),))) is None


def test_signed_coupling_moves_every_unsigned_value():
    signed = conformance.signed_coupling(quantized_case())

    assert [(o.type, o.zero_point) for o in signed.model.main.operands] == [
        (OperandType.TENSOR_QUANT8_ASYMM_SIGNED, zero_point) for zero_point in (-28, -125, -28)
    ]
    assert signed.model.main.operands[1].value.tolist() == [-128, 127]
    assert (signed.inputs[0].tolist(), signed.expected[0].tolist()) == ([-128, 72], [-28, 72])
    assert conformance.signed_coupling(quantized_case(Op.PAD_V2)) is None
    assert conformance.signed_coupling(Case.of(SUM)) is None
