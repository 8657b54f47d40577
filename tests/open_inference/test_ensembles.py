"""Ensembles at work. tests/repository/test_config.py has their loading."""

import asyncio
import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton

from nnservice import AsyncClient, Client, errors
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import NNSERVICE, Daemon, eventually
from tests.graphs import FOREVER, f32
from tests.open_inference.cases import declared, save
from tests.open_inference.support import Segment, refused, shared_input, shared_output, tensors
from tests.wire import Grpc

MODELS = {
    "add": graphs.add(1),
    "changing": graphs.add(1),
    "subtract": graphs.subtract(),
    "count": graphs.count(1),
    "count_too": graphs.count(2),
    "ramp": graphs.ramp(),
    "whole": graphs.identity("int64"),
    "text": graphs.identity("string"),
    "pick": graphs.model("(float[N] x) => (float[1] y)", "y = Gather(x, i)", "int64[1] i = {2}"),
}
X, Y, N = declared("x", "FP32", [-1]), declared("y", "FP32", [-1]), declared("n", "INT64", [1])


def write(folder, name, inputs, outputs, *steps):
    """A step is `model input=tensor ... > output=tensor ...`."""

    def parse(text):
        (model, *taken), given = (half.split() for half in text.split(">"))
        maps = [dict(pair.split("=") for pair in pairs) for pairs in (taken, given)]
        return {"model_name": model, "input_map": maps[0], "output_map": maps[1]}

    scheduling = {"step": list(map(parse, steps))}
    save(
        folder,
        name,
        {"platform": "ensemble", "input": inputs, "output": outputs, "ensemble_scheduling": scheduling},
        {1: None},
    )


def random_ensemble(rng, folder, name):
    """Returns y as a function of x."""
    values, steps = {"x": lambda x: x}, []
    for n in range(rng.randrange(2, 9)):
        a, b = rng.choices(list(values), k=2)
        f, g = values[a], values[b]
        step, values[f"t{n}"] = rng.choice(
            [
                (f"add x={a} > y=t{n}", lambda x, f=f: f(x) + 1),
                (f"twice x={a} > y=t{n}", lambda x, f=f: f(x) + 2),
                (f"subtract a={a} b={b} > difference=t{n}", lambda x, f=f, g=g: f(x) - g(x)),
                (f"subtract a={a} b={b} > sum=t{n}", lambda x, f=f, g=g: f(x) + g(x)),
            ]
        )
        steps.append(step)
    del values["x"]
    write(folder, name, [X], [declared(each, "FP32", [-1]) for each in values], *rng.sample(steps, len(steps)))
    return values


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        onnx.save(model, folder / f"{name}.onnx")
    write(folder, "twice", [X], [Y], "add x=x > y=t", "add x=t > y=y")
    write(folder, "both", [X], [Y, declared("t", "FP32", [-1])], "twice x=x > y=t", "add x=t > y=y")
    write(folder, "moving", [X], [Y], "add x=x > y=t", "changing x=t > y=u", "add x=u > y=y")
    branches = "count n=n x=x > y=a", "count_too n=n x=x > y=b", "subtract a=a b=b > sum=y"
    write(folder, "forked", [N, X], [Y], *branches)
    write(folder, "nested", [N, X], [Y], "forked n=n x=x > y=y")
    write(folder, "failing", [N, X], [Y], "count n=n x=x > y=a", "pick x=x > y=b", "subtract a=a b=b > sum=y")
    write(folder, "growing", [N], [declared("y", "INT64", [-1])], "ramp n=n > y=t", "whole x=t > y=y")
    write(folder, "texts", *([declared(name, "BYTES", [-1])] for name in "xy"), "text x=x > y=t", "text x=t > y=y")
    rng = random.Random(0)
    functions = {f"r{n}": random_ensemble(rng, folder, f"r{n}") for n in range(8)}
    with contextlib.closing(Daemon("--models", folder, "--pool-root", "/dev/shm", "--models-poll", 0)) as daemon:
        eventually(lambda: daemon.get("/readyz")[0] == 200 or "did not load" in daemon.log, 120)
        assert "did not load" not in daemon.log
        daemon.models, daemon.functions = folder, functions
        yield daemon


