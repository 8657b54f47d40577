"""Which protocol a connection speaks, and whether an HTTP/2 stream is a gRPC call or a plain request."""

from nnservice import errors
from nnservice.edges.transport import call
from nnservice.edges.transport.connection import Connection, Front
from nnservice.edges.transport.http1 import Http1Connection
from nnservice.edges.transport.http2 import Http2Connection, Opener
from nnservice.edges.transport.link import Peer
from nnservice.edges.transport.request import NOBODY, Http2Request, admit

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_GRPC = (b"application/grpc", b"application/grpc+", b"application/grpc;")


class NewConnection(Connection):
    """Waits for the first bytes, and then hands its link to a connection of the right kind."""

    def __init__(self, front: Front, peer: Peer) -> None:
        super().__init__(front, peer)
        self._start = b""

    def data_received(self, data: memoryview) -> None:
        self._start += data
        if len(self._start) < len(_PREFACE) and _PREFACE.startswith(self._start):
            return
        self.connection_lost()
        if self._start.startswith(_PREFACE):
            self.link.receiver = Http2Connection(self.front, self.link, _interpret)
        else:
            self.link.receiver = Http1Connection(self.front, self.link)
        self.link.receiver.data_received(memoryview(self._start))

    def drain(self) -> None:
        self.link.abort()

    def check(self) -> None:
        self.link.abort()


def _interpret(connection: Http2Connection, headers: dict[bytes, bytes]) -> tuple[Opener, bool]:
    """What to do with streams that have these headers, and whether that may be remembered. Each refusal is counted."""
    is_grpc = (
        headers.get(b"content-type", b"")[:17] in _GRPC and headers[b":method"] == b"POST" and b"origin" not in headers
    )
    try:
        if is_grpc:
            return call.interpret(connection, headers), True
        caller = admit(connection, headers)
        return lambda stream: Http2Request(connection, stream, headers, caller), True
    except errors.Error as error:
        refusal = error.with_traceback(None)
    if is_grpc:
        return lambda stream: call.refuse(connection, stream, refusal), False
    return lambda stream: Http2Request(connection, stream, headers, NOBODY).fail(refusal), False
