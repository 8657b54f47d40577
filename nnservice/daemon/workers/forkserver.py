"""The daemon's end of the fork server. Workers are forked there, where there are no threads and none of our secrets."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import IO

import nnservice
from nnservice.channel import packets
from nnservice.channel.wire import unpack_error
from nnservice.errors import WorkerLost
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

# Workers get only these variables: what Python, the C library, the engines and device drivers read.
_VARIABLES = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "GLIBC_TUNABLES")
_PREFIXES = (
    *("PYTHON", "LC_", "LD_", "MALLOC_", "PROTOCOL_BUFFERS_", "QEMU_"),
    *("OMP_", "KMP_", "MKL_", "ORT_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_"),
    *("CUDA_", "NVIDIA_", "HIP_", "ROCR_", "OCL_", "ZE_"),
)
_LONGEST_LINE = 1000
_LINES_A_MINUTE = 300


class ForkServer:
    """It starts in the background, and again if it dies. Its workers die with it, and it dies with the daemon."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: service_pb2.Capabilities | None = None
        self.warnings: Sequence[str] = ()
        """What the workers' sandbox cannot enforce on this system, once the engines have loaded."""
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
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it removes the workers' scratch folders, and exits
            self._process.wait(1 if self._started else 0)
        self._process.kill()
        self._process.wait()

    def _launch(self) -> None:
        self._socket, theirs = packets.pair()
        self._children: set[int] = set()
        self._started = False
        # The same copy of the package as ours, and nothing from the working directory.
        boot = (
            "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module('nnservice.worker', {}, '__main__')"
        )
        environment = {
            name: value for name, value in os.environ.items() if name in _VARIABLES or name.startswith(_PREFIXES)
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", boot, str(theirs.fileno()), str(Path(nnservice.__file__).parent.parent)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,  # not our own log or terminal, which a worker could read or rewrite
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the daemon, which drains
                env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            )
        threading.Thread(target=_log_output, args=[self._process.stdout], name="worker-output", daemon=True).start()

    def _await_start(self) -> None:
        if not self._started:
            try:
                reply = packets.receive(self._socket, pb.ForkReply)[0]
            except ConnectionError:
                raise WorkerLost("the engines failed to load; the daemon's log has the reason") from None
            self._known, self.warnings, self._started = reply.ready, reply.warnings[:], True
            for warning in self.warnings:
                log.warning("%s", warning)

    def _call(self, request: pb.ForkRequest, fds: Sequence[int] = ()) -> pb.ForkReply:
        self._await_start()
        packets.send(self._socket, request, fds)
        return packets.receive(self._socket, pb.ForkReply)[0]


def _log_output(pipe: IO[bytes]) -> None:
    """What engines print, and the tracebacks of workers, at a bounded rate."""
    minute = lines = 0
    with pipe:
        while line := pipe.readline(_LONGEST_LINE):
            if (now := int(monotonic() / 60)) != minute:
                minute, lines = now, 0
            if (lines := lines + 1) <= _LINES_A_MINUTE:
                log.warning("a worker printed: %s", line.rstrip().decode(errors="backslashreplace"))
