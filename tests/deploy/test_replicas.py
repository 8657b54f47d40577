"""Three daemons serve as one, behind haproxy or through the client's own round_robin."""

import contextlib
import itertools
import os
import signal
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnservice import Client
from tests import graphs
from tests.daemons import Daemon, eventually, free_port
from tests.deploy.support import DEPLOY, listening, program, running


@pytest.fixture(scope="module", params=["round_robin", pytest.param("haproxy", marks=pytest.mark.testbed)])
def cluster(request):
    """The target, and the replicas."""
    with contextlib.ExitStack() as stack:
        # No --drain-delay, so the balancer gets no warning.
        replicas = [stack.enter_context(contextlib.closing(Daemon())) for _ in range(3)]
        target = "ipv4:" + ",".join(replica.tcp_target for replica in replicas)
        if request.param == "haproxy":
            port = free_port()
            addresses = {"FRONTEND": (target := f"127.0.0.1:{port}")}
            for n, replica in enumerate(replicas, 1):
                addresses |= {f"REPLICA_{n}": replica.tcp_target, f"PROBES_{n}": replica.metrics_address.split(":")[1]}
            haproxy = program("debian/usr/sbin/haproxy")
            stack.enter_context(running(haproxy, "-f", DEPLOY / "haproxy.cfg", env=os.environ | addresses))
            eventually(lambda: listening(port))
        yield target, replicas


@pytest.fixture
def balanced(cluster):
    """A client whose calls are known to reach every replica."""
    target, replicas = cluster
    with Client(target) as client:
        seen = set()
        eventually(lambda: seen.add(client.status().pid) or seen == {replica.process.pid for replica in replicas})
        yield client


def executions(replica):
    return replica.metric("nnservice_executions_total")


@contextlib.contextmanager
def load(model, k):
    """Callers of every kind, who check each answer. A failed call fails the block."""
    stop = threading.Event()

    def call(size, timeout):
        for n in itertools.count():
            x = np.full(size, n, np.float32)
            assert np.array_equal(model.run([x], timeout=timeout)["y"], x + k)
            if stop.wait(0.02):
                return

    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(call, *kind) for kind in ((4, None), (4, 100), (1 << 17, None))]

        def served_by(replica):
            def enough():
                time.sleep(0.1)  # a scrape is dear, and the replicas need the cores
                return any(caller.done() for caller in callers) or executions(replica) > before + 10

            before = executions(replica)
            eventually(enough, 60)

        try:
            yield served_by
        finally:
            stop.set()
            for caller in callers:
                caller.result()


def test_one_prepare_is_served_by_all(cluster, balanced):
    model, before = balanced.prepare(graphs.add(1)), [executions(replica) for replica in cluster[1]]

    assert [model.run([graphs.f32(n)])["y"][0] for n in range(300)] == list(range(1, 301))
    shares = [executions(replica) - count for replica, count in zip(cluster[1], before, strict=True)]
    assert sum(shares) == 300 and min(shares) > 60


def test_no_call_fails_in_a_rolling_restart(cluster, balanced):
    with load(balanced.prepare(graphs.add(2)), 2) as served_by:
        for replica in cluster[1]:
            served_by(replica)
            assert replica.stop() == 0
            replica.start()
        served_by(replica)


def test_no_call_fails_when_the_replica_with_the_lease_is_killed(cluster, balanced):
    (holder,) = eventually(lambda: len(found := [r for r in cluster[1] if r.status().leases]) == 1 and found)

    with load(balanced.prepare(graphs.add(3)), 3) as served_by:
        served_by(holder)
        holder.stop(signal.SIGKILL)
        for survivor in set(cluster[1]) - {holder}:
            served_by(survivor)
        holder.start()
        served_by(holder)


def test_calls_on_a_buffer_find_the_replica_where_it_lives(balanced):
    model = balanced.prepare(graphs.add(4, shape=2))
    buffer = balanced.allocate(inputs=[(model, "x")])
    for n in range(6):
        buffer.write([1, n])
        assert buffer.read().tolist() == [1, n]
        assert model.run([buffer])["y"].tolist() == [5, n + 4]


def test_a_release_finds_the_replica_that_has_the_hold(cluster, balanced):
    for k in range(10, 16):
        with balanced.prepare(graphs.add(k)) as model:
            for _ in range(3 + k % 3):
                model.run([graphs.f32(1)])

    eventually(lambda: not any(row.holders for replica in cluster[1] for row in replica.status().models))


@contextlib.contextmanager
def name_server(addresses):
    """Its port. Like the DNS of a headless Service, it answers with whichever addresses are in the list."""

    def answer():
        while query := (asked := server.recvfrom(512))[0]:
            question = query[12 : query.index(b"\0", 12) + 5]
            found = addresses.copy() if question[-4:-2] == b"\0\1" else []  # type A
            records = [b"\xc0\x0c" + struct.pack("!HHIH", 1, 1, 0, 4) + socket.inet_aton(each) for each in found]
            header = query[:2] + struct.pack("!5H", 0x8580, 1, len(records), 0, 0)
            server.sendto(header + question + b"".join(records), asked[1])

    with socket.socket(type=socket.SOCK_DGRAM) as server, ThreadPoolExecutor(1) as thread:
        server.bind(("127.0.0.1", 0))
        thread.submit(answer)
        try:
            yield server.getsockname()[1]
        finally:
            server.sendto(b"", server.getsockname())


def test_with_a_connection_age_a_client_finds_a_replica_that_is_added_to_the_name(start_daemon):
    port, addresses = free_port(), ["127.0.0.1"]
    _, added = (start_daemon("--listen", f"127.0.0.{n}:{port}", "--connection-age", 1) for n in (1, 2))

    with name_server(addresses) as dns, Client(f"dns://127.0.0.1:{dns}/nnservice.test.:{port}") as client:
        lease = client._core.connection.token
        with load(client.prepare(graphs.add(5)), 5) as served_by:
            addresses.append("127.0.0.2")
            served_by(added)

        assert client._core.connection.token == lease  # calls that are under way outlast the age
