"""A shorter way through grpcio for calls with one request and one reply.

Its Python server passes such a call between threads three times, which takes longer than all that we do for a small
model. Here the dispatching thread reads the request itself, and passes the call on once. That needs grpcio's extension
module, which is no public interface, so releases that it has not been tried with take the usual way.
"""

import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from time import time
from typing import Any, NoReturn

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

USABLE = (1, 67) <= tuple(map(int, grpc.__version__.split(".")[:2])) <= (1, 86)

Behaviour = Callable[[bytes, Any], bytes]
Metadata = tuple[tuple[str, str | bytes], ...]

# The dispatching thread calls each event's tag, which says what call of grpcio's own has ended, and its callbacks.
_NOT_ITS_CALL = None, ()
Tagged = tuple[None, tuple[()]]


class Shortcut:
    """It passes no interceptor."""

    def __init__(self, server: Any, threads: Executor) -> None:
        self._server, self._queue, self._threads = server._state.server, server._state.completion_queue, threads
        self._behaviours: dict[str, Behaviour] = {}

    def add(self, method: str, behaviour: Behaviour) -> None:
        """Before the server starts."""
        self._server.register_method(method)
        self._behaviours[method] = behaviour

    def start(self) -> None:
        """After the server has. Calls wait until then."""
        for method in self._behaviours:
            self._expect(method)

    def _expect(self, method: str) -> None:
        self._server.request_registered_call(self._queue, self._queue, method, partial(self._arrive, method))

    def _arrive(self, method: str, event: Any) -> Tagged:
        if event.success:
            read = partial(_Call(event).take_request, self._behaviours[method], self._threads)
            event.call.start_server_batch((cygrpc.ReceiveMessageOperation(0),), read)
            with contextlib.suppress(ValueError):  # the server is stopping
                self._expect(method)
        return _NOT_ITS_CALL


class _Aborted(Exception):
    pass


class _Call:
    """With as much of `grpc.ServicerContext` as our services use. Callbacks run only if the call is cancelled."""

    def __init__(self, arrival: Any) -> None:
        self._arrival, self._call = arrival, arrival.call
        self._callbacks: list[Callable[[], None]] = []
        self._cancelled = False
        self._trailers: Metadata = ()

    def take_request(self, behaviour: Behaviour, threads: Executor, event: Any) -> Tagged:
        self._call.start_server_batch((cygrpc.ReceiveCloseOnServerOperation(0),), self._end)
        if (request := event.batch_operations[0].message()) is None:
            self._reply(grpc.StatusCode.UNIMPLEMENTED, "the call has no request")
        else:
            threads.submit(self._serve, behaviour, request)
        return _NOT_ITS_CALL

    def is_active(self) -> bool:
        return not self._cancelled

    def time_remaining(self) -> float:
        return max(float(self._arrival.call_details.deadline) - time(), 0)

    def invocation_metadata(self) -> Metadata:
        return tuple(self._arrival.invocation_metadata)

    def peer(self) -> str:
        return str(self._call.peer(), "utf-8")

    def add_callback(self, callback: Callable[[], None]) -> bool:
        self._callbacks.append(callback)
        if self._cancelled:
            self._call_back()
        return True

    def set_trailing_metadata(self, trailers: Metadata) -> None:
        self._trailers = trailers

    def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        raise _Aborted(code, details)

    def _serve(self, behaviour: Behaviour, request: bytes) -> None:
        if self._cancelled:  # while it waited for a thread
            return
        try:
            reply = behaviour(request, self)
        except _Aborted as aborted:
            self._reply(*aborted.args)
        except Exception:
            log.exception("a call failed")
            self._reply(grpc.StatusCode.INTERNAL, "the call failed; the daemon's log says why")
        else:
            self._reply(grpc.StatusCode.OK, "", cygrpc.SendMessageOperation(reply, 0))

    def _reply(self, code: grpc.StatusCode, details: str, *message: Any) -> None:
        status = cygrpc.SendStatusFromServerOperation(self._trailers, code.value[0], details.encode(), 0)
        operations = (cygrpc.SendInitialMetadataOperation(None, 0), *message, status)
        self._call.start_server_batch(operations, _sent)

    def _end(self, event: Any) -> tuple[None, tuple[Callable[[], None], ...]]:
        self._cancelled = event.batch_operations[0].cancelled()
        return None, (self._call_back,) if self._cancelled else ()

    def _call_back(self) -> None:
        """From either thread, and each callback once."""
        with contextlib.suppress(IndexError):
            while True:
                self._callbacks.pop()()


def _sent(event: Any) -> Tagged:
    return _NOT_ITS_CALL
