import subprocess

import grpc

from nnservice import Client, Error
from tests import graphs
from tests.daemons import NNSERVICE

ALICE, ALICE_NEXT, BOB = "alice-0123456789abcdef", "alice-fedcba9876543210", "bob-0123456789abcdef"
TOKENS = [("alice", ALICE), ("alice", ALICE_NEXT), ("bob", BOB)]

PATIENT = 3600
"""A `wait` that no test outlives: a refusal that is retried fails by timeout."""


def tls_flags(pair):
    return ["--tls-cert", pair.cert, "--tls-key", pair.key]


def adds_one(client):
    with client.prepare(graphs.add(1)) as model:
        return model.run([graphs.f32(1, 2)])["y"].tolist() == [2, 3]


def admitted(daemon, **security):
    try:
        Client(daemon.tcp_target, wait=0, **security).close()
    except Error:
        return False
    return True


def channel(daemon, ca, pair=None):
    key, chain = (pair.key.read_bytes(), pair.cert.read_bytes()) if pair else (None, None)
    return grpc.secure_channel(daemon.tcp_target, grpc.ssl_channel_credentials(ca.read_bytes(), key, chain))


def command(*words, **options):
    return subprocess.run([*NNSERVICE, *map(str, words)], capture_output=True, text=True, timeout=60, **options)
