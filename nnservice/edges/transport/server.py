"""The server: its listeners, the services on them, and its start and end."""

import asyncio
import contextlib
import resource
import socket
from collections.abc import Callable
from functools import partial

from google.protobuf.descriptor import ServiceDescriptor
from prometheus_client import CollectorRegistry

from nnservice.daemon.quota import MemoryQuota
from nnservice.daemon.settings import Settings
from nnservice.edges.transport import listeners, standard
from nnservice.edges.transport.bodies import Bodies
from nnservice.edges.transport.call import Method
from nnservice.edges.transport.connection import SMALL, Front
from nnservice.edges.transport.dispatch import NewConnection
from nnservice.edges.transport.guard import Guard
from nnservice.edges.transport.link import Link, Peer, TlsLink
from nnservice.edges.transport.metrics import MethodCounts, RequestMetrics
from nnservice.edges.transport.request import HttpRequest
from nnservice.errors import InvalidArgument

_STREAMS_PER_CLIENT = 3  # a lease and two streams
_SPARE_STREAMS = 256  # beyond what the limits admit, so that health checks and refusals never wait for one
_ENVELOPE = 16 << 20  # what a request may hold beside its tensors
_MAX_PROBES = 256
_ACCEPTS_PER_TURN = 16
_LAST_REPLIES = 0.25


