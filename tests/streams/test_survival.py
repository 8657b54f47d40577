"""Streams through crashes, updates, dropped connections and replicas."""

import contextlib
import os
import signal
import socket
import threading

import numpy as np
import pytest

from nnservice import Client, errors
from tests import graphs
from tests.daemons import eventually
from tests.graphs import TALLY, f32

STATE = 'state = {total = "next"}'


def add(stream, x=1):
    return stream.run([0, f32(x, x)])["y"][0]


def test_a_stream_outlives_its_worker_and_its_models_handle(start_daemon):
    daemon = start_daemon("--max-workers", 1)
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        streams = []
        for client in local, remote:
            with client.prepare(graphs.history(1024), state="auto") as model:
                streams += [model.stream(), model.stream({"past_key_values.0.key": np.zeros((1, 99, 1024))})]
        other, token = local.prepare(graphs.add()), np.ones((1, 1, 1024))
        for count in range(1, 6):
            assert [stream.run([0, token])["y"][0, 0] for stream in streams] == [count] * 4
            if count % 2:
                os.kill(daemon.worker_of(model), signal.SIGKILL)
            else:
                other.run([f32(0)])
                assert not daemon.worker_of(model)


def test_a_stream_stays_on_its_version_and_buffers_follow_the_name(folder):
    folder.write("tally.onnx", graphs.tally(1).SerializeToString())
    folder.write("tally.toml", STATE)
    daemon = folder.serve()
    with Client(daemon.target) as local, Client(daemon.tcp_target) as remote:
        models = [client.model("tally") for client in (local, remote)]
        old = [model.stream() for model in models]
        buffers = [
            client.allocate(inputs=[(model, "total")]) for client, model in zip((local, remote), models, strict=True)
        ]
        for buffer in buffers:
            buffer.write([5, 5])
        assert list(map(add, old)) == [1, 1]

        folder.write("tally.onnx", graphs.tally(10).SerializeToString())
        eventually(lambda: local.model("tally").id != old[0].model_id)
        new = [model.stream() for model in models]
        os.kill(
            next(row.worker_pid for row in daemon.status().models if old[0].model_id.startswith(row.id)), signal.SIGKILL
        )
        assert [add(stream) for stream in (*old, *new)] == [2, 2, 10, 10]
        assert [add(stream.fork()) for stream in old] == [3, 3]
        assert [model.run([0, buffer, f32(1, 1)])["y"][0] for model, buffer in zip(models, buffers, strict=True)] == [
            15,
            15,
        ]
        for stream in old:
            stream.close()
        eventually(lambda: len(daemon.status().models) == 1)


def test_state_never_restarts_silently_with_the_daemon(start_daemon):
    daemon = start_daemon()
    with Client(daemon.target, wait=60) as local, Client(daemon.tcp_target, wait=60) as remote:
        models = [client.prepare(graphs.tally(), state=TALLY) for client in (local, remote)]
        streams = [model.stream() for model in models]
        assert list(map(add, streams)) == [1, 1]
        daemon.restart()
        for model, stream in zip(models, streams, strict=True):
            for _ in range(2):
                with pytest.raises(errors.LeaseLost, match=r"stream.* daemon"):
                    add(stream)
                assert add(model.stream({"total": [1, 1]})) == 2
            stream.close()


def test_behind_replicas_a_stream_stays_on_one(start_daemon):
    replicas = [start_daemon() for _ in range(2)]
    with Client("ipv4:" + ",".join(replica.tcp_target for replica in replicas)) as client:
        seen = set()
        eventually(lambda: seen.add(client.status().pid) or len(seen) == 2)
        model = client.prepare(graphs.tally(), state=TALLY)
        stream = model.stream({"total": [100, 100]})
        assert [add(stream) for _ in range(10)] == list(range(101, 111))
        with stream.fork() as fork:
            assert (add(fork), fork.state()["total"][0]) == (111, 111)
        other, holder = sorted(replicas, key=lambda replica: replica.status().streams)
        assert (other.status().streams, holder.status().streams) == (0, 1)

        holder.stop(signal.SIGKILL)
        with pytest.raises(errors.LeaseLost, match="the daemon that kept it"):
            add(stream)
        assert add(model.stream()) == 1


class Unreliable(contextlib.AbstractContextManager):
    """A TCP proxy. Once `marker` is set, it cuts the connection instead of passing on a reply that holds it."""

    def __init__(self, target):
        self._daemon, self._listener = ("127.0.0.1", int(target.split(":")[1])), socket.create_server(("127.0.0.1", 0))
        self.target, self.marker = f"127.0.0.1:{self._listener.getsockname()[1]}", None
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, daemon = self._listener.accept()[0], socket.create_connection(self._daemon)
                for way in (client, daemon), (daemon, client):
                    threading.Thread(target=self._pump, args=way, daemon=True).start()

    def _pump(self, source, sink):
        with source, contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not (self.marker and self.marker in data):
                sink.sendall(data)
            self.marker = None
            sink.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("size", [2, 50_000], ids=["copied", "in place"])
def test_a_step_whose_answer_is_lost_applies_once(daemon, size):
    with Unreliable(daemon.tcp_target) as proxy, Client(proxy.target) as client:
        stream = client.prepare(graphs.tally(shape="N"), state=TALLY).stream({"total": np.full(size, 1000)})
        for total in range(1001, 1007):
            proxy.marker = f32(total, total).tobytes() if total % 3 else None
            assert stream.run([0, np.ones(size)])["y"][0] == total
            assert proxy.marker is None
        assert stream.state()["total"][0] == 1006
        stream.close()
    eventually(lambda: not daemon.status().streams, 5)
