"""Batching against the engine in process and against Triton's batcher: `python -m benchmarks.batching [WORK...]`.

It needs minilm.onnx and silero_vad.onnx in .testbeds/models, which `make bench-setup` fetches. Triton is compared only
if TRITONSERVER names a `tritonserver` with the ONNX Runtime backend.
"""

import argparse
import asyncio
import itertools
import os
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks import bare
from benchmarks.report import table
from benchmarks.servers import Daemon, Triton
from benchmarks.timing import medians, settle
from benchmarks.workloads import MODELS
from nnservice import AsyncClient, Client
from nnservice.cli.bench_measure import sample_together

CORES = len(os.sched_getaffinity(0))
MINILM, VAD = MODELS / "minilm.onnx", MODELS / "silero_vad.onnx"
CALLERS, STREAMS, MAX_BATCH = 64, 128, 32
ROUNDS = 3
BASELINE = "in process, unbatched"

Inputs: TypeAlias = dict[str, np.ndarray]
Rows: TypeAlias = list[dict[str, str]]


class Turn(NamedTuple):
    per_second: float
    latencies: Sequence[float]


Contender: TypeAlias = Callable[[float], Awaitable[Turn]]
"""Keeps its callers busy for so many seconds."""


def in_threads(calls: Sequence[Callable[[], object]]) -> Contender:
    async def turn(seconds: float) -> Turn:
        times = sample_together(calls, seconds)
        return Turn(sum(len(each) / sum(each) for each in times), np.concatenate(times))

    return turn


def in_tasks(calls: Sequence[Callable[[], Awaitable[object]]]) -> Contender:
    """Each caller sends its next request as soon as the last is answered. The ramps up and down count against it."""

    async def turn(seconds: float) -> Turn:
        latencies, clock = [], time.perf_counter
        began = clock()

        async def caller(call: Callable[[], Awaitable[object]]) -> None:
            while (start := clock()) < began + seconds:
                await call()
                latencies.append(clock() - start)

        await asyncio.gather(*map(caller, calls))
        return Turn(len(latencies) / (clock() - began), latencies)

    return turn


async def race(work: str, contenders: Mapping[str, Contender], seconds: float) -> Rows:
    """They take turns, after one that is not counted."""
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    for _, (name, contender) in itertools.product(range(1 + ROUNDS), contenders.items()):
        settle()
        turns[name].append(await contender(seconds))
    rates = {name: float(np.median([turn.per_second for turn in each[1:]])) for name, each in turns.items()}
    rows = []
    for name, each in turns.items():
        median, tail = np.percentile(np.concatenate([turn.latencies for turn in each[1:]]), [50, 99]) * 1e3
        figures = {"Requests/s": f"{rates[name]:,.0f}", "Of the baseline": f"{rates[name] / rates[BASELINE]:.2f}x"}
        rows.append({"Work": work, "Server": name, **figures, "p50 ms": f"{median:.2f}", "p99 ms": f"{tail:.2f}"})
    return rows


def sentences(shortest: int, longest: int) -> list[Inputs]:
    rng = np.random.default_rng(0)
    texts = [rng.integers(1000, 30_000, (1, length)) for length in range(shortest, longest + 1)]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids} for ids in texts]


def callers(send: Callable, requests: Sequence[object], count: int) -> list[Callable]:
    """Each goes round the same requests in an order of its own."""
    orders = [itertools.cycle(random.Random(seed).sample(requests, len(requests))) for seed in range(count)]
    return [lambda order=order: send(next(order)) for order in orders]


def over_grpc(channel: grpc.aio.Channel, model: str, texts: Sequence[Inputs], multiple: int = 1) -> Contender:
    """ModelInfer with messages made beforehand, so that the client takes as little of the cores as it can."""
    messages = []
    for text in texts:
        request = service_pb2.ModelInferRequest(model_name=model)
        for name, array in text.items():
            padded = np.pad(array, [(0, 0), (0, -array.shape[1] % multiple)])
            request.inputs.add(name=name, datatype="INT64", shape=padded.shape)
            request.raw_input_contents.append(padded.tobytes())
        messages.append(request.SerializeToString())
    return in_tasks(callers(channel.unary_unary("/inference.GRPCInferenceService/ModelInfer"), messages, CALLERS))


