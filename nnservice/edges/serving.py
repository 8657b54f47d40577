"""The daemon's life: open the listeners, put the edges in front of the service, serve until told to stop, and drain."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
from pathlib import Path

from nnservice.channel.wire import SIDE_SUFFIX
from nnservice.daemon.background import spawn
from nnservice.daemon.metrics import registry_of
from nnservice.daemon.service import InferenceService
from nnservice.daemon.settings import Settings
from nnservice.edges.native import service as native
from nnservice.edges.nnhal import service as nnhal
from nnservice.edges.open_inference import service as open_inference
from nnservice.edges.open_inference.rest.routes import RestEdge
from nnservice.edges.side_socket import serve_side_socket
from nnservice.edges.transport import listeners
from nnservice.edges.transport.server import Server

log = logging.getLogger(__name__)


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    with contextlib.ExitStack() as stack:
        server = Server(settings)  # addresses first: a refusal should not wait for the engines to load
        stack.callback(server.unbind)
        side = None
        if settings.socket:
            path = Path(f"{settings.socket}{SIDE_SUFFIX}")
            side = stack.enter_context(listeners.unix_listener(path, socket.SOCK_SEQPACKET))

        service = InferenceService(settings)
        service.limits.users.update(server.guard.users())
        server.add_service(native.SERVICE, native.NativeEdge(service))
        server.add_service(nnhal.SERVICE, nnhal.DetectionEdge(service))
        server.add_service(open_inference.SERVICE, open_inference.OpenInferenceEdge(service))
        server.add_http(RestEdge(service, server.metrics).handle)
        await server.start(registry_of(service), service.readiness, service.limits.memory)
        if side:
            stack.callback(spawn(serve_side_socket(service, side, server.guard.local_caller)).cancel)
        gc.freeze()  # all that was imported stays, so the collector need not go through it between requests
        if server.metrics_address:
            log.info("metrics on http://%s/metrics", server.metrics_address)
        service.readiness.set("starting", False)
        log.info("listening on %s", " and ".join(server.addresses))

        await stop.wait()
        log.info("draining")
        service.readiness.set("draining", True)
        await asyncio.sleep(settings.drain_delay)
        server.stop_accepting()
        await service.close()
        await server.close()
