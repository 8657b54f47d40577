"""Messages that differ only in their tensors' bytes, written and read again without protobuf.

Building or taking apart a message field by field costs Python more than a small model's run.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import numpy as np

from nnservice.numerics.elements import Bytes
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1.service_pb2 import ExecuteRequest, StreamReply, StreamRequest

LARGEST = 1 << 16
"""Past this many bytes, the fields are a small part of the work."""
_MAX_KEPT = 1 << 20  # bytes of outlines in one table
_MAX_OF_A_SIZE = 8

T = TypeVar("T")


class Outline:
    """A serialised message with a hole for each tensor."""

    def __init__(self, serialize: Callable[[list[bytes]], bytes], lengths: Sequence[int]) -> None:
        """`serialize` puts tensors of these lengths into the message, in order. The holes are where they show."""
        blank, full = (serialize([byte * length for length in lengths]) for byte in (b"\0", b"\xff"))
        changed = np.flatnonzero(np.frombuffer(blank, np.uint8) != np.frombuffer(full, np.uint8))
        self.size = len(blank)
        self._holes: list[slice] = []
        self._pieces: list[tuple[bytes, int]] = []
        end = 0
        for length, before in zip(lengths, itertools.accumulate(lengths, initial=0), strict=False):
            start = int(changed[before]) if length else end
            self._pieces.append((blank[end:start], end))
            self._holes.append(slice(start, end := start + length))
        self._pieces.append((blank[end:], end))
        self.weight = self.size - len(changed) + 256 * len(self._pieces)

    def fill(self, tensors: Sequence[Bytes]) -> bytes:
        parts: list[Bytes] = [self._pieces[0][0]]
        for index, tensor in enumerate(tensors, 1):
            parts += tensor, self._pieces[index][0]
        return b"".join(parts)

    def tensors_of(self, message: bytes) -> list[bytes] | None:
        """None unless the message has this outline."""
        for piece, start in self._pieces:
            if not message.startswith(piece, start):
                return None
        return list(map(message.__getitem__, self._holes)) if len(message) == self.size else None


class Outlines(Generic[T]):
    """What recent messages meant."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[Outline, T]]] = {}
        self._weight = 0

    def recognise(self, message: bytes) -> tuple[T, list[bytes]] | None:
        for outline, meaning in self._known.get(len(message), ()):
            if (tensors := outline.tensors_of(message)) is not None:
                return meaning, tensors
        return None

    def remember(self, outline: Outline, meaning: T) -> None:
        self._weight += outline.weight
        if self._weight > _MAX_KEPT:
            self._known, self._weight = {}, 0
        self._known[outline.size] = [(outline, meaning), *self._known.get(outline.size, ())][:_MAX_OF_A_SIZE]


def of_request(request: ExecuteRequest) -> Outline:
    """As a step of a stream. Each input has a hole, which is empty unless it has `data`."""
    step = StreamRequest(execute=request)
    return _of_data(step, step.execute.inputs, [len(given.data) for given in request.inputs])


def of_result(result: pb.Result, lengths: Sequence[int]) -> Outline:
    """As a step of a stream, whose outputs have `data` of these lengths."""
    step = StreamReply(result=result)
    return _of_data(step, step.result.outputs, lengths)


def _of_data(
    step: StreamRequest | StreamReply, holders: Iterable[pb.Argument | pb.Output], lengths: Sequence[int]
) -> Outline:
    def serialize(tensors: list[bytes]) -> bytes:
        for holder, tensor in zip(holders, tensors, strict=True):
            if tensor:
                holder.data = tensor
        return step.SerializeToString()

    return Outline(serialize, lengths)
