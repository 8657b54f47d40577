"""The vsock listener, for drivers in virtual machines.

grpcio's wheels are built without vsock, so we accept each connection and copy it to a unix socket that gRPC listens
on. Our end of that has a name, which lets gRPC tell the guests' connections apart.
"""

import contextlib
import secrets
import socket
import threading
from time import sleep

from nnservice.daemon.quota import Quota
from nnservice.errors import ResourceExhausted

_BUFFER = 1 << 18


class Bridge:
    def __init__(self, listener: socket.socket, max_connections: int) -> None:
        self._listener = listener
        self._connections = Quota(max_connections, "vsock connections", "max-clients")
        self._name = f"nnservice-{secrets.token_hex(16)}"
        self.address = f"unix-abstract:{self._name}"
        """Where gRPC must listen."""

    def start(self) -> None:
        threading.Thread(target=self._accept, name="vsock", daemon=True).start()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                guest, (cid, port) = self._listener.accept()
                threading.Thread(target=self._serve, args=[guest, f"{cid}:{port}"], name="guest", daemon=True).start()
            except (OSError, RuntimeError):
                sleep(0.05)  # out of descriptors or threads, or closing

    def _serve(self, guest: socket.socket, name: str) -> None:
        refused = contextlib.suppress(OSError, RuntimeError, ResourceExhausted)
        with guest, refused, self._connections, socket.socket(socket.AF_UNIX) as server:
            server.bind(f"\0vsock:{name}/{secrets.token_hex(8)}")
            server.connect(f"\0{self._name}")
            replies = threading.Thread(target=_copy, args=[server, guest], name="guest", daemon=True)
            replies.start()
            _copy(guest, server)
            replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    """Until either end goes, which ends the other direction too."""
    buffer = memoryview(bytearray(_BUFFER))
    with contextlib.suppress(OSError):
        while length := source.recv_into(buffer):
            target.sendall(buffer[:length])
    for end in (source, target):
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
