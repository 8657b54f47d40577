"""The gRPC service, side socket and burst channel, without our client."""

import fcntl
import os
import socket
from dataclasses import replace

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from nnservice.model import Builder, Lifetime, Location, Op, describe
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32
from tests.wire import Grpc, Side, at, exchange, refused


@pytest.fixture
def side(daemon):
    with Side(daemon) as side:
        yield side


def inline(*values, **fields):
    return ex.Argument(data=f32(*values).astype("<f4").tobytes(), shape=[len(values)], **fields)


def test_health_and_reflection(daemon):
    with Grpc(daemon.tcp_target) as stub:
        answer = health_pb2_grpc.HealthStub(stub.channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING
        database = ProtoReflectionDescriptorDatabase(stub.channel)
        assert "nnservice.v1.NeuralNetworks" in database.get_services()
        assert database.FindFileContainingSymbol("nnservice.v1.NeuralNetworks").service[0].name == "NeuralNetworks"


def test_capabilities(client):
    capabilities = client.capabilities()
    assert capabilities.pool_kinds == ["ashmem", "mmap_fd"]
    assert "onnxruntime" in capabilities.engines
    assert "TENSOR_QUANT8_ASYMM_SIGNED" in capabilities.operand_types
    assert capabilities.limits["max-queue"] == 256


def test_inline_execution_needs_only_a_model_id(daemon):
    with Grpc(daemon.tcp_target) as first, Grpc(daemon.tcp_target) as second:
        model = first.prepare(graphs.subtract())
        inputs = [inline(2, name="b"), inline(7, name="a")]
        every = second.Execute(pb.ExecuteRequest(model=model, inputs=inputs)).outputs
        assert [(each.name, *np.frombuffer(each.data, "<f4")) for each in every] == [("difference", 5), ("sum", 9)]
        [one] = second.Execute(pb.ExecuteRequest(model=model, inputs=inputs, outputs=[{"name": "sum"}])).outputs
        assert one == every[1]
        with refused("NOT_FOUND"):
            second.Execute(pb.ExecuteRequest(model=model[::-1], inputs=inputs))


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        ({"inputs": []}, "is missing"),
        ({"inputs": [inline(1), inline(1)]}, "has 2 inputs"),
        ({"inputs": [inline(1, name="x"), inline(1, name="x")]}, "twice"),
        ({"inputs": [inline(1, type=99)]}, "99 is not an element type"),
        ({"inputs": [inline(1, type=ex.ELEMENT_TYPE_INT32)]}, "is int32, and the model's is float32"),
        ({"inputs": [{"data": b"abc", "shape": [1]}]}, "has 3 bytes, but float32[1] takes 4"),
        ({"inputs": [inline(1)], "priority": 9}, "9 is not a priority"),
        ({"inputs": [inline(1)], "control": {"loop_timeout_ns": 16 * 10**9}}, "at most 15 s"),
    ],
)
def test_a_wrong_request_is_invalid(side, request_, text):
    model = side.grpc.prepare(graphs.add())
    with refused("INVALID_ARGUMENT", text):
        side.grpc.Execute(pb.ExecuteRequest(model=model, **request_))


@pytest.mark.parametrize("fields", [{"priority": 4}, {"options": {"preference": 4}}])
def test_a_priority_or_preference_outside_its_enum_is_invalid(side, fields):
    with refused("INVALID_ARGUMENT", "4 is not a"):
        side.grpc.PrepareModel(iter([pb.PrepareRequest(data=graphs.add().SerializeToString(), **fields)]))


