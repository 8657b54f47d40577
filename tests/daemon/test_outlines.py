"""Requests that are known again by their bytes get the same answers as those that are read field by field."""

import random

import numpy as np
import pytest

from nnservice import errors
from nnservice.channel import outline
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from tests import graphs
from tests.graphs import f32
from tests.wire import Grpc, Side, at


def step(tensors, model="m"):
    inputs = [ex.Argument(data=data, shape=[len(data)], name="\0") for data in tensors]
    return pb.StreamRequest(execute=pb.ExecuteRequest(model=model, inputs=inputs))


def test_an_outline_writes_and_reads_what_protobuf_does_and_nothing_else():
    rng = random.Random(0)
    for _ in range(300):
        lengths = rng.choices([0, 1, 2, 127, 128, 300], k=rng.randrange(4))
        known = outline.of_request(step([rng.randbytes(length) for length in lengths]).execute)
        tensors = [rng.choice([rng.randbytes(length), bytes(length), b"\xff" * length]) for length in lengths]
        message = step(tensors).SerializeToString()
        assert (known.fill(tensors), known.tensors_of(message)) == (message, tensors)

        damaged = bytearray(message)
        damaged[rng.randrange(len(message))] ^= 1 << rng.randrange(8)
        if (found := known.tensors_of(bytes(damaged))) is not None:
            assert pb.StreamRequest.FromString(bytes(damaged)) == step(found)
        assert known.tensors_of(message + b"\0") is known.tensors_of(message[:-1]) is None


def test_a_table_keeps_the_newest_and_stays_small():
    table = outline.Outlines()
    steps = [step([bytes(size)], name) for size in range(3000) for name in "ab"]
    for number, each in enumerate(steps):
        table.remember(outline.of_request(each.execute), number)
    found = [table.recognise(each.SerializeToString()) for each in (steps[0], steps[-2], steps[-1])]
    assert found == [None, (5998, [bytes(2999)]), (5999, [bytes(2999)])]


def test_models_with_requests_of_one_size_are_not_confused(tcp_client):
    models, rng = [tcp_client.prepare(graphs.add(k)) for k in range(40, 52)], np.random.default_rng(0)
    for index in rng.integers(len(models), size=200):
        x = rng.random(rng.integers(3), np.float32)
        assert np.array_equal(models[index].run([x])["y"], x + np.float32(40 + index))


def test_a_known_request_may_have_another_answer(tcp_client):
    model = tcp_client.prepare(graphs.ramp())
    for n in (3, 3, 4, 0, 20_000, 3):
        y = model.run([np.array(n)])["y"]
        assert np.array_equal(y, np.arange(n)) and y.flags.writeable


def test_a_known_request_may_fail(tcp_client):
    body = "y = Gather(table, i)", "float[2] table = {5, 7}"
    model = tcp_client.prepare(graphs.model("(int64[1] i) => (float[1] y)", *body))
    for _ in range(2):
        assert [model.run([np.array([i])])["y"] for i in (0, 1, 0)] == [5, 7, 5]
        with pytest.raises(errors.InvalidArgument):
            model.run([np.array([2])])


def test_named_arguments_keep_their_order_when_repeated(daemon):
    with Grpc(daemon.tcp_target) as stub:
        model = stub.prepare(graphs.subtract())

        def ask(a, b):
            inputs = [ex.Argument(name=name, data=f32(x).tobytes(), shape=[1]) for name, x in (("b", b), ("a", a))]
            outputs = [ex.Argument(name="sum"), ex.Argument(name="difference")]
            return pb.StreamRequest(execute=pb.ExecuteRequest(model=model, inputs=inputs, outputs=outputs))

        replies = stub.ExecuteStream(iter([ask(5, 1), ask(9, 2), ask(0, 3)]))
        answers = [[np.frombuffer(output.data, "<f4") for output in reply.result.outputs] for reply in replies]
    assert answers == [[6, 4], [11, 7], [3, -3]]


def test_a_known_request_reaches_only_the_pools_of_its_own_lease(daemon):
    with Side(daemon) as owner, Side(daemon) as other, Grpc(daemon.target) as nobody:
        model, (pool, memory) = owner.grpc.prepare(graphs.add(53)), owner.pool()
        request = pb.StreamRequest(execute=pb.ExecuteRequest(model=model, inputs=[at(pool, 0, 4, 1)]))
        memory[:4] = f32(1).tobytes()
        assert [reply.result.outputs[0].data for reply in owner.grpc.ExecuteStream(iter([request] * 2))] == [
            f32(54).tobytes()
        ] * 2
        kinds = [next(stub.ExecuteStream(iter([request]))).result.error.kind for stub in (other.grpc, nobody)]
    assert kinds == [ex.Error.KIND_NOT_FOUND, ex.Error.KIND_LEASE_LOST]
