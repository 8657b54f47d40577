"""The daemon's life: open the listeners, serve until told to stop, and drain."""

import contextlib
import logging
import math
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import grpc

from nnservice.api import listeners, unary
from nnservice.api.guard import Guard
from nnservice.api.nnhal_vsock import Bridge
from nnservice.api.probes import serve_probes
from nnservice.api.services import add_services
from nnservice.api.side import SideSocket
from nnservice.api.threads import Threads
from nnservice.channel.wire import SIDE_SUFFIX
from nnservice.daemon.core import Daemon
from nnservice.daemon.metrics import Metrics
from nnservice.daemon.settings import Settings
from nnservice.errors import InvalidArgument, Unavailable

log = logging.getLogger(__name__)

_THREADS_PER_CLIENT = 3  # a lease and two streams
_SPARE_THREADS = 256  # beyond what the limits admit, so that health checks and refusals never wait for one
_LAST_REPLIES = 0.25


@contextlib.contextmanager
def serving(settings: Settings) -> Iterator[None]:
    """Serve for the length of the block, and drain on leaving it."""
    if not (settings.socket or settings.listen or settings.vsock):
        raise InvalidArgument("give --socket PATH, --listen HOST:PORT, or both")
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with contextlib.ExitStack() as stack:
        # Addresses first: a refusal should not wait for the engines to load.
        guard = Guard(settings)
        threads = Threads(settings.max_requests + _THREADS_PER_CLIENT * settings.max_clients + _SPARE_THREADS)
        server, addresses = _grpc_server(settings, guard, threads), list[str]()
        if settings.listen:
            addresses.append(_listen_tcp(server, settings, guard))
        bridge = _listen_vsock(server, settings, stack) if settings.vsock else None
        probes = settings.metrics and stack.enter_context(listeners.tcp_listener(*listeners.resolve(settings.metrics)))
        side = None
        if settings.socket:
            side_path = Path(f"{settings.socket}{SIDE_SUFFIX}")
            for path in (settings.socket, side_path):
                listeners.clear_stale_socket(path)
            side = stack.enter_context(listeners.side_listener(side_path))
            addresses.append(_listen_unix(server, settings.socket))
            stack.callback(settings.socket.unlink, missing_ok=True)

        daemon = Daemon(settings)
        metrics = Metrics(daemon)
        guard.publish(metrics.registry)
        shortcut = unary.Shortcut(server, threads) if unary.USABLE and not guard.interceptors else None
        add_services(server, daemon, metrics, shortcut)
        server.start()
        if shortcut:
            shortcut.start()
        if side:
            SideSocket(daemon, side)
        if bridge:
            bridge.start()
            addresses.append(f"vsock:{settings.vsock}")
        if probes:
            stack.enter_context(serve_probes(probes, metrics, daemon.readiness))
            log.info("metrics on http://%s/metrics", listeners.join(*probes.getsockname()[:2]))
        daemon.readiness.set("starting", False)
        log.info("listening on %s", " and ".join(addresses))
        try:
            yield
        finally:
            _drain(server, daemon)


def _drain(server: grpc.Server, daemon: Daemon) -> None:
    log.info("draining")
    daemon.readiness.set("draining", True)
    time.sleep(daemon.settings.drain_delay)
    server.stop(daemon.settings.drain_timeout)
    daemon.close()
    server.stop(_LAST_REPLIES).wait()  # only idle streams are left to cut


def _grpc_server(settings: Settings, guard: Guard, threads: Threads) -> grpc.Server:
    options = {
        "grpc.so_reuseport": 0,  # or a busy port would be shared without a word
        "grpc.max_receive_message_length": min(settings.max_inline_size + (16 << 20), (2 << 30) - 1),
        "grpc.keepalive_time_ms": 30_000,  # a host that vanishes must not keep its lease
        "grpc.keepalive_timeout_ms": 20_000,
        "grpc.http2.min_ping_interval_without_data_ms": 5_000,
        "grpc.http2.max_pings_without_data": 0,
    }
    if settings.connection_age:  # gRPC's clients look a name up again only when they lose a connection
        options["grpc.max_connection_age_ms"] = math.ceil(settings.connection_age * 1000)
    return grpc.server(threads, interceptors=guard.interceptors, options=list(options.items()))


def _listen_tcp(server: grpc.Server, settings: Settings, guard: Guard) -> str:
    host, port = listeners.resolve(settings.listen)
    if not listeners.is_loopback(host) and not settings.insecure:
        if not (settings.tokens or settings.tls_client_ca):
            raise InvalidArgument(
                f"--listen {settings.listen} would let anyone on the network run models; "
                "require --tls-client-ca or --tokens, or pass --insecure to allow that"
            )
        if not settings.tls_cert:
            raise InvalidArgument(
                f"--listen {settings.listen} would let anyone on the network read the tokens; "
                "add --tls-cert and --tls-key, or pass --insecure to allow that"
            )
    listeners.tcp_listener(host, port).close()  # gRPC's own refusal does not say why
    return listeners.join(host, _add_port(server, listeners.join(host, port), guard.credentials()))


def _listen_vsock(server: grpc.Server, settings: Settings, stack: contextlib.ExitStack) -> Bridge:
    if not settings.insecure:
        raise InvalidArgument(
            f"--vsock {settings.vsock} would let any virtual machine run models; pass --insecure to allow that"
        )
    bridge = Bridge(stack.enter_context(listeners.vsock_listener(settings.vsock)), settings.max_clients)
    _add_port(server, bridge.address)
    return bridge


def _listen_unix(server: grpc.Server, path: Path) -> str:
    with listeners.owner_and_group_only():
        _add_port(server, f"unix:{quote(str(path))}")
    return f"unix:{path}"


def _add_port(server: grpc.Server, address: str, tls: grpc.ServerCredentials | None = None) -> int:
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise Unavailable(f"cannot listen on {address}") from None
