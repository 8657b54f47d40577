import json
import lzma
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nnservice import errors
from nnservice.cli import main
from nnservice.client import PreparedModel
from nnservice.model import Builder, Op
from tests.model import graphs
from tests.model.graphs import as_case

X, Y = [[1, 2, 3], [-4, 5, 6]], [[2, 8, 18], [0, 35, 54]]
SUM = as_case("sum", graphs.arithmetic(), [X], [Y])
WRONG = as_case("wrong", graphs.arithmetic(), [X], [[[2, 8, 18.5], [0, 36, 54]]])
INVALID = as_case("invalid", graphs.with_operand(graphs.arithmetic(), 0, scale=1.0), [X], [Y], expect_failure=True)
ENDLESS = as_case("endless", graphs.counting(0.0), [[0]], [[0]], expect_failure=True)


@pytest.fixture
def verify(daemon, tmp_path, capsys):
    """Runs the command on a folder that holds the given cases, and returns its exit code and lines."""

    def run(cases, *flags, target=daemon.target):
        if cases:
            (tmp_path / "cases.jsonl.xz").write_bytes(lzma.compress("\n".join(map(json.dumps, cases)).encode()))
        code = main(["verify", str(tmp_path), *flags, *(["--target", target] if target else [])])
        return code, capsys.readouterr().out.splitlines()

    return run


def test_it_starts_a_daemon_of_its_own(verify, monkeypatch):
    monkeypatch.delenv("NNSERVICE_TARGET", raising=False)

    assert verify([SUM, INVALID, ENDLESS], target=None) == (0, ["3 passed, 0 failed"])


def test_a_failure_shows_the_worst_element(verify):
    code, (failure, last) = verify([SUM, WRONG])

    assert (code, last) == (1, "1 passed, 1 failed")
    assert re.match(
        r"FAILED wrong .*2 of 6 elements differ.*worst at \[1, 1\]: 35.0 .*expected 36.0.* ULPs apart", failure
    )


def test_every_path_runs_every_variation_that_applies(verify):
    b = Builder()
    x = b.input("x", (3,), np.uint8, scale=0.5, zero_point=100)
    quantized = as_case("relu", b.build(b.op(Op.RELU, x)), [[0, 100, 255]], [[100, 100, 255]])

    # Three variations of the first, four of the second and one of each other, on four paths.
    assert verify([SUM, quantized, INVALID, ENDLESS], "--paths", "all", "--variations", "all") == (
        0,
        ["36 passed, 0 failed"],
    )


def test_omitted_inputs_and_empty_outputs_take_every_path(verify):
    b = Builder()
    scores, order = b.input("scores", (1, 2)), b.input("order", (2,), np.int32)
    boxes = b.op(Op.BOX_WITH_NMS_LIMIT, scores, [[0.0, 0, 1, 1] * 2], [0], 0.5, -1, 0, 0.4, 1.0, 0.3)[1]
    model = b.build(boxes, b.op(Op.TRANSPOSE, scores, order))

    case = as_case("empty", model, [[[1, 0]], None], [np.empty((0, 4)), [[1], [0]]])
    assert verify([case], "--paths", "all") == (0, ["4 passed, 0 failed"])


def test_over_tcp_only_inline_bytes_can_travel(verify, daemon):
    assert verify([SUM], "--variations", "all", target=daemon.tcp_target) == (0, ["3 passed, 0 failed"])
    assert verify([SUM], "--paths", "ashmem", target=daemon.tcp_target) == (1, [])


def test_the_filter_chooses_by_name_and_no_case_is_a_failure(verify):
    assert verify([]) == (1, ["0 passed, 0 failed"])
    assert verify([SUM, WRONG], "-k", "^s") == (0, ["1 passed, 0 failed"])
    assert verify([SUM, WRONG], "-k", "neither") == (1, ["0 passed, 0 failed"])


def test_an_expected_failure_must_be_a_refusal(verify, monkeypatch):
    valid, finite = (
        {**SUM, "expect_failure": True},
        as_case("ends", graphs.counting(20.0), [[30]], [[30]], expect_failure=True),
    )
    assert verify([valid, finite])[1][-1] == "0 passed, 2 failed"

    def crash(*args, **options):
        raise errors.WorkerLost("the worker died")

    monkeypatch.setattr(PreparedModel, "run", crash)
    assert verify([valid]) == (1, ["FAILED sum [original, burst]: WorkerLost: the worker died", "0 passed, 1 failed"])


def test_damage_fails_only_the_cases_that_it_touches(verify, tmp_path):
    (tmp_path / "cut.jsonl.gz").write_bytes(b"\x1f\x8b")

    code, lines = verify([SUM, {"name": "bare"}, SUM], "--json")

    report = json.loads("".join(lines))
    assert (code, report["passed"], report["failed"]) == (1, 2, 2)
    assert "cases.jsonl.xz, line 2: has no 'subgraphs'" in report["failures"][0]["fault"]
    assert "cut.jsonl.gz, line 1: cannot be read" in report["failures"][1]["fault"]


def test_a_name_cannot_forge_a_line(verify):
    _, lines = verify([{**WRONG, "name": "\x1b[2J\n9 passed, 0 failed"}])

    assert len(lines) == 2
    assert lines[0].startswith(r"FAILED \x1b[2J\n9 passed")


def onnx_folder(folder, op, element, inputs, *outputs):
    """One data set for each of the outputs."""
    infos = [helper.make_tensor_value_info(name, element, ["n"]) for name in "ab"[: len(inputs)] + "y"]
    graph = helper.make_graph([helper.make_node(op, "ab"[: len(inputs)], "y")], "graph", infos[:-1], infos[-1:])
    folder.mkdir()
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]), folder / "model.onnx"
    )
    for number, output in enumerate(outputs):
        (data := folder / f"test_data_set_{number}").mkdir()
        for name, values in {**{f"input_{n}": x for n, x in enumerate(inputs)}, "output_0": output}.items():
            tensor = numpy_helper.from_array(np.array(values, helper.tensor_dtype_to_np_dtype(element)))
            (data / f"{name}.pb").write_bytes(tensor.SerializeToString())


def test_onnx_folders_take_every_path(verify, tmp_path):
    onnx_folder(tmp_path / "sub", "Sub", TensorProto.FLOAT, [[5, 7], [1, 2]], [4, 5], [4.003, 5])
    onnx_folder(tmp_path / "text", "Identity", TensorProto.STRING, [["a", "çb"]], ["a", "çb"])

    assert verify([], "--paths", "all") == (0, ["8 passed, 0 failed"])


def test_onnx_floats_have_a_tolerance_and_integers_none(verify, tmp_path):
    onnx_folder(tmp_path / "floats", "Neg", TensorProto.FLOAT, [[1]], [-1], [-1.01])
    onnx_folder(tmp_path / "integers", "Neg", TensorProto.INT32, [[10_000]], [-10_001])

    _, (floats, integers, _) = verify([])
    assert floats.startswith("FAILED floats [original, burst]: test_data_set_1, output 'y'")
    assert integers.startswith("FAILED integers")

    (tmp_path / "floats/data.json").write_text('{"rtol": 0.02}')
    assert verify([], "-k", "floats", "--engine", "reference") == (0, ["1 passed, 0 failed"])


def test_androids_networks_pass(verify, shared):
    assert verify([], str(shared / "networks")) == (0, ["6 passed, 0 failed"])
