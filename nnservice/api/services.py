"""The gRPC services that every listener offers: our edges, health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from nnservice.api import native
from nnservice.api.routing import routes
from nnservice.daemon.core import Daemon
from nnservice.daemon.metrics import Metrics


def add_services(server: grpc.Server, daemon: Daemon, metrics: Metrics) -> None:
    edges = [(native.SERVICE, native.Native(daemon))]
    for service, edge in edges:
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, routes(service, edge, metrics))]
        )
    names = [service.full_name for service, _ in edges]
    checker = health.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)

    def report(ready: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *names):
            checker.set(name, states.SERVING if ready else states.NOT_SERVING)

    daemon.readiness.subscribe(report)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
