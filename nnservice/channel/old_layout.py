"""Where one shape of request lies in a lane's pools, and what the worker last said of it."""

import functools

from nnservice.channel import doorbell
from nnservice.channel.packets import MAX_PACKET
from nnservice.channel.wire import STAGED, Argument
from nnservice.errors import ResourceExhausted
from nnservice.numerics.elements import Array, ElementType, view
from nnservice.v1 import execution_pb2 as pb

Arguments = tuple[Argument, ...]
Placed = list[tuple[Argument, memoryview | None]]
"""Each argument with its pool and offset filled in, and its bytes if it is staged."""


class Layout:
    def __init__(self, wanted: Arguments, inputs: Placed, outputs: Placed, rings: bool) -> None:
        """If it `rings`, the first of `inputs` is its doorbell."""
        self.bell = self._bell_location = None
        if rings:
            (place, memory), *inputs = inputs
            assert memory is not None
            self.bell, self._bell_location = doorbell.words(memory), place.pack().location
        self.wanted = wanted
        """The outputs as they were asked for, from which they are placed again if they prove too small."""
        self.string_outputs = [
            index for index, output in enumerate(wanted) if output.pool == STAGED and output.type is ElementType.STRING
        ]
        self._inputs = [argument for argument, _ in inputs]
        self.inputs = [memory for _, memory in inputs]
        self.place_outputs(outputs)

    def place_outputs(self, outputs: Placed) -> None:
        self._capacities = [memory for _, memory in outputs]
        self.staged_bytes = sum(len(memory or b"") for memory in (*self.inputs, *self._capacities))
        self.message = pb.Execution(
            inputs=map(Argument.pack, self._inputs),
            outputs=[argument.pack() for argument, _ in outputs],
            doorbell=self._bell_location,
        ).SerializeToString()
        if len(self.message) > MAX_PACKET - 64:
            raise ResourceExhausted(f"{len(self._inputs) + len(outputs)} arguments do not fit in one request")
        self.accept(b"", pb.Result())

    def accept(self, reply: bytes, result: pb.Result) -> None:
        self.reply = b""  # set last, since whoever finds it there trusts the rest
        self.result, self.insufficient = result, result.HasField("error")
        self.sleeps = result.took_every_core
        self.outputs = [
            None if memory is None else memory[: output.length]
            for memory, output in zip(self._capacities, result.outputs, strict=False)
        ]
        """The bytes that the last execution wrote, for each staged output."""
        self.__dict__.pop("output_arrays", None)
        self.reply = reply

    def is_staged(self, output: int) -> bool:
        return self.wanted[output].pool == STAGED

    @functools.cached_property
    def input_arrays(self) -> list[Array | None]:
        """Views of the staged inputs; None for the others, and for strings."""
        return [
            None if memory is None or argument.type is ElementType.STRING else view(memory, *argument[:2])
            for argument, memory in zip(self._inputs, self.inputs, strict=True)
        ]

    @functools.cached_property
    def output_arrays(self) -> list[Array | None]:
        """Views of the staged outputs as the last execution left them; None for the others, and for strings."""
        return [
            None if memory is None or wanted.type is ElementType.STRING else view(memory, wanted.type, output.shape)
            for wanted, memory, output in zip(self.wanted, self.outputs, self.result.outputs, strict=False)
        ]
