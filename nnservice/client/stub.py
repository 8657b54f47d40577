"""The gRPC channel to a daemon: its calls, blocking and awaited, its errors as ours, and forks.

gRPC makes itself fit for a forked child only if no thread is inside it at the fork; otherwise the child can crash. So
a fork waits for our calls, and cancels those that take too long, which their callers then repeat. The call that holds
a lease stays open, since no thread reads it.
"""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any
from urllib.parse import quote

import grpc
import grpc.experimental

from nnservice import errors
from nnservice.channel.wire import ERROR_KEY, unpack_error
from nnservice.client import background
from nnservice.client.credentials import Credentials, Security
from nnservice.client.refusals import refusal
from nnservice.keyfiles import Pem
from nnservice.v1 import execution_pb2, service_pb2

Metadata = tuple[tuple[str, str], ...]
Requests = bytes | Iterator[bytes]

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["NeuralNetworks"]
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

_FORK_PATIENCE = 2.0
_SETTLING = 0.02  # gRPC's threads outlast a call by a moment

_no_fork = threading.RLock()
_active: dict[object, Callable[[], object]] = {}  # the calls that are under way, and how to cancel each
_last_ended = 0.0
_kept: list[object] = []


def socket_path(target: str) -> str | None:
    """The path in `unix:PATH` or `unix:///PATH`, or a bare path."""
    if target.startswith("unix:"):
        return target.removeprefix("unix:").removeprefix("//")
    return target if target.startswith(("/", "./", "../")) else None


class Stub:
    """Any thread may use it. Messages are bytes, and a method whose requests stream takes an iterator of them."""

    def __init__(self, target: str, security: Security) -> None:
        path = socket_path(target)
        self._address = f"unix:{quote(path)}" if path else target
        self._credentials = None if path else Credentials(target, security)
        self._identity = ("nnservice.client", secrets.token_hex())
        """Its channels share their connections with each other, and with no other client's or process's."""
        self._open()

    def metadata(self) -> Metadata:
        return self._credentials.metadata() if self._credentials else ()

    def call(self, method: str, request: bytes, metadata: Metadata, timeout: float | None) -> bytes:
        """The quickest kind of call. It blocks, and only closing its channel can cancel it."""
        with _no_fork:
            channel, send = self._channel, self._single[method]
            _active[token := object()] = lambda: self._replace(channel)
        try:
            reply: bytes = send(request, timeout, metadata)
            return reply
        except (grpc.RpcError, ValueError) as failure:
            raise _translate(failure) from None
        finally:
            _end(token)

    def start(self, method: str, requests: Requests, metadata: Metadata, timeout: float | None = None) -> Any:
        """A call with one reply, for `reply_to` or `result_of`."""
        return _begin(lambda: self._single[method].future(requests, timeout, metadata))

    @contextlib.contextmanager
    def replies(
        self, method: str, requests: Requests, metadata: Metadata, timeout: float | None = None
    ) -> Iterator[Any]:
        """A call whose replies this thread reads. Another may cancel it."""
        call = _begin(lambda: self._streams[method](requests, timeout, metadata))
        try:
            yield call
        except grpc.RpcError as failure:
            raise _translate(failure) from None
        finally:
            call.cancel()

    def hold(self, method: str) -> "HeldCall":
        with _no_fork:
            single_threaded = (grpc.experimental.ChannelOptions.SingleThreadedUnaryStream, 1)
            return HeldCall(self._new_channel(single_threaded), _path(method), self.metadata())

    def follow_rotation(self) -> None:
        """A channel keeps the certificates that it began with. Calls that still use the old one keep it alive."""
        if self._current_pem() is not self._pem:
            self._open()

    def refusal(self, error: errors.Error) -> str:
        return refusal(str(error), self._pem is not None, bool(self._pem and self._pem.chain))

    def close(self) -> None:
        with _no_fork:
            self._channel.close()
            _end(None)

    def _current_pem(self) -> Pem | None:
        return self._credentials.pem.current() if self._credentials and self._credentials.pem else None

    def _open(self) -> None:
        self._pem = pem = self._current_pem()
        with _no_fork:
            if not _kept:  # without a channel gRPC shuts down in the background, and a fork must not meet that either
                _kept.append(grpc.insecure_channel(self._address))
            self._tls = pem and grpc.ssl_channel_credentials(pem.authorities, pem.key, pem.chain)
            self._channel = channel = self._new_channel()
            # Built from the descriptors, because generated stubs refuse any grpcio older than their generator's.
            single: dict[str, Any] = {}
            streams: dict[str, Any] = {}
            for method in _SERVICE.methods:
                kind = "_".join(
                    "stream" if it else "unary" for it in (method.client_streaming, method.server_streaming)
                )
                (streams if method.server_streaming else single)[method.name] = getattr(channel, kind)(
                    _path(method.name)
                )
            self._single, self._streams = single, streams

    def _new_channel(self, *more: tuple[str, int]) -> grpc.Channel:
        options = [*_OPTIONS.items(), self._identity, *more]
        if not (self._credentials and self._tls):
            return grpc.insecure_channel(self._address, options)
        if name := self._credentials.server_name:
            options.append(("grpc.ssl_target_name_override", name))
        return grpc.secure_channel(self._address, self._tls, options)

    def _replace(self, channel: grpc.Channel) -> None:
        if channel is self._channel:
            self._open()
        channel.close()


