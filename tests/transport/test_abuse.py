"""Clients that stall, flood or lie are refused, hold no memory afterwards, and do not disturb others."""

import collections
import contextlib
import gzip
import random
import socket
import struct
import time

import grpc
import ngh2
import psutil
import pytest

from tests.transport import raw
from tests.transport.raw import Raw, message
from tests.transport.support import EchoServer, eventually, unary
from tests.wire import refused

LIMIT = (16 << 20) + 1


@pytest.fixture(scope="module")
def strict():
    with EchoServer(check_seconds=0.25, max_inline_size=1, max_memory=40 << 20) as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left_behind(strict):
    yield
    eventually(lambda: (state := strict.state())["memory"] == 0 and state["lent"] == state["returned"])


class Framed:
    """Well-formed HTTP/2, by ngh2, around whatever bytes the test likes."""

    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.h2 = ngh2.Connection(ngh2.Role.CLIENT)
        self.h2.initiate_connection()

    def call(self, method, chunks, end=True, **extra):
        """The status, its text and the body of the reply."""
        fields = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": f"/test.Echo/{method}"}
        fields |= {"content-type": "application/grpc"} | {key.replace("_", "-"): text for key, text in extra.items()}
        stream = self.h2.send_request([(name.encode(), value.encode()) for name, value in fields.items()])
        for index, chunk in enumerate(chunks, 1):
            self.h2.send_data(stream, chunk, end_stream=end and index == len(chunks))
            self.socket.sendall(self.h2.data_to_send())
        replied, body = {}, b""
        while b"grpc-status" not in replied:
            self.socket.sendall(self.h2.data_to_send())
            received = self.socket.recv(1 << 20)
            assert received
            self.h2.receive_data(received)
            for event in self.h2.events():
                if getattr(event, "stream_id", 0) == stream:
                    replied |= getattr(event, "headers", ())
                    body += getattr(event, "data", b"")
        return int(replied[b"grpc-status"]), replied.get(b"grpc-message", b"").decode(), body


@pytest.fixture
def framed(strict):
    client = Framed(strict)
    with client.socket:
        yield client


