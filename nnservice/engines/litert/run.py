"""Executions on LiteRT. They call the interpreter's extension object directly, to save 2 µs each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from nnservice.engines.interface import Run, Slot
from nnservice.engines.limits import BAD_INPUTS, run_failure, translate
from nnservice.engines.litert import workarounds
from nnservice.errors import Cancelled, Error, InvalidArgument, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType, Shape

LACKS_KERNEL = re.compile("unresolved custom op|Didn't find op|Select Tensor")
_FAILED_CHECK = re.compile("was not true|!=|by 0")  # how kernels refuse operands without naming a shape or an index


class Instance:
    """An interpreter. It runs one execution at a time. A `plain` one does without XNNPACK."""

    def __init__(self, content: bytes, threads: int, plain: bool = False) -> None:
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES if plain else OpResolverType.AUTO
        self.interpreter = Interpreter(
            model_content=content, num_threads=threads, experimental_op_resolver_type=kernels
        )
        self.core, self.plain = self.interpreter._interpreter, plain
        self.shapes: list[Shape] | None = None  # of the inputs, for which its tensors are allocated

    def allocate(self, shapes: list[Shape]) -> None:
        for index, shape in zip(self.core.InputIndices(), shapes, strict=True):
            self.core.ResizeInputTensor(int(index), np.array(shape, np.int32), False)
        self.core.AllocateTensors()
        self.shapes = shapes


@dataclass
class Program:
    """A file whose first subgraph is the one to run, and the interpreters that are free to run it."""

    content: bytes
    threads: int
    inputs: dict[int, TensorSpec]  # by the tensor's index
    outputs: list[tuple[int, TensorSpec]]
    variables: dict[int, TensorSpec]
    has_resources: bool  # state that resetting the variable tensors does not reach
    idle: list[Instance] = field(default_factory=list)  # grows to the number of executions that overlap

    def take(self, shapes: list[Shape]) -> Instance:
        """An interpreter for inputs of these shapes. One that fails is dropped, since it may be half resized."""
        try:
            instance = self.idle.pop()
        except IndexError:
            instance = Instance(self.content, self.threads)
        if instance.shapes == shapes:
            return instance
        try:
            instance.allocate(shapes)
        except (RuntimeError, ValueError):
            # XNNPACK names no operation, and refuses some sizes that LiteRT's own kernels take.
            instance = Instance(self.content, self.threads, plain=True)
            try:
                instance.allocate(shapes)
            except (RuntimeError, ValueError) as error:
                raise self.blame(instance, error, shapes, resizing=True) from None
        return instance

    def blame(self, instance: Instance, error: Exception, shapes: list[Shape], resizing: bool = False) -> Error:
        """The caller's fault if a kernel refuses its operands, and the caller chose a size, an index or a string."""
        specs, text = self.inputs.values(), workarounds.failed_operation(instance.core, error)
        if LACKS_KERNEL.search(str(error)):
            return translate(error, Unsupported, "LiteRT cannot run the model")
        given = ", ".join(f"{spec.name!r} is {list(shape)}" for spec, shape in zip(specs, shapes, strict=True))
        cause = str(error).partition("Node number")[0]
        steered = any(spec.can_be_wrong for spec in specs)
        if steered and (resizing or _FAILED_CHECK.search(cause)):
            return translate(error, InvalidArgument, BAD_INPUTS, f"{text}; {given}")
        # Only the kernel's own words count, since ours always mention shapes.
        kind = type(run_failure(error, "LiteRT", steered, cause or "no reason"))
        return translate(error, kind, BAD_INPUTS if kind is InvalidArgument else "LiteRT failed", text)


class LiteRtRun(Run):
    """Copies in and out: an interpreter computes only in its own arena."""

    def __init__(self, program: Program, given: Sequence[Array | None], slots: Sequence[Slot]) -> None:
        inputs = [array for array in given[: len(program.inputs)] if array is not None]
        carried = list(zip(program.variables.items(), given[len(inputs) :], strict=False))
        self._outputs = [*program.outputs, *(variable for variable, _ in carried)]
        self._program, self._slots, self._cancelled = program, slots, False
        self._feeds = list(zip(program.inputs, inputs, strict=True))
        self._feeds += [(index, value) for (index, _), value in carried if value is not None]
        self._shapes = [array.shape for array in inputs]
        self._strings = any(array.dtype == object for array in inputs)
        if any(spec.type is ElementType.STRING for _, spec in program.outputs):
            self._slots = ()
        self._placed: list[Array] = []

    def __call__(self) -> Sequence[Array]:
        program = self._program
        if self._cancelled:
            raise Cancelled("the execution was cancelled")
        instance = program.take(self._shapes)
        core = instance.core
        try:
            if program.variables:
                core.ResetVariableTensors()
            for index, array in self._feeds:
                core.SetTensor(index, workarounds.encoded(array) if self._strings else array)
            core.Invoke()
            results = self._collect(core)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise program.blame(instance, error, self._shapes) from None
        if not (program.has_resources or instance.plain):
            program.idle.append(instance)
        return results

    def cancel(self) -> None:
        self._cancelled = True

    def _collect(self, core: Any) -> Sequence[Array]:
        outputs = self._outputs
        if self._placed:
            for (index, _), placed in zip(outputs, self._placed):  # noqa: B905 - the keyword costs 0.2 µs
                try:
                    found = core.tensor(core, index)
                except ValueError:  # it is empty
                    break
                if found.shape != placed.shape:
                    break
                placed[...] = found
            else:
                return self._placed
            self._placed, self._slots = [], ()  # the shapes depend on the data
        results = [workarounds.read(core, index, spec.type) for index, spec in outputs]
        places = [slot(result.shape) for slot, result in zip(self._slots, results, strict=False)]
        if not places or any(place is None or not place.size for place in places):
            self._slots = ()
            return results
        self._placed = [place for place in places if place is not None]
        return self._collect(core)
