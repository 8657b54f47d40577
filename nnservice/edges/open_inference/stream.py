"""ModelStreamInfer. As in Triton, the requests of a stream run at the same time, and are answered in order."""

import asyncio
from collections import deque
from collections.abc import Callable

from nnservice.channel.wire import pack_error
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import InferenceRequest
from nnservice.edges.open_inference.inference import GrpcRequest
from nnservice.edges.open_inference.protocol import pb
from nnservice.edges.transport.call import Call
from nnservice.edges.wire_format import as_field
from nnservice.errors import Error
from nnservice.numerics.elements import Bytes

# The next request is read only while those that are not yet answered stay below both of these.
_MAX_REQUESTS, _MAX_BYTES = 64, 64 << 20

_IN_STREAM = pb.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL = {"triton_final_response": {"bool_param": True}}
_FINAL_BYTES = pb.ModelInferResponse(parameters=_FINAL).SerializeToString()


class InferStream:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._strict = call.headers.get(b"triton_grpc_error") == b"true"  # the first error ends the stream
        self._unanswered = deque[_Request]()
        self._requests = self._bytes = 0  # until their answers have left
        self._progress = asyncio.Event()

    async def serve(self, infer: Callable[[InferenceRequest], None]) -> None:
        try:
            while (message := await self._call.read()) is not None:
                request = _Request(self, len(message))
                try:
                    request.read(self._call, message)
                except Error as error:
                    self._add(request)
                    request.fail(error)
                else:
                    self._add(request)
                    infer(request)
                del message, request  # or they would hold their memory until the next arrives
                await self._wait_until(lambda: self._requests < _MAX_REQUESTS and self._bytes < _MAX_BYTES)
            await self._wait_until(lambda: not self._requests)
        finally:
            self._cancel()

    def flush(self) -> None:
        while self._unanswered and (request := self._unanswered[0]).answer:
            self._unanswered.popleft()
            if request.error and self._strict:
                self._call.fail(request.error)
                self._cancel()
            self._call.send(request.answer, request.sent)

    def remove(self, request: "_Request") -> None:
        self._requests -= 1
        self._bytes -= request.size
        self._progress.set()

    def _add(self, request: "_Request") -> None:
        self._unanswered.append(request)
        self._requests += 1
        self._bytes += request.size

    def _cancel(self) -> None:
        for request in [request for request in self._unanswered if not request.answer]:
            request.cancel()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()


class _Request(GrpcRequest):
    answer: list[Bytes] | None = None
    error: Exception | None = None

    def __init__(self, stream: InferStream, size: int) -> None:
        self._stream, self.size = stream, size

    def respond(self) -> None:
        self.answer = as_field(_IN_STREAM, [*self.response(), _FINAL_BYTES])
        self._stream.flush()

    def fail(self, error: Exception) -> None:
        name, version = self.message.model_name, self.message.model_version
        if isinstance(self.target, Served):
            version = str(self.target.version)
        failure = pb.ModelStreamInferResponse(
            error_message=pack_error(error).message or type(error).__name__,
            infer_response={"id": self.id, "model_name": name, "model_version": version, "parameters": _FINAL},
        )
        self.answer, self.error = [failure.SerializeToString()], error
        self._stream.flush()

    def sent(self) -> None:
        if self.error is None:
            self.release()
        self.error = None  # its traceback refers to this request
        self._stream.remove(self)
