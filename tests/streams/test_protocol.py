"""Streams as a client in another language would use them."""

import time

import numpy as np
import pytest

from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import eventually
from tests.graphs import TALLY, f32
from tests.wire import Grpc, refused


def open_stream(grpc, shape="2"):
    pieces = [pb.PrepareRequest(options={"state": TALLY}, data=graphs.tally(shape=shape).SerializeToString())]
    return grpc.OpenStream(pb.ModelId(id=grpc.PrepareModel(iter(pieces)).id)).id


def add(grpc, stream, x, **numbers):
    inputs = [{"name": "x", "data": f32(x, x).tobytes(), "shape": [2]}, {"name": "n", "data": bytes(8)}]
    (y,) = grpc.Execute(pb.ExecuteRequest(inputs=inputs, control={"step": {"stream": stream, **numbers}})).outputs
    return np.frombuffer(y.data, "<f4")[0]


@pytest.fixture
def grpc(daemon):
    with Grpc(daemon.tcp_target) as grpc:
        grpc.token = grpc.OpenLease(pb.Empty()).token
        yield grpc
        grpc.CloseLease(pb.Empty())


def test_steps_need_no_numbers(grpc):
    stream = open_stream(grpc)
    assert [add(grpc, stream, x) for x in (1, 10, 100)] == [1, 11, 111]
    grpc.CloseStream(pb.StreamId(id=stream))
    with refused("NOT_FOUND", "it was closed"):
        add(grpc, stream, 1)


def test_a_numbered_step_takes_back_one_that_its_caller_did_not_see(grpc):
    stream = open_stream(grpc)
    assert add(grpc, stream, 1, number=1) == 1
    assert add(grpc, stream, 10, number=2, after=1) == 11
    assert add(grpc, stream, 100, number=4, after=1) == 101
    with refused("INVALID_ARGUMENT", "step 3 comes after step 4"):
        add(grpc, stream, 1000, number=3, after=1)
    with refused("INVALID_ARGUMENT", "that of step 4, not of step 2"):
        add(grpc, stream, 1000, number=5, after=2)
    for after, total in (None, 101), (1, 1):
        (chunk,) = grpc.ReadState(pb.StreamId(id=stream, after=after))
        assert (chunk.name, chunk.shape, chunk.data) == ("total", [2], f32(total, total).tobytes())


def test_state_is_checked_as_it_is_written(grpc):
    stream = open_stream(grpc, "N")

    def write(*chunks):
        grpc.WriteState(iter([pb.StateChunk(stream=stream), *(pb.StateChunk(**chunk) for chunk in chunks)]))

    with refused("INVALID_ARGUMENT", "needs its `initial`"):
        add(grpc, stream, 1)
    write({"name": "total", "shape": [2], "data": f32(5).tobytes()}, {"data": f32(5).tobytes()})
    for chunk, text in [
        ({"name": "total", "shape": [3], "data": bytes(8)}, "has 8 bytes"),
        ({"name": "x"}, "no state input 'x'"),
        ({"data": bytes(8)}, "needs its name"),
    ]:
        with refused("INVALID_ARGUMENT", text):
            write(chunk)
    with refused("INVALID_ARGUMENT", "the daemon holds this stream's state"):
        grpc.ReserveState(pb.ReserveStateRequest(stream=stream))
    assert add(grpc, stream, 1) == 6


def test_only_a_stream_without_a_lease_ends_when_idle_and_it_is_its_users_alone(start_daemon):
    daemon = start_daemon("--idle-timeout", 1)
    with Grpc(daemon.target) as grpc, Grpc(daemon.target) as holder, Grpc(daemon.tcp_target) as stranger:
        holder.token = next(call := holder.HoldLease(pb.Empty())).token
        kept, idle = open_stream(holder), open_stream(grpc)
        with refused("NOT_FOUND"):
            add(stranger, kept, 1)
        for total in range(1, 7):
            assert add(grpc, idle, 1) == total
            time.sleep(0.25)
        eventually(lambda: daemon.status().streams == 1)
        with refused("NOT_FOUND", "idle too long"):
            add(grpc, idle, 1)
        assert add(holder, kept, 1) == 1
        call.cancel()
