"""The `objectDetection.Detection` service, to which Intel's Android driver nn-hal hands its models."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nnservice.api.nnhal_peers import UNNAMED
from nnservice.api.nnhal_tensors import CODES, TYPES, Tensor, argument, latest, pack_reply, parse_request, pb
from nnservice.api.nnhal_tokens import Slot, Tokens
from nnservice.api.routing import Context, deadline_of
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.old_burst import until
from nnservice.channel.wire import Argument
from nnservice.daemon.core import Daemon
from nnservice.daemon.pools import open_beneath
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.source import Source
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


class Detection:
    UNPARSED = ("getInferResult",)

    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._tokens = daemon, Tokens(daemon)
        self._withdrawn = deque[int](maxlen=_REMEMBERED_WITHDRAWALS)
        """The unix socket's tokens that were last prepared or released, so that any files of theirs are stale."""

    def prepare(self, request: Any, context: Context) -> bytes:
        self._daemon.admit()
        return self.release(request, context)  # a driver that has restarted counts from 0 again

    def release(self, request: Any, context: Context) -> bytes:
        peer, token = context.peer(), request.token.data
        if peer == UNNAMED and token not in self._withdrawn:
            self._withdrawn.append(token)
        self._tokens.forget(peer, token)
        return _DONE

    def sendXml(self, chunks: Iterator[Any], context: Context) -> bytes:
        return self._receive(MAIN, chunks, context)

    def sendBin(self, chunks: Iterator[Any], context: Context) -> bytes:
        return self._receive(WEIGHTS, chunks, context)

    def loadModel(self, request: Any, context: Context) -> bytes:
        peer, token = context.peer(), request.token.data
        with self._daemon.admit(), _reported(peer, token):
            if not self._tokens.model(peer, token):
                self._load(peer, token, request.quant_type, context)
            if peer == UNNAMED and token in self._withdrawn:
                self._withdrawn.remove(token)
        return _DONE

    def getInferResult(self, message: bytes, context: Context) -> bytes:
        peer, (token, given) = context.peer(), parse_request(message)
        with self._daemon.admit(), _reported(peer, token):
            model = self._tokens.model(peer, token) or self._load_again(peer, token, given, context)
            tensors = latest(given, len(model.signature.inputs))
            return _PENDING if tensors is None else self._run(model, tensors, context)

    def _receive(self, file: str, chunks: Iterator[Any], context: Context) -> bytes:
        with self._daemon.admit():
            if (first := next(chunks, None)) is None:
                raise InvalidArgument("the stream has no chunk, and so names no token")
            peer, token = context.peer(), first.token.data
            with _reported(peer, token), self._tokens.step(peer, token) as (slot, before):
                source = self._daemon.models.new_source() if file == MAIN else _take_upload(before, {MAIN}, token)
                slot.content = source
                for chunk in itertools.chain([first], chunks):
                    if chunk.token.data != token:
                        raise InvalidArgument(f"a chunk of token {chunk.token.data} came among those of token {token}")
                    data = chunk.data
                    self._daemon.models.make_room(len(data))
                    source.add(file, len(data), [data])
        return _DONE

    def _load(self, peer: str, token: int, quantized: bool, context: Context) -> Prepared:
        # The driver marks a quantised model to keep it on the CPU.
        options = ModelOptions(engine="openvino", device="" if quantized else self._daemon.settings.nnhal_device)
        with self._tokens.step(peer, token, last=True) as (slot, before):
            if peer == UNNAMED and before is None:
                slot.content = source = self._daemon.models.new_source()
                self._read_files(source, token)
                slot.content = None  # `prepare` takes it over
            else:
                source = _take_upload(before, {MAIN, WEIGHTS}, token)
            slot.content = model = self._daemon.models.prepare(source, options, slot.lease, deadline_of(context))
            for spec in (*model.signature.inputs, *model.signature.outputs):
                if spec.type not in CODES:
                    raise Unsupported(f"tensor {spec.name!r} is {spec.type}, which nn-hal's protocol cannot carry")
        return model

    def _load_again(self, peer: str, token: int, tensors: Sequence[Tensor], context: Context) -> Prepared:
        """On the unix socket a model's files stay until it is released, so it outlasts idling and our restarts."""
        if peer != UNNAMED or token in self._withdrawn:
            raise NotFound(f"no model is loaded for token {token} on this connection")
        plain = (ElementType.FLOAT32, ElementType.FLOAT16, ElementType.INT32)
        quantized = any(TYPES.get(tensor.header.data_type) not in plain for tensor in tensors)
        return self._load(peer, token, quantized, context)

    def _read_files(self, source: Source, token: int) -> None:
        socket = self._daemon.settings.socket
        for file, suffix in _SUFFIXES.items():
            with open_beneath(socket and socket.parent, f"remote_model_{token}.{suffix}", os.O_RDONLY) as fd:
                source.expect(source.size + (size := os.fstat(fd).st_size))
                self._daemon.models.make_room(size)
                source.add_range(file, fd, 0, size)

    def _run(self, model: Prepared, tensors: Sequence[Tensor], context: Context) -> bytes:
        inputs = tuple(map(argument, model.signature.inputs, tensors))
        outputs = tuple(Argument(spec.type) for spec in model.signature.outputs)
        cancellation = Cancellation()
        context.add_callback(cancellation.cancel)
        data, terms = [[tensor.data] for tensor in tensors], until(deadline_of(context))
        with self._daemon.relay.execute(model, inputs, outputs, data, terms=terms, cancellation=cancellation) as layout:
            return pack_reply(layout)


@contextmanager
def _reported(peer: str, token: int) -> Iterator[None]:
    """After a failure the driver computes by itself, so nobody else would learn that we are not being used."""
    try:
        yield
    except Error as error:
        log.warning("nn-hal driver %r, token %d: %r", peer, token, str(error))
        raise


def _take_upload(slot: Slot | None, files: set[str], token: int) -> Source:
    """The driver goes on to its next call even when one has failed."""
    if slot is None or not isinstance(source := slot.content, Source) or source.files.keys() != files:
        sent = " and ".join(f".{suffix}" for file, suffix in _SUFFIXES.items() if file in files)
        raise InvalidArgument(f"this call must follow the whole {sent} of token {token}, on the same connection")
    slot.content = None
    return source
