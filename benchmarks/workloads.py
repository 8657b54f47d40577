"""The models that are timed, each with its inputs."""

import base64
import json
import lzma
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnservice import Model
from nnservice.numerics.elements import decode
from nnservice.testing import assert_close

ROOT = Path(__file__).resolve().parent.parent
TESTBEDS = ROOT / ".testbeds"
MODELS = TESTBEDS / "models"
NETWORKS = ROOT.parent / "shared" / "networks"
MLPERF_TINY = ("ad01_int8", "kws_ref_model", "vww_96_float", "pretrainedResnet")


@dataclass(frozen=True)
class Workload:
    title: str
    path: Path
    inputs: list[np.ndarray]
    tolerance: float = 1e-3
    """How far answers may differ, as a share of the largest: engines sum in different orders."""
    twin: Model | None = None
    """The same network as an NNAPI graph."""

    def check(self, actual: list[np.ndarray], expected: list[np.ndarray]) -> None:
        for got, want in zip(actual, expected, strict=True):
            quantized = want.itemsize == 1
            assert_close(got, want, atol=3 if quantized else self.tolerance * float(np.abs(want).max()))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(batch: int, length: int) -> list[np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20_000, (batch, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def ranked(count: int) -> list[np.ndarray]:
    return [*np.random.default_rng(0).integers(50_000, size=(2, count)), normal(count, 13)]


MLP = Workload("small MLP", MODELS / "mlp.onnx", [normal(1, 64)])
IMAGE = Workload("0.6 MB image", MODELS / "image.onnx", [normal(1, 3, 224, 224)])
FRAME = Workload("25 MB frame", MODELS / "frame.onnx", [normal(1, 3, 1080, 1920)])
RESNET = Workload("ResNet-50", MODELS / "resnet50.onnx", [normal(1, 3, 224, 224)])
MOBILENET = Workload("MobileNetV2", MODELS / "mobilenet_v2.onnx", [normal(1, 3, 224, 224)])
MINILM = Workload("MiniLM, 32 tokens", MODELS / "minilm.onnx", tokens(1, 32))
# Its activations are quantised as it runs, so one last bit can move a value by a whole step.
MINILM_INT8 = Workload("MiniLM int8, 32 tokens", MODELS / "minilm_int8.onnx", tokens(1, 32), tolerance=0.1)
SHORT_MINILM = Workload("MiniLM, 8 tokens", MINILM.path, tokens(1, 8))
STANDARD = [RESNET, MOBILENET, MINILM, MINILM_INT8]
UNTUNED = [
    Workload("DINOv2-small", MODELS / "dinov2_small.onnx", [normal(1, 3, 224, 224)]),
    Workload("MiniLM, 3 x 77 tokens", MINILM.path, tokens(3, 77)),
    Workload("LSTM, 50 steps", MODELS / "lstm.onnx", [normal(50, 1, 80)]),
    Workload("ranker, 300 rows", MODELS / "ranker.onnx", ranked(300)),
]


def networks() -> list[Workload]:
    """Each .tflite file that has a twin beside it: one NNAPI test case, whose inputs both forms are given."""
    found = []
    for path in sorted(NETWORKS.glob("*.tflite")):
        with lzma.open(path.with_suffix(".jsonl.xz"), "rt") as lines:
            case = json.loads(next(lines))
        twin, graph = Model.from_case(case), case["subgraphs"][0]
        operands = [graph["operands"][index] for index in graph["input_indexes"]]
        inputs = [
            decode(base64.b64decode(operand["data"]), spec.type, operand["dims"]).copy()
            for operand, spec in zip(operands, twin.inputs, strict=True)
        ]
        found.append(Workload(path.stem, path, inputs, twin=twin))
    return found
