"""Deadlines, priorities, preferences, queues, batches and the cap on workers."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nnservice import Client, errors
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from nnservice.worker.tuner import Comparison
from tests import graphs
from tests.daemons import eventually
from tests.graphs import FOREVER, f32
from tests.wire import Grpc, refused


def occupy(daemon, model, running=1):
    """An execution that lasts until it is cancelled."""
    future = model.submit([FOREVER, f32(0)])
    eventually(lambda: daemon.metric("nnservice_executions_running") == running)
    return future


def test_an_overrun_is_cancelled_through_the_engine(daemon, any_client):
    model = any_client.prepare(graphs.count(3))
    execution, worker = model.bind([FOREVER, f32(0)]), daemon.worker_of(model)
    for overrun in (
        lambda: model.run([FOREVER, f32(0)], timeout=0.05),
        lambda: model.execute([FOREVER, f32(0)], None, timeout=0.05),
        lambda: execution.run(timeout=0.05),
        lambda: model.run([1, f32(0)], timeout=0),
    ):
        with pytest.raises(errors.MissedDeadline):
            overrun()
    execution.inputs["n"][...] = 2
    execution.run(timeout=60)
    assert execution.outputs["y"] == model.run([2, f32(0)], timeout=float("inf"))["y"] == 6
    assert daemon.worker_of(model) == worker


def test_a_grpc_deadline_stops_the_engine(start_daemon):
    daemon = start_daemon("--max-execution-time", 3)
    with Grpc(daemon.tcp_target) as stub:
        inputs = [ex.Argument(data=FOREVER.to_bytes(8, "little")), ex.Argument(data=bytes(4), shape=[1])]
        request = pb.ExecuteRequest(model=stub.prepare(graphs.count()), inputs=inputs)
        with refused("DEADLINE_EXCEEDED"):
            stub.Execute(request, timeout=0.3)
        eventually(lambda: daemon.metric("nnservice_executions_running") == 0)
        with refused("DEADLINE_EXCEEDED", "--max-execution-time"):
            stub.Execute(request)
    assert daemon.metric("nnservice_worker_exits_total") == 0


def test_a_worker_is_killed_only_if_cancelling_fails(start_daemon):
    daemon = start_daemon("--kill-grace", 0.1)
    with Client(daemon.target) as client:
        model = client.prepare(graphs.square())
        with pytest.raises(errors.MissedDeadline):
            model.run([[8000, 8000]], timeout=2)
        eventually(lambda: daemon.metric("nnservice_worker_exits_total", cause="overrun") == 1)
        assert model.run([[3, 3]])["y"] == 27
        assert not daemon.status().models[0].failure


def test_a_full_queue_refuses_and_health_still_answers(start_daemon):
    daemon = start_daemon("--cores", 1, "--max-queue", 2, "--max-requests", 3)
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote, Grpc(daemon.tcp_target) as stub:
        model, far = local.prepare(graphs.count()), remote.prepare(graphs.count())
        blocker = occupy(daemon, far)
        queued = [remote.prepare(graphs.count()).submit([n, f32(0)]) for n in (1, 2)]  # one handle would hold back
        eventually(lambda: daemon.metric("nnservice_executions_queued") == 2)
        for full, flag in ((model, "--max-queue"), (far, "--max-requests")):
            with pytest.raises(errors.ResourceExhausted, match=flag):
                full.run([1, f32(0)])
        assert health_pb2_grpc.HealthStub(stub.channel).Check(health_pb2.HealthCheckRequest()).status == 1
        blocker.cancel()
        assert [future.result()["y"] for future in queued] == [1, 2]


def test_a_deadline_ends_a_wait_in_the_queue(start_daemon):
    daemon = start_daemon("--cores", 1)
    with Client(daemon.target) as client:
        model = client.prepare(graphs.count())
        blocker = occupy(daemon, model)
        with pytest.raises(errors.MissedDeadline):
            model.run([1, f32(0)], timeout=0.1)
        assert not blocker.done()


def test_priority_lowers_a_clients_less_urgent_models(daemon, client):
    def niceness(model):
        worker = psutil.Process(daemon.worker_of(model))
        return max(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in worker.threads()) - worker.nice()

    room = 19 - psutil.Process(daemon.process.pid).nice()
    low, medium = client.prepare(graphs.add(101), priority="low"), client.prepare(graphs.add(102))
    for model in (low, medium):
        model.run([f32(0)])
    assert (niceness(low), niceness(medium)) == (min(8, room), 0)
    high = client.prepare(graphs.add(103), priority="high")
    high.run([f32(0)])
    eventually(lambda: (niceness(low), niceness(medium), niceness(high)) == (min(16, room), min(8, room), 0))
    high.close()
    eventually(lambda: medium.run([f32(0)]) and niceness(medium) == 0)


@pytest.mark.parametrize(("preference", "at_once"), [("sustained_speed", 2), ("low_power", 1)])
def test_low_power_runs_one_request_at_a_time(start_daemon, preference, at_once):
    daemon = start_daemon("--cores", 2)
    with Client(daemon.target) as client:
        model = client.prepare(graphs.count(), preference=preference)
        for _ in range(3):
            model.submit([FOREVER, f32(0)])
        eventually(lambda: daemon.metric("nnservice_executions_queued") == 3 - at_once)
        assert daemon.metric("nnservice_executions_running") == at_once


def test_workers_are_capped_and_the_least_recently_used_makes_way(start_daemon):
    daemon = start_daemon("--max-workers", 2)
    with Client(daemon.target) as client:
        models = [client.prepare(graphs.add(k)) for k in range(5)]
        assert [bool(daemon.worker_of(model)) for model in models] == [False, False, False, True, True]

        def work(k):
            for _ in range(30):
                assert models[k].run([f32(0)])["y"] == k
                assert client.status().workers <= 2

        with ThreadPoolExecutor(5) as threads:
            list(threads.map(work, range(5)))
    assert daemon.metric("nnservice_worker_exits_total", cause="crash") == 0


def test_an_idle_worker_ends_and_comes_back(start_daemon):
    daemon = start_daemon("--idle-timeout", 0.2)
    with Client(daemon.target) as client, client.prepare(graphs.add()).bind([f32(1)]) as execution:
        eventually(lambda: client.status().workers == 0)
        execution.run()
        assert execution.outputs["y"] == 2


def test_batched_answers_reach_the_right_callers(client):
    model = client.prepare(graphs.add(shape="N, M"), max_batch=8)

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(150):
            x = rng.random((rng.integers(0, 10), rng.integers(1, 3)), np.float32)
            assert np.array_equal(model.run([x])["y"], x + 1)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_the_thread_count_follows_whichever_is_faster():
    comparison = Comparison()

    def share_of_wide(narrow, wide):
        choices = []
        for _ in range(2000):
            choices.append(comparison.parallel)
            comparison.record(1000 * (wide if comparison.parallel else narrow))
        return sum(choices[1000:]) / 1000

    assert share_of_wide(1000, 600) > 0.95
    assert share_of_wide(1000, 2000) < 0.05  # a busy neighbour has come
    assert share_of_wide(1000, 600) > 0.95  # and gone
    assert share_of_wide(1000, 990) < 0.05  # not worth another core


def test_threads_that_are_slow_to_settle_still_win():
    comparison, wide_runs, in_a_row = Comparison(), 0, 0
    for _ in range(5000):
        in_a_row = in_a_row + 1 if comparison.parallel else 0
        wide_runs += comparison.parallel
        comparison.record(280_000 if not comparison.parallel else 470_000 if in_a_row <= 8 else 160_000)
    assert wide_runs > 4500


def test_lucky_wide_runs_beside_a_neighbour_do_not_keep_the_question_open():
    comparison, rng, choices = Comparison(), random.Random(0), []
    for _ in range(400):
        choices.append(comparison.parallel)
        comparison.record(1_000_000 * (rng.choice([7, 10, 14, 14]) if comparison.parallel else 10))
    assert sum(choices[100:]) < 30
