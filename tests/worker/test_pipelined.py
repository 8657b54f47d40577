"""Pipelined channels and kept results, spoken by hand."""

import itertools
import os
import random
import signal
import socket

import numpy as np
import pytest

from nnservice.v1 import execution_pb2 as ex
from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import FOREVER
from tests.wire import Side, at
from tests.worker.support import worker_of

CANCELLED, LATE, SHORT = ex.Error.KIND_CANCELLED, ex.Error.KIND_MISSED_DEADLINE, ex.Error.KIND_OUTPUT_INSUFFICIENT_SIZE


class Pipe:
    """A pipelined channel to `graphs.count`. The execution with id i uses 16 bytes at 16 * (i % 4096)."""

    def __init__(self, side, k=1):
        self.model = side.grpc.prepare(graphs.count(k))
        self.socket, (self.pool, memory) = side.burst(self.model, pipelined=True), side.pool(16 * 4096)
        self.slots = np.frombuffer(memory, [("n", np.int64), ("x", np.float32), ("y", np.float32)])

    def message(self, id_):
        start = 16 * (id_ % 4096)
        inputs = [at(self.pool, start, 8), at(self.pool, start + 8, 4, 1)]
        return ex.Execution(inputs=inputs, outputs=[at(self.pool, start + 12, 4)]).SerializeToString()

    def send(self, steps=(), **fields):
        for id_ in steps:
            self.slots[id_ % 4096] = steps[id_], 0, -1
        packet = ex.Executions(id=list(steps), execution=map(self.message, steps), **fields)
        self.socket.send(packet.SerializeToString())

    def packet(self):
        return ex.Results.FromString(self.socket.recv(1 << 17))

    def receive(self, count):
        """Results by id, in the order in which they came."""
        results = {}
        while len(results) < count:
            packet = self.packet()
            assert len(packet.id) == len(packet.queue_ns) == len(packet.engine_ns) > 0
            assert results.keys().isdisjoint(packet.id)
            results.update(zip(packet.id, map(ex.Result.FromString, packet.result), strict=True))
        return results

    def errors(self, count):
        return {id_: result.error.kind for id_, result in self.receive(count).items() if result.HasField("error")}


@pytest.fixture(scope="module")
def one_core():
    daemon = Daemon("--cores", 1, "--max-queue", 8)
    yield daemon
    daemon.close()


@pytest.fixture
def narrow(one_core):
    with Side(one_core) as side:
        pipe = Pipe(side)
        pipe.send({0: 1})  # executions that wait for their pool to be mapped may be overtaken
        pipe.receive(1)
        yield pipe
    eventually(lambda: one_core.metric("nnservice_executions_running") == 0)


def executions(daemon, model):
    return next(row.executions for row in daemon.status().models if model.startswith(row.id))


def test_short_executions_that_came_together_are_answered_together(side):
    pipe, sizes = Pipe(side), []
    for turn in range(1, 51):
        pipe.send({id_: id_ % 3 for id_ in range(8)})
        while sum(sizes) < 8 * turn:
            sizes.append(len(pipe.packet().id))
        assert pipe.slots["y"][:8].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert 8 in sizes


def test_an_answer_is_not_held_behind_a_run_that_was_expected_to_be_short(narrow):
    for _ in range(20):
        narrow.send({1: 1, 2: 1})
        narrow.receive(2)
    narrow.send({1: 5, 2: FOREVER})
    assert list(narrow.receive(1)) == [1]
    narrow.send(cancel=[2, 77])
    assert narrow.errors(1) == {2: CANCELLED}
    narrow.send({2: 3})
    assert (narrow.errors(1), narrow.slots["y"][2]) == ({}, 3)


def test_waiting_executions_keep_their_deadlines_and_can_be_cancelled(narrow):
    narrow.send({0: FOREVER, 1: 1, 2: 1, 3: 1}, control={1: {"timeout_ns": 20_000_000}})
    assert narrow.errors(1) == {1: LATE}
    narrow.send(cancel=[2])
    assert narrow.errors(1) == {2: CANCELLED}
    narrow.send(cancel=[0])
    assert narrow.errors(2) == {0: CANCELLED}
    assert narrow.slots["y"][1:4].tolist() == [-1, -1, 1]


def test_a_full_queue_refuses_only_what_does_not_fit(narrow):
    narrow.send({0: FOREVER} | dict.fromkeys(range(1, 11), 1))
    assert narrow.errors(2) == dict.fromkeys([9, 10], ex.Error.KIND_RESOURCE_EXHAUSTED)
    narrow.send(cancel=[0])
    assert narrow.errors(9) == {0: CANCELLED}