def test_ranges_are_checked_against_pool_and_operand(side):
    channel, (pool, memory) = side.burst(side.grpc.prepare(graphs.add())), side.pool(64)
    x, y = at(pool, 0, 4, 1), at(pool, 32, 4)
    for inputs, outputs, text in [
        ([at(pool, 61, 4, 1)], [y], "ends at byte 65 of pool 1, which has 64 bytes"),
        ([at(pool, 2**64 - 2, 4, 1)], [y], "which has 64 bytes"),
        ([x], [at(pool, 32, 2**64 - 1)], "which has 64 bytes"),
        ([at(pool, 0, 8, 1)], [y], "has 8 bytes, but float32[1] takes 4"),
        ([at(pool, 0, 4, 2**62 + 1)], [y], "the limits are"),
        ([at(pool, 0, 4, 1, 1)], [y], "has shape [1, 1]"),
        ([at(pool + 1, 0, 4, 1)], [y], "no pool or buffer 2"),
        ([inline(1)], [y], "lie in pools"),
        ([x], [], "has 0 outputs"),
    ]:
        assert text in exchange(channel, inputs, outputs).error.message
    assert memory[:] == bytes(64)
    assert exchange(channel, [x], [y]).outputs[0].length == 4
    assert memory[32:36] == f32(1).tobytes()


def test_a_pool_must_be_what_it_says(side, tmp_path):
    def refusal(fd, **fields):
        return side.call([fd], register_pool=pb.Pool(**{"kind": "mmap_fd", "size": 8} | fields)).error.message

    sealed = side.memfd(8)
    assert "'hardware_buffer' are not supported" in refusal(sealed, kind="hardware_buffer")
    assert "F_SEAL_SHRINK" in refusal(side.memfd(8, seals=0), kind="ashmem")
    assert "its file has 8" in refusal(sealed, offset=1)
    assert "cannot have 0 bytes" in refusal(sealed, size=0)
    assert "max-pool-size" in refusal(sealed, size=1 << 50)
    assert "byte order" in refusal(sealed, byte_order=7)
    assert "read-only" in refusal(side.memfd(8, fcntl.F_SEAL_WRITE))
    assert "can be mapped" in refusal(side.socket.fileno())
    assert not refusal(sealed, id=5)
    assert "must be above 5" in refusal(sealed, id=5)
    assert "only register_pool takes one" in side.call([sealed], release_pool=5).error.message
    assert side.call(release_pool=404).id == 404


def test_anothers_pool_or_buffer_is_as_if_it_did_not_exist(daemon, side):
    model = side.grpc.prepare(graphs.add(shape="1"))
    pool, memory = side.pool()
    buffer = side.grpc.AllocateBuffer(pb.AllocateRequest(roles=[{"model": model, "name": "y", "output": True}])).id
    assert exchange(side.burst(model), [at(pool, 0, 4)], [at(buffer, 0, 0)]).outputs  # the worker has both mapped
    with Side(daemon) as other:
        channel = other.burst(model)
        for id_ in (pool, buffer, 12345):
            missing = f"this lease has no pool or buffer {id_}"
            assert exchange(channel, [at(id_, 0, 4)], [{}]).error.message == missing
            with refused("NOT_FOUND", missing):
                other.grpc.Execute(pb.ExecuteRequest(model=model, inputs=[inline(1)], outputs=[at(id_, 0, 4)]))
            with refused("NOT_FOUND", missing):
                list(other.grpc.CopyFromBuffer(pb.PoolId(id=id_)))
            with refused("NOT_FOUND", missing):
                other.grpc.PrepareModel(iter([pb.PrepareRequest(location=ex.Location(pool=id_, length=4))]))
            other.grpc.ReleasePool(pb.PoolId(id=id_))
        other.grpc.ReleaseModel(pb.ModelId(id=model))
    side.grpc.Execute(pb.ExecuteRequest(model=model, inputs=[inline(1)], outputs=[at(pool, 0, 4)]))
    assert memory[:4] == f32(2).tobytes()
    assert next(side.grpc.CopyFromBuffer(pb.PoolId(id=buffer))).data == f32(1).tobytes()


