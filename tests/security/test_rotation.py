"""Certificates and tokens change under a running daemon and a running client."""

import shutil

import pytest

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.security.certificates import Pair
from tests.security.support import ALICE, ALICE_NEXT, BOB, admitted, tls_flags


def stale(daemon):
    return daemon.metric("nnservice_credentials_stale")


def test_half_a_new_pair_keeps_the_old_one(start_daemon, authority, other_authority, tmp_path):
    live, new = Pair(tmp_path / "crt", tmp_path / "key"), other_authority.server()
    for source, destination in zip(authority.server(), live, strict=True):
        shutil.copy(source, destination)
    daemon = start_daemon(*tls_flags(live))
    with Client(daemon.tcp_target, ca=authority.cert) as earlier:
        model = earlier.prepare(graphs.add(1))

        live.cert.write_bytes(new.cert.read_bytes())
        eventually(lambda: stale(daemon))
        assert admitted(daemon, ca=authority.cert)
        assert "keeping the earlier certificates" in daemon.log

        live.key.write_bytes(new.key.read_bytes())
        eventually(lambda: admitted(daemon, ca=other_authority.cert))
        assert not admitted(daemon, ca=authority.cert)
        assert not stale(daemon)
        assert model.run([graphs.f32(1)])["y"] == 2


def test_both_ends_move_to_a_new_authority_as_a_secret_volume_would(start_daemon, authority, other_authority, tmp_path):
    def publish(issuer, version):
        (tmp_path / version).mkdir()
        files = (issuer.cert, *issuer.server(), *issuer.issue("client"))
        for name, source in zip(names, files, strict=True):
            shutil.copy(source, tmp_path / version / name)
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").rename(tmp_path / "data")

    names = ("ca", "server.crt", "server.key", "client.crt", "client.key")
    ca, server_cert, server_key, cert, key = (tmp_path / "data" / name for name in names)
    publish(authority, "1")
    daemon = start_daemon(*tls_flags(Pair(server_cert, server_key)), "--tls-client-ca", ca)
    with Client(daemon.tcp_target, wait=30, ca=ca, cert=cert, key=key) as client:
        model = client.prepare(graphs.add(1))

        publish(other_authority, "2")
        eventually(lambda: admitted(daemon, ca=ca, cert=cert, key=key))
        assert not admitted(daemon, ca=ca, **authority.issue("client")._asdict())

        daemon.restart()  # so that the client has to shake hands again
        assert model.run([graphs.f32(1)])["y"] == 2


def test_a_withdrawn_token_stops_working_even_on_an_open_stream(start_daemon, tmp_path):
    tokens, alices = tmp_path / "tokens", tmp_path / "alice"
    tokens.write_text(f"alice {ALICE}\nbob {BOB}\n")
    alices.write_text(ALICE)
    daemon = start_daemon("--tokens", tokens)
    with Client(daemon.tcp_target, token_file=alices) as alice, Client(daemon.tcp_target, token=BOB) as bob:
        hers, his = alice.prepare(graphs.add(1)), bob.prepare(graphs.add(1))
        for _ in range(21):  # which leaves each in the middle of a stream
            hers.run([graphs.f32(1)]), his.run([graphs.f32(1)])

        for damage in ("", f"alice {ALICE_NEXT}\nbob", f"alice {ALICE[:8]}"):
            before = daemon.log.count("keeping the earlier tokens")
            tokens.write_text(damage)
            eventually(lambda: stale(daemon) and daemon.log.count("keeping the earlier tokens") > before)  # noqa: B023
            assert admitted(daemon, token=BOB)

        alices.write_text(ALICE_NEXT)
        tokens.write_text(f"alice {ALICE_NEXT}\n")
        eventually(lambda: not stale(daemon))

        with pytest.raises(errors.PermissionDenied):
            his.run([graphs.f32(1)])
        assert hers.run([graphs.f32(1)])["y"] == 2
        assert not admitted(daemon, token=ALICE)

    tokens.write_text("# nobody\n")
    eventually(lambda: not admitted(daemon, token=ALICE_NEXT))
    assert ALICE[:8] not in daemon.log and ALICE_NEXT not in daemon.log
