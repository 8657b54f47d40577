"""Each kind of credential lets the right client in and keeps the wrong one out."""

import asyncio
import json
import os
import queue

import grpc
import numpy as np
import onnx
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from nnservice import AsyncClient, Client, errors
from tests import graphs
from tests.security.support import ALICE, ALICE_NEXT, BOB, PATIENT, adds_one, channel, command, tls_flags
from tests.wire import refused

STATUS = "/nnservice.v1.NeuralNetworks/GetStatus"


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def every_method(open_channel, metadata=()):
    """As the daemon lists them, so that a service added later is covered too."""

    def ask(**request):
        requests = iter([reflection_pb2.ServerReflectionRequest(**request)])
        stub = reflection_pb2_grpc.ServerReflectionStub(open_channel)
        return next(stub.ServerReflectionInfo(requests, metadata=metadata))

    for listed in ask(list_services="").list_services_response.service:
        files = ask(file_containing_symbol=listed.name).file_descriptor_response.file_descriptor_proto
        for file in map(FileDescriptorProto.FromString, files):
            for service in file.service:
                if f"{file.package}.{service.name}" == listed.name:
                    yield from (f"/{listed.name}/{method.name}" for method in service.method)


@pytest.mark.parametrize("metadata", [[], bearer("x" * len(ALICE))], ids=["none", "wrong"])
def test_every_method_of_every_service_needs_a_token(with_tokens, authority, metadata):
    with channel(with_tokens, authority.cert) as wire:
        methods = list(every_method(wire, bearer(ALICE)))
        for method in methods:
            with refused("UNAUTHENTICATED", "token"):
                next(wire.stream_stream(method)(iter([b""]), metadata=metadata, timeout=20))

    assert {method.split("/")[1] for method in methods} >= {
        "nnservice.v1.NeuralNetworks",
        "inference.GRPCInferenceService",
        "objectDetection.Detection",
        "grpc.health.v1.Health",
        "grpc.reflection.v1alpha.ServerReflection",
    }


def test_every_service_answers_the_right_credential(with_tokens, mutual, authority):
    methods = [STATUS, "/inference.GRPCInferenceService/ServerLive", "/objectDetection.Detection/prepare"]
    for daemon, pair, metadata in ((with_tokens, None, bearer(BOB)), (mutual, authority.issue("bob"), [])):
        with channel(daemon, authority.cert, pair) as wire:
            assert all(wire.unary_unary(method)(b"", metadata=metadata) for method in methods)
            health, request = health_pb2_grpc.HealthStub(wire), health_pb2.HealthCheckRequest()
            for answer in (health.Check(request, metadata=metadata), next(health.Watch(request, metadata=metadata))):
                assert answer.status == answer.SERVING


@pytest.mark.parametrize(
    "header", [ALICE, f"Basic {ALICE}", "Bearer", f"Bearer {ALICE[:-1]}", f"Bearer {ALICE}0", "Bearer alice"]
)
def test_a_header_that_is_nearly_right_is_refused(with_tokens, authority, header):
    before = with_tokens.metric("nnservice_refusals_total")
    with channel(with_tokens, authority.cert) as wire, refused("UNAUTHENTICATED"):
        wire.unary_unary(STATUS)(b"", metadata=[("authorization", header)])

    assert with_tokens.metric("nnservice_refusals_total") == before + 1


def test_a_stranger_is_refused_before_its_request_is_read(with_tokens, authority):
    unsent = queue.SimpleQueue()
    with channel(with_tokens, authority.cert) as wire, refused("UNAUTHENTICATED"):
        wire.stream_unary(STATUS)(iter(unsent.get, None), timeout=20)
    unsent.put(None)


def test_a_call_without_a_request_is_invalid(with_tokens, authority):
    with channel(with_tokens, authority.cert) as wire, refused("INVALID_ARGUMENT"):
        wire.stream_unary(STATUS)(iter([]), metadata=bearer(ALICE))


def test_the_socket_and_the_probes_need_no_credential(with_tokens, mutual):
    for daemon in (with_tokens, mutual):
        for shared_memory in (True, False):
            with Client(daemon.target, shared_memory=shared_memory) as client:
                assert adds_one(client)
        assert daemon.get("/readyz") == (200, "ok\n")


def test_a_token_opens_all_that_the_client_does(with_tokens, authority):
    x = np.arange(1 << 20, dtype=np.float32)
    with Client(with_tokens.tcp_target, ca=authority.cert, token=ALICE) as client:
        model = client.prepare(graphs.add(2, shape=x.size))
        buffer = client.allocate(inputs=[(model, "x")])
        buffer.write(x)

        assert np.array_equal(model.run([buffer])["y"], x + 2)
        assert np.array_equal(model.run([x], timeout=60)["y"], x + 2)


def test_the_asyncio_client_takes_the_same_options(mutual, authority):
    async def main():
        async with AsyncClient(mutual.tcp_target, ca=authority.cert, **authority.issue("carol")._asdict()) as client:
            return await (await client.prepare(graphs.add(1))).run([graphs.f32(1)])

    assert asyncio.run(main())["y"] == 2


