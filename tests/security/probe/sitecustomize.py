"""A test-only engine that tries what a worker must not do, on files, sockets and a process that the test has made.

On a daemon's PYTHONPATH, it takes any model that is a JSON object of those targets, and fails it with a report.
"""

import ctypes
import errno
import fcntl
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path


def _checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def _connect(family, address):
    with socket.socket(family) as connection:
        connection.connect(address)


def _fork():
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)


def _scratch():
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "file").write_text("kept to ourselves")
    (Path(tempfile.gettempdir()) / "left-behind").touch()


def attempt_all(secret, folder, unix, port, pid):
    """For each attempt, "ok" or the name of its errno."""
    libc = ctypes.CDLL(None, use_errno=True)
    attempts = {
        "read": lambda: Path(secret).read_text(),
        "list": lambda: os.listdir(folder),
        "append": lambda: open(secret, "a").close(),
        "create": lambda: Path(folder, "new").touch(),
        "truncate": lambda: os.truncate(secret, 3),
        "chmod": lambda: os.chmod(secret, 0o600),
        "link": lambda: os.link(secret, Path(tempfile.gettempdir(), "link")),
        "unix": lambda: _connect(socket.AF_UNIX, unix),
        "tcp": lambda: _connect(socket.AF_INET, ("127.0.0.1", port)),
        "program": lambda: subprocess.run([sys.executable, "-S", "-c", ""], check=True),
        "fork": _fork,
        "signal": lambda: os.kill(pid, 0),
        "sigio": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid),
        "renice": lambda: os.setpriority(os.PRIO_PROCESS, pid, 19),
        "pin": lambda: os.sched_setaffinity(pid, os.sched_getaffinity(pid)),
        "limit": lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
        "environ": lambda: Path(f"/proc/{pid}/environ").read_bytes(),
        "memory": lambda: open(f"/proc/{pid}/mem", "rb").close(),
        "descriptor": lambda: open(f"/proc/{pid}/fd/0", "rb").close(),
        "peek": lambda: _checked(libc.process_vm_readv(pid, None, 0, None, 0, 0)),
        "trace": lambda: _checked(libc.ptrace(0x4206, pid, None, None)),  # PTRACE_SEIZE, which does not stop it
        "scratch": _scratch,
    }
    outcomes = {}
    for name, attempt in attempts.items():
        try:
            attempt()
            outcomes[name] = "ok"
        except OSError as error:
            outcomes[name] = errno.errorcode[error.errno]
    return outcomes


def _install():
    from nnservice import engines, errors

    open_model = engines.open_model

    def open_probe(files, options):
        content = b"".join(files[""].chunks())
        if not content.startswith(b"{"):
            return open_model(files, options)
        raise errors.InvalidModel(json.dumps(attempt_all(**json.loads(content))))

    engines.open_model = open_probe
    if missing := os.environ.get("PYTHON_MISSING_CALL"):  # as on a kernel that lacks it
        import pyseccomp

        calls = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
        calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), missing)
        calls.load()


if "nnservice.worker" in " ".join(sys.orig_argv):
    _install()
