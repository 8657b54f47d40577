"""grpcio judges the server, on the cases of gRPC's interoperability descriptions and on our own promises."""

import json
import os
import queue
import random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from nnservice import errors
from nnservice.channel.wire import ERROR_KEY, unpack_error
from nnservice.v1.execution_pb2 import Error
from tests.transport.support import EchoServer, eventually, streaming, unary
from tests.wire import refused

SIZES = [0, 1, 16_379, 65_531, 65_536, 65_537, 271_828, 5_000_000]


@pytest.mark.parametrize("method", ["Echo", "EchoInTask"])
@pytest.mark.parametrize("compression", grpc.Compression, ids=lambda each: each.name)
def test_unary_calls_of_every_size_come_back(echo, channel, method, compression):
    for size in SIZES:
        message = random.Random(size).randbytes(size // 2) + bytes(size - size // 2)
        for wire in (channel, echo.local):
            assert unary(wire, method)(message, compression=compression, timeout=60) == message
    eventually(lambda: echo.state()["memory"] == 0)


def test_concurrent_large_calls_keep_their_own_bytes(channel):
    messages = [random.Random(seed).randbytes(271_828 + seed) for seed in range(100)]
    futures = [unary(channel, "Echo").future(message) for message in messages]

    assert all(future.result() == message for future, message in zip(futures, messages, strict=True))


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_client_streaming(channel, compression):
    requests = map(bytes, [27_182, 8, 1_828, 45_904, 0, 3_000_000])
    assert list(streaming(channel, "Sum")(requests, compression=compression)) == [b"3074922"]


def test_server_streaming(channel):
    replies = streaming(channel, "Sizes")(iter([b"31415 9 2653 0 9000000 58979"]))
    assert list(map(len, replies)) == [31_415, 9, 2_653, 0, 9_000_000, 58_979]


def test_ping_pong_and_an_empty_stream(channel):
    requests = queue.SimpleQueue()
    replies = streaming(channel, "Chat")(iter(requests.get, None))
    for size in SIZES:
        requests.put(message := os.urandom(size))
        assert next(replies) == message
    requests.put(None)

    assert list(replies) == list(streaming(channel, "Chat")(iter([]))) == []


def test_a_handler_that_reads_late_gets_everything(channel):
    replies = streaming(channel, "Deaf")(iter([bytes(1 << 20)] * 20), metadata=[("x-seconds", "0.3")], timeout=60)
    assert list(replies) == [b"%d" % (20 << 20)]


def test_custom_metadata(channel):
    metadata = [("x-initial", "a value"), ("x-trailing-bin", b"\xab\xab\xab\x00")]
    _, call = unary(channel, "EchoInTask").with_call(b"", metadata=metadata)

    assert (list(call.initial_metadata()), list(call.trailing_metadata())) == (metadata[:1], metadata[1:])


@pytest.mark.parametrize(
    ("name", "code"),
    [("InvalidModel", "INVALID_ARGUMENT"), ("LeaseLost", "FAILED_PRECONDITION"), ("Error", "INTERNAL")],
)
def test_an_error_keeps_its_class_and_its_special_characters(channel, name, code):
    text = "test with\twhitespace\r\nand 100% Unicode ☺ and \U0001f608"
    with pytest.raises(grpc.RpcError) as caught:
        unary(channel, "Raise")(f"{name} {text}".encode())

    assert (caught.value.code().name, caught.value.details()) == (code, text)
    packed = Error.FromString(dict(caught.value.trailing_metadata())[ERROR_KEY])
    assert type(unpack_error(packed)) is getattr(errors, name)


def test_a_bug_is_logged_and_internal(echo, channel):
    with refused("INTERNAL", "ZeroDivisionError: a bug"):
        unary(channel, "Raise")(b"Bug a bug")
    with refused("ALREADY_EXISTS", "taken"):
        unary(channel, "Raise")(b"AlreadyExists taken")

    assert "Raise failed\nTraceback" in echo.log


@pytest.mark.parametrize("path", ["/test.Echo/Absent", "/test.Absent/Echo"])
def test_unimplemented(channel, path):
    with refused("UNIMPLEMENTED", "no method"):
        channel.unary_unary(path)(bytes(5_000_000))


@pytest.mark.parametrize(("requests", "cause"), [([], "no request"), ([b"a", b"b"], "more than one")])
def test_a_unary_method_takes_exactly_one_request(channel, requests, cause):
    with refused("INVALID_ARGUMENT", cause):
        list(streaming(channel, "Echo")(iter(requests)))


def test_cancelling_reaches_both_kinds_of_handler(echo, channel):
    before, requests = echo.state(), queue.SimpleQueue()
    waiting, chat = unary(channel, "Never").future(b""), streaming(channel, "Chat")(iter(requests.get, None))
    requests.put(b"hello")
    assert next(chat) == b"hello"
    eventually(lambda: echo.state()["waiting"] > before["waiting"])

    waiting.cancel(), chat.cancel(), requests.put(None)

    eventually(lambda: echo.state()["cancelled"] == before["cancelled"] + 2)


def test_closing_the_connection_cancels_and_tells_the_peers_watcher():
    with EchoServer() as echo:
        with echo.channel() as channel:
            waiting = unary(channel, "Never").future(b"")
            eventually(lambda: echo.state()["waiting"])
        assert waiting.exception()
        eventually(lambda: echo.state() == {"waiting": 1, "cancelled": 1, "closed": 1})


def test_the_handler_knows_the_caller_and_the_deadline(echo, channel):
    assert json.loads(unary(echo.local, "Who")(b"")) == [f"uid:{os.getuid()}", "ADMIN", "unix", None]
    *caller, left = json.loads(unary(channel, "Who")(b"", timeout=100))
    assert caller == ["anonymous", "ADMIN", "tcp"] and 90 < left < 102  # grpcio rounds up


def test_lent_pieces_are_returned_once_whatever_happens(echo, channel):
    assert len(unary(channel, "Zeros")(b"10")) + len(unary(channel, "Zeros")(b"10000000")) == 10_000_010
    with refused("DEADLINE_EXCEEDED"):
        unary(channel, "Zeros")(b"1000000000", timeout=0.05)

    eventually(lambda: (state := echo.state())["lent"] == state["returned"])


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    for name in ("", "test.Echo"):
        assert health.Check(health_pb2.HealthCheckRequest(service=name)).status == 1
    with refused("NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    database = ProtoReflectionDescriptorDatabase(channel)

    assert "test.Echo" in database.get_services()
    assert database.FindFileContainingSymbol("test.Echo").name == "echo.proto"


def test_calls_are_counted(echo, channel):
    before = echo.metrics()
    unary(channel, "Length")(b"")
    with refused("NOT_FOUND"):
        unary(channel, "Raise")(b"NotFound it")
    added = echo.metrics() - before

    assert added['nnservice_requests_total{code="OK",method="Length"}'] == 1
    assert added['nnservice_requests_total{code="NOT_FOUND",method="Raise"}'] == 1
    assert added['nnservice_request_seconds_bucket{le="+Inf",method="Length"}'] == 1


def test_draining_finishes_accepted_calls_and_takes_no_more():
    with EchoServer(drain_timeout=1.5) as echo, echo.channel() as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == 1
        accepted = unary(channel, "Later").future(b"0.7")
        eventually(lambda: echo.state()["later"])

        echo.process.terminate()

        assert next(watch).status == 2
        assert accepted.result() == b"done"
        with refused("UNAVAILABLE"):
            unary(channel, "Echo")(b"")
        assert echo.process.wait(20) == 0
        assert not echo.socket.exists()


def test_connections_that_grow_old_are_replaced_without_a_failed_call():
    with EchoServer(connection_age=0.1) as echo, echo.channel() as channel:
        long = unary(channel, "Later").future(b"0.6")
        never = unary(channel, "Never").future(b"")
        eventually(lambda: echo.state()["waiting"])
        while not long.done():
            assert unary(channel, "Echo")(b"x") == b"x"
        never.cancel()

        assert long.result() == b"done"
        eventually(lambda: echo.state()["closed"])  # though the channel is still open
