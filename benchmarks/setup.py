"""Install MLServer and make the models, all under .testbeds/. What is already there is kept."""

import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper, parser

from benchmarks.workloads import MODELS, TESTBEDS

# MLServer runs the very engines that we run.
ENGINES = [f"{name}=={version(name)}" for name in ("onnxruntime", "openvino", "ai-edge-litert")]
VENVS = {
    "mlserver": ["mlserver", *ENGINES],
    "export": ["torch==2.13.0", "transformers", "onnx"],
}
DOWNLOADS = {"minilm": "onnx/model.onnx", "minilm_int8": "onnx/model_quantized.onnx"}

# Each is a graph in ONNX's text form, and the shapes of its weights.
GRAPHS = {
    "mlp": (
        """(float[n, 64] x) => (float[n, 10] y) {
            a = Gemm(x, w1, b1)  b = Relu(a)  c = Gemm(b, w2, b2)  d = Relu(c)  y = Gemm(d, w3, b3)
        }""",
        {"w1": (64, 128), "b1": (128,), "w2": (128, 128), "b2": (128,), "w3": (128, 10), "b3": (10,)},
    ),
    "frame": ("(float[1, 3, 1080, 1920] x) => (float[1, 3, 1080, 1920] y) { y = Relu(x) }", {}),
    "image": ("(float[1, 3, 224, 224] x) => (float[1, 3, 224, 224] y) { y = Relu(x) }", {}),
    "lstm": (
        """(float[steps, 1, 80] x) => (float[steps, 1, 1, 192] y, float[1, 1, 192] last) {
            y, last = LSTM <hidden_size = 192> (x, w, r)
        }""",
        {"w": (1, 768, 80), "r": (1, 768, 192)},
    ),
    "ranker": (
        """(int64[n] user, int64[n] item, float[n, 13] dense) => (float[n, 1] score) {
            u = Gather(users, user)  i = Gather(items, item)  both = Mul(u, i)
            features = Concat <axis = 1> (u, i, both, dense)
            a = MatMul(features, w1)  b = Relu(a)  c = MatMul(b, w2)  score = Sigmoid(c)
        }""",
        {"users": (50_000, 32), "items": (50_000, 32), "w1": (109, 256), "w2": (256, 1)},
    ),
}


def install(name: str) -> Path:
    home = TESTBEDS / name
    if not (home / "bin" / "pip").exists():
        venv.create(home, with_pip=True, symlinks=True)
    subprocess.run([home / "bin" / "python", "-m", "pip", "install", "--quiet", *VENVS[name]], check=True)
    return home


def build(text: str, weights: dict[str, tuple[int, ...]]) -> onnx.ModelProto:
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> graph {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.1, shape).astype(np.float32), name))
    return model


def fetch_silero_vad() -> None:
    """Its wheel holds the model; its dependencies would bring PyTorch."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, "silero-vad"]
        subprocess.run(command, check=True)
        shutil.copyfile(Path(folder, "silero_vad", "data", "silero_vad.onnx"), MODELS / "silero_vad.onnx")


def main() -> None:
    MODELS.mkdir(parents=True, exist_ok=True)
    for name, graph in GRAPHS.items():
        onnx.save(build(*graph), MODELS / f"{name}.onnx")
    for name, file in DOWNLOADS.items():
        if not (MODELS / f"{name}.onnx").exists():
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), MODELS / f"{name}.onnx")
    if not (MODELS / "silero_vad.onnx").exists():
        fetch_silero_vad()
    subprocess.run([install("export") / "bin" / "python", Path(__file__).with_name("export.py"), MODELS], check=True)
    install("mlserver")


if __name__ == "__main__":
    main()
