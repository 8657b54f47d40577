"""The daemon's end of the fork server. Workers are forked there, because forking beside gRPC's threads is unsafe."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import nnservice
from nnservice.channel import packets
from nnservice.channel.wire import unpack_error
from nnservice.errors import WorkerLost
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb


class ForkServer:
    """It starts in the background, and again if it dies. Its workers die with it, and it dies with the daemon."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: service_pb2.Capabilities | None = None
        self._launch()

    def capabilities(self) -> service_pb2.Capabilities:
        """What the engines can do, once they have loaded."""
        if self._known is None:
            with self._lock:
                self._await_start()
        assert self._known is not None
        return self._known

    def fork(self, fds: Sequence[int]) -> int:
        with self._lock:
            try:
                reply = self._call(pb.ForkRequest(fork=True), fds)
            except (ConnectionError, WorkerLost):
                self.close()
                self._launch()
                reply = self._call(pb.ForkRequest(fork=True), fds)
            if reply.HasField("error"):
                raise unpack_error(reply.error)
            self._children.add(reply.pid)
            return reply.pid

    def reap(self, pid: int) -> int:
        """Wait for a worker's end, and return its exit code."""
        with self._lock:
            try:
                self._children.remove(pid)
                return self._call(pb.ForkRequest(reap=pid)).exit_code
            except (KeyError, ConnectionError):
                return -signal.SIGKILL  # it went down with an earlier fork server

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()

    def _launch(self) -> None:
        self._socket, theirs = packets.pair()
        self._children: set[int] = set()
        self._started = False
        # The same copy of the package as ours, and nothing from the working directory.
        boot = (
            "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('nnservice.worker', {}, '__main__')"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", boot, str(theirs.fileno()), str(Path(nnservice.__file__).parent.parent)],
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the daemon, which drains
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )

    def _await_start(self) -> None:
        if not self._started:
            try:
                self._known = packets.receive(self._socket, pb.ForkReply)[0].ready
            except ConnectionError:
                raise WorkerLost("the engines failed to load; the daemon's standard error has the reason") from None
            self._started = True

    def _call(self, request: pb.ForkRequest, fds: Sequence[int] = ()) -> pb.ForkReply:
        self._await_start()
        packets.send(self._socket, request, fds)
        return packets.receive(self._socket, pb.ForkReply)[0]
