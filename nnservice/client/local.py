"""Executing through shared memory and a burst channel."""

import socket
import sys
from typing import Any

from nnservice.channel.burst import BurstClient, RunOptions
from nnservice.channel.old_layout import Layout
from nnservice.channel.wire import pack_order
from nnservice.client.arguments import Describer, Request
from nnservice.client.subject import Replaced, Subject
from nnservice.errors import UnknownModel
from nnservice.memory.pool import ASHMEM, Mapping, new_ashmem
from nnservice.numerics.elements import Array, ElementType, decode
from nnservice.v1 import execution_pb2, side_pb2
from nnservice.v1 import service_pb2 as pb


class _Link:
    def __init__(self, subject: Subject, describer: Describer) -> None:
        self._subject, self._describer, self._connection = subject, describer, subject.connection
        self.deadline: float | None = None

    def add_pool(self, size: int) -> tuple[int, Mapping]:
        spec = pb.Pool(kind=ASHMEM, size=size, byte_order=pack_order(sys.byteorder))
        with new_ashmem(size) as fd:
            mapping = Mapping(fd, size, order=sys.byteorder)
            return self._connection.add_pool(spec, fd, self.deadline), mapping

    def drop_pool(self, pool: int) -> None:
        self._connection.drop_pool(pool, self.deadline)

    def open_burst(self, previous: int, deadline: float | None) -> socket.socket:
        subject = self._subject

        def attempt() -> socket.socket:
            while True:
                info = subject.info
                if subject.describer is not self._describer:
                    raise Replaced
                request = side_pb2.OpenBurst(model=info.id, priority=subject.head.priority, previous=previous)
                try:
                    return self._connection.open_burst(request, deadline)
                except UnknownModel:
                    subject.renew(info, deadline)

        return self._connection.retrying(attempt, deadline)


class LocalRunner(BurstClient):
    def __init__(self, subject: Subject, describer: Describer) -> None:
        polls = subject.info.options.preference != pb.PREFERENCE_LOW_POWER
        self._route = _Link(subject, describer)
        super().__init__(self._route, polls)
        self.describer = describer

    def run(self, request: Request, terms: RunOptions) -> tuple[execution_pb2.Result, list[Array | None]]:
        self._route.deadline = terms.deadline
        try:
            layout = self.stage(request)
            self.execute(layout, terms)
        finally:
            self._route.deadline = None
        return layout.result, [] if terms.bind_only else self.collect(layout)

    def stage(self, request: Request) -> Layout:
        values, _, inputs, outputs = request
        layout = self.known_layout(inputs, outputs)
        if layout is None:
            layout = self.layout(inputs, outputs, self.describer.signature.output_sizes(inputs, outputs))
        for array, memory, value in zip(layout.input_arrays, layout.inputs, values, strict=True):
            if array is not None:
                array[...] = value
            elif memory is not None:
                memory[:] = value
        return layout

    def collect(self, layout: Layout, copy: bool = True) -> list[Any]:
        """The staged outputs, with None for the others."""
        if layout.insufficient:
            self.describer.check_sufficient(layout.result)
        arrays = [array.copy() if copy and array is not None else array for array in layout.output_arrays]
        for index in layout.string_outputs:
            arrays[index] = decode(layout.outputs[index] or b"", ElementType.STRING, layout.result.outputs[index].shape)
        return arrays
