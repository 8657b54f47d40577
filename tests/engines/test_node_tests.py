"""ONNX's own operator tests, through the daemon. docs/engines.md gives the cause of each known failure."""

import json
import re
import subprocess
import sys

import pytest

from tools.export_node_tests import tensor_cases, write

KNOWN_FAILURES = re.compile(
    r"test_(bernoulli|training_dropout(_default)?(_mask)?$"
    r"|dft_inverse(_opset19)?$|geglu_tanh|sce_small_loss_float32_sum|attention_4d_causal_fp16$)"
)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.testbed)], ids=["sample", "all"])
def test_onnx_node_tests_pass(daemon, tmp_path, step):
    cases = sorted(tensor_cases(), key=lambda case: case.name)[::step]
    for case in cases:
        write(case, tmp_path / case.name)
    command = [sys.executable, "-m", "nnservice", "verify", "--json", "--target", daemon.target, tmp_path]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    for failure in report["failures"]:
        print(failure["name"], failure["fault"][:150])
    print(f"{report['passed']} of {len(cases)} node tests pass")
    assert report["passed"] + report["failed"] == len(cases) > 2000 / step
    assert [failure for failure in report["failures"] if not KNOWN_FAILURES.match(failure["name"])] == []
