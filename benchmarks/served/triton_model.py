"""A model of Triton's Python backend. It is copied into the repository as model.py, beside its settings."""

import json
import sys
from pathlib import Path

SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
sys.path[:0] = SETTINGS["sys_path"]  # the backend's embedded Python knows of no venv

import bare  # noqa: E402
import triton_python_backend_utils as triton  # noqa: E402


class TritonPythonModel:
    def initialize(self, args):
        self.engine = bare.load(**SETTINGS["engine"])

    def execute(self, requests):
        inputs = [
            [triton.get_input_tensor_by_name(request, name).as_numpy() for name in SETTINGS["inputs"]]
            for request in requests
        ]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, SETTINGS["outputs"], outputs)))
            for outputs in bare.run_batch(self.engine, inputs)
        ]
