"""The paths under /v2, each of which is one method of the gRPC form."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson

from nnservice.daemon.service import InferenceService
from nnservice.edges.open_inference.management import Management
from nnservice.edges.open_inference.protocol import element_of, pb
from nnservice.edges.open_inference.rest import messages, values
from nnservice.edges.open_inference.rest.inference import JSON_LENGTH, RestRequest, split_body
from nnservice.edges.transport.metrics import RequestMetrics
from nnservice.edges.transport.request import JSON, HttpRequest
from nnservice.errors import InvalidArgument, NotFound
from nnservice.numerics.elements import Bytes, ElementType

_MODEL = "/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_REGION = "(?:/region/(?P<name>[^/]+))?"
_READ, _WRITE = (b"GET", b"HEAD"), (b"POST",)
_ROUTES = [
    (re.compile(f"(?:https?://[^/]+)?/v2{path}/?"), verbs, method)
    for path, verbs, method in [
        (f"{_MODEL}/infer", _WRITE, "ModelInfer"),
        ("", _READ, "ServerMetadata"),
        ("/health/live", _READ, "ServerLive"),
        ("/health/ready", _READ, "ServerReady"),
        ("/models/stats", _READ, "ModelStatistics"),
        (_MODEL, _READ, "ModelMetadata"),
        (f"{_MODEL}/ready", _READ, "ModelReady"),
        (f"{_MODEL}/config", _READ, "ModelConfig"),
        (f"{_MODEL}/stats", _READ, "ModelStatistics"),
        ("/repository/index", _WRITE, "RepositoryIndex"),
        ("/repository/models/(?P<model_name>[^/]+)/load", _WRITE, "RepositoryModelLoad"),
        ("/repository/models/(?P<model_name>[^/]+)/unload", _WRITE, "RepositoryModelUnload"),
        (f"/systemsharedmemory{_REGION}/status", _READ, "SystemSharedMemoryStatus"),
        (f"/systemsharedmemory{_REGION}/register", _WRITE, "SystemSharedMemoryRegister"),
        (f"/systemsharedmemory{_REGION}/unregister", _WRITE, "SystemSharedMemoryUnregister"),
        (f"/cudasharedmemory{_REGION}/status", _READ, "CudaSharedMemoryStatus"),
        ("/cudasharedmemory/region/[^/]+/register", _WRITE, "CudaSharedMemoryRegister"),
        (f"/cudasharedmemory{_REGION}/unregister", _WRITE, "CudaSharedMemoryUnregister"),
        ("(?:/models/[^/]+)?/trace/setting", _READ + _WRITE, "TraceSetting"),
        ("/logging", _READ + _WRITE, "LogSettings"),
    ]
]
_BODIES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "ServerMetadata": lambda answer: answer | {"extensions": [*answer["extensions"], "binary_tensor_data"]},
    "ModelConfig": lambda answer: answer["config"],
    "RepositoryIndex": lambda answer: [{key: text for key, text in row.items() if text} for row in answer["models"]],
    "SystemSharedMemoryStatus": lambda answer: list(answer["regions"].values()),
    "CudaSharedMemoryStatus": lambda answer: [],
}
"""Where a response's JSON is not simply its message."""
_MAX_PATH = 4096
_MAX_BODY = 1 << 20  # of any request but an inference


class Route(NamedTuple):
    verbs: tuple[bytes, ...]
    method: str
    fields: dict[str, str]
    """Those of the request's message that the path gives."""


