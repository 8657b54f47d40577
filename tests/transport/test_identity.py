"""Who a request is taken to come from, and with which rights, over both protocols and as the files change."""

import http.client
import json
import os
import queue
import socket
import ssl

import grpc
import pytest

from nnservice import errors
from nnservice.daemon.caller import Rights
from nnservice.edges.transport.credentials import RightsTable, Tokens
from nnservice.keyfiles import File
from tests.security.certificates import Authority
from tests.transport import raw
from tests.transport.support import UNLIMITED, EchoServer, eventually, streaming, unary
from tests.wire import refused

A, B, C = ("0123456789abcdef" + letter for letter in "abc")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"), "ours")


@pytest.fixture(scope="module")
def mutual(authority, tmp_path_factory):
    """Its own chain ends in another authority, which must not vouch for clients."""
    folder = tmp_path_factory.mktemp("mutual")
    public = Authority(folder, "public")
    cert, key = public.server()
    cert.write_bytes(cert.read_bytes() + public.cert.read_bytes())
    (folder / "rights").write_text("certificate:Ops Team admin\ncertificate:spiffe://test/a prepare\n")
    with EchoServer(tls_cert=cert, tls_key=key, tls_client_ca=authority.cert, rights=folder / "rights") as server:
        server.public, server.rights = public, folder / "rights"
        yield server


def secure(server, pair):
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (server.public.cert, *pair[::-1])))
    return grpc.secure_channel(server.target, credentials, UNLIMITED)


def https(server, pair=None):
    context = ssl.create_default_context(cafile=server.public.cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if pair:
        context.load_cert_chain(*pair)
    return http.client.HTTPSConnection(server.target, context=context, timeout=20)


def who(channel, token=None):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    return json.loads(unary(channel, "Who")(b"", metadata=metadata, timeout=20))[:2]


def test_large_messages_cross_tls_by_both_protocols(mutual, authority):
    pair, message = authority.issue("client"), os.urandom(9_000_000)
    with secure(mutual, pair) as channel:
        assert unary(channel, "Echo")(message) == message
    client = https(mutual, pair)
    client.request("POST", "/echo", message)
    assert client.getresponse().read() == message


def test_only_the_client_authority_vouches_for_clients(mutual):
    for pair, alert in ((None, "CERTIFICATE_REQUIRED"), (mutual.public.issue("Ops Team"), "UNKNOWN_CA")):
        client = https(mutual, pair)
        with pytest.raises(ssl.SSLError, match=alert):
            client.request("GET", "/who")
            client.getresponse()


def test_certificates_and_local_users_have_the_rights_of_their_lines(mutual, authority):
    for names, rights in [
        (["Ops Team"], "ADMIN"),
        (["pod", "URI:spiffe://test/a,DNS:x.test"], "PREPARE"),
        (["pod", "URI:spiffe://test/b"], "RUN"),
    ]:
        with secure(mutual, authority.issue(*names)) as channel:
            assert who(channel)[1] == rights
    assert who(mutual.local) == [f"uid:{os.getuid()}", "RUN"]

    mutual.rights.write_text(f"{mutual.rights.read_text()}uid:{os.getuid()} prepare\n")

    eventually(lambda: who(mutual.local)[1] == "PREPARE")


def test_tokens_on_one_connection_are_told_apart_and_follow_the_file(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"a {A}\nb {B} run\nc {C} prepare\n")
    with EchoServer(tokens=tokens) as echo, echo.channel() as channel:
        expected = [["token:a", "ADMIN"], ["token:b", "RUN"], ["token:c", "PREPARE"]]
        assert [who(channel, token) for token in (A, B, C) * 2] == expected * 2
        requests = {token: queue.SimpleQueue() for token in (A, B, C)}
        chats = {
            token: streaming(channel, "Chat")(iter(each.get, None), metadata=[("authorization", f"Bearer {token}")])
            for token, each in requests.items()
        }
        for token, each in requests.items():
            each.put(b"before")
            assert next(chats[token]) == b"before"

        tokens.write_text(f"a {A}\nc {C} run\n")
        eventually(lambda: who(channel, C)[1] == "RUN")
        for each in requests.values():
            each.put(b"after"), each.put(None)

        assert list(chats[A]) == [b"after"]
        for token, cause in ((B, "withdrawn"), (C, "rights")):
            with refused("UNAVAILABLE", cause):
                next(chats[token])
        before = echo.metrics()
        for _ in range(3):
            with refused("UNAUTHENTICATED", "does not accept"):
                who(channel, B)
        assert (echo.metrics() - before)['nnservice_refusals_total{reason="wrong_token"}'] == 3


def test_a_stranger_is_refused_before_the_body_and_cannot_keep_a_connection(tmp_path):
    (tmp_path / "tokens").write_text(f"a {A}")
    with EchoServer(tokens=tmp_path / "tokens", check_seconds=0.2) as echo:
        known = http.client.HTTPConnection(echo.target, timeout=20)
        known.request("GET", "/who", headers={"Authorization": f"bearer {A}"})
        assert known.getresponse().read() == b"token:a"

        with socket.create_connection(("127.0.0.1", echo.port), 20) as client:
            client.sendall(b"POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1000000000\r\n\r\n")
            assert client.recv(1000).startswith(b"HTTP/1.1 401")
        with raw.Raw(echo) as client:
            client.send(raw.headers(1, "Echo"))
            kinds = [each.kind for each in client.frames()]
        assert kinds.index(raw.HEADERS) < kinds.index(raw.RESET) < kinds.index(raw.GOAWAY)

        def status():
            known.request("GET", "/who", headers={"Authorization": f"bearer {A}"})
            with known.getresponse() as reply:
                return reply.read() and reply.status

        assert status() == 200
        (tmp_path / "tokens").write_text("# nobody")
        eventually(lambda: status() == 401)


def test_every_listen_address_is_served():
    with EchoServer(listen=["127.0.0.1:0", "127.0.0.2:0"]) as echo:
        for address in echo.addresses[:2]:
            with grpc.insecure_channel(address) as channel:
                assert who(channel) == ["anonymous", "ADMIN"]


@pytest.mark.parametrize("line", [B, f"b {B} more", f"b {B} run more", "b s3cr3t", f"b {B}é", f"b {A}", f"a {A} run"])
def test_a_bad_line_of_tokens_is_named_but_not_shown(line):
    with pytest.raises(errors.InvalidArgument, match="line 2 of tokens") as caught:
        Tokens(File("tokens", f"a {A}\r\n{line}".encode()))

    assert not any(secret in str(caught.value) for secret in (A, B, "s3cr3t"))


@pytest.mark.parametrize("line", ["run", "alice run", "token:a run", "uid:me run", "uid:2 all", "uid:01 run"])
def test_a_bad_line_of_rights_is_named(line):
    with pytest.raises(errors.InvalidArgument, match="line 2 of rights"):
        RightsTable(File("rights", f"uid:1 admin\n{line}".encode()))


def test_a_star_stands_for_everyone_who_is_not_listed():
    table = RightsTable(File("rights", b"\xef\xbb\xbf# who\r\n* prepare\r\nanonymous   run\r\n"))
    assert (table.rights_of(["uid:1"]), table.rights_of(["anonymous"])) == (Rights.PREPARE, Rights.RUN)
