"""Where one request lies in staging memory, the message that says so, and what the worker last answered."""

import functools
from collections.abc import Sequence
from typing import Any

from nnservice.channel.packets import MAX_PACKET
from nnservice.channel.staging import Block, Staging
from nnservice.channel.wire import STAGED, Argument, unpack_error
from nnservice.errors import Error, ResourceExhausted
from nnservice.memory.pool import ALIGNMENT
from nnservice.numerics.elements import Array, ElementType, view
from nnservice.v1 import execution_pb2 as pb

Arguments = tuple[Argument, ...]

_LARGEST_MESSAGE = MAX_PACKET - 256  # which leaves room for a Control and a doorbell


class _Placed:
    """The inputs or the outputs of a request, with those that are staged laid side by side in one block."""

    def __init__(self, staging: Staging, arguments: Arguments, lengths: Sequence[int], for_outputs: bool) -> None:
        offsets, self.size = list[int](), 0
        for argument, length in zip(arguments, lengths, strict=True):
            offsets.append(self.size)
            if argument.pool == STAGED:
                self.size += max(1, -(-length // ALIGNMENT)) * ALIGNMENT
        self.block: Block | None = staging.take(self.size, for_outputs) if self.size else None
        self.arguments = list(arguments)
        self.memories: list[memoryview | None] = [None] * len(arguments)
        for index, (argument, offset, length) in enumerate(zip(arguments, offsets, lengths, strict=True)):
            if self.block and argument.pool == STAGED:
                pool, start, memory, _ = self.block
                self.arguments[index] = argument._replace(pool=pool.id, offset=start + offset, length=length)
                self.memories[index] = memory[offset : offset + length]

    def free(self, staging: Staging) -> None:
        block, self.block = self.block, None
        if block:
            staging.give_back(block)


class Layout:
    """It holds blocks of `staging` until `free`, and serves one execution at a time."""

    def __init__(self, staging: Staging, inputs: Arguments, outputs: Arguments, output_sizes: Sequence[int]) -> None:
        """Raises NeedsPool, and then holds nothing. `output_sizes` is the room that staged outputs start with."""
        self._staging, self._wanted = staging, outputs
        self._inputs = _Placed(staging, inputs, [argument.length for argument in inputs], for_outputs=False)
        self._outputs = _Placed(staging, (), (), for_outputs=True)
        self.input_arguments = self._inputs.arguments
        """With the places that staged ones were given. `output_arguments` is the same for the outputs."""
        self.inputs = self._inputs.memories
        """Where to write each staged input; None for the others."""
        try:
            self._place_outputs(output_sizes)
        except BaseException:
            self.free()
            raise

    def accept(self, reply: bytes) -> bool:
        """Take in the worker's reply, and raise if it is an error. False means that staged outputs need `grow`.

        An output in one of the caller's own pools that proved too small is left marked in `result`.
        """
        result = pb.Result.FromString(reply)
        if result.HasField("error") and result.error.kind != pb.Error.KIND_OUTPUT_INSUFFICIENT_SIZE:
            raise unpack_error(result.error)
        rooms = list(zip(self._outputs.memories, result.outputs, strict=False))
        pairs = zip(self._wanted, result.outputs, strict=False)
        short = [wanted.pool == STAGED or wanted.spills for wanted, output in pairs if output.insufficient]
        if len(result.outputs) not in (0, len(self._wanted)) or (
            not short and any(memory is not None and output.length > len(memory) for memory, output in rooms)
        ):
            raise Error("the worker's reply does not fit the request")
        self.expect(result)
        if short and all(short):
            return False
        self.reply = reply
        return True

    def check_outputs(self) -> None:
        """After `accept`, raise unless the result has every output, and each staged one has the bytes of its shape."""
        outputs = zip(self._wanted, self.outputs, self.result.outputs, strict=False)
        if len(self.outputs) != len(self._wanted) or any(
            memory is not None
            and wanted.type is not ElementType.STRING
            and not self.insufficient
            and wanted.type.nbytes(output.shape) != len(memory)
            for wanted, memory, output in outputs
        ):
            self.reply = b""
            raise Error("the worker's reply does not fit the request")

    def expect(self, result: pb.Result) -> None:
        """Show the outputs as `result` describes them."""
        self.reply = b""
        """A reply with these bytes again needs no `accept`."""
        self.result, self.insufficient, self.sleeps = result, result.HasField("error"), result.took_every_core
        self.outputs = [
            None if memory is None else memory[: output.length]
            for memory, output in zip(self._outputs.memories, result.outputs, strict=False)
        ]
        """The bytes that the last execution wrote, for each staged output."""
        self.response: Any = None
        """Whatever the caller has made of this result and wants to use again. A different result clears it."""
        self.__dict__.pop("output_arrays", None)

    def grow(self) -> None:
        """Move the outputs to a block with the room that the last result asked for. Raises NeedsPool."""
        if any(each.spills and got.insufficient for each, got in zip(self._wanted, self.result.outputs, strict=True)):
            self._wanted = tuple(Argument(each.type) if each.spills else each for each in self._wanted)
        self._place_outputs(self.output_sizes())

    def output_sizes(self) -> list[int]:
        """What the last result took, with some to spare for the next."""
        return [output.length + min(output.length // 8, 16 << 20) for output in self.result.outputs]

    def take_outputs(self) -> tuple[Block, list[int]]:
        """The outputs' block, which `free` then leaves to the caller, and where each output lies in it."""
        block, self._outputs.block = self._outputs.block, None
        assert block is not None
        return block, [argument.offset - block.offset for argument in self._outputs.arguments]

    def with_doorbell(self, doorbell: bytes) -> bytes:
        """`message` with a serialised `doorbell` field, in the order of fields by which a worker knows it again."""
        return self._arguments + doorbell + self.message[len(self._arguments) :]

    def free(self) -> None:
        self._inputs.free(self._staging)
        self._outputs.free(self._staging)

    @property
    def output_block(self) -> Block | None:
        return self._outputs.block

    @functools.cached_property
    def input_arrays(self) -> list[Array | None]:
        """Views of the staged inputs; None for the others, and for strings."""
        return [
            None if memory is None or argument.type is ElementType.STRING else view(memory, *argument[:2])
            for argument, memory in zip(self._inputs.arguments, self.inputs, strict=True)
        ]

    @functools.cached_property
    def output_arrays(self) -> list[Array | None]:
        """Views of the staged outputs as the last execution left them; None for the others, and for strings."""
        return [
            None if memory is None or wanted.type is ElementType.STRING else view(memory, wanted.type, output.shape)
            for wanted, memory, output in zip(self._wanted, self.outputs, self.result.outputs, strict=False)
        ]

    def _place_outputs(self, sizes: Sequence[int]) -> None:
        old, self._outputs = self._outputs, _Placed(self._staging, self._wanted, sizes, for_outputs=True)
        old.free(self._staging)
        self.output_arguments = self._outputs.arguments
        self.size = self._inputs.size + self._outputs.size
        self._arguments = pb.Execution(
            inputs=map(Argument.pack, self._inputs.arguments), outputs=map(Argument.pack, self._outputs.arguments)
        ).SerializeToString()
        keeps = bool(self._outputs.size) or any(argument.spills for argument in self._wanted)
        self.message = self._arguments + pb.Execution(keep_results=keeps).SerializeToString()
        if len(self.message) > _LARGEST_MESSAGE:
            raise ResourceExhausted(f"{len(self.inputs) + len(self._wanted)} arguments do not fit in one request")
        self.expect(pb.Result())