async def best_triton(stack: AsyncExitStack, home: Path, texts: Sequence[Inputs]) -> dict[str, Contender]:
    """Its batcher joins only equal shapes, so its callers may pad. The best of several settings is kept."""
    server = stack.enter_context(closing(Triton(home)))
    channel = await stack.enter_async_context(grpc.aio.insecure_channel(server.address))
    choices = {}
    for instances in {1, CORES}:
        model = stack.enter_context(server.serve(MINILM, CORES // instances, instances, MAX_BATCH))
        for multiple in (1, 16, 32):
            padding = f"callers pad to a multiple of {multiple}" if multiple > 1 else "no padding"
            choices[f"Triton, {instances} x {CORES // instances} threads, {padding}"] = over_grpc(
                channel, model, texts, multiple
            )
    rates = {name: (await contender(0.5)).per_second for name, contender in choices.items()}
    best = max(rates, key=rates.__getitem__)
    return {best: choices[best]}


async def texts(daemon: Daemon, shortest: int, longest: int, with_peers: bool) -> Rows:
    requests, engine = sentences(shortest, longest), bare.load("onnxruntime", MINILM, 1)
    contenders = {BASELINE: in_threads(callers(lambda text: engine.session.run(None, text), requests, CORES))}
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(AsyncClient(daemon.target))
        choices = {"nnservice, unbatched": {}, "nnservice": {"max_batch": MAX_BATCH, "pad": "auto"}}
        if with_peers and "avx512_bf16" in Path("/proc/cpuinfo").read_text():
            inexact = {"engine": "auto", "tolerance": 0.01, "samples": requests[len(requests) // 2]}
            choices["nnservice, tolerance=0.01"] = choices["nnservice"] | inexact
        for name, options in choices.items():
            model = await client.prepare(MINILM, **options)
            assert not model.warnings, model.warnings
            contenders[name] = in_tasks(callers(model.run, requests, CALLERS))
        if with_peers and Triton.PROGRAM:
            contenders |= await best_triton(stack, daemon.home / "triton", requests)
        return await race(
            f"MiniLM, {shortest} to {longest} tokens, {CALLERS} callers", contenders, 1.0 if with_peers else 1.5
        )


def chunk(seed: int) -> Inputs:
    sound = np.random.default_rng(seed).normal(0, 0.1, (1, 576)).astype(np.float32)
    return {"input": sound, "sr": np.array(16_000)}


async def voices(daemon: Daemon) -> Rows:
    session, silence = bare.load("onnxruntime", VAD, 1).session, np.zeros((2, 1, 128), np.float32)

    def step(inputs: Inputs) -> None:
        inputs["state"] = session.run(None, inputs)[1]

    everyone = [chunk(seed) | {"state": silence} for seed in range(STREAMS)]
    contenders = {BASELINE: in_threads([callers(step, everyone[core::CORES], 1)[0] for core in range(CORES)])}
    async with AsyncClient(daemon.target) as client:
        rows = STREAMS // CORES
        batch = chunk(0) | {"input": chunk(0)["input"].repeat(rows, 0), "state": silence.repeat(rows, 1)}
        choices = {
            "nnservice, unbatched": {},
            "nnservice": {"max_batch": STREAMS},
            "nnservice, engine=auto": {"max_batch": STREAMS, "engine": "auto", "samples": batch},
        }
        for name, options in choices.items():
            model = await client.prepare(VAD, state={"state": "stateN"}, **options)
            assert not model.warnings, model.warnings
            streams = [await model.stream({"state": silence}) for _ in range(STREAMS)]
            contenders[name] = in_tasks([partial(stream.run, chunk(seed)) for seed, stream in enumerate(streams)])
            await contenders[name](1.5)  # OpenVINO compiles for each size of batch that it meets
        return await race(f"Silero VAD, {STREAMS} streams", contenders, 0.5)


def one_caller(daemon: Daemon) -> Iterator[dict[str, str]]:
    works = {
        "MiniLM, 16 tokens": (MINILM, sentences(16, 16)[0], {"pad": "auto"}),
        "Silero VAD": (VAD, chunk(0) | {"state": np.zeros((2, 1, 128), np.float32)}, {}),
    }
    for work, (path, inputs, options) in works.items():
        with Client(daemon.target) as client:
            # On one thread, since each worker would otherwise make its own choice of threads, which differs more.
            choices = {"off": {}, "on": {"max_batch": MAX_BATCH, **options}}
            models = {key: client.prepare(path, threads=1, **more) for key, more in choices.items()}
            times = medians(
                {key: lambda m=model, x=inputs: m.run(x) for key, model in models.items()}, seconds=1.5, rounds=15
            )
        figures = {f"Batching {key}, µs": f"{seconds * 1e6:,.0f}" for key, seconds in times.items()}
        yield {"One caller": work, **figures, "Ratio": f"{times['on'] / times['off']:.3f}x"}


def main() -> None:
    works = {
        "short": lambda daemon: asyncio.run(texts(daemon, 4, 32, with_peers=True)),
        "long": lambda daemon: asyncio.run(texts(daemon, 8, 128, with_peers=False)),
        "voices": lambda daemon: asyncio.run(voices(daemon)),
        "alone": lambda daemon: list(one_caller(daemon)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", choices=[[], *works], help="by default, all")
    chosen = parser.parse_args().works or works
    if "short" in chosen and not Triton.PROGRAM:
        print("Triton is not compared: set TRITONSERVER.\n")
    with tempfile.TemporaryDirectory(prefix="nn-") as folder, closing(Daemon(Path(folder))) as daemon:
        for name in chosen:
            print(table(works[name](daemon)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