def test_a_nice_execution_waits_for_others_and_runs_at_its_level(one_core, narrow):
    narrow.send({0: FOREVER, 1: 1, 2: 1, 3: 1}, control={1: {"nice": 5}})
    eventually(lambda: one_core.metric("nnservice_executions_queued") == 3)
    narrow.send(cancel=[0])
    assert list(narrow.receive(4)) == [0, 2, 3, 1]

    worker = worker_of(one_core, narrow.model)
    narrow.send({4: FOREVER}, control={4: {"nice": 7}})
    wanted = min(worker.nice() + 7, 19)
    eventually(
        lambda: any(t.user_time > 0.1 and os.getpriority(os.PRIO_PROCESS, t.id) == wanted for t in worker.threads())
    )


def test_long_executions_use_every_core_unless_one_runs_alone(start_daemon):
    daemon = start_daemon("--cores", 3)

    def state():
        return daemon.metric("nnservice_executions_running"), daemon.metric("nnservice_executions_queued")

    with Side(daemon) as side:
        pipe = Pipe(side)
        pipe.send(dict.fromkeys(range(4), FOREVER))
        eventually(lambda: state() == (3, 1))
        pipe.send({9: FOREVER}, control={9: {"alone": True}}, cancel=[0, 1, 2])
        eventually(lambda: state() == (1, 1))
        pipe.send(cancel=[9])
        eventually(lambda: state() == (1, 0))
        assert pipe.errors(4) == dict.fromkeys([0, 1, 2, 9], CANCELLED)


def test_a_hang_up_cancels_everything(one_core, narrow):
    narrow.send(dict.fromkeys(range(3), FOREVER))
    eventually(lambda: one_core.metric("nnservice_executions_queued") == 2)
    narrow.socket.shutdown(socket.SHUT_WR)
    assert narrow.errors(3) == dict.fromkeys(range(3), CANCELLED)
    assert narrow.socket.recv(1) == b""


def test_replies_wait_for_a_slow_reader(side):
    pipe = Pipe(side)
    junk = [b"\xff"] * 1000
    for start in range(0, 12_000, 1000):  # their errors take several times the socket's buffer
        pipe.socket.send(ex.Executions(id=range(start, start + 1000), execution=junk).SerializeToString())
    assert pipe.errors(12_000) == dict.fromkeys(range(12_000), ex.Error.KIND_INVALID_ARGUMENT)


def test_a_caller_that_never_reads_is_made_to_wait(side):
    pipe, sent = Pipe(side), 0
    pipe.socket.settimeout(0.5)
    with pytest.raises(TimeoutError):
        for start in range(0, 1_000_000, 1000):
            pipe.socket.send(
                ex.Executions(id=range(start, start + 1000), execution=[b"\xff"] * 1000).SerializeToString()
            )
            sent += 1000
    pipe.socket.settimeout(60)
    assert len(pipe.errors(sent)) == sent


@pytest.mark.parametrize("fields", [{"id": [1, 1], "execution": [b""] * 2}, {"id": [1]}])
def test_a_malformed_packet_closes_the_channel(side, fields):
    pipe = Pipe(side)
    pipe.socket.send(ex.Executions(**fields).SerializeToString())
    assert pipe.socket.recv(1) == b""


def test_controls_go_by_id(side):
    pipe = Pipe(side)
    pipe.send(dict.fromkeys(range(3), 1), control={0: {"bind_only": True}, 1: {"measure": True}, 2: {"fenced": True}})
    results = pipe.receive(3)
    assert pipe.slots["y"][:3].tolist() == [-1, 1, -1]
    assert not results[0].HasField("error")
    assert results[1].timing.driver_ns > results[1].timing.engine_ns > 0
    assert "not pipelined" in results[2].error.message
    inner = pipe.message(0) + ex.Execution(control={"alone": True}).SerializeToString()
    pipe.socket.send(ex.Executions(id=[0], execution=[inner]).SerializeToString())
    assert "Executions.control" in pipe.receive(1)[0].error.message


def test_a_draining_worker_answers_all_that_reached_it(start_daemon):
    daemon = start_daemon("--cores", 2)
    with Side(daemon) as side:
        pipe = Pipe(side)
        pipe.send({0: FOREVER})
        eventually(lambda: daemon.metric("nnservice_executions_running") == 1)
        daemon.process.send_signal(signal.SIGTERM)
        assert pipe.packet().closing
        pipe.send({1: 4})
        assert (pipe.errors(1), pipe.slots["y"][1]) == ({}, 4)
        pipe.send(cancel=[0])
        assert pipe.errors(1) == {0: CANCELLED}
        assert pipe.socket.recv(1) == b""