class RestEdge:
    def __init__(self, service: InferenceService, metrics: RequestMetrics) -> None:
        self._service, self._management = service, Management(service)
        self._counts = {method: metrics.method(method) for _, _, method in _ROUTES}

    def handle(self, request: HttpRequest) -> None:
        verbs, method, fields = _route(request.target)
        if request.method not in verbs:
            error = orjson.dumps({"error": f"this path takes {verbs[0].decode()}"})
            request.respond(405, [*JSON, (b"allow", b", ".join(verbs))], [error])
            return
        request.counts = self._counts[method]
        if method != "ModelInfer":
            request.spawn(self._manage(request, method, fields))
            return
        inference = RestRequest(request, fields, self._service)
        if (length := request.headers.get(JSON_LENGTH)) is None:
            inference.start(request.body, b"")
            return
        text, binary = split_body(request, length)
        if text:
            inference.start(text, binary)
        else:
            request.spawn(self._infer_raw(inference, fields, binary))

    async def _manage(self, request: HttpRequest, method: str, fields: dict[str, str]) -> None:
        message = getattr(pb, f"{method}Request")(**fields)
        if len(request.body) > _MAX_BODY:
            raise InvalidArgument(f"the body of this request may have at most {_MAX_BODY} bytes")
        body = messages.as_object(values.parse(request.body or b"{}"), "the request")
        try:
            _fill(message, body)
        except ValueError as error:
            raise InvalidArgument(f"the request holds a value that is out of range: {error}") from None
        answer = messages.to_json(await getattr(self._management, method)(request.caller, message))
        status = 200
        if method == "ModelReady":
            answer["name"] = fields["name"]
        if answer.get("ready") is False:
            status, answer["error"] = 503, f"{fields.get('name', 'the daemon')} is not ready"
        request.respond(status, JSON, [orjson.dumps(_BODIES[method](answer) if method in _BODIES else answer)])

    async def _infer_raw(self, request: RestRequest, fields: dict[str, str], data: Bytes) -> None:
        """A body with no JSON is the bytes of the model's only input, and a batch of one."""
        config = (await self._management.ModelConfig(request.caller, pb.ModelConfigRequest(**fields))).config
        inputs = (await self._management.ModelMetadata(request.caller, pb.ModelMetadataRequest(**fields))).inputs
        if len(inputs) != 1:
            raise InvalidArgument(f"a request without JSON is one input, but the model has {len(inputs)}")
        shape, element = list(inputs[0].shape), element_of(inputs[0])
        if config.max_batch_size:
            shape[0] = 1
        if shape.count(-1) > 1:
            raise InvalidArgument(f"a request without JSON cannot give both open extents of {shape}")
        known, open_extent = abs(math.prod(shape)) * element.dtype.itemsize, 1
        if element is ElementType.STRING:
            if len(data) > _MAX_BODY * 16:
                raise InvalidArgument(f"a string without JSON may have at most {_MAX_BODY * 16} bytes")
            data = len(data).to_bytes(4, "little") + data
        elif known:
            open_extent = len(data) // known
        tensor = {
            "name": inputs[0].name,
            "datatype": inputs[0].datatype,
            "shape": [open_extent if extent == -1 else extent for extent in shape],
            "parameters": {"binary_data_size": len(data)},
        }
        request.start(orjson.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}), data)


@functools.lru_cache(256)
def _route(target: bytes) -> Route:
    path = target.partition(b"?")[0].decode(errors="replace")
    for pattern, verbs, method in _ROUTES if len(path) <= _MAX_PATH else ():
        if match := pattern.fullmatch(path):
            return Route(verbs, method, {name: unquote(text) for name, text in match.groupdict("").items()})
    raise NotFound(f"there is nothing at {path[:200]!r}; the Open Inference Protocol's paths begin with /v2")


def _fill(message: Any, body: dict[str, Any]) -> None:
    """Set the fields that come in the body."""
    match message.DESCRIPTOR.name:
        case "RepositoryIndexRequest":
            message.ready = messages.member(body, "ready", bool, "the request", False)
        case "RepositoryModelLoadRequest" | "RepositoryModelUnloadRequest":
            messages.set_parameters(
                messages.member(body, "parameters", dict, "the request", {}), message, "the request"
            )
        case "SystemSharedMemoryRegisterRequest":
            message.key = messages.member(body, "key", str, "the request")
            message.offset = messages.member(body, "offset", int, "the request", 0)
            message.byte_size = messages.member(body, "byte_size", int, "the request")
