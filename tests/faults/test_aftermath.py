"""An execution that ends badly leaves nothing behind for the next one, or for another client."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import AsyncClient, Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32


class Interrupted(BaseException):
    pass


@pytest.mark.timeout(method="thread")  # the usual method needs SIGALRM
def test_an_interrupt_at_any_moment_leaves_no_stale_reply(client):
    def interrupt(*_):
        raise Interrupted

    model, rng = client.prepare(graphs.add()), random.Random(3)
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        for step in range(0, 1500, 3):
            for x in range(step, step + 3):
                assert model.run([f32(x)])["y"] == x + 1
            with contextlib.suppress(Interrupted):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-4))
                while True:
                    model.run([f32(-5)])
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def test_a_refused_or_large_output_does_not_burden_later_requests(start_daemon):
    daemon = start_daemon("--max-memory", "64M", "--max-pool-size", "64M")
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        for client in (local, remote):
            model = client.prepare(graphs.ramp())
            with pytest.raises(errors.ResourceExhausted):
                model.run([10_000_000])
            assert model.run([3])["y"].tolist() == [0, 1, 2]
        assert model.run([3_000_000])["y"][-1] == 2_999_999
        model.run([3])
        eventually(lambda: daemon.metric("nnservice_memory_bytes") < 1 << 20)


@pytest.mark.parametrize("transport", ["target", "tcp_target"])
def test_an_overruns_verdict_is_not_the_next_executions(start_daemon, transport):
    daemon = start_daemon("--kill-grace", 0.1)
    with Client(getattr(daemon, transport)) as client:
        model = client.prepare(graphs.square())
        future = model.submit([[8000, 8000]])
        worker = next(each for each in daemon.family() if each.pid == daemon.worker_of(model))
        eventually(lambda: sum(worker.cpu_times()[:2]) > 1.5, 100)  # by then it is inside the MatMul
        future.cancel()
        assert isinstance(future.exception(), errors.Cancelled | errors.MissedDeadline)
        eventually(lambda: daemon.metric("nnservice_worker_exits_total", cause="overrun") == 1)
        assert model.run([[3, 3]])["y"] == 27


def test_a_late_execution_does_not_overwrite_a_buffer(start_daemon):
    daemon = start_daemon("--kill-grace", 100)
    with Client(daemon.tcp_target) as client:
        model = client.prepare(graphs.square())
        buffer = client.allocate(outputs=[(model, "y")])
        model.run([[1, 1]], outputs=[buffer])
        with pytest.raises(errors.MissedDeadline):
            model.run([[2500, 2500]], outputs=[buffer], timeout=0.25)
        buffer.write(-1)
        eventually(lambda: daemon.metric("nnservice_executions_running") == 0, 100)
        assert buffer.read() == -1


def test_a_rush_of_calls_leaves_few_channels_open(start_daemon):
    daemon = start_daemon()

    async def rush():
        async with AsyncClient(daemon.target) as client:
            model = await client.prepare(graphs.add())
            results = await asyncio.gather(*(model.run([f32(n)]) for n in range(600)))
            assert [result["y"][0] for result in results] == list(range(1, 601))
            eventually(lambda: daemon.status().bursts <= 16)

    asyncio.run(rush())


def test_a_worker_that_waits_for_a_fence_is_not_the_one_evicted(start_daemon):
    daemon, go = start_daemon("--max-workers", 2), os.eventfd(0)
    with Client(daemon.target) as client:
        execution = client.prepare(graphs.add(1)).bind([f32(1)])
        fence = execution.start(after=[go])
        for k in (2, 3, 4):
            assert client.prepare(graphs.add(k)).run([f32(0)])["y"] == k
        os.eventfd_write(go, 1)
        fence.wait()
        fence.wait(0)
        assert execution.outputs["y"] == 2
    os.close(go)


def test_cancelling_reaches_a_draining_worker(start_daemon):
    daemon = start_daemon("--drain-timeout", 1000)
    with Client(daemon.target) as client:
        future = client.prepare(graphs.count()).submit([FOREVER, f32(0)])
        eventually(lambda: daemon.metric("nnservice_executions_running") == 1)
        daemon.process.terminate()
        eventually(lambda: "draining" in daemon.log)
        with pytest.raises(TimeoutError):
            future.result(0.3)
        future.cancel()
        assert isinstance(future.exception(60), errors.Cancelled)
        assert daemon.process.wait(60) == 0


def test_a_deadline_holds_while_the_daemon_is_stopped_or_gone(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target, wait=1000) as client:
        model = client.prepare(graphs.add())
        model.run([f32(1)])
        for size, how in ((10_000, signal.SIGSTOP), (100_000, signal.SIGKILL)):
            daemon.process.send_signal(how)
            with pytest.raises(errors.MissedDeadline):
                model.run([np.zeros(size)], timeout=0.1)


def test_a_client_that_dies_takes_its_loading_model_with_it(start_daemon):
    daemon = start_daemon("--hang-timeout", 1000)
    fork_server = daemon.family()[1]
    client, slow = Client(daemon.target), graphs.square()
    slow.graph.ClearField("input")  # so the engine computes it all as it loads
    slow.graph.initializer.add(name="size", data_type=7, dims=[2], int64_data=[5000, 5000])
    with ThreadPoolExecutor() as threads:
        preparing = threads.submit(client.prepare, slow)
        eventually(fork_server.children)[0].suspend()
        client.close()
    assert isinstance(preparing.exception(), errors.Error)
    eventually(lambda: not (status := daemon.status()).models and not status.workers)


def test_closing_ends_what_is_under_way(daemon, any_client):
    for _ in range(10):
        model = any_client.prepare(graphs.add(55))
        future = model.submit([f32(1)])
        model.close()
        assert isinstance(future.exception(), errors.Error) or future.result()["y"] == 56
        with any_client.prepare(graphs.count()).bind([FOREVER, f32(0)]) as execution:
            fence = execution.start()
            fence.cancel()
            with pytest.raises(errors.Cancelled):
                fence.wait()

    async def close_while_running():
        async with AsyncClient(any_client.target) as client:
            execution = await (await client.prepare(graphs.count())).bind([FOREVER, f32(0)])
            running = asyncio.create_task(execution.run())
            await asyncio.sleep(0.05)
            await execution.close()
            with pytest.raises(errors.Cancelled):
                await running

    asyncio.run(close_while_running())


def test_a_pending_fence_does_not_keep_a_process_alive(daemon):
    script = f"""
