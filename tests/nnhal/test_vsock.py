"""The vsock listener, on the local CID alone. Few kernels offer that, so it is also run with TCP in its place."""

import contextlib
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests.daemons import NNSERVICE, eventually, free_port
from tests.graphs import f32
from tests.nnhal import models
from tests.nnhal.driver import Driver, RemoteModel, token
from tests.nnhal.support import Code, refused

LOCAL = 1  # VMADDR_CID_LOCAL

# The daemon as it is, but for the family of one socket. What it accepts has the same form: an address and a port.
OVER_TCP = """
import sys
from nnservice.edges.transport import listeners
from nnservice.cli import main

listeners.vsock_listener = lambda address: listeners.tcp_listener("127.0.0.1", int(address.split(":")[1]))
del sys.argv[1 : sys.argv.index("serve")]
main()
"""


def has_loopback():
    """Found by binding. Without it, a connection to the local CID would leave for the hypervisor."""
    try:
        with socket.socket(socket.AF_VSOCK) as probe:
            probe.bind((LOCAL, socket.VMADDR_PORT_ANY))
    except OSError:
        return False
    return True


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            target.sendall(data)
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def into_vsock(port):
    """A TCP address that leads to a local vsock port, since grpcio cannot dial one."""

    def forward():
        with contextlib.suppress(OSError):
            while True:
                ends = [listener.accept()[0], socket.socket(socket.AF_VSOCK)]
                ends[1].connect((LOCAL, port))
                for way in ends, ends[::-1]:
                    threading.Thread(target=_copy, args=way, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=forward, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture(params=["vsock", "tcp"])
def served(request, start_daemon):
    """A daemon, and the target at which a guest reaches it."""
    port = free_port()
    flags = ["--insecure", "--vsock", f"{LOCAL}:{port}"]
    if request.param == "tcp":
        yield start_daemon(*flags, prefix=[sys.executable, "-c", OVER_TCP]), f"127.0.0.1:{port}"
    elif has_loopback():
        with into_vsock(port) as target:
            yield start_daemon(*flags), target
    else:
        assert not os.environ.get("NEED_VSOCK")
        pytest.skip("this kernel has no vsock loopback; `make test-vsock` boots one that has")


def serve(*flags):
    done = subprocess.run([*NNSERVICE, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    return done.stderr


def test_guests_are_told_apart_kept_from_the_sockets_files_and_freed_when_they_go(served):
    daemon, target = served
    size = 3_000_000  # so that the weights take two chunks
    with Driver(target) as first, Driver(target) as second, Driver(target) as third, Driver(daemon.target) as local:
        loaded = [first.load(*models.add(1, size)), second.load(*models.add(2)), local.load(*models.add(3))]

        assert set(loaded[0].run(f32(0).repeat(size))[0]) == {1}
        assert [model.run(f32(0, 0))[0][0] for model in loaded[1:]] == [2, 3]
        with refused(Code.NOT_FOUND, "on this connection"):
            RemoteModel(third, 0).run(f32(0, 0))
        with refused(Code.INVALID_ARGUMENT, "on the same connection"):
            third.loadModel(token(0))
        loaded[2].release()

    eventually(lambda: not daemon.status().models)
    assert daemon.stop() == 0


def test_vsock_needs_insecure():
    assert "pass --insecure" in serve("--vsock", f"{LOCAL}:50051")


@pytest.mark.parametrize("address", ["50051", "local:50051", f"{LOCAL}:4294967296"])
def test_a_malformed_address_is_refused(address):
    assert "is not CID:PORT" in serve("--insecure", "--vsock", address)


def test_an_address_that_cannot_be_bound_is_refused_with_the_reason():
    port = free_port()
    with contextlib.ExitStack() as stack:
        if has_loopback():
            stack.enter_context(socket.socket(socket.AF_VSOCK)).bind((LOCAL, port))

        assert f"cannot listen on 'vsock:{LOCAL}:{port}': " in serve("--insecure", "--vsock", f"{LOCAL}:{port}")
