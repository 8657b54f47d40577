"""The section on every way to reach the daemon."""

import asyncio
import functools
import subprocess
import sys

import grpc
import numpy as np

from benchmarks import bare, timing, workloads
from benchmarks.contenders import Arena, Field
from benchmarks.report import Results, micro
from nnservice import AsyncClient, Client
from nnservice.v1.foreign import Protocol

TCP = "our client over TCP"
STOCK, STOCK_SHARED = "`tritonclient`, inline", "`tritonclient`, shared memory"


def _asyncio(field: Field) -> dict[str, timing.Awaited]:
    loop, client = field.enter_context(asyncio.Runner()), AsyncClient(field.arena.daemon.target)
    model = loop.run(client.prepare(field.work.path))
    field.callback(lambda: loop.run(client.close()))
    execution = loop.run(model.bind(field.work.inputs))
    loop.run(execution.run())
    field.check(execution.outputs.values())
    field.check(loop.run(model.run(field.work.inputs)).values())
    return {
        "asyncio, `bind`": timing.Awaited(loop, execution.run),
        "asyncio, `run`": timing.Awaited(loop, functools.partial(model.run, field.work.inputs)),
    }


def _nn_hal(field: Field) -> timing.Call:
    xml, inputs = field.arena.directory() / "model.xml", field.work.inputs
    bare.save_ir(field.work.path, [array.shape for array in inputs], xml)
    pb, options = Protocol("nnhal"), [("grpc.max_receive_message_length", -1)]
    channel = field.enter_context(grpc.insecure_channel(field.arena.daemon.address, options))
    for method, path in (("sendXml", xml), ("sendBin", xml.with_suffix(".bin"))):
        chunk = pb.RequestDataChunks(data=path.read_bytes()).SerializeToString()
        channel.stream_unary(f"/objectDetection.Detection/{method}")(iter([chunk]))
    channel.unary_unary("/objectDetection.Detection/loadModel")(b"")  # token 0
    infer = channel.unary_unary("/objectDetection.Detection/getInferResult", None, pb.ReplyDataTensors.FromString)

    def call() -> list[np.ndarray]:
        (x,), request = inputs, pb.RequestDataTensors()
        request.data_tensors.add(node_name="0", data=x.tobytes(), tensor_shape=x.shape, data_type="f32")
        return [np.frombuffer(output.data, np.float32) for output in infer(request.SerializeToString()).data_tensors]

    field.check(got.reshape(want.shape) for got, want in zip(call(), field.expected, strict=True))
    timing.sample(call, 0.2, 8)
    return call


def _command_line(field: Field) -> timing.Call:
    home = field.arena.directory()
    command = [sys.executable, "-m", "nnservice", "run", "--target", field.arena.daemon.target, field.work.path]
    for name, array in field.inputs.items():
        np.save(home / name, array)
        command.append(home / f"{name}.npy")
    call = functools.partial(subprocess.run, [*command, "-o", home / "out.npz"], check=True, capture_output=True)
    call()
    with np.load(home / "out.npz") as outputs:
        field.check(outputs.values())
    return call


def _race(arena: Arena, work: workloads.Workload) -> dict[str, float]:
    with Field(arena, work) as field:
        daemon, model = arena.daemon, field.prepare()
        names = [spec.name for spec in model.inputs], [spec.name for spec in model.outputs]
        calls = {"`bind`": field.bind(model), "`run`": field.run(model), **_asyncio(field)}
        calls[TCP] = field.run(field.prepare(field.enter_context(Client(daemon.address)), warm=False))
        served = field.enter_context(daemon.serve(work.path))
        calls[STOCK_SHARED], calls[STOCK] = field.shared(daemon, served, *names), field.inline(daemon, served, *names)
        timing.sample(calls[STOCK_SHARED], 0.1, 48)
        calls["nn-hal's protocol, over TCP"] = _nn_hal(field)
        calls |= field.peers(timing.medians(field.in_process(), seconds=0.08, rounds=2), mlserver=False)
        times = timing.medians(calls, seconds=0.3, rounds=4)
        times["`nnservice run`"] = float(np.median(timing.sample(_command_line(field), 0, 3)))
    return times


def interfaces(arena: Arena, results: Results) -> None:
    """bind, run, asyncio, TCP, tritonclient, nn-hal's protocol and the command line."""
    works = [workloads.MLP, workloads.MOBILENET, workloads.FRAME]
    times = [_race(arena, work) for work in works]
    for way in times[0]:
        results.rows.append({"µs": way} | {work.title: micro(row[way]) for work, row in zip(works, times, strict=True)})