class Server:
    def __init__(self, settings: Settings) -> None:
        """Bind every listener, or refuse. Connections wait in the kernel until `start`."""
        if not (settings.socket or settings.listen or settings.vsock):
            raise InvalidArgument("give --socket PATH, --listen HOST:PORT, or both")
        self.addresses: list[str] = []
        self.metrics_address = ""
        self.guard = Guard(settings)
        self.metrics = RequestMetrics(self.guard)
        self._settings = settings
        self._services: list[ServiceDescriptor] = []
        self._methods: dict[bytes, Method] = {}
        self._http_handler: Callable[[HttpRequest], None] | None = None
        self._listeners: list[socket.socket] = []
        self._probe_listener: socket.socket | None = None
        self._fronts: list[Front] = []
        with contextlib.ExitStack() as stack:
            self._bind(settings, stack)
            self._bound = stack.pop_all()

    def add_service(self, descriptor: ServiceDescriptor, edge: object) -> None:
        """`edge` has a method named like each RPC, in one of two forms.

        `def Method(call, message)` is called as soon as the only request has arrived, and ends the call now or later.
        `async def Method(call)` runs in a task that is cancelled with the call. A message that it returns is sent.
        """
        self._services.append(descriptor)
        for method in descriptor.methods:
            counts = self.metrics.method(method.name, timed=not method.server_streaming)
            self._methods[f"/{descriptor.full_name}/{method.name}".encode()] = Method(
                method, getattr(edge, method.name), counts
            )

    def add_http(self, handler: Callable[[HttpRequest], None]) -> None:
        """`handler` gets every authenticated request that is not gRPC, with its whole body."""
        self._http_handler = handler

    async def start(
        self, registry: CollectorRegistry, readiness: standard.Readiness, memory: MemoryQuota | None = None
    ) -> None:
        """Requests that span several reads are charged to `memory` for as long as they are held."""
        settings = self._settings
        health = standard.Health(self._services, readiness)
        await health.update()
        reflection = standard.Reflection([*self._services, standard.HEALTH, standard.REFLECTION])
        for service, edge in ((standard.HEALTH, health), (standard.REFLECTION, reflection)):
            for method in service.methods:
                if serve := getattr(edge, method.name, None):
                    path = f"/{service.full_name}/{method.name}".encode()
                    self._methods[path] = Method(method, serve, MethodCounts(method.name))
        registry.register(self.metrics)

        memory = memory or MemoryQuota(settings.max_memory, "bytes of requests", "max-memory")
        bodies = Bodies(memory, min(settings.max_inline_size + _ENVELOPE, (2 << 30) - 1))
        streams = settings.max_requests + _STREAMS_PER_CLIENT * settings.max_clients + _SPARE_STREAMS
        front = Front(self.guard, bodies, streams, settings.connection_age)
        front.methods, front.http_handler = self._methods, self._http_handler or front.http_handler
        self._fronts.append(front)
        for listener in self._listeners:  # pools and workers need descriptors too
            self._accept_from(listener, front, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if self._probe_listener:
            probes = Front(None, Bodies(MemoryQuota(SMALL, "bytes of probes", "metrics"), SMALL), 16, 60.0)
            probes.http_handler = partial(standard.serve_probe, registry, readiness)
            self._fronts.append(probes)
            self._accept_from(self._probe_listener, probes, _MAX_PROBES)

    def flush(self) -> None:
        """Write the finished replies now. Otherwise that happens before the loop next waits."""
        self._fronts[0].flush()

    def stop_accepting(self) -> None:
        """Take no new connections, and tell the open ones to go away. Calls in progress go on, and so do probes."""
        while self._listeners:
            self._close_listener(self._listeners.pop())
        for connection in list(self._fronts[0].connections) if self._fronts else ():
            connection.drain()

    async def close(self) -> None:
        """Give the last replies a moment to leave, cut what remains, and remove the socket's file."""
        self.stop_accepting()
        if self._probe_listener:
            self._close_listener(self._probe_listener)
        for _ in range(25):
            if self._fronts and self._fronts[0].connections:
                await asyncio.sleep(_LAST_REPLIES / 25)
        for front in self._fronts:
            for connection in list(front.connections):
                connection.link.abort()
        await asyncio.sleep(0)  # lets cancelled handlers clean up
        self.unbind()

    def unbind(self) -> None:
        """All that a server which never started needs instead of `close`."""
        self._bound.close()

    def _bind(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        for address in settings.listen:
            host, port = listeners.resolve(address)
            _check_exposure(address, host, settings)
            self._listeners.append(listener := stack.enter_context(listeners.tcp_listener(host, port)))
            self.addresses.append(listeners.join(host, listener.getsockname()[1]))
        if settings.vsock and not settings.insecure:
            raise InvalidArgument(
                f"--vsock {settings.vsock} would let any virtual machine run models; pass --insecure to allow that"
            )
        if settings.metrics:
            self._probe_listener = stack.enter_context(listeners.tcp_listener(*listeners.resolve(settings.metrics)))
            self.metrics_address = listeners.join(*self._probe_listener.getsockname()[:2])
        if settings.socket:
            self._listeners.append(stack.enter_context(listeners.unix_listener(settings.socket)))
            self.addresses.append(f"unix:{settings.socket}")
        if settings.vsock:
            self._listeners.append(stack.enter_context(listeners.vsock_listener(settings.vsock)))
            self.addresses.append(f"vsock:{settings.vsock}")

    def _accept_from(self, listener: socket.socket, front: Front, limit: int) -> None:
        if listener.fileno() >= 0:
            listener.setblocking(False)
            front.loop.add_reader(listener.fileno(), self._accept, listener, front, limit)

    def _accept(self, listener: socket.socket, front: Front, limit: int) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, address = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors or memory
                front.loop.remove_reader(listener.fileno())
                front.loop.call_later(0.05, self._accept_from, listener, front, limit)
                return
            if len(front.connections) >= limit:
                accepted.close()
                continue
            peer = Peer(accepted, address)
            connection = NewConnection(front, peer)
            tls = front.guard.tls_context() if front.guard and peer.kind == "tcp" else None
            connection.link = TlsLink(accepted, peer, connection, tls) if tls else Link(accepted, peer, connection)

    def _close_listener(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()


def _check_exposure(address: str, host: str, settings: Settings) -> None:
    if listeners.is_loopback(host) or settings.insecure:
        return
    if not (settings.tokens or settings.tls_client_ca):
        raise InvalidArgument(
            f"--listen {address} would let anyone on the network run models; "
            "require --tls-client-ca or --tokens, or pass --insecure to allow that"
        )
    if not settings.tls_cert:
        raise InvalidArgument(
            f"--listen {address} would let anyone on the network read the tokens; "
            "add --tls-cert and --tls-key, or pass --insecure to allow that"
        )
