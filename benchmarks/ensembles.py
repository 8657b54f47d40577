"""Ensembles of three steps on nnservice and on native Triton, in turns: `python -m benchmarks.ensembles`.

It needs h2load, and TRITONSERVER set to a server that has the C++ ONNX Runtime backend.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from tritonclient.grpc import InferInput

from benchmarks import h2load
from benchmarks.servers import Daemon, Server, Triton

# Each has its elements, the calls in flight, and the ratio that it should reach.
WORK = {
    "small": (48, 32, 2.0),
    "small, one at a time": (48, 1, None),
    "0.6 MB": (150_528, 4, 1.0),
    "25 MB": (6_220_800, 2, 1.0),
}
STEPS = ("y = Add(x, x)", "y = Relu(x)", "y = Neg(x)")
ROUNDS, SECONDS = 3, 1
THREADS = 'parameters { key: "intra_op_thread_count" value { string_value: "1" } }'
# Triton is timed with each of these, and its best counts.
TRITON_SETTINGS = {
    "two": f"instance_group {{ count: 2 kind: KIND_CPU }} {THREADS}",
    "batched": f"instance_group {{ count: 1 kind: KIND_CPU }} {THREADS} dynamic_batching {{}}",
}


def write_ensemble(models: Path, name: str, size: int, settings: str) -> None:
    tensors = "max_batch_size: 32 " + " ".join(
        f'{role} {{ name: "{tensor}" data_type: TYPE_FP32 dims: {size} }}'
        for role, tensor in (("input", "x"), ("output", "y"))
    )
    names, steps = ["x", "first", "second", "y"], ""
    for n, body in enumerate(STEPS):
        (folder := models / f"{name}_{n}" / "1").mkdir(parents=True)
        text = f'<ir_version: 9, opset_import: ["": 19]> g (float[N, {size}] x) => (float[N, {size}] y) {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
        (folder.parent / "config.pbtxt").write_text(f'backend: "onnxruntime" {tensors} {settings}')
        maps = f'input_map {{ key: "x" value: "{names[n]}" }} output_map {{ key: "y" value: "{names[n + 1]}" }}'
        steps += f'step {{ model_name: "{name}_{n}" model_version: -1 {maps} }} '
    (models / name / "1").mkdir(parents=True)
    (models / name / "config.pbtxt").write_text(f'platform: "ensemble" {tensors} ensemble_scheduling {{ {steps} }}')


def load(server: Server, name: str, size: int, settings: str) -> h2load.Target:
    """Serve the ensemble, and check its answer."""
    if not (server.models / name).exists():
        write_ensemble(server.models, name, size, settings)
        server.client.load_model(name)
    x = np.random.default_rng(0).standard_normal((1, size), np.float32)
    given = InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    np.testing.assert_array_equal(server.client.infer(name, [given]).as_numpy("y"), -np.maximum(2 * x, 0))
    return h2load.model_infer(server.address, name, x, x.nbytes)


def main() -> None:
    print("| Three steps | In flight | nnservice, calls a second | Triton | Ratio | Target |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(closing(Daemon(home / "ours", "--models", home / "ours/models")))
        triton = stack.enter_context(closing(Triton(home / "triton")))
        for title, (size, flight, target) in WORK.items():
            if sys.argv[1:] and title not in sys.argv[1:]:
                continue
            runs = [load(ours, f"e{size}", size, "")]
            runs += [load(triton, f"e{size}_{key}", size, text) for key, text in TRITON_SETTINGS.items()]
            turns = [[h2load.load([run], flight, SECONDS).rate for run in runs] for _ in range(ROUNDS)]
            mine, *theirs = map(statistics.median, zip(*turns, strict=True))
            cells = [title, flight, f"{mine:,.0f}", f"{max(theirs):,.0f}", f"{mine / max(theirs):.2f}x"]
            print("|", " | ".join(map(str, [*cells, f"{target:g}x" if target else ""])), "|", flush=True)


if __name__ == "__main__":
    main()