def test_a_released_pool_is_soon_refused_on_an_open_burst(side):
    channel, (pool, _) = side.burst(side.grpc.prepare(graphs.add())), side.pool()
    request = [at(pool, 0, 4, 1)], [at(pool, 64, 4)]
    assert exchange(channel, *request).outputs
    side.call(release_pool=pool)
    eventually(lambda: exchange(channel, *request).error.kind == ex.Error.KIND_NOT_FOUND)


def test_constants_are_copied_out_of_their_pool(side):
    builder = Builder()
    constant = builder.add(replace(describe([2]), lifetime=Lifetime.CONSTANT_REFERENCE, location=Location(0, 8)))
    graph = builder.build(builder.op(Op.ADD, builder.input("x", [2]), constant, 0))
    pool, memory = side.pool()
    memory[100:108] = f32(10, 20).astype("<f4").tobytes()

    def prepare():
        weights = pb.PrepareRequest(file="weights", location=ex.Location(pool=pool, offset=100, length=8))
        return side.grpc.PrepareModel(iter([pb.PrepareRequest(data=bytes(graph.to_files()[""][0])), weights])).id

    model = prepare()
    memory[100:108] = bytes(8)

    [y] = side.grpc.Execute(pb.ExecuteRequest(model=model, inputs=[inline(1, 2)])).outputs
    assert np.frombuffer(y.data, "<f4").tolist() == [11, 22]
    assert prepare() != model


def test_a_client_with_grpc_alone_registers_pools_beneath_the_root(start_daemon, daemon, tmp_path):
    root = tmp_path / "root"
    (root / "sub").mkdir(parents=True)
    for path in (root / "sub/pool", tmp_path / "secret"):
        path.write_bytes(f32(4, 0).tobytes())
    (root / "link").symlink_to(tmp_path / "secret")
    (root / "up").symlink_to(tmp_path)
    os.mkfifo(root / "fifo")
    rooted = start_daemon("--pool-root", root, "--idle-timeout", 1)

    def register(stub, path):
        return stub.RegisterPool(pb.RegisterPoolRequest(pool={"size": 8}, path=str(path))).id

    with Grpc(daemon.target) as stub, refused("PERMISSION_DENIED", "--pool-root"):
        stub.token = stub.OpenLease(pb.Empty()).token
        register(stub, root / "sub/pool")
    with Grpc(rooted.tcp_target) as stub:
        with refused("FAILED_PRECONDITION", "no such lease"):
            register(stub, "sub/pool")
        stub.token = stub.OpenLease(pb.Empty()).token
        for path in ("../secret", "sub/../../secret", tmp_path / "secret", "link", "up/secret", "a\0b"):
            with refused("PERMISSION_DENIED"):
                register(stub, path)
        with refused("INVALID_ARGUMENT", "not a regular file"):
            register(stub, "fifo")
        with refused("NOT_FOUND"):
            register(stub, "absent")
        model, x, y = stub.prepare(graphs.add()), register(stub, "sub/pool"), register(stub, root / "sub/pool")
        stub.Execute(pb.ExecuteRequest(model=model, inputs=[at(x, 0, 4, 1)], outputs=[at(y, 4, 4)]))
        assert (root / "sub/pool").read_bytes() == f32(4, 5).tobytes()
        eventually(lambda: (status := rooted.status()).leases + status.pools + len(status.models) == 0)


def test_shutting_the_channel_cancels_its_execution(side):
    channel, (pool, memory) = side.burst(side.grpc.prepare(graphs.count())), side.pool()
    memory[:8] = np.int64(graphs.FOREVER).tobytes()
    request = ex.Execution(inputs=[at(pool, 0, 8), at(pool, 8, 4, 1)], outputs=[at(pool, 64, 4)])
    channel.send(request.SerializeToString())
    channel.shutdown(socket.SHUT_WR)
    packet = channel.recv(4096)
    assert not packet or ex.Result.FromString(packet).error.kind == ex.Error.KIND_CANCELLED
    assert channel.recv(4096) == b""