@pytest.fixture
def stock(server):
    with triton.InferenceServerClient(server.target) as client:
        yield client


def running(server):
    return server.metric("nnservice_executions_running")


def test_random_graphs_give_each_caller_its_own_answers(server, stock):
    def call(seed):
        rng = random.Random(seed)
        name, functions = rng.choice(list(server.functions.items()))
        x = np.float32([seed, *range(rng.choice([0, 1, 2, 100_000 * (seed % 20 == 0)]))])
        wanted = rng.sample(list(functions), rng.randint(1, 2))
        result = stock.infer(name, tensors(x=x), outputs=list(map(triton.InferRequestedOutput, wanted)))
        for each in wanted:
            np.testing.assert_array_equal(result.as_numpy(each), functions[each](x))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(call, range(500)))


def test_tensors_whose_size_the_data_decides(stock):
    for n in 3, 0, 400_000, 3, 1_000_000:
        assert np.array_equal(stock.infer("growing", tensors(n=np.array([n]))).as_numpy("y"), np.arange(n))
    for x in [b"a", b""], [b"long" * 50_000, b"b"], [b"", b"c"]:
        assert stock.infer("texts", tensors(x=np.array(x, object))).as_numpy("y").tolist() == x


def test_shared_memory_is_read_and_written_in_place(stock):
    with Segment(1, 2, 0, 0, 0, 0) as segment:
        name = segment.register(stock)
        outputs = [shared_output("t", name, 8, 8), shared_output("y", name, 8, 16)]
        stock.infer("both", [shared_input("x", [2], name, 8)], outputs=outputs)
        assert segment.values == [1, 2, 3, 4, 4, 5]
        with refused("INVALID_ARGUMENT", "too small"):
            stock.infer("both", tensors(x=f32(1, 2, 3)), outputs=outputs)
        stock.unregister_system_shared_memory(name)


def test_only_the_steps_that_are_needed_run(stock):
    def count():
        return stock.get_inference_statistics("add").model_stats[0].inference_stats.success.count

    before = count()
    assert stock.infer("both", tensors(x=f32(0)), outputs=[triton.InferRequestedOutput("t")]).as_numpy("t") == 2
    assert count() == before + 2


def test_branches_run_at_once_and_a_cancellation_reaches_them(server, stock):
    call = stock.async_infer("nested", tensors(n=np.array([FOREVER]), x=f32(0)), lambda result, error: None)
    eventually(lambda: running(server) == 2)
    call.cancel()
    eventually(lambda: not running(server))
    assert stock.infer("nested", tensors(n=np.array([2]), x=f32(0))).as_numpy("y") == 6


def test_a_deadline_reaches_the_steps(server, stock):
    with refused("DEADLINE_EXCEEDED", "step 'forked': step 'count"):
        stock.infer("nested", tensors(n=np.array([FOREVER]), x=f32(0)), timeout=50_000)
    eventually(lambda: not running(server))


def test_a_failed_step_is_named_and_stops_the_others(server, stock):
    with refused("INVALID_ARGUMENT", "step 'pick'"):
        stock.infer("failing", tensors(n=np.array([FOREVER]), x=f32(0)))
    assert not running(server)


def test_no_request_fails_while_a_step_or_the_ensemble_is_replaced_or_a_worker_dies(server, stock):
    stop, seen = threading.Event(), [0] * 4

    def repeat(index):
        while not stop.is_set():
            (k,) = stock.infer("moving", tensors(x=f32(0))).as_numpy("y") - 2
            assert k >= seen[index]
            seen[index] = k

    with ThreadPoolExecutor(4) as threads:
        jobs = [threads.submit(repeat, index) for index in range(4)]
        try:
            for k in range(2, 6):
                onnx.save(graphs.add(k), server.models / "changing.onnx")
                stock.load_model("changing")
                with (server.models / "moving/config.pbtxt").open("a") as config:
                    config.write(f'metric_tags {{ key: "k{k}" value: "" }}')
                stock.load_model("moving")
                eventually(lambda: seen == [k] * 4 or any(job.done() for job in jobs))  # noqa: B023
            os.kill(next(row.worker_pid for row in server.status().models if row.name == "changing"), signal.SIGKILL)
            assert stock.infer("moving", tensors(x=f32(0))).as_numpy("y") == 7
        finally:
            stop.set()
        for job in jobs:
            job.result()