import os
from nnservice import Client
from tests import graphs
execution = Client({daemon.tcp_target!r}).prepare(graphs.add()).bind([[1]])
execution.start(after=[os.eventfd(0)])
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=100).returncode == 0


def test_arguments_of_the_wrong_kind_are_our_errors(client):
    model, pool, x = client.prepare(graphs.add()), client.create_pool(64), [f32(1)]
    execution = model.bind(x)
    for wrong in (
        lambda: model.run(x, convert={"x": "float2half"}),
        lambda: model.run(x, timeout="1"),
        lambda: model.run(x, loop_timeout=-1),
        lambda: model.run(x, outputs=[np.zeros(1)]),
        lambda: client.prepare(graphs.add(), samples=x),
        lambda: client.prepare(graphs.add(), files={"a": "/path"}),
        lambda: client.create_pool(1e6),
        lambda: client.map_pool("/path", 4),
        lambda: Client(client.target, wait=None),
        lambda: pool.tensor(0, 4, np.float32),
        lambda: pool.tensor(0.5, [4], np.float32),
        lambda: pool.tensor(0, [4], "nope"),
        lambda: client.allocate(inputs=[(model, "x")], shape=4),
        lambda: client.allocate(inputs=(model, "x")),
        lambda: execution.start(after=execution.start()),
    ):
        with pytest.raises(errors.InvalidArgument):
            wrong()
