"""Repeating an execution through shared memory: every ring is run exactly once, however the two ends interleave."""

import os
import random
import time

import numpy as np
import psutil
import pytest

from nnservice import errors
from nnservice.channel import doorbell
from nnservice.v1 import execution_pb2 as ex
from tests import graphs
from tests.daemons import busy_processes, eventually
from tests.graphs import f32
from tests.wire import Side, at

pytestmark = pytest.mark.skipif(not doorbell.USABLE, reason="doorbells are for x86-64")


def test_a_ring_is_answered_by_word_or_by_collecting(daemon):
    rng = random.Random(2)
    with Side(daemon) as side:
        model = side.grpc.prepare(graphs.add(31))
        channel, (pool, memory) = side.burst(model), side.pool()
        words, values = np.frombuffer(memory, np.uint64), np.frombuffer(memory, np.float32, offset=128)
        request = ex.Execution(inputs=[at(pool, 128, 4, 1)], outputs=[at(pool, 132, 4)], doorbell={"pool": pool})
        channel.send(request.SerializeToString())
        first, rings = channel.recv(4096), 2000
        for ring in range(1, rings + 1):
            values[0], words[0] = ring, ring
            for _ in range(rng.choice([0, 10, 1000])):
                if words[8] == ring + 1:
                    break
            else:
                channel.send(ex.Execution(collect=ring).SerializeToString())
                assert channel.recv(4096) == first
            assert values[1] == ring + 31
        assert next(row.executions for row in daemon.status().models if model.startswith(row.id)) == rings + 1


def test_a_doorbell_needs_room_of_its_own_in_an_ashmem_pool(daemon):
    with Side(daemon) as side:
        channel, (pool, _) = side.burst(side.grpc.prepare(graphs.add())), side.pool()
        for offset, text in [(4000, "128 aligned bytes"), (257, "128 aligned bytes"), (0, "overlaps")]:
            bell = {"pool": pool, "offset": offset}
            request = ex.Execution(inputs=[at(pool, 0, 4, 1)], outputs=[at(pool, 200, 4)], doorbell=bell)
            channel.send(request.SerializeToString())
            assert text in ex.Result.FromString(channel.recv(4096)).error.message


def test_answers_that_change_are_not_mistaken_for_the_last(client):
    body = "value = Gather(table, i) y = Range(zero, value, one)"
    constants = "int64[3] table = {2, 2, 5}, int64 zero = {0}, int64 one = {1}"
    model = client.prepare(graphs.model("(int64 i) => (int64[M] y)", body, constants))
    other, rng = client.prepare(graphs.add()), random.Random(4)
    with model.bind([0]) as execution:
        for step in range(5000):
            execution.inputs["i"][...] = i = rng.choices([0, 1, 2, 9], [40, 40, 4, 1])[0]
            if i == 9:
                with pytest.raises(errors.InvalidArgument):
                    execution.run()
                time.sleep(rng.uniform(0, 2e-4))  # about when the worker stops watching
                continue
            execution.run()
            assert execution.outputs["y"].tolist() == list(range([2, 2, 5][i]))
            if step % 50 < 10:
                size = rng.choice([1, 1, 1, 2])
                assert other.run([f32(*[step] * size)])["y"].tolist() == [step + 1] * size


def test_answers_stay_right_beside_busy_processes_and_no_thread_stays_pinned(daemon, client):
    model, cores = client.prepare(graphs.add(33)), os.sched_getaffinity(0)
    with model.bind([f32(0)]) as execution, busy_processes(min(len(cores), 4)):
        for value in range(5000):
            execution.inputs["x"][0] = value
            execution.run()
            assert execution.outputs["y"][0] == value + 33
        threads = psutil.Process(daemon.worker_of(model)).threads()
        eventually(lambda: all(os.sched_getaffinity(thread.id) == cores for thread in threads))
