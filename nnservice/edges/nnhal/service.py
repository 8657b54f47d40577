"""The `objectDetection.Detection` service, to which Intel's Android driver nn-hal hands its models."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from nnservice.daemon.background import in_thread
from nnservice.daemon.caller import Rights
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.request import DescribedRequest, Description
from nnservice.daemon.resources.files import open_beneath
from nnservice.daemon.service import InferenceService
from nnservice.edges.calls import messages, unary
from nnservice.edges.nnhal.tensors import CODES, TYPES, DataTensor, describe, latest, pack_reply, parse_request, pb
from nnservice.edges.nnhal.tokens import Slot, Tokens, driver_of
from nnservice.edges.transport.call import Call
from nnservice.errors import Error, InvalidArgument, NotFound, Unsupported
from nnservice.memory.sealed import MAIN, WEIGHTS
from nnservice.numerics.elements import ElementType
from nnservice.v1.service_pb2 import ModelOptions

SERVICE = pb.service

log = logging.getLogger(__name__)

_SUFFIXES = {MAIN: "xml", WEIGHTS: "bin"}
_REMEMBERED_WITHDRAWALS = 4096

_DONE: bytes = pb.ReplyStatus(status=True).SerializeToString()
# The driver gives up on a server that answers with no tensor, and would copy one that is named like an output.
_PENDING: bytes = pb.ReplyDataTensors(data_tensors=[pb.DataTensor(node_name="pending")]).SerializeToString()


class DetectionEdge:
    def __init__(self, service: InferenceService) -> None:
        self._service, self._tokens = service, Tokens(service)
        self._withdrawn = deque[int](maxlen=_REMEMBERED_WITHDRAWALS)
        """The unix socket's tokens that were last prepared or released, so that any files of theirs are stale."""

    @unary(pb.RequestString)
    async def prepare(self, call: Call, request: Any) -> bytes:
        with self._service.admit(call.caller, Rights.PREPARE):
            return self._release(call, request.token.data)  # a driver that has restarted counts from 0 again

    @unary(pb.RequestString)
    async def release(self, call: Call, request: Any) -> bytes:
        self._service.check_rights(call.caller, Rights.PREPARE)
        return self._release(call, request.token.data)

    async def sendXml(self, call: Call) -> bytes:
        return await self._receive(MAIN, call)

    async def sendBin(self, call: Call) -> bytes:
        return await self._receive(WEIGHTS, call)

    @unary(pb.RequestString)
    async def loadModel(self, call: Call, request: Any) -> bytes:
        token = request.token.data
        with _reported(call, token):
            if not self._tokens.model(call, token):
                await self._load(call, token, request.quant_type)
            if not driver_of(call) and token in self._withdrawn:
                self._withdrawn.remove(token)
        return _DONE

    async def getInferResult(self, call: Call) -> bytes | None:
        token, given = parse_request(await call.read() or b"")
        with _reported(call, token):
            model = self._tokens.model(call, token) or await self._load_again(call, token, given)
            if (tensors := latest(given, len(model.signature.inputs))) is None:
                return _PENDING
            description = Description(model.id, list(map(describe, model.signature.inputs, tensors)))
            request = DescribedRequest(call.caller, description, [tensor.data for tensor in tensors])
            request.deadline = call.deadline
            async with request.answered(self._service.infer) as layout:
                await call.write(pack_reply(layout))
        return None

    def _release(self, call: Call, token: int) -> bytes:
        if not driver_of(call) and token not in self._withdrawn:
            self._withdrawn.append(token)
        self._tokens.forget(driver_of(call), [token])
        return _DONE

    async def _receive(self, file: str, call: Call) -> bytes:
        with self._service.admit(call.caller, Rights.PREPARE):
            chunks = messages(call, pb.RequestDataChunks)
            if (chunk := await anext(chunks, None)) is None:
                raise InvalidArgument("the stream has no chunk, and so names no token")
            token = chunk.token.data
            with _reported(call, token), self._tokens.step(call, token) as (slot, before):
                source = self._service.new_source(call.caller) if file == MAIN else _take_upload(before, {MAIN}, token)
                slot.content = source
                while chunk is not None:
                    if chunk.token.data != token:
                        raise InvalidArgument(f"a chunk of token {chunk.token.data} came among those of token {token}")
                    data = chunk.data
                    self._service.make_room(len(data))
                    await in_thread(source.add, file, len(data), [data])
                    chunk = await anext(chunks, None)
        return _DONE

    async def _load(self, call: Call, token: int, quantized: bool) -> Prepared:
        # The driver marks a quantised model to keep it on the CPU.
        options = ModelOptions(engine="openvino", device="" if quantized else self._service.settings.nnhal_device)
        admitted = self._service.admit(call.caller, Rights.PREPARE)
        with admitted, self._tokens.step(call, token, last=True) as (slot, before):
            if not driver_of(call) and before is None:
                slot.content = source = self._service.new_source(call.caller)
                await self._read_files(source, token)
                slot.content = None  # `prepare_source` takes it over
            else:
                source = _take_upload(before, {MAIN, WEIGHTS}, token)
            slot.content = model = await self._service.prepare_source(slot.caller, source, options)
            for spec in (*model.signature.inputs, *model.signature.outputs):
                if spec.type not in CODES:
                    raise Unsupported(f"tensor {spec.name!r} is {spec.type}, which nn-hal's protocol cannot carry")
        return model

    async def _load_again(self, call: Call, token: int, tensors: Sequence[DataTensor]) -> Prepared:
        """On the unix socket a model's files stay until it is released, so it outlasts idling and our restarts."""
        if driver_of(call) or token in self._withdrawn:
            raise NotFound(f"no model is loaded for token {token} on this connection")
        plain = (ElementType.FLOAT32, ElementType.FLOAT16, ElementType.INT32)
        return await self._load(call, token, any(TYPES.get(tensor.header.data_type) not in plain for tensor in tensors))

    async def _read_files(self, source: Source, token: int) -> None:
        socket = self._service.settings.socket
        for file, suffix in _SUFFIXES.items():
            with ExitStack() as stack:
                opening = open_beneath(socket and socket.parent, f"remote_model_{token}.{suffix}", os.O_RDONLY)
                fd = await in_thread(stack.enter_context, opening)
                source.expect(source.size + (size := os.fstat(fd).st_size))
                self._service.make_room(size)
                await in_thread(source.add_range, file, fd, 0, size)


@contextmanager
def _reported(call: Call, token: int) -> Iterator[None]:
    """After a failure the driver computes by itself, so nobody else would learn that we are not being used."""
    try:
        yield
    except Error as error:
        log.warning("nn-hal driver %r, token %d: %r", call.peer.address, token, str(error))
        raise


def _take_upload(slot: Slot | None, files: set[str], token: int) -> Source:
    """The driver goes on to its next call even when one has failed."""
    if slot is None or not isinstance(source := slot.content, Source) or source.files.keys() != files:
        sent = " and ".join(f".{suffix}" for file, suffix in _SUFFIXES.items() if file in files)
        raise InvalidArgument(f"this call must follow the whole {sent} of token {token}, on the same connection")
    slot.content = None
    return source
