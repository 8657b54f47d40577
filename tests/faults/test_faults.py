"""What the client at fault is told, and what becomes of what it held."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import f32


class Saboteur:
    """Crashes each worker of a model as soon as it is inside an execution."""

    def __init__(self, daemon, model):
        self.daemon, self.model = daemon, model

    def failure_of(self, future):
        while not future.done():
            # The pid first, or a dead worker's count could be taken for its successor's, which is still loading.
            if (pid := self.daemon.worker_of(self.model)) and self.daemon.metric("nnservice_executions_running"):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSEGV)
                eventually(lambda: self.daemon.worker_of(self.model) != pid)
        return future.exception()


@pytest.mark.parametrize("transport", ["target", "tcp_target"])
def test_only_an_execution_that_dies_alone_fails(start_daemon, transport):
    daemon = start_daemon()
    with Client(getattr(daemon, transport)) as client:
        model = client.prepare(graphs.count())
        error = Saboteur(daemon, model).failure_of(model.submit([graphs.FOREVER, f32(0)]))
        assert isinstance(error, errors.WorkerLost)
        assert "alone, the worker crashed with signal 11" in str(error)
        assert daemon.metric("nnservice_worker_exits_total", cause="crash") == 2
        assert model.run([2, f32(0)])["y"] == 2


def test_a_model_that_keeps_crashing_fails_alone_with_the_reason(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target) as client:
        model, other = client.prepare(graphs.count()), client.prepare(graphs.add())
        messages = []
        while not any("times in a row" in message for message in messages):
            assert len(messages) < 10
            messages.append(str(Saboteur(daemon, model).failure_of(model.submit([graphs.FOREVER, f32(0)]))))
        assert "Segmentation fault" in messages[-1]
        assert other.run([f32(1)])["y"] == 2
        assert any("signal 11" in row.failure for row in client.status().models)

        def recovered():
            return not model.submit([1, f32(0)]).exception()

        eventually(recovered)


def test_a_fence_fails_when_its_worker_dies(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target) as client:
        model = client.prepare(graphs.count())
        first, second = model.bind([graphs.FOREVER, f32(0)]), client.prepare(graphs.add()).bind([f32(0)])
        fences = [fence := first.start(), second.start(after=[fence])]
        os.kill(daemon.worker_of(model), signal.SIGKILL)
        for fence, message in zip(fences, ["worker died", "fence 0 failed"], strict=True):
            with pytest.raises(errors.Error, match=message):
                fence.wait()


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_fails_a_pool_clearly_and_the_cache_not_at_all(small_disk, start_daemon):
    daemon = start_daemon("--cache", small_disk / "cache")
    (small_disk / "filler").write_bytes(bytes(1 << 16))
    with Client(daemon.target) as client, open(small_disk / "pool", "w+b") as file:
        model = client.prepare(graphs.add(), cache_token=bytes(32))
        assert not list((small_disk / "cache").iterdir())
        file.truncate(1 << 20)
        pool = client.map_pool(file, 1 << 20)
        with pytest.raises(errors.ResourceExhausted, match="No space left"):
            model.run([np.zeros(1 << 18)], outputs=[pool.region(0, 1 << 20)])
        assert model.run([f32(1)])["y"] == 2
    assert daemon.metric("nnservice_worker_exits_total", cause="pool") == 0


def test_each_limit_refuses_by_name(start_daemon):
    limits = {"client-pools": 6, "client-models": 2, "client-bursts": 1, "model-size": "100K", "tensor-size": "1M"}
    limits |= {"inline-size": "64K", "clients": 2, "worker-memory": "1G"}
    daemon = start_daemon(*(word for name, value in limits.items() for word in (f"--max-{name}", value)))
    with Client(daemon.target) as client, Client(daemon.tcp_target) as remote:
        model, square = client.prepare(graphs.add()), client.prepare(graphs.square())
        with square.bind([[20_000, 20_000]]) as execution:
            for excess, text in [
                (execution.run, "memory|alloc"),
                (lambda: model.run([f32(1)]), "--max-client-bursts"),
                (lambda: [client.create_pool(1) for _ in range(7)], "--max-client-pools"),
                (lambda: client.prepare(graphs.add(2)), "--max-client-models"),
                (lambda: remote.prepare(bytes(200_000)), "--max-model-size"),
                (lambda: remote.prepare(graphs.add(shape="274877906944")), "bytes"),
                (lambda: remote.prepare(graphs.add()).run([np.zeros(20_000)]), "--max-inline-size"),
                (lambda: Client(daemon.target), "--max-clients"),
            ]:
                with pytest.raises(errors.ResourceExhausted, match=text):
                    excess()


def test_200_clients_at_once(start_daemon):
    daemon = start_daemon()
    clients = [Client(daemon.tcp_target if n % 4 == 0 else daemon.target, wait=60) for n in range(200)]

    def work(n):
        model = clients[n].prepare(graphs.add(n % 5))
        return model, [model.run([f32(n, step)])["y"].tolist() for step in range(10)]

    with ThreadPoolExecutor(200) as threads:
        results = list(threads.map(work, range(200)))
    assert [answers for _, answers in results] == [[[n + n % 5, s + n % 5] for s in range(10)] for n in range(200)]
    assert (daemon.status().leases, daemon.status().workers) == (200, 5)
    for client in clients:
        client.close()
    eventually(lambda: daemon.status().workers == 0)


def test_cycles_leave_memory_descriptors_and_mappings_flat(start_daemon):
    """PREPARE_CYCLES=1000 makes it the long run."""
    daemon, cycles = start_daemon(), int(os.environ.get("PREPARE_CYCLES", 60))

    def footprint(clients, count):
        for k in range(count):
            client = clients[k % 2]
            with client.prepare(graphs.add(k)) as model, client.create_pool(4096) as pool, kept.bind([f32(k)]) as bound:
                assert model.run([pool.tensor(0, [1], np.float32)])["y"] == k
                bound.run()
        eventually(lambda: (status := clients[0].status()).workers == 1 and not status.pools + status.bursts)
        family = [psutil.Process(), *daemon.family()]
        return np.array([[p.memory_info().rss, p.num_fds(), len(p.memory_maps(grouped=False))] for p in family])

    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        kept = local.prepare(graphs.add(-1))
        before, after = footprint([local, remote], 40), footprint([local, remote], cycles)
    print(f"\nRSS, descriptors, mappings of client, daemon, fork server, worker:\n{before}\nafter {cycles}:\n{after}")
    assert (after - before <= [8 << 20, 4, 24]).all()
