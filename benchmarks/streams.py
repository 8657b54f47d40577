"""Streams against ONNX Runtime in process, and sequences against Triton: `python -m benchmarks.streams [WORK...]`.

It needs distilgpt2.onnx and silero_vad.onnx in .testbeds/models, which `make bench-setup` makes. Sequences need
TRITONSERVER set to a server that has the C++ ONNX Runtime backend.
"""

import argparse
import asyncio
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import psutil
from tritonclient.grpc import InferInput, service_pb2

from benchmarks import bare, multiplex
from benchmarks.batching import CORES, VAD, chunk
from benchmarks.report import table
from benchmarks.servers import Daemon, Server, Triton
from benchmarks.timing import settle
from benchmarks.workloads import MODELS
from nnservice import AsyncClient, Client

DECODER = MODELS / "distilgpt2.onnx"
SILENCE = {"state": np.zeros((2, 1, 128), np.float32)}
BASELINE = "in process"

Rows = Iterator[dict[str, str]]


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The median of each one's turns, after one that is not counted."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, turn) in itertools.product(range(1 + rounds), contenders.items()):
        settle()
        figures[name].append(turn())
    return {name: statistics.median(each[1:]) for name, each in figures.items()}


def text(daemon: Daemon) -> Rows:
    """Each decodes greedily from 720 tokens to 880, and all must choose the same tokens."""
    prompt, steps, chosen = np.random.default_rng(0).integers(0, 50_000, (1, 720)), 20, {}

    def decoding(name: str, step: Callable[[np.ndarray], np.ndarray]) -> Callable[[], float]:
        chosen[name] = tokens = [int(step(prompt).argmax())]

        def turn() -> float:
            began = time.perf_counter()
            for _ in range(steps):
                tokens.append(int(step(np.array([tokens[-1:]])).argmax()))
            return steps / (time.perf_counter() - began)

        return turn

    session = bare.load("onnxruntime", DECODER, CORES).session
    cache = {each.name: np.zeros((1, 12, 0, 64), np.float32) for each in session.get_inputs()[1:]}

    def in_process(ids: np.ndarray) -> np.ndarray:
        logits, *present = session.run(None, {"input_ids": ids, **cache})
        cache.update(zip(cache, present, strict=True))
        return logits

    contenders = {BASELINE: decoding(BASELINE, in_process)}
    with ExitStack() as stack:
        for name, target in ("socket", daemon.target), ("TCP", daemon.address):
            stream = stack.enter_context(Client(target)).prepare(DECODER, state="auto", threads=CORES).stream()
            contenders[name] = decoding(name, lambda ids, stream=stream: stream.run([ids])["logits"])
        rates = in_turns(contenders, rounds=7)
    assert all(tokens == chosen[BASELINE] for tokens in chosen.values())
    for (name, rate), target in zip(rates.items(), ("", "0.95x", "0.9x"), strict=True):
        ratio = f"{rate / rates[BASELINE]:.2f}x"
        yield {"distilgpt2 at 800 tokens": name, "Tokens/s": f"{rate:.1f}", "Ratio": ratio, "Target": target}


def cpu_seconds(daemon: Daemon) -> float:
    """Of this process, the daemon and its workers. Linux names a process's CPU clock by its complemented id."""
    server = psutil.Process(daemon.process.pid)
    family = [psutil.Process(), server, *server.children(recursive=True)]
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in family)


