"""Plain HTTP on the inference listeners, judged by the standard library's client and by hand."""

import gzip
import http.client
import json
import random
import socket
import zlib

import pytest

from tests.transport.support import EchoServer, eventually


@pytest.fixture
def client(echo):
    connection = http.client.HTTPConnection(echo.target, timeout=20)
    yield connection
    connection.close()
    eventually(lambda: (state := echo.state())["memory"] == 0 and state["lent"] == state["returned"])


def ask(client, path, body=None, method="POST", **headers):
    client.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    reply = client.getresponse()
    return reply.status, reply.read()


def exchange(server, request):
    """All that the server says before it closes the connection."""
    with socket.create_connection(("127.0.0.1", server.port), 20) as raw, raw.makefile("rb") as replies:
        raw.sendall(request)
        return replies.read()


@pytest.mark.parametrize("size", [0, 1, 32_767, 32_768, 70_000, 5_000_000])
def test_a_body_comes_back_whole_chunked_or_compressed(client, size):
    body = random.Random(size).randbytes(size)
    chunks = (body[at : at + 10_007] for at in range(0, size, 10_007))
    halves = gzip.compress(body[: size // 2], 1) + gzip.compress(body[size // 2 :], 1)

    assert ask(client, "/echo", body) == ask(client, "/echo", chunks) == (200, body)
    assert ask(client, "/echo", halves, Content_Encoding="gzip") == (200, body)
    assert ask(client, "/echo", zlib.compress(body, 1), Content_Encoding="Deflate") == (200, body)


def test_a_repeated_head_is_still_framed_by_its_length(echo):
    head = b"POST /echo HTTP/1.1\r\nContent-Length: 4\r\n\r\n"
    large = b"POST /echo HTTP/1.1\r\nContent-Length: 900000\r\n\r\n" + bytes(900_000)
    with socket.create_connection(("127.0.0.1", echo.port), 20) as raw, raw.makefile("rb") as replies:
        for writes, bodies in [
            ([head + b"aaaa"], [b"aaaa"]),
            ([head + b"\r\n\r\n"], [b"\r\n\r\n"]),
            ([head + b"bb", b"bb"], [b"bbbb"]),
            ([head + b"cccc" + head + b"dddd"], [b"cccc", b"dddd"]),
            ([head.replace(b"4", b"%d" % (len(head) + 4)), head + b"eeee"], [head + b"eeee"]),
            ([large + head + b"ffff", head + b"gggg"], [bytes(900_000), b"ffff", b"gggg"]),
        ]:
            for each in writes:
                raw.sendall(each)
                echo.state()  # which gives the server time to read it alone
            for body in bodies:
                assert replies.readline() == b"HTTP/1.1 200 OK\r\n"
                assert replies.read(int(http.client.parse_headers(replies)["Content-Length"])) == body


def test_head_has_no_body_and_keeps_the_connection(client):
    assert ask(client, "/zeros/100000", method="HEAD") == (200, b"")
    assert ask(client, "/zeros/3", method="GET") == (200, bytes(3))


@pytest.mark.parametrize(
    ("headers", "status", "cause"),
    [
        ({"Origin": "http://example.test"}, 403, "Origin"),
        ({"Origin": "null"}, 403, "Origin"),
        ({"Content_Encoding": "br"}, 400, "neither gzip nor deflate"),
        ({"Content_Encoding": "gzip"}, 400, "not valid gzip"),
        ({"Content_Length": str(1 << 40)}, 413, "--max-inline-size"),
        ({"Content_Length": "-1"}, 400, "not valid HTTP"),
        ({"Long": "x" * 200_000}, 413, "headers are longer"),
    ],
)
def test_a_refusal_is_json_with_the_right_status(client, headers, status, cause):
    got, body = ask(client, "/echo", bytes(300_000), **headers)
    assert (got, cause in json.loads(body)["error"]) == (status, True), body


def test_pipelined_requests_are_answered_in_order(echo):
    paths = [b"later/0.05", b"echo", b"later/0"] * 20
    requests = [b"POST /%b HTTP/1.1\r\nContent-Length: 4\r\n\r\n<%02d>" % (path, n) for n, path in enumerate(paths)]
    replies = exchange(echo, b"".join(requests) + b"GET /absent HTTP/1.0\r\n\r\n").split(b"HTTP/1.1 ")[1:]

    assert [reply[-4:] for reply in replies[:-1]] == [b"<%02d>" % n for n in range(60)]
    assert replies[-1].startswith(b"404")


def test_expect_is_answered_before_the_body_is_sent(echo):
    with socket.create_connection(("127.0.0.1", echo.port), 20) as raw:
        raw.sendall(b"POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %b2\r\n\r\n" % (b"0" * 5000))
        assert raw.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        raw.sendall(b"ab")
        assert raw.recv(200).endswith(b"\r\n\r\nab")


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 2\r\n\r\nab", b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"]
)
def test_an_upgrade_is_declined_and_its_body_is_read(echo, rest):
    request = b"POST /echo HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n" + rest
    replies = exchange(echo, request * 2 + b"GET /who HTTP/1.0\r\n\r\n").split(b"HTTP/1.1 200")[1:]

    assert [reply.partition(b"\r\n\r\n")[2] for reply in replies] == [b"ab", b"ab", b"anonymous"]


def test_hanging_up_cancels_the_request_and_returns_what_was_lent(echo, client):
    before = echo.state()
    client.request("GET", "/never")
    client.sock.sendall(b"GET /zeros/9000000 HTTP/1.1\r\n\r\n")
    eventually(lambda: echo.state()["lent"] > before["lent"])
    client.close()

    eventually(lambda: echo.state()["cancelled"] > before["cancelled"])


def test_stalled_requests_and_readers_are_refused():
    with EchoServer(check_seconds=0.2) as echo, socket.create_connection(("127.0.0.1", echo.port)) as deaf:
        deaf.sendall(b"GET /zeros/200000000 HTTP/1.1\r\n\r\n")

        assert exchange(echo, b"POST /echo HTTP/1.1\r\nContent-Length: 9\r\n\r\nab").startswith(b"HTTP/1.1 408")
        eventually(lambda: echo.state() == {"lent": 1, "returned": 1})


def test_draining_answers_what_was_accepted_and_says_that_it_closes():
    with EchoServer(drain_timeout=1) as echo:
        client = http.client.HTTPConnection(echo.target, timeout=20)
        assert ask(client, "/echo", b"") == (200, b"")
        client.request("POST", "/later/0.5", b"late")
        echo.process.terminate()

        reply = client.getresponse()
        assert (reply.read(), reply.will_close) == (b"late", True)
        assert ask(http.client.HTTPConnection(echo.metrics_address), "/readyz", method="GET") == (503, b"draining\n")
