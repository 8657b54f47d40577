"""The `inference.GRPCInferenceService` service."""

from collections.abc import Awaitable, Callable
from typing import Any

from nnservice.daemon.caller import Caller
from nnservice.daemon.service import InferenceService
from nnservice.edges.open_inference.inference import UnaryRequest
from nnservice.edges.open_inference.management import Management
from nnservice.edges.open_inference.protocol import pb
from nnservice.edges.open_inference.stream import InferStream
from nnservice.edges.transport.call import Call
from nnservice.numerics.elements import Bytes

SERVICE = pb.service


class OpenInferenceEdge:
    """It has a method for each of the service's. All but these two come from `Management`."""

    def __init__(self, service: InferenceService) -> None:
        self._service, management = service, Management(service)
        for method in SERVICE.methods:
            if not hasattr(self, method.name):
                setattr(
                    self, method.name, _unary(getattr(pb, method.input_type.name), getattr(management, method.name))
                )

    def ModelInfer(self, call: Call, message: Bytes) -> None:
        self._service.infer(UnaryRequest(call, message))

    async def ModelStreamInfer(self, call: Call) -> None:
        with self._service.open_call_stream(call.caller):
            await InferStream(call).serve(self._service.infer)


def _unary(kind: Any, method: Callable[[Caller, Any], Awaitable[Any]]) -> Callable[[Call], Awaitable[Any]]:
    async def serve(call: Call) -> Any:
        return await method(call.caller, kind.FromString(await call.read()))

    return serve
