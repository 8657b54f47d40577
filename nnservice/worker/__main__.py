"""The fork server: a process with the engines imported and no threads, from which the daemon has workers forked."""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from typing import NoReturn

from nnservice import engines
from nnservice.channel import packets
from nnservice.channel.wire import pack_error
from nnservice.errors import ResourceExhausted
from nnservice.model import OperandType
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker import lifecycle
from nnservice.worker.sandbox import Sandbox

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_prctl = ctypes.CDLL(None).prctl


class ForkServer:
    def __init__(self, daemon: socket.socket) -> None:
        self._daemon, self._sandbox = daemon, Sandbox()
        self._scratch: dict[int, str] = {}  # each worker's private folder, by its pid

    def serve(self) -> None:
        engines.warm_up()
        types = [kind.name for kind in OperandType]
        known = service_pb2.Capabilities(engines=engines.installed(), operand_types=types)
        gc.freeze()  # or each worker's collector would touch, and so copy, every page
        packets.send(self._daemon, pb.ForkReply(ready=known, warnings=self._sandbox.gaps))
        try:
            while True:
                request, fds = packets.receive(self._daemon, pb.ForkRequest)
                packets.send(self._daemon, self._fork(fds) if request.fork else self._reap(request.reap))
                packets.close_all(fds)
        finally:
            for folder in self._scratch.values():
                _remove(folder)

    def _fork(self, fds: list[int]) -> pb.ForkReply:
        parent, scratch = os.getpid(), None
        with contextlib.suppress(OSError):  # most models need none, and a container may have nowhere to write
            scratch = tempfile.mkdtemp(prefix="nnservice-worker-")
        try:
            pid = os.fork()
        except OSError as error:
            _remove(scratch)
            return pb.ForkReply(error=pack_error(ResourceExhausted(f"cannot start a worker: {error.strerror}")))
        if pid == 0:
            self._become_worker(parent, scratch, fds)
        if scratch:
            self._scratch[pid] = scratch
        return pb.ForkReply(pid=pid)

    def _reap(self, pid: int) -> pb.ForkReply:
        """Only when asked: until then the pid cannot be reused, so the daemon can safely signal it."""
        status = os.waitpid(pid, 0)[1]
        _remove(self._scratch.pop(pid, None))
        return pb.ForkReply(exit_code=os.waitstatus_to_exitcode(status))

    def _become_worker(self, parent: int, scratch: str | None, fds: list[int]) -> NoReturn:
        try:
            self._daemon.close()
            _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            _prctl(_PR_SET_NAME, b"nn-worker")
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            control, stats = fds
            os.dup(control)  # so that the socket closes only as we exit: the daemon takes its closing for our death
            if os.getppid() == parent:
                lifecycle.live(control, stats, lambda device: self._sandbox.enter(scratch, device))
        except ConnectionError:
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def _remove(folder: str | None) -> None:
    if folder:
        with contextlib.suppress(RecursionError):  # the worker chose what is in it
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the daemon drains first, and then closes our socket
    _prctl(_PR_SET_NAME, b"nn-forkserver")
    try:
        ForkServer(packets.adopt(int(sys.argv[1]))).serve()
    except ConnectionError:
        os._exit(0)
