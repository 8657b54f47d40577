"""What every server offers: gRPC's health and reflection services, and the pages of --metrics."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Protocol

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from nnservice.edges.transport.call import Call
from nnservice.edges.transport.request import HttpRequest
from nnservice.errors import NotFound

HEALTH: ServiceDescriptor = health_pb2.DESCRIPTOR.services_by_name["Health"]
REFLECTION: ServiceDescriptor = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class Readiness(Protocol):
    objections: set[str]

    def __bool__(self) -> bool: ...

    def subscribe(self, listener: Callable[[bool], None], /) -> None: ...


class Health:
    """Adapts grpcio's servicer to our calls."""

    def __init__(self, services: Sequence[ServiceDescriptor], readiness: Readiness) -> None:
        self._servicer = health.aio.HealthServicer()
        self._names, self._readiness = ["", *(service.full_name for service in services)], readiness
        loop = asyncio.get_running_loop()

        def changed(ready: bool) -> None:
            asyncio.run_coroutine_threadsafe(self.update(), loop)

        readiness.subscribe(changed)

    async def update(self) -> None:
        states = health_pb2.HealthCheckResponse
        for name in self._names:
            await self._servicer.set(name, states.SERVING if self._readiness else states.NOT_SERVING)

    async def Check(self, call: Call) -> Any:
        return await self._servicer.Check(await self._request(call), _Context(call))

    async def Watch(self, call: Call) -> None:
        await self._servicer.Watch(await self._request(call), _Context(call))

    async def _request(self, call: Call) -> Any:
        return health_pb2.HealthCheckRequest.FromString(await call.read())


class _Context:
    """As much of grpc.aio's context as the health servicer uses."""

    def __init__(self, call: Call) -> None:
        self._call = call

    async def write(self, message: Message) -> None:
        self._call.send([message.SerializeToString()])  # no waiting: the servicer holds a lock that all watchers need

    async def abort(self, code: object, details: str = "") -> None:
        raise NotFound("this daemon has no such service")


class Reflection:
    def __init__(self, services: Sequence[ServiceDescriptor]) -> None:
        pool = DescriptorPool()  # since the foreign protocols are not in the default one
        _gather(pool, [service.file for service in services])
        self._servicer = reflection.aio.ReflectionServicer([service.full_name for service in services], pool)

    async def ServerReflectionInfo(self, call: Call) -> None:
        async def requests() -> AsyncIterator[Any]:
            async for message in call:
                yield reflection_pb2.ServerReflectionRequest.FromString(message)

        async for reply in self._servicer.ServerReflectionInfo(requests(), None):
            await call.write([reply.SerializeToString()])


def serve_probe(registry: CollectorRegistry, readiness: Readiness, request: HttpRequest) -> None:
    status, kind = 200, "text/plain; charset=utf-8"
    match request.target.partition(b"?")[0]:
        case b"/metrics":
            encode, kind = choose_encoder((request.header(b"accept") or b"").decode("latin-1"))
            body = encode(registry)
        case b"/readyz" if objections := readiness.objections:
            status, body = 503, "".join(f"{objection}\n" for objection in sorted(objections)).encode()
        case b"/readyz" | b"/livez":
            body = b"ok\n"
        case _:
            status, body = 404, b"try /metrics, /livez or /readyz\n"
    request.respond(status, [(b"content-type", kind.encode())], [body])


def _gather(pool: DescriptorPool, files: Iterable[FileDescriptor]) -> None:
    for file in files:
        _gather(pool, file.dependencies)
        pool.AddSerializedFile(file.serialized_pb)
