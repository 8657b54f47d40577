"""The same calls, by the unmodified client, on nnservice and on the real Triton."""

import contextlib

import pytest

from tests.open_inference.scenarios import DIFFERENCES, SCENARIOS
from tests.open_inference.support import ONNX_TYPES, refused

each_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)

# NVIDIA's wheel has only the Python backend, so the models are stated again: datatype, inputs and outputs.
TWINS = {
    "add": ("FP32", ["x"], {"y": "x + 1"}),
    "batched": ("FP32", ["x"], {"y": "x + 2"}),
    "subtract": ("FP32", ["a", "b"], {"difference": "a - b", "sum": "a + b"}),
    **{f"same_{name}": (name.replace("BYTES", "STRING"), ["x"], {"y": "x"}) for name in ONNX_TYPES if name != "BF16"},
}
PROGRAM = """
import sys
sys.path.insert(0, {packages!r})
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        given = [{{tensor.name(): tensor.as_numpy() for tensor in request.inputs()}} for request in requests]
        return [
            triton.InferenceResponse([triton.Tensor(name, eval(value, each)) for name, value in {outputs!r}.items()])
            for each in given
        ]
"""


@pytest.fixture(scope="module")
def real_triton(tmp_path_factory):
    from benchmarks.servers import Triton

    with contextlib.closing(Triton(tmp_path_factory.mktemp("triton"))) as triton:
        for name, (datatype, inputs, outputs) in TWINS.items():
            (version := triton.models / name / "1").mkdir(parents=True)
            (version / "model.py").write_text(PROGRAM.format(packages=str(triton.packages), outputs=outputs))
            batch, dims = (8, 2) if name == "batched" else (0, -1)
            lines = [f'backend: "python" max_batch_size: {batch}']
            for role, names in ("input", inputs), ("output", outputs):
                lines += [f'{role} {{ name: "{each}" data_type: TYPE_{datatype} dims: {dims} }}' for each in names]
            (version.parent / "config.pbtxt").write_text("\n".join(lines))
            triton.client.load_model(name)
        yield triton


@each_scenario
def test_nnservice(scenario, stock, address):
    scenario(stock, address)


@pytest.mark.testbed
@each_scenario
def test_triton(scenario, real_triton):
    scenario(real_triton.client, real_triton.address)


def expect(status):
    return contextlib.nullcontext() if status == "OK" else refused(status)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_our_side_of_a_difference(name, stock):
    call, ours, _ = DIFFERENCES[name]
    with expect(ours):
        call(stock)


@pytest.mark.testbed
@pytest.mark.parametrize("name", DIFFERENCES)
def test_tritons_side_of_a_difference(name, real_triton):
    call, _, theirs = DIFFERENCES[name]
    with expect(theirs):
        call(real_triton.client)
