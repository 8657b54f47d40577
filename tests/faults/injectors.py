"""Faults, each a function of a `Scene`. None may give a well-behaved client an error or a wrong answer."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from random import Random

import grpc
import numpy as np
import psutil
import pytest

from nnservice import Client, errors
from nnservice.v1 import execution_pb2 as ex
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import side_pb2
from tests import graphs
from tests.daemons import Daemon, eventually
from tests.graphs import FOREVER, f32
from tests.wire import SERVICE, Side, at

WIDTH = 256
MODELS = {"add": graphs.add(), "count": graphs.count(), "history": graphs.history(WIDTH)}
"""The faulty clients use the same models as the good ones, and so share their workers."""


@dataclass
class Scene:
    daemon: Daemon
    rng: Random

    def client(self):
        return Client(self.daemon.target)

    def damaged(self, data):
        data = bytearray(data)
        for _ in range(self.rng.randint(1, 4)):
            at_ = self.rng.randrange(len(data) or 1)
            data[at_ : at_ + self.rng.choice([0, 1, 1, 1, 8])] = self.rng.randbytes(self.rng.choice([0, 1, 1, 1, 9]))
        return bytes(data)


def _signal_a_worker(scene, number):
    pids = eventually(lambda: [row.worker_pid for row in scene.daemon.status().models if row.executions])
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(scene.rng.choice(pids))
        assert worker in scene.daemon.family() or not worker.is_running()
        worker.send_signal(number)
        eventually(lambda: not worker.is_running(), 60)


def kill_worker(scene):
    _signal_a_worker(scene, signal.SIGKILL)


def crash_worker(scene):
    _signal_a_worker(scene, signal.SIGSEGV)


def hang_worker(scene):
    _signal_a_worker(scene, signal.SIGSTOP)


def kill_fork_server(scene):
    server = psutil.Process(scene.daemon.process.pid).children()[0]
    workers = server.children()
    server.kill()
    eventually(lambda: not any(map(is_alive, workers)))


def kill_daemon(scene):
    children = scene.daemon.family()[1:]
    scene.daemon.restart(signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, children)))


def terminate_daemon(scene):
    assert scene.daemon.stop() == 0
    assert not list(scene.daemon.folder.glob("nn.sock*"))
    scene.daemon.start()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def exhaust_memory(scene):
    with scene.client() as client, pytest.raises(errors.ResourceExhausted):
        client.prepare(graphs.square()).run([[1 << 19, 1 << 19]])


def kill_client(scene):
    """At a random step, and perhaps leaving a forked child behind."""
    command = [sys.executable, "-m", "tests.faults.victim", scene.daemon.target, scene.rng.choice(["fork", "alone"])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as victim:
        own_model = victim.stdout.readline().strip()
        assert own_model
        time.sleep(scene.rng.uniform(0, 0.1))
        victim.kill()
        eventually(lambda: not (status := scene.daemon.status()).buffers and own_model[:12] not in str(status))


def truncate_pool(scene):
    size = 1 << 22
    with scene.client() as client, tempfile.TemporaryFile() as file:
        file.truncate(2 * size)
        pool, model = client.map_pool(file, 2 * size), client.prepare(MODELS["add"])
        execution = model.bind([pool.tensor(0, [size // 4], np.float32)], outputs=[pool.region(size, size)])
        cut = threading.Timer(scene.rng.uniform(0, 0.02), file.truncate, [0])
        cut.start()
        with pytest.raises(errors.Error, match=r"truncated|shorter"):
            while True:
                execution.run()
        cut.join()


def rewrite_and_release_pool(scene):
    with scene.client() as client:
        pool, model = client.create_pool(1 << 22), client.prepare(MODELS["count"])
        execution = model.bind([200, pool.tensor(0, [1 << 12], np.float32)], outputs=[pool.region(1 << 21, 1 << 21)])
        fence = execution.start()
        pool.memory[:4096] = scene.rng.randbytes(4096)
        pool.close()
        with contextlib.suppress(errors.NotFound):
            fence.wait()


def stop_reading(scene):
    with Side(scene.daemon) as side:
        channel, (pool, _) = side.burst(side.grpc.prepare(MODELS["add"])), side.pool()
        request = ex.Execution(inputs=[at(pool, 0, 4, 1)], outputs=[at(pool, 64, 4)]).SerializeToString()
        for peer, packet in (channel, request), (side.socket, side_pb2.SideRequest(release_pool=9).SerializeToString()):
            with pytest.raises(ConnectionError):
                for _ in range(100_000):
                    peer.send(packet)


def miss_deadlines(scene):
    with scene.client() as client:
        model = client.prepare(MODELS["count"])
        for _ in range(10):
            with pytest.raises(errors.MissedDeadline):
                model.run([FOREVER, f32(0)], timeout=10 ** scene.rng.uniform(-6, -2))


def send_damaged_models(scene):
    with scene.client() as client:
        for _ in range(3):
            # Damage may leave a valid model, or one that asks for something unknown.
            with contextlib.suppress(errors.InvalidModel, errors.Unsupported):
                client.prepare(scene.damaged(MODELS[scene.rng.choice(["add", "count"])].SerializeToString())).close()


def send_damaged_packets(scene):
    """On the burst channel and the side socket, with descriptors that nobody asked for."""
    with Side(scene.daemon) as side:
        model, (pool, _) = side.grpc.prepare(MODELS["add"]), side.pool()
        execution = ex.Execution(inputs=[at(pool, 0, 8, 2)], outputs=[at(pool, 64, 8)], control={"measure": True})
        stray, channel = side.memfd(4096), side.burst(model)
        for _ in range(40):
            socket.send_fds(channel, [scene.damaged(execution.SerializeToString())], [stray] * scene.rng.randrange(3))
            with contextlib.suppress(ConnectionError):
                for _ in range(2):  # nonsense, which closes the channel; the first may be taken for a fence's packet
                    socket.send_fds(channel, [b"\xff"], [stray])
                while packet := channel.recv(1 << 17):
                    result = ex.Result.FromString(packet)
                    assert result.error.kind or not result.HasField("error"), result
            channel = side.burst(model)
        requests = [{"register_pool": {"kind": "ashmem", "size": 64}}, {"open_burst": {"model": model}}]
        with contextlib.suppress(ConnectionError):
            for _ in range(40):
                packet = scene.damaged(side_pb2.SideRequest(**scene.rng.choice(requests)).SerializeToString())
                socket.send_fds(side.socket, [packet], [stray] * scene.rng.choice([0, 1, 1, 100]))
                side.socket.recv(4096)


def send_damaged_calls(scene):
    with Side(scene.daemon) as side:
        model, (pool, _) = side.grpc.prepare(MODELS["add"]), side.pool()
        execute = pb.ExecuteRequest(model=model, inputs=[{"data": bytes(8), "shape": [2]}], outputs=[at(pool, 0, 8)])
        valid = {
            "Execute": execute,
            "ExecuteStream": pb.StreamRequest(execute=execute),
            "RegisterPool": pb.RegisterPoolRequest(pool={"size": 1}, path="a"),
            "AllocateBuffer": pb.AllocateRequest(roles=[{"model": model, "name": "x"}], shape=[2]),
            "OpenStream": pb.ModelId(id=model),
            "WriteState": pb.StateChunk(stream="a", name="x", shape=[1], data=b"1234"),
            "CopyToBuffer": pb.BufferChunk(id=pool, data=b"1234"),
            "PrepareModel": pb.PrepareRequest(options={"threads": 1}, location={"pool": pool, "length": 9}),
            "PrepareModelFromCache": pb.PrepareFromCacheRequest(cache_token=bytes(32)),
        }
        for name in scene.rng.choices([*valid, "Execute", "Execute"], k=30):
            request, method = scene.damaged(valid[name].SerializeToString()), SERVICE.methods_by_name[name]
            try:
                reply = getattr(side.grpc, name)(iter([request]) if method.client_streaming else request)
                if method.server_streaming:
                    list(reply)
            except grpc.RpcError as error:
                assert error.code().name not in ("INTERNAL", "UNKNOWN", "UNAVAILABLE"), (name, request, error)


def abandon_fenced_execution(scene):
    never = os.eventfd(0)
    with scene.client() as client:
        client.prepare(MODELS["add"]).bind([f32(1)]).start(after=[never])
    os.close(never)


def abandon_streams(scene):
    """Full of values that would spoil the sum of any stream that saw them, and one of them in mid-step."""
    with Client(scene.rng.choice([scene.daemon.target, scene.daemon.tcp_target])) as client:
        model, poison = client.prepare(MODELS["history"], state="auto"), np.full((1, 100, WIDTH), np.nan)
        streams = [model.stream({"past_key_values.0.key": poison[:, :count]}) for count in (1, 70, 100)]
        for stream in streams:
            stream.run([0, poison])
        with pytest.raises(errors.MissedDeadline):
            stream.run([FOREVER, poison], timeout=0.01)


WEIGHTS = {  # the slow ones come less often
    kill_worker: 20,
    crash_worker: 10,
    hang_worker: 2,
    kill_fork_server: 2,
    kill_daemon: 2,
    terminate_daemon: 2,
    exhaust_memory: 4,
    kill_client: 5,
    truncate_pool: 12,
    rewrite_and_release_pool: 8,
    stop_reading: 6,
    miss_deadlines: 8,
    send_damaged_models: 6,
    send_damaged_packets: 4,
    send_damaged_calls: 5,
    abandon_fenced_execution: 4,
    abandon_streams: 4,
}