@pytest.mark.parametrize("method", ["Echo", "EchoInTask", "Sum"])
@pytest.mark.parametrize(
    ("content", "extra", "code", "cause"),
    [
        (b"\0\0\0", {}, 13, "middle of a message"),
        (message(bytes(100_000))[:-1], {}, 13, "middle of a message"),
        (message(b"x", flag=7), {}, 13, "the byte 7"),
        (message(b"x", flag=1), {}, 13, "no grpc-encoding"),
        (message(b"x", flag=1), {"grpc_encoding": "snappy"}, 12, "'snappy'"),
        (message(b"not gzip", flag=1), {"grpc_encoding": "gzip"}, 3, "not valid gzip"),
        (message(gzip.compress(b"x")[:-3], flag=1), {"grpc_encoding": "gzip"}, 3, "cut short"),
        (message(gzip.compress(bytes(LIMIT + 1), 1), flag=1), {"grpc_encoding": "gzip"}, 8, "inflates to more"),
        (message(b"x"), {"grpc_timeout": "soon"}, 13, "grpc-timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_call_gets_its_status_and_the_connection_goes_on(framed, method, content, extra, code, cause):
    status, text, _ = framed.call(method, [content], **extra)

    assert (status, cause in text) == (code, True), text
    assert framed.call("Echo", [message(b"ok")]) == (0, "", message(b"ok"))


@pytest.mark.parametrize("method", ["Echo", "Sum"])
def test_a_message_that_is_too_large_is_refused_from_its_prefix(framed, method):
    status, text, _ = framed.call(method, [struct.pack(">BI", 0, LIMIT + 1)], end=False)
    assert status == 8 and "--max-inline-size" in text


def test_a_message_of_exactly_the_limit_is_taken(strict):
    for compression in (None, grpc.Compression.Gzip):
        assert unary(strict.local, "Length")(bytes(LIMIT), compression=compression) == b"%d" % LIMIT


def test_the_server_keeps_the_deadline_by_itself(strict, framed):
    before = strict.state()["cancelled"]
    assert framed.call("Later", [message(b"0")], grpc_timeout="1H")[0] == 0
    for method in ("Never", "Deaf"):
        assert framed.call(method, [message(b"")], grpc_timeout="20m")[0] == 4
    assert strict.state()["cancelled"] == before + 1


@pytest.mark.parametrize("seed", range(4))
def test_messages_survive_any_cutting_into_frames(framed, seed):
    rng = random.Random(seed)
    for _ in range(25):
        sizes = [rng.choice([0, 1, 5, 300, 32_763, 65_536, 65_537, 150_000]) for _ in range(rng.randint(1, 4))]
        contents = [rng.randbytes(size) for size in sizes]
        sent = [message(gzip.compress(each, 1), 1) if rng.random() < 0.3 else message(each) for each in contents]
        for method, count in (("Chat", len(sent)), ("Echo", 1)):
            whole = b"".join(sent[:count])
            cuts = sorted(rng.choice([rng.randint(0, 6), rng.randint(0, len(whole)), len(whole)]) for _ in range(6))
            chunks = [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

            assert framed.call(method, chunks, grpc_encoding="gzip") == (
                0,
                "",
                b"".join(map(message, contents[:count])),
            )


def mutated(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(content))
        content[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.randbytes(rng.choice([1, 1, 1, 4]))
    return bytes(content)


def test_mutated_messages_always_get_a_status(framed):
    rng, codes = random.Random(0), collections.Counter()
    for _ in range(600):
        content = mutated(rng, rng.choice([message(b"abc") * 2, message(b"abcdef"), message(gzip.compress(b"a"), 1)]))
        codes[framed.call(rng.choice(["Echo", "EchoInTask", "Chat"]), [content], grpc_encoding="gzip")[0]] += 1
    assert codes.keys() == {0, 3, 8, 13}


def test_mutated_connections_leave_no_trace(strict):
    """The fixture checks the server's log and memory."""
    rng = random.Random(0)
    http2 = raw.PREFACE + raw.frame(raw.SETTINGS, 0, 0) + raw.call(1, "Echo", b"a") + raw.call(3, "Chat", b"b")
    http2 += raw.call(5, "Never", grpc_timeout="1S") + raw.frame(raw.RESET, 0, 5, bytes(4))
    http2 += raw.call(7, "x", content_type="text/plain", content_length="5") + raw.frame(raw.GOAWAY, 0, 0, bytes(8))
    http1 = b"POST /echo HTTP/1.1\r\nContent-Length: 2\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\nab"
    http1 += b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nA: b\r\n\r\n"
    http1 += b"HEAD /who HTTP/1.0\r\n\r\n"
    for _ in range(1500):
        with socket.create_connection(("127.0.0.1", strict.port), 20) as client, contextlib.suppress(ConnectionError):
            client.sendall(mutated(rng, rng.choice([http1, http2])))
            client.shutdown(socket.SHUT_WR)
            while client.recv(1 << 16):
                pass
    assert "Traceback" not in strict.log


@pytest.mark.parametrize("method", ["Echo", "Sum"])
@pytest.mark.parametrize("size", [10, 100_000])
def test_a_message_that_stops_arriving_is_refused(framed, method, size):
    status, text, _ = framed.call(method, [message(bytes(size))[:-1]], end=False)
    assert status == 4 and "hardly advanced" in text


@pytest.mark.parametrize("method", ["Echo", "EchoInTask"])
def test_a_request_that_never_begins_is_refused(framed, method):
    assert framed.call(method, [], end=False)[0] == 4


def test_a_trickle_is_refused_but_a_slow_upload_and_an_idle_stream_are_not(strict):
    for piece, survives in ((1, False), (16_000, True)):
        with Raw(strict) as client:
            client.send(
                raw.headers(1, "Chat") + raw.headers(3, "Length") + raw.data(3, message(bytes(20 * piece))[:5], 0)
            )
            for left in reversed(range(20)):
                time.sleep(0.04)
                client.send(raw.data(3, bytes(piece), end=not left))
            client.send(raw.data(1, message(b"still open")))
            bodies = []
            while message(b"still open") not in bodies:
                bodies.append(client.wait_for(raw.DATA).payload)

            assert (message(b"%d" % (20 * piece)) in bodies) == survives


def test_memory_follows_the_bytes_received_and_is_bounded_over_all_connections():
    with EchoServer(max_memory=11 << 20) as echo, Raw(echo) as first, Raw(echo) as second:
        process, start = psutil.Process(echo.process.pid), struct.pack(">BI", 0, 1 << 30)
        echo.state()
        resident = process.memory_info().rss
        for stream in range(1, 100, 2):
            first.send(raw.headers(stream, "Echo") + raw.data(stream, start + bytes(100_000), end=False))
        eventually(lambda: echo.state()["memory"] >= 5_000_000)
        assert process.memory_info().rss - resident < 12 << 20

        second.send(raw.headers(1, "Echo") + raw.data(1, start + bytes(2_000_000), end=False))
        eventually(lambda: echo.state()["memory"] >= 7_000_000)
        with refused("RESOURCE_EXHAUSTED", "--max-memory"):
            unary(echo.local, "Length")(bytes(5_000_000))
        assert unary(echo.local, "Echo")(b"small") == b"small"


def test_a_handler_that_does_not_read_stops_its_sender(echo, channel):
    taken = []
    call = channel.stream_unary("/test.Echo/Deaf").future(taken.append(1) or bytes(1 << 20) for _ in range(100))
    eventually(lambda: len(taken) > 2)
    time.sleep(0.3)

    assert len(taken) < 10 and echo.state()["memory"] < 6 << 20
    call.cancel()


@pytest.mark.parametrize(("method", "sizes"), [("Zeros", b"100"), ("Zeros", b"9000000"), ("Sizes", b"9000 " * 1000)])
def test_a_stream_that_gets_no_window_is_reset(strict, method, sizes):
    before = strict.state()["written"]
    with Raw(strict, window=10) as client:
        client.send(raw.call(1, method, sizes))

        assert client.wait_for(raw.RESET).stream == 1
        assert strict.state()["written"] - before < 10
        client.send(raw.call(3, "Echo", b"ok"))
        assert client.wait_for(raw.DATA).payload == message(b"ok")


def test_a_client_that_stops_reading_its_socket_is_cut_off(strict):
    before = strict.state()["returned"]
    with Raw(strict, window=1 << 30) as client:
        client.send(raw.call(1, "Zeros", b"200000000"))
        eventually(lambda: strict.state()["returned"] > before)

        assert sum(len(each.payload) for each in client.frames()) < 50_000_000


def test_unread_small_replies_count_as_memory(strict):
    with Raw(strict, window=0) as client, contextlib.suppress(ConnectionError):
        client.send(b"".join(raw.call(stream, "Zeros", b"60000") for stream in range(1, 2000, 2)))
        assert raw.RESET not in {each.kind for each in client.frames()}  # closed before the stall is noticed


def test_a_flood_of_resets_gets_goaway(strict):
    with Raw(strict) as client:
        for stream in range(1, 30_000, 2):
            with contextlib.suppress(ConnectionError):
                client.send(raw.headers(stream, "Chat") + raw.frame(raw.RESET, 0, stream, struct.pack(">I", 8)))

        assert struct.unpack(">I", client.wait_for(raw.GOAWAY).payload[:4])[0] < 29_999


@pytest.mark.parametrize(
    "flood",
    [
        raw.frame(raw.PING, 0, 0, bytes(8)) * 20_000,
        raw.frame(raw.SETTINGS, 0, 0) * 20_000,
        raw.frame(raw.HEADERS, 0, 1) + raw.frame(raw.CONTINUATION, 0, 1) * 100,
        raw.frame(raw.HEADERS, raw.END_HEADERS, 1, b"\x40\x01a\x7e" + b"b" * 126 + b"\xbe" * 10_000),
    ],
    ids=["pings", "settings", "continuations", "a header that expands"],
)
def test_a_flood_of_frames_closes_the_connection(strict, flood):
    with Raw(strict) as client, contextlib.suppress(ConnectionError):
        client.send(flood)
        assert len(list(client.frames())) < 20_000


@pytest.mark.parametrize("start", [b"", b"PRI * ", b"GET /who HTTP/1.1\r\nA: b"])
def test_a_connection_that_never_finishes_its_greeting_is_closed(strict, start):
    with socket.create_connection(("127.0.0.1", strict.port), 20) as client:
        client.sendall(start)
        assert client.recv(100) == b""


def test_a_silent_peer_is_pinged_and_then_dropped_only_while_it_has_a_call(strict):
    with Raw(strict) as idle, Raw(strict) as client:
        client.send(raw.call(1, "Never"))

        assert raw.PING in [each.kind for each in client.frames()]
        idle.send(raw.call(1, "Echo", b"ok"))
        assert idle.wait_for(raw.DATA).payload == message(b"ok")


def test_small_calls_are_answered_in_the_middle_of_a_gigabyte(echo):
    with Raw(echo) as client:
        client.send(raw.headers(1, "Length") + raw.data(1, struct.pack(">BI", 0, 1 << 30) + bytes(1 << 20), end=False))
        client.send(raw.call(3, "Echo", b"ok"))

        assert client.wait_for(raw.DATA)[2:] == (3, message(b"ok"))