def voices(daemon: Daemon) -> Rows:
    steps, session = 2000, bare.load("onnxruntime", VAD, 1).session
    elapsed: dict[str, list[float]] = {}

    def cost(name: str, work: Callable[[], object]) -> Callable[[], float]:
        def turn() -> float:
            used, began = cpu_seconds(daemon), time.perf_counter()
            work()
            elapsed.setdefault(name, []).append((time.perf_counter() - began) / steps)
            return (cpu_seconds(daemon) - used) / steps

        return turn

    def round_robin(step: Callable[..., object], streams: list[tuple]) -> Callable[[], None]:
        def work() -> None:
            for arguments in itertools.islice(itertools.cycle(streams), steps):
                step(*arguments)

        return work

    def in_process(inputs: dict[str, np.ndarray]) -> None:
        inputs["state"] = session.run(None, inputs)[1]

    async def listen(stream, inputs: dict[str, np.ndarray], count: int) -> None:
        for _ in range(count):
            await stream.run(inputs)

    async def together(streams: list[tuple]) -> None:
        await asyncio.gather(*(listen(*each, steps // len(streams)) for each in streams))

    for count in 1, 1000:
        sounds = [chunk(seed) for seed in range(count)]
        work = {BASELINE: round_robin(in_process, [(sound | SILENCE,) for sound in sounds])}
        with Client(daemon.target) as client, asyncio.Runner() as loop:
            for name, preference in ("blocking", None), ("blocking, low_power", "low_power"):
                model = client.prepare(VAD, state={"state": "stateN"}, preference=preference)
                streams = [(model.stream(SILENCE), sound) for sound in sounds]
                work[name] = round_robin(lambda stream, sound: stream.run(sound), streams)
            awaited = AsyncClient(daemon.target)
            model = loop.run(awaited.prepare(VAD, state={"state": "stateN"}))
            streams = [(loop.run(model.stream(SILENCE)), sound) for sound in sounds]
            work["asyncio"] = lambda streams=streams: loop.run(together(streams))
            elapsed.clear()
            costs = in_turns({name: cost(name, each) for name, each in work.items()}, rounds=3)
            loop.run(awaited.close())
        for name, seconds in costs.items():
            yield {
                "Silero VAD, streams": f"{count:,}",
                "Client": name,
                "µs a step": f"{statistics.median(elapsed[name]) * 1e6:.0f}",
                "CPU µs a step": f"{seconds * 1e6:.0f}",
                "Ratio of CPU": f"{seconds / costs[BASELINE]:.2f}x",
                "Target": "1.3x" * (name != BASELINE),
            }


CELL = """<ir_version: 9, opset_import: ["": 19]>
cell (float[N, 64] x, float[N, 64] h) => (float[N, 64] y, float[N, 64] g)
{ a = MatMul(h, w)  b = Add(a, x)  g = Tanh(b)  y = MatMul(g, w) }"""
CONFIG = """backend: "onnxruntime" max_batch_size: 32
input {{ name: "x" data_type: TYPE_FP32 dims: 64 }} output {{ name: "y" data_type: TYPE_FP32 dims: 64 }}
parameters {{ key: "intra_op_thread_count" value {{ string_value: "1" }} }}
instance_group {{ count: {} kind: KIND_CPU }}
sequence_batching {{ {} max_sequence_idle_microseconds: 600000000
  state {{ input_name: "h" output_name: "g" data_type: TYPE_FP32 dims: 64
    initial_state {{ name: "zeros" data_type: TYPE_FP32 dims: 64 zero_data: true }} }} }}"""
# Triton is timed with each number of instances and each strategy, and its best counts.
TRITON_SETTINGS = list(itertools.product((1, 2), ("direct {}", "oldest { max_candidate_sequences: 32 }")))


def serve_cell(server: Server, name: str, config: str) -> Callable[[int], float]:
    """Returns a turn: it starts so many sequences, checks their answers, and keeps a step of each in flight."""
    rng, model, ids = np.random.default_rng(0), onnx.parser.parse_model(CELL), itertools.count(1)
    w, x = rng.normal(0, 0.1, (64, 64)).astype(np.float32), rng.standard_normal((1, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    (server.models / name / "1").mkdir(parents=True)
    onnx.save(model, server.models / name / "1/model.onnx")
    (server.models / name / "config.pbtxt").write_text(config)
    server.client.load_model(name)
    given = [InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]

    def turn(count: int) -> float:
        started, messages = list(itertools.islice(ids, count)), []
        for id_ in started:
            server.client.infer(name, given, sequence_id=id_, sequence_start=True)
            y = server.client.infer(name, given, sequence_id=id_).as_numpy("y")
            np.testing.assert_allclose(y, np.tanh(np.tanh(x) @ w + x) @ w, atol=1e-5)
            request = service_pb2.ModelInferRequest(model_name=name, raw_input_contents=[x.tobytes()])
            request.inputs.add(name="x", datatype="FP32", shape=x.shape)
            request.parameters["sequence_id"].int64_param = id_
            request.parameters["sequence_start"].bool_param = request.parameters["sequence_end"].bool_param = False
            messages.append(request.SerializeToString())
        rate = multiplex.rate(server.port, "/inference.GRPCInferenceService/ModelInfer", messages, x.nbytes, 0.4)
        for id_ in started:
            server.client.infer(name, given, sequence_id=id_, sequence_end=True)
        return rate

    return turn


def sequences(daemon: Daemon) -> Rows:
    with closing(Triton(daemon.home / "triton")) as triton:
        cells = [serve_cell(daemon, "cell", CONFIG.format(1, ""))]
        cells += [serve_cell(triton, f"cell{n}", CONFIG.format(*each)) for n, each in enumerate(TRITON_SETTINGS)]
        for count in 32, 1:
            turns = {str(n): functools.partial(cell, count) for n, cell in enumerate(cells)}
            ours, *theirs = in_turns(turns, rounds=3 if count > 1 else 1).values()
            yield {
                "Sequences of a small cell": str(count),
                "nnservice, steps/s": f"{ours:,.0f}",
                "Triton": f"{max(theirs):,.0f}",
                "Ratio": f"{ours / max(theirs):.2f}x",
                "Target": "2x" * (count > 1),
            }


def main() -> None:
    works = {"text": text, "voices": voices, "sequences": sequences}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", choices=[[], *works], help="by default, all")
    with tempfile.TemporaryDirectory(prefix="nn-") as folder:
        for name in parser.parse_args().works or works:
            if name == "sequences" and not Triton.PROGRAM:
                print("Sequences are not compared with Triton: set TRITONSERVER.\n")
                continue
            home = Path(folder, name)
            with closing(Daemon(home, "--models", home / "models", "--models-poll", 0)) as daemon:
                print(table(list(works[name](daemon))), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
