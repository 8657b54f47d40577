"""The gRPC services that every listener offers: our edges, health and reflection."""

from collections.abc import Iterable

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nnservice.api import native, nnhal
from nnservice.api.open_inference import service as open_inference
from nnservice.api.routing import routes
from nnservice.api.unary import Shortcut
from nnservice.daemon.core import Daemon
from nnservice.daemon.metrics import Metrics
from nnservice.daemon.repository.host import Host
from nnservice.daemon.repository.repository import Repository


def add_services(server: grpc.Server, daemon: Daemon, metrics: Metrics, shortcut: Shortcut | None) -> None:
    edges = [
        (native.SERVICE, native.Native(daemon)),
        (nnhal.SERVICE, nnhal.Detection(daemon)),
        (open_inference.SERVICE, open_inference.OpenInference(daemon, Repository(Host(daemon)))),
    ]
    for service, edge in edges:
        handlers = routes(service, edge, metrics)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
        for name, handler in handlers.items():
            if shortcut and handler.unary_unary:
                shortcut.add(f"/{service.full_name}/{name}", handler.unary_unary)
    names = [service.full_name for service, _ in edges]
    checker = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)

    def report(ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *names):
            checker.set(name, states.SERVING if ready else states.NOT_SERVING)

    daemon.readiness.subscribe(report)
    described = DescriptorPool()  # since the foreign protocols are not in the default one
    _gather(described, [*(service.file for service, _ in edges), health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR])
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server, described)


def _gather(pool: DescriptorPool, files: Iterable[FileDescriptor]) -> None:
    for file in files:
        _gather(pool, file.dependencies)
        pool.AddSerializedFile(file.serialized_pb)
