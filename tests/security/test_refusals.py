"""Unsafe or damaged settings are refused before anything is opened."""

import dataclasses
import json
import logging
import re
import socket
import struct
import subprocess
import sys

import pytest

from nnservice import Client, errors
from nnservice.cli.logs import JsonFormatter, TextFormatter
from nnservice.client.credentials import Security
from nnservice.daemon.settings import Settings
from nnservice.edges.transport.credentials import Tokens
from nnservice.edges.transport.server import Server
from nnservice.keyfiles import File, Pem
from tests import graphs
from tests.security.support import ALICE, BOB, PATIENT, tls_flags


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text(f"alice {ALICE}\n")
    return tmp_path / "tokens"


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", ""])
def test_beyond_loopback_needs_authentication_and_tokens_need_tls(host, authority, tokens, monkeypatch):
    monkeypatch.setattr(
        "nnservice.edges.transport.listeners.tcp_listener", lambda *_: pytest.fail("it went on to bind")
    )
    cert, key = authority.server()
    for options, cause in [
        ({}, "run models"),
        ({"tls_cert": cert, "tls_key": key}, "run models"),
        ({"tokens": tokens}, "read the tokens"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=cause):
            Server(Settings(listen=(f"{host}:0",), **options))


@pytest.mark.testbed
def test_beyond_loopback_is_served_with_authentication(start_daemon, authority, tokens, tmp_path):
    """In a network of its own, which has nothing else in it."""
    network = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; ip addr add 192.0.2.1/32 dev lo; exec "$@"', "-"]
    (tmp_path / "token").write_text(ALICE)
    tls, pair = tls_flags(authority.server()), authority.issue("client")
    trust, token = ["--ca", authority.cert, "--server-name", "nn.test"], ["--token-file", tmp_path / "token"]
    for flags, right, wrong in [
        ([*tls, "--tokens", tokens], [*trust, *token], trust),
        ([*tls, "--tls-client-ca", authority.cert], [*trust, "--cert", pair.cert, "--key", pair.key], trust),
        (["--tokens", tokens, "--insecure"], [*token, "--cleartext-token"], []),
    ]:
        daemon = start_daemon("--listen", "0.0.0.0:8001", *flags, prefix=network)
        status = ["nsenter", "--net", "--target", str(daemon.process.pid), sys.executable, "-m", "nnservice", "status"]
        for options, code in ((right, 0), (wrong, 1)):
            done = subprocess.run([*status, "--target", "192.0.2.1:8001", *options], capture_output=True, text=True)
            assert (done.returncode, "needs a" in done.stderr) == (code, bool(code)), done.stderr


@pytest.mark.parametrize("target", ["0.0.0.0:{}", "ipv4:127.0.0.1:{0},0.0.0.0:{0}", "dns:///0.0.0.0:{}"])
def test_the_client_sends_no_token_in_clear_beyond_loopback(daemon, target):
    with pytest.raises(errors.InvalidArgument, match="unencrypted"):
        Client(target.format(daemon.tcp_target.rpartition(":")[2]), token=ALICE)


@pytest.mark.parametrize(
    ("security", "cause"),
    [
        ({"cert": __file__}, "both `cert` and `key`"),
        ({"ca": "/nonexistent"}, "cannot read '/nonexistent'"),
        ({"ca": __file__}, "does not hold whole PEM certificates"),
        ({"token": "two\nlines"}, "one word"),
        ({"token": ALICE, "token_file": __file__}, "not both"),
        ({"tokn": ALICE}, "'tokn' is not an option"),
    ],
)
def test_a_clients_mistake_is_named(daemon, security, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        Client(daemon.tcp_target, wait=PATIENT, **security)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"listen": ":0", "tls_cert": "c"}, "both --tls-cert and --tls-key"),
        ({"listen": ":0", "tls_client_ca": "c"}, "both --tls-cert and --tls-key"),
        ({"socket": "s", "tokens": "t"}, "are for --listen"),
        ({"listen": ":0", "vsock": "1", "tokens": "t"}, "cannot authenticate"),
    ],
)
def test_flags_that_would_guard_nothing_are_refused(options, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        Settings(**options)


@pytest.mark.parametrize("line", [BOB, f"bob {BOB} more", "bob s3cr3t", f"bob {BOB}é", f"bob {ALICE}"])
def test_a_bad_line_of_tokens_is_named_but_not_shown(line):
    with pytest.raises(errors.InvalidArgument, match="line 2 of tokens") as caught:
        Tokens(File("tokens", f"alice {ALICE}\r\n{line}".encode()))

    assert line.split()[-1] not in str(caught.value)


def test_no_file_that_is_cut_inside_a_block_is_taken(authority):
    cert, key = (path.read_bytes() for path in authority.server())
    whole = [cert + authority.cert.read_bytes(), key, authority.cert.read_bytes() * 2]
    assert Pem.parse(*(File("f", content) for content in whole)) == tuple(whole)

    for index, content in enumerate(whole):
        for end in range(content.rindex(b"-----BEGIN") + 30, len(content) - 1, 23):
            cut = [*whole[:index], content[:end], *whole[index + 1 :]]
            with pytest.raises(errors.InvalidArgument):
                Pem.parse(*(File("f", content) for content in cut))


def test_an_encrypted_key_is_refused_without_a_prompt(authority):
    pair = authority.server()
    key = subprocess.check_output(["openssl", "pkey", "-in", pair.key, "-aes128", "-passout", "pass:word"])
    with pytest.raises(errors.InvalidArgument, match="unencrypted PEM key"):
        Pem.parse(File("cert", pair.cert.read_bytes()), File("key", key), None)


def test_no_variable_can_be_one_that_kubernetes_sets_for_a_service():
    names = [*(field.name for field in dataclasses.fields(Settings)), *Security.__annotations__, "target"]
    injected = re.compile(r"(.*_)?(service_host|service_port(_.*)?|port(_\d+_.*)?)")

    assert injected.fullmatch("metrics_port") and injected.fullmatch("port_8001_tcp_addr")
    assert not [name for name in names if injected.fullmatch(name)]
    assert len(set(names)) == len(names)  # or one variable would mean two things in a pod that runs both


def test_the_log_is_json_and_holds_no_token_or_tensor(with_tokens, authority):
    for security in ({"token": "wrong-0123456789abcdef"}, {"token": ALICE, "server_name": "forged\nline"}):
        with pytest.raises(errors.Error):
            Client(with_tokens.tcp_target, wait=0, ca=authority.cert, **security)
    with Client(with_tokens.tcp_target, ca=authority.cert, token=ALICE) as client:
        gather = graphs.model("(int64[N] i) => (float[N] y)", "y = Gather(k, i)", "float[1] k = {1}")
        with pytest.raises(errors.Error, match="987654321"):  # the engine quotes the index to its sender
            client.prepare(gather).run([[987654321]])

    records = [json.loads(line) for line in with_tokens.log.splitlines()]
    assert all(record.keys() >= {"time", "level", "logger", "message"} for record in records)
    assert any("runs on onnxruntime" in record["message"] for record in records)
    assert not re.search("0123456789abcdef|987654321|forged", with_tokens.log)


def test_users_text_cannot_forge_a_record():
    text = 'a"}\n2030-01-01 INFO forged\x1b[2J\u2028'
    try:
        raise ValueError(text)
    except ValueError:
        record = logging.LogRecord("n", logging.ERROR, "", 0, "model %s", (text,), sys.exc_info())

    (line,) = JsonFormatter().format(record).splitlines()
    first, *rest = TextFormatter().format(record).splitlines()

    assert json.loads(line)["message"] == f"model {text}"
    assert first.endswith(r'ERROR model a"}\n2030-01-01 INFO forged\x1b[2J\u2028')
    assert all(line.startswith("  ") and line.isprintable() for line in rest)


def test_a_probe_that_hangs_up_early_leaves_nothing_in_the_log(with_tokens):
    host, port = with_tokens.metrics_address.split(":")
    with socket.create_connection((host, int(port))) as probe:
        probe.sendall(b"GET /metrics HTTP/1.0\r\n")
        assert with_tokens.get("/livez")[0] == 200  # so the first has been accepted
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    assert with_tokens.get("/metrics")[0] == 200
    assert "Exception" not in with_tokens.log
