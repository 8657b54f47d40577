"""Starting a daemon for one program, which ends when the program does."""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from nnservice.errors import Unavailable

TARGET_VARIABLE = "NNSERVICE_TARGET"

_INHERITED = ("NNSERVICE_MAX_", "NNSERVICE_ENGINE", "NNSERVICE_CACHE", "NNSERVICE_CORES")

# The daemon's standard input is a pipe, which ends with the last process that holds it. PR_SET_PDEATHSIG would tie
# the daemon to the thread that started it.
_BOOT = """
import os, shutil, sys, threading

def end_with_owner():
    os.read(0, 1)
    shutil.rmtree(os.path.dirname(sys.argv[-1]), ignore_errors=True)
    os._exit(0)

threading.Thread(target=end_with_owner, daemon=True).start()
from nnservice.cli import main
sys.exit(main())
"""

_starting = threading.Lock()
_process_target = ""


def default_target() -> str:
    """NNSERVICE_TARGET, or else the one private daemon of this process, which the first call starts.

    Children forked after that share it, and it ends with the last of them.
    """
    global _process_target
    if target := os.environ.get(TARGET_VARIABLE):
        return target
    with _starting:
        if not _process_target:
            _process_target, daemon = _start()
            atexit.register(daemon.poll)  # keeps the pipe open until then
        return _process_target


@contextmanager
def private_daemon() -> Iterator[str]:
    """The target of a daemon that lasts for the block, or until this process ends, however that happens."""
    target, daemon = _start()
    try:
        yield target
    finally:
        daemon.communicate(b"x")  # closing the pipe is not enough while a forked child has it too


def _start() -> tuple[str, subprocess.Popen[bytes]]:
    """The daemon takes limits and engine settings from the environment, but no listener."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NNSERVICE_") or k.startswith(_INHERITED)}
    folder = tempfile.mkdtemp(prefix="nnservice-")
    path = os.path.join(folder, "nn.sock")
    command = [sys.executable, "-P", "-c", _BOOT, "serve", "--drain-timeout", "0", "--socket", path]
    with tempfile.TemporaryFile("w+") as log, ExitStack() as failure:
        failure.callback(shutil.rmtree, folder, ignore_errors=True)
        daemon = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, process_group=0, bufsize=0
        )
        failure.enter_context(daemon)
        while not os.path.exists(path):
            with suppress(subprocess.TimeoutExpired):
                daemon.wait(0.005)
                log.seek(0)
                raise Unavailable(f"the private daemon did not start: {log.read().strip()}")
        failure.pop_all()
    return f"unix:{path}", daemon
