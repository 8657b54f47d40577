"""Other implementations of HTTP/2 as clients: nginx, haproxy and h2load."""

import contextlib
import http.client
import os
import socket
import subprocess

import grpc
import pytest

from tests.daemons import free_port
from tests.deploy.support import program
from tests.transport.raw import message
from tests.transport.support import UNLIMITED, eventually, streaming, unary
from tests.wire import refused

pytestmark = pytest.mark.testbed

PROGRAMS = {"nginx": "nginx/usr/sbin/nginx", "haproxy": "debian/usr/sbin/haproxy"}
NGINX = """
daemon off; master_process off; pid {home}/pid; error_log stderr;
events {{}}
http {{
    access_log off; client_max_body_size 0; client_body_temp_path {home}; proxy_temp_path {home};
    fastcgi_temp_path {home}; uwsgi_temp_path {home}; scgi_temp_path {home};
    upstream echo {{ server {target}; keepalive 4; }}
    server {{ listen 127.0.0.1:{grpc} http2; location / {{ grpc_pass grpc://echo; }} }}
    server {{ listen 127.0.0.1:{http}; location / {{ proxy_pass http://{target}; }} }}
}}
"""
HAPROXY = """
defaults
    mode http
    timeout connect 20s
    timeout client 60s
    timeout server 60s
listen grpc
    bind 127.0.0.1:{grpc} proto h2
    server echo {target} proto h2
listen http
    bind 127.0.0.1:{http}
    server echo {target} proto h2
"""


@pytest.fixture(scope="module", params=["nginx", "haproxy"])
def ports(request, echo, tmp_path_factory):
    home, ports = tmp_path_factory.mktemp(request.param), {"grpc": free_port(), "http": free_port()}
    text, flags = (NGINX, ["-e", "stderr", "-c"]) if request.param == "nginx" else (HAPROXY, ["-db", "-f"])
    (home / "config").write_text(text.format(home=home, target=echo.target, **ports))

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", ports["http"]))

    with (
        subprocess.Popen([program(PROGRAMS[request.param]), *flags, home / "config"]) as proxy,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(proxy.terminate)
        eventually(listening)
        yield ports


def test_grpc_through_a_proxy(echo, ports):
    messages, before = [b"", b"small", os.urandom(6_000_000)], echo.state()
    with grpc.insecure_channel(f"127.0.0.1:{ports['grpc']}", UNLIMITED) as channel:
        assert [unary(channel, "Echo")(each) for each in messages] == messages
        assert list(streaming(channel, "Chat")(iter(messages))) == messages
        with refused("NOT_FOUND", "100% gone"):
            unary(channel, "Raise")(b"NotFound 100% gone")
        with refused("UNIMPLEMENTED", "no method"):
            unary(channel, "Absent")(b"")
        with refused("DEADLINE_EXCEEDED"):
            unary(channel, "Never")(b"", timeout=0.3)
        eventually(lambda: echo.state()["cancelled"] > before["cancelled"])


def test_http_through_a_proxy(ports):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", ports["http"], timeout=20)) as client:
        for body in (b"", b"small", os.urandom(6_000_000)):
            client.request("POST", "/echo", body)
            assert client.getresponse().read() == body


@pytest.mark.parametrize(
    "flags", [["-m8", "-Hcontent-type: application/grpc", "test.Echo/Echo"], ["-m8", "echo"], ["--h1", "-m4", "echo"]]
)
def test_h2load_gets_every_byte_back_on_many_connections(echo, tmp_path, flags):
    (tmp_path / "body").write_bytes(message(bytes(95)))
    command = ["h2load", "-c200", "-n10000", "-d", tmp_path / "body", *flags[:-1], f"http://{echo.target}/{flags[-1]}"]

    report = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout

    assert "10000 succeeded" in report and "(1000000) data" in report, report