class HeldCall:
    """A call that stays open after its first reply, with no thread in it.

    It has a channel of its own, and ends by closing that: gRPC never frees such a call if it is cancelled instead.
    """

    def __init__(self, channel: grpc.Channel, path: str, metadata: Metadata) -> None:
        method: Any = channel.unary_stream(path)
        self._channel, self._call = channel, method(b"", None, metadata)
        self._reading = threading.Lock()
        _active[self] = self._channel.close

    def first_reply(self) -> bytes:
        try:
            with self._reading:
                self._call.initial_metadata()
                return next(self._call, b"")
        except grpc.RpcError as failure:
            raise _translate(failure) from None
        finally:
            _end(self)

    def close(self) -> None:
        with _no_fork:
            self._channel.close()
            with self._reading, contextlib.suppress(grpc.RpcError):
                next(self._call, None)
            _end(self)


def result_of(call: Any) -> bytes:
    """It blocks."""
    try:
        if call.code() is not _Code.OK:
            raise _translate(call)
    finally:
        call.cancel()  # after a KeyboardInterrupt
    reply: bytes = call.result()
    return reply


async def reply_to(call: Any, cancels: bool = True) -> bytes:
    """On any event loop. Unless it `cancels`, a cancelled task waits for the call's end."""
    ended = background.Pending()
    ended.stop = call.cancel if cancels else None
    call.add_done_callback(ended.finish_from_thread)
    await ended
    return result_of(call)


def calls_in_flight() -> int:
    return len(_active)


def _translate(failure: Any) -> errors.Error:
    """A status without our own error in it comes from gRPC or a proxy, and mostly means that the daemon has gone."""
    if isinstance(failure, ValueError):  # gRPC's word for a channel that another thread has closed
        return errors.Unavailable(str(failure))
    for key, value in failure.trailing_metadata() or ():
        if key == ERROR_KEY:
            return unpack_error(execution_pb2.Error.FromString(value))
    text = failure.details() or failure.code().name
    if "Too many open files" in text:
        return errors.ResourceExhausted(f"cannot connect to the daemon: {text}")
    return _FROM_TRANSPORT.get(failure.code(), errors.Unavailable)(text)


def _begin(start: Callable[[], Any]) -> Any:
    with _no_fork:
        try:
            call = start()
        except (grpc.RpcError, ValueError) as failure:
            raise _translate(failure) from None
        _active[call] = call.cancel
    call.add_done_callback(_end)
    return call


def _path(method: str) -> str:
    return f"/{_SERVICE.full_name}/{method}"


def _end(call: Any) -> None:
    global _last_ended
    _last_ended = monotonic()
    _active.pop(call, None)


def _before_fork() -> None:
    _no_fork.acquire()
    for _ in range(2):  # once for calls to finish, and once for the rest to be cancelled
        give_up = monotonic() + _FORK_PATIENCE
        while _active and monotonic() < give_up:
            sleep(0.001)
        for cancel in list(_active.values()):
            cancel()
    _active.clear()
    sleep(max(0, _last_ended + _SETTLING - monotonic()))


def _in_child() -> None:
    global _no_fork
    _no_fork = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _no_fork.release(), after_in_child=_in_child)
