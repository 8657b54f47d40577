"""What a worker keeps: threads, bindings and memory stay bounded, and the fast paths are really taken."""

import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from nnservice import Client, errors
from nnservice.channel import doorbell
from nnservice.memory.pool import Mapping, new_ashmem
from nnservice.model import Builder, Op
from nnservice.v1 import execution_pb2 as ex
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32
from tests.wire import Side, at, exchange
from tests.worker.support import worker_of

MB = 1 << 20


def private_memory(worker):
    info = worker.memory_info()
    return info.rss - info.shared


def test_threads_follow_the_cores_and_not_the_channels(start_daemon):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    daemon = start_daemon("--cores", 2, "--max-client-bursts", 1024, "--max-queue", 1024)
    with Side(daemon) as side:
        model, (pool, memory) = side.grpc.prepare(graphs.count()), side.pool(16 * 1024)
        slots = np.frombuffer(memory, [("n", np.int64), ("x", np.float32), ("y", np.float32)])
        slots["n"], slots["x"] = 100, range(1024)
        channels = [side.burst(model) for _ in range(1024)]
        for i, channel in enumerate(channels):
            inputs = [at(pool, 16 * i, 8), at(pool, 16 * i + 8, 4, 1)]
            channel.send(ex.Execution(inputs=inputs, outputs=[at(pool, 16 * i + 12, 4)]).SerializeToString())
        assert not any(ex.Result.FromString(channel.recv(4096)).HasField("error") for channel in channels)
        assert slots["y"].tolist() == list(range(100, 1124))
        assert worker_of(daemon, model).num_threads() <= 12


def test_a_mapped_pool_holds_no_descriptor_and_is_unmapped_with_its_last_view():
    me = psutil.Process()

    def mapped():
        return Path("/proc/self/maps").read_text().count("nnservice-pool")

    descriptors, mappings = me.num_fds(), mapped()
    with new_ashmem(8192) as fd:
        views = [np.frombuffer(Mapping(fd, 4, 4100, order="little").memory, np.uint8) for _ in range(100)]
        assert Mapping(fd, 4, writable=False, order="little").memory.readonly
        with pytest.raises(errors.InvalidArgument, match="shorter"):
            Mapping(fd, 8192, 1, order="little")
    views[0][:] = 7
    assert (views[99].tolist(), me.num_fds() <= descriptors) == ([7] * 4, True)
    del views
    assert mapped() <= mappings


@pytest.mark.skipif(not doorbell.USABLE, reason="doorbells are for x86-64")
def test_a_ring_is_answered_with_no_packet(side):
    channel, (pool, memory) = side.burst(side.grpc.prepare(graphs.add(5))), side.pool()
    words, values = memoryview(memory).cast("Q"), np.frombuffer(memory, np.float32, offset=128)
    request = ex.Execution(inputs=[at(pool, 128, 4, 1)], outputs=[at(pool, 132, 4)], doorbell={"pool": pool})

    def answered_by_word():
        for _ in range(200):
            channel.send(request.SerializeToString())
            channel.recv(4096)
            if (ring := words[8]) == words[0] + 1:
                values[0], words[0] = ring, ring
                while words[8] == ring:
                    time.sleep(0)
                if words[8] == ring + 1:
                    return values[1] == ring + 5
        return False

    eventually(answered_by_word, 60)


def test_a_request_is_checked_before_anything_is_allocated_for_it(start_daemon):
    daemon = start_daemon("--max-worker-memory", "1Gi")
    with Side(daemon) as side:
        channel, (pool, _) = side.burst(side.grpc.prepare(graphs.subtract())), side.pool(1 << 30)
        huge = at(pool, 0, 1 << 30, 1 << 29, type=ex.ELEMENT_TYPE_FLOAT16)  # its float32 copy would not fit
        assert "overlaps" in exchange(channel, [huge, huge], [at(pool, 0, 4), {}]).error.message


