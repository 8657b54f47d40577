"""Real daemons for tests, and ways to look at them from outside."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from nnservice import Client

NNSERVICE = [sys.executable, "-m", "nnservice"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=20):
    """What `condition` returns, once that is true. The limit is only there to end a failing test."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def busy_processes(count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen(["timeout", "120", "sha1sum", "/dev/zero"])).terminate)
        yield


class Daemon:
    """`nnservice serve` on a socket, a loopback port and a metrics port, which stay the same across restarts."""

    def __init__(self, *flags, prefix=(), env=None):
        self.folder = Path(tempfile.mkdtemp(prefix="nn-"))  # short, since a socket's path must be
        self.socket = self.folder / "nn.sock"
        self.target = f"unix:{self.socket}"
        self.tcp_target, self.metrics_address = (f"127.0.0.1:{free_port()}" for _ in range(2))
        listeners = ["--socket", self.socket, "--listen", self.tcp_target, "--metrics", self.metrics_address]
        self.command = [*prefix, *NNSERVICE, "serve", *map(str, [*listeners, *flags])]
        self.env = os.environ | (env or {})
        self.start()

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stderr=log, env=self.env)
        eventually(lambda: "listening on" in self.log or self.process.poll() is not None, 60)
        assert self.process.poll() is None, self.log

    def stop(self, how=signal.SIGTERM):
        """Its exit code."""
        self.process.send_signal(how)
        return self.process.wait(60)

    def restart(self, how=signal.SIGKILL):
        self.stop(how)
        self.start()

    def close(self):
        self.stop(signal.SIGKILL)
        log = self.log
        shutil.rmtree(self.folder)
        assert "Traceback" not in log, log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def status(self):
        with Client(self.target) as client:
            status = client.status()
        status.leases -= 1
        return status

    def worker_of(self, model):
        """The pid of a prepared model's worker, or 0."""
        return next(row.worker_pid for row in self.status().models if model.id.startswith(row.id))

    def family(self):
        """The daemon, its fork server and its workers."""
        daemon = psutil.Process(self.process.pid)
        return [daemon, *daemon.children(recursive=True)]

    def get(self, path):
        """The status and body of a page of --metrics."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.metrics_address}{path}", timeout=20) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())
