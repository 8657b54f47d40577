"""The gRPC channel to a daemon, with a callable for each method, and gRPC's errors as ours."""

from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message_factory import GetMessageClass

from nnservice import errors
from nnservice.channel.wire import ERROR_KEY, call_kind, serialize, unpack_error
from nnservice.client.credentials import Credentials, Security, check_names
from nnservice.client.refusals import refusal
from nnservice.keyfiles import Pem
from nnservice.v1 import execution_pb2, service_pb2

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["NeuralNetworks"]
_UNPARSED = ("ExecuteStream",)  # whose replies come as bytes

_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.max_metadata_size": 1 << 20,
    "grpc.lb_policy_name": "round_robin",
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.use_local_subchannel_pool": 1,
    # Connect to the target and to nothing else: no proxy from the environment, no lookup of service records.
    "grpc.enable_http_proxy": 0,
    "grpc.service_config_disable_resolution": 1,
}

_Code = grpc.StatusCode
_FROM_TRANSPORT: dict[grpc.StatusCode, type[errors.Error]] = {
    _Code.DEADLINE_EXCEEDED: errors.MissedDeadline,
    _Code.RESOURCE_EXHAUSTED: errors.ResourceExhausted,
    _Code.UNAUTHENTICATED: errors.PermissionDenied,
    _Code.PERMISSION_DENIED: errors.PermissionDenied,
    _Code.UNIMPLEMENTED: errors.Unsupported,
}


def socket_path(target: str) -> str | None:
    """The path in `unix:PATH` or `unix:///PATH`, or a bare path."""
    if target.startswith("unix:"):
        return target.removeprefix("unix:").removeprefix("//")
    return target if target.startswith(("/", "./", "../")) else None


class Stub:
    """Built from the descriptors, because generated stubs refuse any grpcio older than their generator's."""

    def __init__(self, target: str, security: Security) -> None:
        check_names(security)
        path = socket_path(target)
        self._address = f"unix:{quote(path)}" if path else target
        self._credentials = None if path else Credentials(target, security)
        self.methods: dict[str, Any] = {}
        self._open()

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return self._credentials.metadata() if self._credentials else ()

    def follow_rotation(self) -> None:
        """A channel keeps the certificates that it began with. Calls that still use the old one keep it alive."""
        if self._current_pem() is not self._pem:
            self._open()

    def refusal(self, error: errors.Error) -> str:
        return refusal(str(error), self._pem is not None, bool(self._pem and self._pem.chain))

    def _current_pem(self) -> Pem | None:
        return self._credentials.pem.current() if self._credentials and self._credentials.pem else None

    def _open(self) -> None:
        options = list(_OPTIONS.items())
        self._pem = pem = self._current_pem()
        if self._credentials and pem:
            if name := self._credentials.server_name:
                options.append(("grpc.ssl_target_name_override", name))
            tls = grpc.ssl_channel_credentials(pem.authorities, pem.key, pem.chain)
            self.channel = grpc.secure_channel(self._address, tls, options)
        else:
            self.channel = grpc.insecure_channel(self._address, options)
        for method in _SERVICE.methods:
            parse = None if method.name in _UNPARSED else GetMessageClass(method.output_type).FromString
            self.methods[method.name] = getattr(self.channel, call_kind(method))(
                f"/{_SERVICE.full_name}/{method.name}",
                request_serializer=serialize,
                response_deserializer=parse,
            )


def translate(failure: grpc.RpcError) -> errors.Error:
    """A status without our own error in it comes from gRPC or a proxy, and mostly means that the daemon has gone."""
    trailers: Any = failure.trailing_metadata()
    for key, value in trailers or ():
        if key == ERROR_KEY:
            return unpack_error(execution_pb2.Error.FromString(value))
    return _FROM_TRANSPORT.get(failure.code(), errors.Unavailable)(failure.details() or failure.code().name)
