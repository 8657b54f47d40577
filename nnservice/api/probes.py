"""The HTTP listener of --metrics: /metrics, /livez and /readyz."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from prometheus_client.exposition import choose_encoder

from nnservice.daemon.core import Readiness
from nnservice.daemon.metrics import Metrics


@contextmanager
def serve_probes(listener: socket.socket, metrics: Metrics, readiness: Readiness) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # a balancer's check hangs up as soon as it has read the status
                super().handle()

        def do_GET(self) -> None:
            status, kind = HTTPStatus.OK, "text/plain; charset=utf-8"
            match self.path.partition("?")[0]:
                case "/metrics":
                    encode, kind = choose_encoder(self.headers.get("Accept", ""))
                    body = encode(metrics.registry)
                case "/readyz" if objections := readiness.objections:
                    status, body = (
                        HTTPStatus.SERVICE_UNAVAILABLE,
                        "".join(f"{o}\n" for o in sorted(objections)).encode(),
                    )
                case "/readyz" | "/livez":
                    body = b"ok\n"
                case _:
                    status, body = HTTPStatus.NOT_FOUND, b"try /metrics, /livez or /readyz\n"
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    # Not http.server's own class, which looks up this host's name in DNS.
    with socketserver.ThreadingTCPServer(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket, server.daemon_threads = listener, True
        threading.Thread(target=server.serve_forever, args=[None], name="probes", daemon=True).start()
        yield
