"""Libraries that are written for ONNX Runtime give the same results through the daemon."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.testbed


@pytest.fixture
def results(daemon):
    """Through the daemon, and in process."""

    def run(program, backend):
        command = [sys.executable, ROOT / "tools/testbeds/libraries.py", program, backend]
        environment = os.environ | {"NNSERVICE_TARGET": daemon.target}
        before = daemon.metric("nnservice_executions_total")
        result = json.loads(subprocess.check_output(command, stdin=subprocess.DEVNULL, env=environment))
        assert (daemon.metric("nnservice_executions_total") > before) == (backend == "nnservice")
        return result

    return lambda program: (run(program, "nnservice"), run(program, "onnxruntime"))


def test_rapidocr_reads_the_same_text(results):
    ours, theirs = results("rapidocr")
    assert [text for text, _ in ours] == [text for text, _ in theirs]
    assert [text.replace(" ", "") for text, _ in ours] == ["Invoice2041", "Total318.50"]
    assert_allclose([score for _, score in ours], [score for _, score in theirs], atol=1e-5)


def test_piper_speaks_the_same_samples(results):
    ours, theirs = results("piper")
    assert len(ours) > 10_000
    assert_allclose(ours, theirs, atol=1e-4)  # three steps of 16-bit audio


def test_a_scikit_learn_pipeline_gives_the_same_classes_and_probabilities(results):
    (labels, maps), (their_labels, their_maps) = results("skl2onnx")
    assert labels == their_labels
    assert maps == [pytest.approx(row, abs=1e-6) for row in their_maps]
