"""From a service's descriptor to gRPC handlers that count each call and turn our errors into status codes."""

import logging
from collections.abc import Callable, Iterator, Mapping
from time import monotonic
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nnservice import errors
from nnservice.channel.wire import ERROR_KEY, call_kind, pack_error, serialize
from nnservice.daemon.metrics import Metrics

log = logging.getLogger(__name__)

Code = grpc.StatusCode
Context = grpc.ServicerContext


class AlreadyExists(errors.InvalidArgument):
    """A name is taken. Only foreign protocols have names that clients choose."""


CODES: Mapping[type, grpc.StatusCode] = {
    AlreadyExists: Code.ALREADY_EXISTS,
    errors.InvalidArgument: Code.INVALID_ARGUMENT,
    errors.Unsupported: Code.UNIMPLEMENTED,
    errors.LeaseLost: Code.FAILED_PRECONDITION,
    errors.NotFound: Code.NOT_FOUND,
    errors.PermissionDenied: Code.PERMISSION_DENIED,
    errors.ResourceExhausted: Code.RESOURCE_EXHAUSTED,
    MemoryError: Code.RESOURCE_EXHAUSTED,
    errors.MissedDeadline: Code.DEADLINE_EXCEEDED,
    errors.Cancelled: Code.CANCELLED,
    errors.OutputInsufficientSize: Code.OUT_OF_RANGE,
    errors.Unavailable: Code.UNAVAILABLE,
    DecodeError: Code.INVALID_ARGUMENT,
    grpc.RpcError: Code.CANCELLED,  # what a request stream raises when its client has gone
    Exception: Code.INTERNAL,
}

_NO_DEADLINE = 1e8  # gRPC reports none as one that is centuries away


def deadline_of(context: Context) -> float | None:
    """The call's deadline, on time.monotonic()."""
    left = context.time_remaining()
    return None if left is None or left > _NO_DEADLINE else monotonic() + left


def routes(service: ServiceDescriptor, edge: object, metrics: Metrics) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    """`edge` has a method named like each of the service's, which takes a request or an iterator, and a context.

    Those that it names in `UNPARSED` get each request's bytes. Any may answer with a message or with its bytes.
    """
    return {method.name: _Route(method, edge, metrics).handler() for method in service.methods}


class _Route:
    def __init__(self, method: MethodDescriptor, edge: object, metrics: Metrics) -> None:
        self._method, self._metrics = method, metrics
        self._serve: Callable[[Any, Context], Any] = getattr(edge, method.name)
        # Parsed here and not by gRPC, which would call a damaged message an internal error.
        parse = bytes if method.name in getattr(edge, "UNPARSED", ()) else GetMessageClass(method.input_type).FromString
        self._parse: Callable[[Any], Any] = (lambda stream: map(parse, stream)) if method.client_streaming else parse
        self._succeeded = metrics.requests.labels(method.name, Code.OK.name).inc

    def handler(self) -> "grpc.RpcMethodHandler[Any, Any]":
        method = self._method
        if not method.server_streaming:
            self._observe = self._metrics.request_seconds.labels(method.name).observe
        make = getattr(grpc, f"{call_kind(method)}_rpc_method_handler")
        handler: grpc.RpcMethodHandler[Any, Any] = make(self._stream if method.server_streaming else self._single)
        return handler

    def _single(self, request: Any, context: Context) -> bytes:
        start = monotonic()
        try:
            reply = serialize(self._serve(self._parse(request), context))
        except Exception as error:
            self._fail(error, context)
        self._succeeded()
        self._observe(monotonic() - start)
        return reply

    def _stream(self, request: Any, context: Context) -> Iterator[bytes]:
        try:
            for reply in self._serve(self._parse(request), context):
                yield serialize(reply)
        except Exception as error:
            self._fail(error, context)
        self._succeeded()

    def _fail(self, error: Exception, context: Context) -> NoReturn:
        code = next(CODES[base] for base in type(error).__mro__ if base in CODES)
        if isinstance(error, DecodeError):
            error = errors.InvalidArgument(f"the request is not a valid {self._method.input_type.name}")
        elif code is Code.INTERNAL and not isinstance(error, errors.Error):
            log.exception("%s failed", self._method.name)
        self._metrics.requests.labels(self._method.name, code.name).inc()
        packed = pack_error(error)
        context.set_trailing_metadata(((ERROR_KEY, packed.SerializeToString()),))
        context.abort(code, packed.message)
