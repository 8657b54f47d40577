"""A stand-in for a NAT: whoever connects through it reaches the daemon from one and the same address and port."""

import contextlib
import socket
import struct
import threading

from tests.daemons import free_port


class Nat:
    def __init__(self, target):
        host, port = target.split(":")
        self._daemon, self._source = (host, int(port)), ("127.0.0.1", free_port())
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.target = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends, self._pumps = [], []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Reset the connection, which frees its port at once."""
        ends, pumps, self._ends, self._pumps = self._ends, self._pumps, [], []
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RD)
        for pump in pumps:
            pump.join()
        for end in ends:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            end.close()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._daemon, source_address=self._source)]
                self._ends = ends
                self._pumps = [threading.Thread(target=_pump, args=way, daemon=True) for way in (ends, ends[::-1])]
                for pump in self._pumps:
                    pump.start()


def _pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