def test_our_own_protocol_converts_and_measures(server):
    x = {"name": "x", "type": "ELEMENT_TYPE_FLOAT16", "shape": [2], "data": np.float16([1, 2]).tobytes()}
    with Grpc(server.target) as native:
        info = native.GetModel(pb.ModelId(id="both"))
        result = native.Execute(pb.ExecuteRequest(model=info.id, inputs=[x], control={"measure": True}))
    assert (info.engine, [tensor.name for tensor in info.outputs]) == ("ensemble", ["y", "t"])
    assert [output.data for output in result.outputs] == [f32(4, 5).tobytes(), f32(3, 4).tobytes()]
    assert result.timing.driver_ns > result.timing.engine_ns > 0
    assert any((row.name, row.engine) == ("both", "ensemble") and row.executions for row in server.status().models)


@pytest.mark.parametrize("target", ["target", "tcp_target"])
def test_it_is_a_model_like_any_other_to_our_client(server, target):
    with Client(getattr(server, target)) as client:
        model = client.model("both")
        assert {name: y.tolist() for name, y in model.run({"x": [1, 2]}).items()} == {"y": [4, 5], "t": [3, 4]}
        assert model.submit([f32(0)]).result()["y"] == 3
        with model.bind([f32(1)]) as bound:
            bound.run()
            assert bound.outputs["y"] == 4
        for n in 3, 1_000_000, 0:
            assert np.array_equal(client.model("growing").run([[n]])["y"], np.arange(n))
        with pytest.raises(errors.MissedDeadline):
            client.model("nested").run([[FOREVER], f32(0)], timeout=0.05)

    async def main():
        async with AsyncClient(getattr(server, target)) as client:
            return (await (await client.model("twice")).run([f32(1)]))["y"]

    assert asyncio.run(main()) == 3


def test_a_local_client_gives_it_pools(server):
    with Client(server.target) as client, client.create_pool(1024) as pool:
        x, y, t = (pool.tensor(64 * n, (2,), np.float32) for n in range(3))
        x.array[:] = 1, 2
        client.model("both").run({"x": x}, outputs={"y": y, "t": t})
        assert (y.array.tolist(), t.array.tolist()) == ([4, 5], [3, 4])
        with pytest.raises(errors.OutputInsufficientSize) as caught:
            client.model("twice").execute([x], [pool.region(512, 4)])
        assert caught.value.shapes == {"y": (2,)}


def test_a_handle_follows_an_ensemble_whose_tensors_change(server, stock):
    write(server.models, "turning", [X], [Y, declared("t", "FP32", [-1])], "add x=x > y=t", "add x=t > y=y")
    stock.load_model("turning")
    with Client(server.target) as client:
        model = client.model("turning", version=1)
        assert model.run([f32(0)])["y"] == 2
        shutil.rmtree(server.models / "turning")
        write(server.models, "turning", [X], [declared("t", "FP32", [-1]), Y], "add x=x > y=t", "twice x=t > y=y")
        stock.load_model("turning")
        assert {name: y.tolist() for name, y in model.run([f32(0)]).items()} == {"t": [1], "y": [3]}


def test_the_commands(server, tmp_path):
    np.save(tmp_path / "x.npy", f32(1, 2))
    command = [*NNSERVICE, "run", "twice", tmp_path / "x.npy", "-o", tmp_path / "y.npy", "--target", server.target]
    subprocess.run(command, check=True)
    assert np.load(tmp_path / "y.npy").tolist() == [3, 4]
    status = subprocess.run([*NNSERVICE, "status", "--target", server.target], capture_output=True, text=True).stdout
    assert re.search(r" twice: ensemble, .* [1-9]\d* executions$", status, re.MULTILINE), status