def test_every_execution_is_answered_once_whatever_is_mixed(side):
    pipe, rng, ids = Pipe(side, k=2), random.Random(1), itertools.count()
    for _ in range(150):
        steps = {next(ids): rng.choice([0, 1, 3, 300, FOREVER]) for _ in range(rng.randint(1, 12))}
        control = {id_: {"nice": rng.choice([0, 0, 3]), "alone": rng.random() < 0.1} for id_ in steps}
        timed = {id_ for id_ in steps if rng.random() < 0.3}
        for id_ in timed:
            control[id_]["timeout_ns"] = rng.choice([1, 300_000, 2_000_000])
        cancelled = [id_ for id_ in steps if rng.random() < 0.1 or (steps[id_] == FOREVER and id_ not in timed)]
        pipe.send(steps, control=control)
        if cancelled:
            pipe.send(cancel=cancelled)
        errors = pipe.errors(len(steps))
        for id_, n in steps.items():
            if id_ in errors:
                assert id_ in {CANCELLED: cancelled, LATE: timed}[errors[id_]]
            else:
                assert pipe.slots["y"][id_ % 4096] == 2 * n


@pytest.mark.parametrize("pipelined", [False, True])
def test_results_that_did_not_fit_are_delivered_without_running_again(start_daemon, pipelined):
    daemon = start_daemon()
    with Side(daemon) as side:
        model = side.grpc.prepare(graphs.ramp())
        channel, (pool, memory) = side.burst(model, pipelined=pipelined), side.pool()
        values = np.frombuffer(memory, np.int64)

        def call(n, room, deliver=False):
            values[0] = n
            request = ex.Execution(inputs=[at(pool, 0, 8)], outputs=[at(pool, 8, 8 * room)], keep_results=True)
            if not pipelined:
                request.control.deliver = deliver
                channel.send(request.SerializeToString())
                return ex.Result.FromString(channel.recv(4096))
            packet = ex.Executions(id=[5], execution=[request.SerializeToString()], control={5: {"deliver": deliver}})
            channel.send(packet.SerializeToString())
            return ex.Result.FromString(ex.Results.FromString(channel.recv(4096)).result[0])

        assert call(6, room=2).error.kind == SHORT
        assert call(1, room=5, deliver=True).error.kind == SHORT
        assert call(1, room=6, deliver=True).outputs[0].shape == [6]  # a second run would have seen the 1
        assert values[1:7].tolist() == [0, 1, 2, 3, 4, 5]
        assert (executions(daemon, model), daemon.metric("nnservice_execution_errors_total")) == (1, 0)

        assert call(3, room=6, deliver=True).outputs[0].shape == [3]  # nothing is kept, so it runs
        assert call(6, room=2).error.kind == SHORT
        assert call(2, room=2).outputs[0].shape == [2]  # this drops what was kept
        assert call(4, room=6, deliver=True).outputs[0].shape == [4]


def test_an_execution_can_limit_its_wait_and_the_queue_that_it_joins(one_core, narrow):
    limits = {1: {"queue_timeout_ns": 1_000_000}, 2: {"queue_timeout_ns": 10**11, "max_queue": 2}, 3: {"max_queue": 2}}
    narrow.send({0: FOREVER, 1: 1, 2: 1, 3: 1}, control=limits)
    assert narrow.errors(1) == {3: ex.Error.KIND_RESOURCE_EXHAUSTED}
    eventually(lambda: one_core.metric("nnservice_executions_running") == 1)
    narrow.send(cancel=[0])
    assert narrow.errors(3) == {0: CANCELLED, 1: LATE}


def test_a_flood_of_unknown_pools_fails_only_its_own_executions(daemon, side):
    pipe = Pipe(side)
    worker = worker_of(daemon, pipe.model).pid
    for start in range(100, 6100, 2000):
        ids = range(start, start + 2000)
        requests = [ex.Execution(inputs=[at(id_, 0, 8)] * 2, outputs=[{}]).SerializeToString() for id_ in ids]
        pipe.socket.send(ex.Executions(id=ids, execution=requests).SerializeToString())
    errors = pipe.errors(6000)
    assert len(errors) == 6000
    assert set(errors.values()) <= {ex.Error.KIND_NOT_FOUND, ex.Error.KIND_RESOURCE_EXHAUSTED}
    pipe.send({1: 2})
    assert (pipe.errors(1), worker_of(daemon, pipe.model).pid) == ({}, worker)
