"""Load from `h2load`, which costs so little a call that the server is what is measured."""

import json
import re
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tritonclient.grpc import service_pb2

from nnservice.v1 import service_pb2 as native


class Target(NamedTuple):
    """One request, to be sent over and over."""

    url: str
    body: bytes
    headers: tuple[str, ...]
    least_reply: int
    """Bytes. h2load counts a gRPC error as a success, so the size of the replies is checked too."""
    http1: bool = False


class Outcome(NamedTuple):
    rate: float
    seconds: np.ndarray


def _grpc(address: str, method: str, message, least_reply: int, scheme: str = "http") -> Target:
    body = message.SerializeToString()
    headers = ("content-type: application/grpc", "te: trailers")
    return Target(f"{scheme}://{address}/{method}", struct.pack(">BI", 0, len(body)) + body, headers, least_reply)


def model_infer(address: str, model: str, x: np.ndarray, reply: int, id_: str = "", scheme: str = "http") -> Target:
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    request = service_pb2.ModelInferRequest(model_name=model, id=id_, inputs=inputs, raw_input_contents=[x.tobytes()])
    return _grpc(address, "inference.GRPCInferenceService/ModelInfer", request, reply, scheme)


def execute(address: str, model: str, x: np.ndarray, reply: int) -> Target:
    request = native.ExecuteRequest(model=model, inputs=[{"name": "x", "shape": x.shape, "data": x.tobytes()}])
    return _grpc(address, "nnservice.v1.NeuralNetworks/Execute", request, reply)


def rest(address: str, model: str, x: np.ndarray, reply: int, binary: bool) -> Target:
    tensor, headers = {"name": "x", "datatype": "FP32", "shape": x.shape}, ["content-type: application/json"]
    if binary:
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        body, headers = head + x.tobytes(), [f"inference-header-content-length: {len(head)}"]
    else:
        body = json.dumps({"inputs": [tensor | {"data": x.ravel().tolist()}]}).encode()
    url = f"http://{address}/v2/models/{model}/infer"
    return Target(url, body, tuple(headers), reply, http1=True)


def load(targets: Sequence[Target], in_flight: int, seconds: float, connections: int = 4, total: int = 0) -> Outcome:
    """Share `in_flight` calls among the targets, each with an h2load of its own. HTTP/1.1 takes a connection a call.

    Each makes `total` calls, or as many as a short trial says will take `seconds`. Triton can crash if a call is cut
    short, so h2load's own time limit is not used.
    """
    if not total:
        trial = load(targets, in_flight, 0, connections, 20 * in_flight)
        total = max(in_flight, round(trial.rate * seconds / len(targets)))
    with ExitStack() as stack:
        home, running = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for index, target in enumerate(targets):
            calls = in_flight // len(targets)
            count = calls if target.http1 else min(calls, max(1, connections // len(targets)))
            (home / f"body{index}").write_bytes(target.body)
            command = ["h2load", f"-c{count}", f"-m{calls // count}", f"-n{total}", "-d", home / f"body{index}"]
            command += [f"-H{header}" for header in target.headers] + ["--h1"] * target.http1
            command += [f"--log-file={home / 'log'}"] if in_flight == 1 else []
            process = subprocess.Popen([*command, target.url], stdout=subprocess.PIPE, text=True)
            running.append((stack.enter_context(process), target))
        rate = sum(_rate(process.communicate()[0], target) for process, target in running)
        return Outcome(rate, np.loadtxt(home / "log", usecols=2) / 1e6 if in_flight == 1 else np.zeros(0))


def _rate(report: str, target: Target) -> float:
    succeeded, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", report).groups())
    received = int(re.search(r"\((\d+)\) data", report)[1])
    if failed or not succeeded or received < succeeded * target.least_reply:
        raise RuntimeError(f"calls to {target.url} failed:\n{report}")
    return float(re.search(r"([\d.]+) req/s", report)[1])
