"""Starting the echo server, and calling it with grpcio."""

import collections
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import grpc

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


class EchoServer:
    def __init__(self, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self.socket, self._log = Path(self._folder.name, "s"), Path(self._folder.name, "log")
        defaults = {"listen": ["127.0.0.1:0"], "socket": self.socket, "metrics": "127.0.0.1:0", "drain_timeout": 0}
        command = [sys.executable, "-m", "tests.transport.echo", json.dumps(defaults | settings, default=str)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, cwd=Path(__file__).parents[2])
        line = self.process.stdout.readline()
        assert line, self.log
        self.addresses, self.metrics_address = json.loads(line)
        self.target = self.addresses[0]
        self.port = int(self.target.rpartition(":")[2])
        self.local = grpc.insecure_channel(f"unix:{self.socket}", UNLIMITED)

    @property
    def log(self):
        return self._log.read_text()

    def channel(self):
        return grpc.insecure_channel(self.target, UNLIMITED)

    def state(self):
        return collections.Counter(json.loads(unary(self.local, "State")(b"", timeout=20)))

    def metrics(self):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics") as reply:
            lines = (line.rpartition(" ") for line in reply.read().decode().splitlines() if line[0] != "#")
            return collections.Counter({name: float(value) for name, _, value in lines})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.local.close()
        self.process.terminate()
        self.process.communicate(timeout=20)
        unexpected = self.log.count("Traceback") - self.log.count("\nZeroDivisionError")
        assert (self.process.returncode, unexpected) == (0, 0), self.log
        self._folder.cleanup()


def unary(channel, name):
    return channel.unary_unary(f"/test.Echo/{name}")


def streaming(channel, name):
    return channel.stream_stream(f"/test.Echo/{name}")


def eventually(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)