def test_the_memory_of_a_large_run_is_given_back_during_small_ones(start_daemon):
    daemon = start_daemon()
    body = "a = Neg(x) b = Sin(a) y = Add(a, b)"
    with Side(daemon) as side:
        model = side.grpc.prepare(graphs.model("(float[N] x) => (float[N] y)", body))
        channel, (pool, _) = side.burst(model), side.pool(64 * MB)

        def run(count, room):
            """The input is converted, so the worker has a private copy of it."""
            x = at(pool, 0, 2 * count, count, type=ex.ELEMENT_TYPE_FLOAT16)
            channel.send(
                ex.Execution(inputs=[x], outputs=[at(pool, 60 * MB, room)], keep_results=True).SerializeToString()
            )
            return ex.Result.FromString(channel.recv(4096))

        run(1, 4)
        worker = worker_of(daemon, model)
        before = private_memory(worker)
        assert run(16 * MB, 4).outputs[0].insufficient
        assert private_memory(worker) > before + 128 * MB
        eventually(lambda: run(1, 4).outputs and private_memory(worker) < before + 16 * MB, 10)


def test_ever_new_requests_leave_memory_bounded(start_daemon):
    daemon, names = start_daemon(), range(15)
    inputs, outputs = (", ".join(f"float[N] {letter}{i}" for i in names) for letter in "xy")
    proto = graphs.model(f"({inputs}) => ({outputs})", " ".join(f"y{i} = Neg(x{i})" for i in names))
    with Side(daemon) as side:
        model = side.grpc.prepare(proto)
        channel, (pool, _) = side.burst(model), side.pool(MB)

        def after(steps):
            for n in steps:
                given = [at(pool, 16384 * i, 4 * n, n) for i in names]
                assert exchange(channel, given, [at(pool, 16384 * (i + 15), 4 * n) for i in names]).outputs
            return private_memory(worker_of(daemon, model))

        full = after(range(1, 1300))
        assert after(range(1300, 2600)) < full + 8 * MB


def test_bindings_do_not_keep_evicted_nnapi_plans_alive(start_daemon):
    builder, daemon = Builder(), start_daemon("--cores", 1)
    weights, bias = np.ones((512, 1024), np.float32), np.zeros(512, np.float32)
    graph = builder.build(y=builder.op(Op.FULLY_CONNECTED, builder.input("x", (0, 1024)), weights, bias, 0))
    with Client(daemon.target) as client:
        model = client.prepare(graph)

        def after(sizes):
            for size in sizes:
                assert model.run([np.ones((size, 1024), np.float32)])["y"][-1, -1] == 1024
            return private_memory(psutil.Process(daemon.worker_of(model)))

        # The largest come first, so that the client's pools stay the same. Kept plans would triple the growth.
        start, full = after([130]), after(range(129, 85, -1))
        assert after(range(85, 0, -1)) - full < (full - start) / 2


def test_clients_failures_and_slow_runs_are_logged_at_a_bounded_rate(start_daemon):
    daemon = start_daemon("--slow-request", 0.02)
    with Client(daemon.target) as client:
        model = client.prepare(graphs.count())
        model.run([200_000, f32(0)])
        eventually(lambda: "slow" in daemon.log)
        start = time.monotonic()
        for _ in range(100):
            with pytest.raises(errors.MissedDeadline):
                model.run([FOREVER, f32(0)], timeout=0.002)
        seconds = time.monotonic() - start
        assert 0 < eventually(lambda: daemon.log.count("deadline passed")) <= 10 * (seconds + 2)


def test_callers_with_threads_of_their_own_take_turns_and_keep_their_deadlines(start_daemon):
    daemon = start_daemon("--cores", 1)
    with Client(daemon.target) as client:
        model = client.prepare(graphs.count())

        def work(seed):
            rng = random.Random(seed)
            with model.bind([0, f32(seed)]) as execution:
                for _ in range(150):
                    execution.inputs["n"][...] = n = rng.choices([1, 300, FOREVER], [20, 20, 1])[0]
                    timeout = 0.002 if n == FOREVER or rng.random() < 0.2 else None
                    try:
                        execution.run(timeout=timeout)
                        assert execution.outputs["y"] == seed + n
                    except errors.MissedDeadline:
                        assert timeout

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
        eventually(
            lambda: daemon.metric("nnservice_executions_running") + daemon.metric("nnservice_executions_queued") == 0
        )
    assert daemon.metric("nnservice_worker_exits_total", cause="overrun") == 0