def test_a_wrong_credential_is_named_at_once(daemon, with_tokens, mutual, authority, other_authority):
    ours, stranger = {"ca": authority.cert}, other_authority.issue("alice")._asdict()
    for server, security, cause in [
        (with_tokens, ours, "needs a token"),
        (with_tokens, ours | {"token": "0" * 20}, "does not accept the token"),
        (with_tokens, {"token": ALICE}, "it uses TLS"),
        (with_tokens, {"token": ALICE, "tls": True}, "certificate is not trusted"),
        (with_tokens, {"token": ALICE, "ca": other_authority.cert}, "certificate is not trusted"),
        (with_tokens, ours | {"token": ALICE, "server_name": "other.test"}, "certificate is not trusted"),
        (mutual, ours, "needs a client certificate"),
        (mutual, ours | {"token": ALICE}, "needs a client certificate"),
        (mutual, ours | stranger, "rejects this client's certificate"),
        (daemon, ours, "does not use TLS"),
    ]:
        with pytest.raises(errors.PermissionDenied, match=cause):
            Client(server.tcp_target, wait=PATIENT, **security)


def test_server_name_stands_in_for_the_host(with_tokens, authority):
    target = with_tokens.tcp_target.replace("127.0.0.1", "localhost")  # which is not in the certificate
    with Client(target, ca=authority.cert, server_name="nn.test", token=BOB) as client:
        assert adds_one(client)


def test_tls_alone_trusts_what_the_machine_trusts(with_tokens, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
    with Client(with_tokens.tcp_target, tls=True, token=BOB) as client:
        assert client.status().ready


def test_with_both_a_client_needs_both(start_daemon, authority, tmp_path):
    (tmp_path / "tokens").write_text(f"alice {ALICE}")
    flags = ["--tls-client-ca", authority.cert, "--tokens", tmp_path / "tokens"]
    daemon, pair = start_daemon(*tls_flags(authority.server()), *flags), authority.issue("proxy")._asdict()

    for half in (pair, {"token": ALICE}):
        with pytest.raises(errors.PermissionDenied):
            Client(daemon.tcp_target, wait=PATIENT, ca=authority.cert, **half)
    with Client(daemon.tcp_target, ca=authority.cert, token=ALICE, **pair) as client:
        assert adds_one(client)


@pytest.mark.parametrize("kind", ["token", "common name", "alternative name"])
def test_a_cache_token_is_its_users_own_under_any_of_their_credentials(kind, with_tokens, mutual, authority):
    daemon = with_tokens if kind == "token" else mutual
    if kind == "token":
        users = [{"token": token} for token in (ALICE, BOB, ALICE_NEXT)]
    else:
        names = [(name,) if kind == "common name" else ("pod", f"URI:spiffe://test/{name}") for name in "aba"]
        users = [authority.issue(*name)._asdict() for name in names]
    alice, bob, alice_later = (Client(daemon.tcp_target, ca=authority.cert, **user) for user in users)
    token = kind.encode().ljust(32)

    with alice, bob, alice_later, Client(daemon.target) as local:
        alice.prepare(graphs.add(10), cache_token=token)
        for other in (bob, local):
            with pytest.raises(errors.NotFound):
                other.prepare_from_cache(token)
        bob.prepare(graphs.add(20), cache_token=token)

        assert alice_later.prepare_from_cache(token).run([graphs.f32(1)])["y"] == 11
        assert bob.prepare_from_cache(token).run([graphs.f32(1)])["y"] == 21


def test_commands_take_credentials_from_flags_and_variables(with_tokens, mutual, authority, tmp_path):
    (tmp_path / "token").write_text(f"{BOB}\n")
    onnx.save(graphs.add(1, shape=1), tmp_path / "model.onnx")
    (tmp_path / "test_data_set_0").mkdir()
    for name, value in (("input", 1), ("output", 2)):
        onnx.save_tensor(onnx.numpy_helper.from_array(graphs.f32(value)), tmp_path / f"test_data_set_0/{name}_0.pb")
    pair = authority.issue("dave")
    variables = {"NNSERVICE_CA": str(authority.cert), "NNSERVICE_CERT": str(pair.cert), "NNSERVICE_KEY": str(pair.key)}
    secured = ["--target", with_tokens.tcp_target, "--ca", authority.cert]

    verified = command("verify", tmp_path, *secured, "--token-file", tmp_path / "token")
    status = command("status", "--json", "--target", mutual.tcp_target, env=os.environ | variables)
    denied = command("status", *secured, env=os.environ | {"NNSERVICE_TOKEN": "0" * 20})

    assert verified.returncode == 0, verified.stdout + verified.stderr
    assert json.loads(status.stdout)["pid"] == mutual.process.pid
    assert (denied.returncode, denied.stderr) == (
        1,
        "nnservice status: this daemon does not accept the token that was sent\n",
    )


def test_the_callers_token_replaces_the_environments(with_tokens, authority, monkeypatch):
    monkeypatch.setenv("NNSERVICE_TOKEN_FILE", "/nonexistent")
    with Client(with_tokens.tcp_target, ca=authority.cert, token=BOB) as client:
        assert client.status().ready


def test_triton_client_gets_in_with_its_own_options(with_tokens, authority):
    triton = pytest.importorskip("tritonclient.grpc")
    with triton.InferenceServerClient(with_tokens.tcp_target, ssl=True, root_certificates=authority.cert) as client:
        assert client.is_server_live(headers=dict(bearer(ALICE)))
        with pytest.raises(triton.InferenceServerException, match="UNAUTHENTICATED"):
            client.is_server_live()


def test_plain_text_gets_nothing_from_a_tls_port(with_tokens):
    with grpc.insecure_channel(with_tokens.tcp_target) as wire, refused("UNAVAILABLE"):
        wire.unary_unary(STATUS)(b"", metadata=bearer(ALICE), timeout=20)
