import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from nnservice.cli import bench_measure, main
from tests.daemons import eventually
from tests.numerics import graphs


@pytest.fixture
def bench(daemon, tmp_path, monkeypatch, capsys):
    """Times the product of a [rows, inner] and an [inner, 3] matrix."""
    inputs = {"a": (TensorProto.FLOAT, ["rows", "inner"]), "b": (TensorProto.FLOAT, ["inner", 3])}
    nodes = [helper.make_node("MatMul", ["a", "b"], ["y"], "product")]
    monkeypatch.chdir(tmp_path)
    onnx.save(graphs.model(nodes, inputs, {"y": (TensorProto.FLOAT, ["rows", 3])}), "product.onnx")
    np.save("a.npy", np.ones((2, 5)))

    def run(arguments="", target=daemon.target, model="product.onnx"):
        status = main(["bench", model, "--target", target, "--seconds", "0.02", *arguments.split()])
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


@pytest.mark.parametrize("flags", ["", "--copy", "--engine auto", "--max-batch 4 --threads 1"])
def test_the_report_is_consistent(bench, flags):
    report = bench(f"--json --concurrency 1,3 {flags}")

    assert [row["clients"] for row in report["load"]] == [1, 3]
    for row in report["load"]:
        assert 0 < row["p50_us"] <= row["p90_us"] <= row["p99_us"] <= row["max_us"]
        assert 0 < row["per_second"] <= row["requests"] / 0.02
    assert list(report["breakdown_us"]) == ["transport", "queue", "conversion", "engine"]
    assert report["breakdown_us"]["transport"] > 0 < report["breakdown_us"]["engine"]


def test_text_report_over_tcp(bench, daemon):
    text = bench(target=daemon.tcp_target)

    assert "on onnxruntime, by bind with tensors in the messages" in text
    assert "p99 µs" in text


@pytest.mark.parametrize(
    ("arguments", "a", "b"),
    [
        ("", [1, 1], [1, 3]),
        ("--shape inner=4", [1, 4], [4, 3]),
        ("--shape a=6x7", [6, 7], [7, 3]),
        ("a=a.npy", [2, 5], [5, 3]),
    ],
)
def test_generated_inputs_fit_the_given_ones(bench, arguments, a, b):
    assert bench(f"{arguments} --json --concurrency 1")["inputs"] == {"a": f"float32{a}", "b": f"float32{b}"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shape batch=2", "the axes ['rows', 'inner']"),
        ("--shape b=2x4", "'b'"),
        ("--shape a=999999999x999999999", "too large to generate"),
        ("c=a.npy", "'c'"),
        ("--engine auto --tolerance 0.01", "real inputs"),
        ("--max-batch 4 --pad c=0", "no input 'c'"),
        ("--profile absent/trace.json", "cannot write"),
    ],
)
def test_mistakes_are_named(bench, arguments, message):
    assert message in bench(arguments)


@pytest.mark.parametrize(
    "arguments", ["--concurrency 0", "--concurrency 1,", "--seconds nan", "--shape a", "--shape rows=5..2", "--pad a"]
)
def test_senseless_flags_are_usage_errors(bench, arguments):
    with pytest.raises(SystemExit, match="2"):
        bench(arguments)


def test_a_range_of_lengths_is_sent_in_batches(bench):
    report = bench("--json --shape inner=4..32 --shape rows=2 --max-batch 8 --concurrency 1,8")

    assert report["inputs"] == {"a": "float32[2, 4..32]", "b": "float32[4..32, 3]"}
    assert (report["call"], report["warnings"]) == ("run", [])
    alone, together = report["load"]
    assert alone["mean_batch"] == alone["max_batch"] == 2
    assert 2 <= together["mean_batch"] <= together["max_batch"] <= 8


def test_a_served_model_is_timed_by_name_with_its_own_settings(bench, start_daemon, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "product.onnx").rename(tmp_path / "models" / "product.onnx")
    (tmp_path / "models" / "product.toml").write_text("max_batch = 8")
    daemon = start_daemon("--models", tmp_path / "models")
    eventually(lambda: daemon.status().ready)

    for target in (daemon.target, daemon.tcp_target):
        assert "mean 3.0, at most 3" in bench("--shape rows=3 --concurrency 1", target, "product")
    assert "needs the model's file" in bench("--max-batch 4", daemon.target, "product")
    assert "neither a file nor" in bench("", daemon.target, "absent")


def test_the_profile_is_a_trace_of_the_operations(bench, tmp_path):
    report = bench("--json --concurrency 1 --profile")

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {(event["ph"], event["cat"]) for event in events} == {("X", "MatMul")}
    assert list(report["profile_us"]) == ["MatMul"]


def test_bf16_is_reported_beside_float32(bench):
    report = bench("--json --concurrency 1 --precision bf16 --shape a=64x64")
    if isinstance(report, str) and ("bf16" in report or "not installed" in report):
        pytest.skip(report)

    assert report["float32"]["errors"]["y"]["relative"] < 2**-7


def test_error_figures():
    exact = np.float32([3, 4, np.inf])

    assert bench_measure.error(np.float32([3, 4.5, np.inf]), exact) == {"equal": False, "largest": 0.5, "relative": 0.1}
    assert bench_measure.error(exact, exact) == {"equal": True, "largest": 0, "relative": 0}
    assert bench_measure.error(np.float32([3, 4, 5]), exact) == {"equal": False, "largest": None, "relative": None}
    assert not bench_measure.error(np.int64([1]), np.int64([2]))["equal"]
