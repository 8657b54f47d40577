"""What a call may cost: executions, memory, threads, descriptors, and other calls' time."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from nnservice import AsyncClient, Client, errors
from nnservice.client.arguments import plans
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32

LARGE = 2 << 20  # float32 elements


@pytest.fixture(params=["target", "tcp_target"], ids=["socket", "tcp"])
def target(request, daemon):
    return getattr(daemon, request.param)


def executions(daemon, model):
    return next(row.executions for row in daemon.status().models if model.id.startswith(row.id))


def test_an_output_that_outgrows_its_memory_is_computed_once(daemon, any_client):
    ramp = graphs.ramp()
    ramp.doc_string = any_client.target  # a model and a worker of its own
    model, errors_before = any_client.prepare(ramp), daemon.metric("nnservice_execution_errors_total")
    with model.bind([0]) as execution:
        for n in (3, 100_000, 1_000_000):
            execution.inputs["n"][...] = n
            execution.run()
            for outputs in (execution.outputs, model.run([n]), model.submit([2 * n]).result()):
                assert np.array_equal(outputs["y"][:n], np.arange(n))
    assert executions(daemon, model) == 9
    assert daemon.metric("nnservice_execution_errors_total") == errors_before


def test_the_memory_of_a_large_run_is_given_back_during_small_ones_or_none(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target) as client:
        busy, idle = client.prepare(graphs.add(1)), client.prepare(graphs.add(2))
        kept = [model.run([np.zeros(LARGE, np.float32)])["y"] for model in (busy, idle)][1]
        assert client.status().pool_bytes > 16 * LARGE
        eventually(lambda: busy.run([f32(1)])["y"] == 2 and client.status().pool_bytes < 1 << 20)
    assert (kept == 2).all()


def test_a_repeated_request_is_planned_once(client):
    model, pool = client.prepare(graphs.subtract()), client.create_pool(8)
    calls = [
        ([f32(1), f32(2)], None),
        ([[1], [2]], ["sum"]),
        ([pool.tensor(0, [1], np.float32), [2]], [pool.region(4, 4)]),
    ]
    misses = plans.misses
    for inputs, outputs in calls * 5:
        model.run(inputs, outputs=outputs)
    assert plans.misses == misses + len(calls)


def test_only_the_outputs_that_are_asked_for_are_returned(any_client):
    model, inputs = any_client.prepare(graphs.subtract()), [f32(7), f32(2)]
    assert model.run(inputs, outputs=["sum"]) == model.submit(inputs, outputs=("sum",)).result() == {"sum": 9}
    assert list(model.run(inputs, outputs=["sum", "difference"]).items()) == [("sum", 9), ("difference", 5)]
    with model.bind(inputs, outputs=["sum"]) as execution:
        execution.run()
        assert execution.outputs == {"sum": 9}
    with pytest.raises(errors.InvalidArgument, match="no output 'product'"):
        model.run(inputs, outputs=["product"])


def test_an_output_that_is_not_asked_for_is_not_transferred(start_daemon):
    daemon = start_daemon("--max-pool-size", "1M", "--max-memory", "8M")
    body = "y = Range(zero, n, one) last = ReduceMax<keepdims = 0>(y)"
    ramp = graphs.model("(int64 n) => (int64[M] y, int64 last)", body, "int64 zero = {0}, int64 one = {1}")
    for target in (daemon.target, daemon.tcp_target):
        with Client(target) as client:
            model = client.prepare(ramp)
            assert model.run([2_000_000], outputs=["last"]) == {"last": 1_999_999}
            with pytest.raises(errors.ResourceExhausted):
                model.run([2_000_000])


def test_large_outputs_are_not_copied_and_stay_the_callers_own(daemon):
    def address(array):
        return array.ctypes.data

    with Client(daemon.target) as client:
        model = client.prepare(graphs.add(-7))

        def run(value):
            return model.run([np.full(LARGE, value + 7, np.float32)])["y"]

        first = run(0)
        shared = [area for area in psutil.Process().memory_maps(grouped=False) if "nnservice-pool" in area.path]
        assert address(first) in [int(area.addr.split("-")[0], 16) for area in shared]
        place, tail = address(first), first[-10:]
        del first
        assert address(run(1)) != place and (tail == 0).all()  # a view keeps the pages
        del tail
        assert len({address(run(2)) for _ in range(20)}) <= 4  # the same few pools come back

        outputs = [run(value) for value in range(12)]
        outputs[0] += 0.5
        os.kill(daemon.worker_of(model), signal.SIGKILL)
        run(-1)
    gc.collect()
    assert [{*np.unique(y)} for y in outputs] == [{0.5}, *({value} for value in range(1, 12))]


def test_thousands_of_waiting_calls_take_no_threads_and_do_not_overflow_the_queue(target):
    async def main():
        async with AsyncClient(target) as client:
            model, threads = await client.prepare(graphs.add()), threading.active_count()
            calls = [asyncio.create_task(model.run([f32(n)])) for n in range(1500)]
            calls += [asyncio.wrap_future(model.submit([f32(n)])) for n in range(1500, 1600)]
            await calls[100]
            assert threading.active_count() <= threads + 3
            return [outputs["y"][0] for outputs in await asyncio.gather(*calls)]

    assert asyncio.run(main()) == list(range(1, 1601))


def test_deadlines_hold_from_the_call_and_models_do_not_wait_for_each_other(target):
    async def main():
        async with AsyncClient(target) as client:
            stuck, other = await client.prepare(graphs.count(3)), await client.prepare(graphs.add())
            waiting = [asyncio.create_task(stuck.run([FOREVER, f32(0)])) for _ in range(200)]
            await asyncio.sleep(0.05)
            assert (await other.run([f32(1)], timeout=30))["y"] == other.submit([f32(1)]).result(30)["y"] == 2
            with pytest.raises(errors.MissedDeadline):
                await stuck.run([1, f32(0)], timeout=0.05)
            assert not any(task.done() for task in waiting)
            for task in waiting:
                task.cancel()
            await asyncio.wait(waiting)
            assert (await stuck.run([1, f32(0)]))["y"] == 3

    asyncio.run(main())


def test_closing_an_unused_asyncio_client_does_not_connect():
    client = AsyncClient("unix:/no/such/nn.sock", wait=3600)
    asyncio.run(client.close())
    with pytest.raises(errors.InvalidArgument, match="closed"):
        asyncio.run(client.status())


FEW_DESCRIPTORS = """
import os, resource, sys
import numpy as np, pytest
from nnservice import Client, errors
from tests import graphs

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
client, models = Client(sys.argv[1]), []
for n in range(512):  # a handle costs the client the same whether or not it shares its worker
    models.append(client.prepare(graphs.add(n % 2)))
    assert models[n].run([[1]])["y"] == 1 + n % 2
assert len(os.listdir("/proc/self/fd")) < 512 + 32
models.pop().close()
never_run, taken = client.prepare(graphs.add(2)), []
with pytest.raises(OSError):
    while True:
        taken.append(os.dup(0))
for call in (lambda: client.prepare(graphs.add(3)), lambda: client.create_pool(1)):
    with pytest.raises(errors.ResourceExhausted, match="Too many open files"):
        call()
assert [model.run([[1]])["y"][0] for model in models[:4]] == [1, 2, 1, 2]
assert never_run.run([[1]])["y"] == 3
assert (models[0].run([np.ones(100_000)])["y"] == 1).all()
"""


def test_512_models_fit_in_1024_descriptors_and_go_on_when_none_is_left(daemon):
    done = subprocess.run([sys.executable, "-c", FEW_DESCRIPTORS, daemon.target], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
