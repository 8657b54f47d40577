"""The fork server: a process with the engines imported and no threads, from which the daemon has workers forked."""

import ctypes
import gc
import os
import signal
import socket
import sys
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

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_prctl = ctypes.CDLL(None).prctl


def serve(daemon: socket.socket) -> None:
    engines.warm_up()
    known = service_pb2.Capabilities(engines=engines.installed(), operand_types=[kind.name for kind in OperandType])
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    packets.send(daemon, pb.ForkReply(ready=known))
    while True:
        request, fds = packets.receive(daemon, pb.ForkRequest)
        packets.send(daemon, _fork(daemon, fds) if request.fork else _reap(request.reap))
        packets.close_all(fds)


def _fork(daemon: socket.socket, fds: list[int]) -> pb.ForkReply:
    parent = os.getpid()
    try:
        pid = os.fork()
    except OSError as error:
        return pb.ForkReply(error=pack_error(ResourceExhausted(f"cannot start a worker: {error.strerror}")))
    if pid == 0:
        daemon.close()
        _become_worker(parent, fds)
    return pb.ForkReply(pid=pid)


def _reap(pid: int) -> pb.ForkReply:
    """Only when asked: until then the pid cannot be reused, so the daemon can safely signal it."""
    return pb.ForkReply(exit_code=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _become_worker(parent: int, fds: list[int]) -> NoReturn:
    try:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        _prctl(_PR_SET_NAME, b"nn-worker")
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup(fds[0])  # the control socket closes only as we exit, since the daemon takes its end for ours
        if os.getppid() == parent:
            lifecycle.live(*fds)
    except ConnectionError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the daemon drains first, and then closes our socket
    _prctl(_PR_SET_NAME, b"nn-forkserver")
    try:
        serve(packets.adopt(int(sys.argv[1])))
    except ConnectionError:
        os._exit(0)
