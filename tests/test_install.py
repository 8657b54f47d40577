"""Installed outside the checkout, it runs."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import graphs

ROOT = Path(__file__).resolve().parent.parent


def run(*command, **options):
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_client_needs_only_grpcio_protobuf_and_numpy():
    script = "import sys; from nnservice import Client, Model, fp16; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", script).split()}
    assert not loaded & {"onnx", "onnxruntime", "openvino", "ml_dtypes", "prometheus_client", "tqdm"}


@pytest.mark.testbed
@pytest.mark.timeout(600)
def test_it_runs_from_a_wheel_and_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    onnx.save(graphs.add(), tmp_path / "add.onnx")
    np.save(tmp_path / "x.npy", [1.0, 2.0])
    for source in (*tmp_path.glob("nnservice-*.whl"), f"git+{ROOT.as_uri()}"):
        run(programs / "pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
        printed = run(programs / "nnservice", "run", "add.onnx", "x=x.npy", "--json", cwd=tmp_path)
        assert json.loads(printed)["y"]["values"] == [2, 3]
        run(programs / "pip", "uninstall", "--quiet", "--yes", "nnservice")


def test_tests_and_benchmarks_do_not_import_each_other():
    for folder, other in (("tests", "benchmarks"), ("benchmarks", "tests")):
        pattern = re.compile(rf"^\s*(from|import) {other}\b", re.MULTILINE)
        assert [path for path in (ROOT / folder).rglob("*.py") if pattern.search(path.read_text())] == []
