"""ANeuralNetworksExecution: one set of arguments for a compilation, computed once or, if reusable, many times."""

import enum
import threading
from typing import Any

from nnservice import client
from nnservice.engines.interface import MAX_LOOP_TIMEOUT
from nnservice.errors import Error, InvalidArgument, OutputInsufficientSize
from nnservice.ndk.arguments import Argument, typed
from nnservice.ndk.codes import BadState, Duration
from nnservice.ndk.compilation import Compilation
from nnservice.ndk.exports import Pointer, bytes_at, export, export_free, require_index
from nnservice.ndk.handles import Object
from nnservice.ndk.memory import Memory, Role

_TYPED = "Execution* execution, int32_t index, const OperandType*? type"
_IN_MEMORY = f"({_TYPED}, const Memory* memory, size_t offset, size_t length)"


class State(enum.Enum):
    PREPARING = "has not been started"
    COMPUTING = "is still running"
    SUCCEEDED = "has completed"
    INSUFFICIENT = "had too little room for an output"
    FAILED = "has failed"


class Execution(Object):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__()
        compilation.require_finished()
        self.compilation = self.use(compilation)
        self.timeout: float | None = None
        self.fence_wait = 0.0
        """How long the last run waited for its dependencies, in seconds."""
        self.outputs: list[Argument] = []
        """In order, once it has been started."""
        self._given: dict[tuple[str, int], Argument] = {}
        self._values: list[Any] = []  # each input, as the client takes it
        self._copied: list[Argument] = []  # the inputs in the caller's own memory
        self._buffers_read: list[Memory] = []
        self._buffers_written: list[Memory] = []
        self._state, self._starting = State.PREPARING, threading.Lock()
        self._reusable = self._padded = self._measured = False
        self._loop_timeout: float | None = None
        self._binding: client.Execution | None = None

    @staticmethod
    @export("Execution_create(Compilation* compilation, Execution** execution)")
    def create(compilation: Compilation) -> "Execution":
        """Make an execution of a finished compilation. Each of its inputs and outputs must then be set once."""
        return Execution(compilation)

    @export_free("Execution")
    def free(self) -> None:
        """Free an execution. One that is still running is left alone."""
        self._require(self._state is not State.COMPUTING)
        super().free()

    def close(self) -> None:
        if self._binding:
            self._binding.close()

    @export(f"Execution_setInput({_TYPED}, const void* buffer[length], size_t length)")
    def set_input(self, *arguments: Any) -> None:
        """Have each run read an input from a buffer; NULL and 0 omit it. `type` gives any unknown dimensions."""
        self._set_pointer("input", *arguments)

    @export(f"Execution_setOutput({_TYPED}, void* buffer[length], size_t length)")
    def set_output(self, *arguments: Any) -> None:
        """Have each run write an output to a buffer; NULL and 0 omit it. `type` may be NULL."""
        self._set_pointer("output", *arguments)

    @export(f"Execution_setInputFromMemory{_IN_MEMORY}")
    def set_input_from_memory(self, *arguments: Any) -> None:
        """Have each run read an input where it lies in shared memory."""
        self._set_memory("input", *arguments)

    @export(f"Execution_setOutputFromMemory{_IN_MEMORY}")
    def set_output_from_memory(self, *arguments: Any) -> None:
        """Have each run write an output straight into shared memory."""
        self._set_memory("output", *arguments)

    @export("Execution_setReusable(Execution* execution, bool reusable)")
    def set_reusable(self, reusable: bool) -> None:
        """Allow it to be computed again and again. This is the fastest way to run a model."""
        self.require_preparing()
        self._reusable = reusable

    @export("Execution_enableInputAndOutputPadding(Execution* execution, bool enable)")
    def enable_padding(self, enable: bool) -> None:
        """Accept lengths beyond a tensor's size. Call it before setting any input or output."""
        self.require_preparing()
        if self._given:
            raise BadState("an input or output has already been set")
        self._padded = enable

    @export("Execution_setMeasureTiming(Execution* execution, bool measure)")
    def set_measure_timing(self, measure: bool) -> None:
        """Measure each run, for getDuration."""
        self.compilation.require_one_device()
        self.require_preparing()
        self._measured = measure

    @export("Execution_setTimeout(Execution* execution, uint64_t duration)")
    def set_timeout(self, duration: int) -> None:
        """Limit each run to this many nanoseconds, or lift the limit with 0."""
        self.compilation.require_one_device()
        self.require_preparing()
        self.timeout = duration / 1e9 or None

    @export("Execution_setLoopTimeout(Execution* execution, uint64_t duration)")
    def set_loop_timeout(self, duration: int) -> None:
        """Limit each WHILE to this many nanoseconds, or to the maximum if that is less."""
        self.require_preparing()
        self._loop_timeout = min(max(duration, 1) / 1e9, MAX_LOOP_TIMEOUT)

    @export("Execution_compute(Execution* execution)")
    def compute(self) -> None:
        """Run it, and return when the outputs are in place."""
        self.begin()
        self.run(self.timeout)

    @export("Execution_getOutputOperandRank(Execution* execution, int32_t index, uint32_t* rank)")
    def get_output_rank(self, index: int, rank: Pointer) -> None:
        """An output's rank in the last run. OUTPUT_INSUFFICIENT_SIZE means that this output did not fit."""
        rank[0] = len(self._output_shape(index))
        _require_room([self.outputs[index]])

    @export("Execution_getOutputOperandDimensions(Execution* execution, int32_t index, uint32_t* dimensions)")
    def get_output_dimensions(self, index: int, dimensions: Pointer) -> None:
        """A tensor output's dimensions in the last run. OUTPUT_INSUFFICIENT_SIZE means that it did not fit."""
        if not (shape := self._output_shape(index)):
            raise InvalidArgument(f"output {index} is a scalar")
        dimensions[0 : len(shape)] = shape
        _require_room([self.outputs[index]])

    @export("Execution_getDuration(const Execution* execution, int32_t durationCode, uint64_t* duration)")
    def get_duration(self, code: int, duration: Pointer) -> None:
        """A time of the last run in nanoseconds: ON_HARDWARE is the engine's, and IN_DRIVER the worker's."""
        if code not in list(Duration):
            raise InvalidArgument(f"{code} is not a DurationCode")
        duration[0] = (1 << 64) - 1
        self._require(self._state is State.SUCCEEDED)
        if not (timing := self._binding and self._binding.timing):
            raise BadState("the execution was not measured; call setMeasureTiming first")
        durations = {
            Duration.DURATION_IN_DRIVER: self.fence_wait + timing.driver,
            Duration.FENCED_DURATION_IN_DRIVER: timing.driver,
        }
        duration[0] = round(durations.get(Duration(code), timing.engine) * 1e9)

    def require_preparing(self) -> None:
        self._require(self._state is State.PREPARING)

    def begin(self) -> None:
        """Enter the running state. The caller then calls either `run` or `fail`."""
        with self._starting:
            state = self._state
            if state is not State.PREPARING and (state is State.COMPUTING or not self._reusable):
                raise BadState(f"the execution {state.value}{'' if self._reusable else ', and is not reusable'}")
            self._state = State.COMPUTING
        self.fence_wait = 0.0
        if not self.outputs:
            try:
                self._collect_arguments()
            except BaseException:
                self.fail()
                raise

    def run(self, timeout: float | None) -> None:
        ending = State.FAILED
        try:
            for memory in self._buffers_read:
                if not memory.written:
                    raise Error("an input lies in memory that has not been written, or whose last write failed")
            try:
                results = self._execute(timeout)
            except OutputInsufficientSize as error:
                for output in self.outputs:
                    output.take_shape(error.shapes[output.name])
                ending = State.INSUFFICIENT
                raise
            fitted = True
            for output in self.outputs:
                result = results[output.name]
                if result.shape != output.shape:
                    output.take_shape(result.shape)
                if output.array is not None:
                    output.array[...] = result
                elif not output.sufficient:
                    fitted = False
            if not fitted:
                ending = State.INSUFFICIENT
                _require_room(self.outputs)
            ending = State.SUCCEEDED
        finally:
            self._end(ending)

    def fail(self) -> None:
        self._end(State.FAILED)

    def _end(self, state: State) -> None:
        for memory in self._buffers_written:
            memory.set_written(state is State.SUCCEEDED)
        self._state = state

    def _execute(self, timeout: float | None) -> dict[str, Any]:
        if binding := self._binding:
            for each in self._copied:
                binding.inputs[each.name][...] = each.array
        else:
            model, loop_timeout = self.compilation.prepared, self._loop_timeout
            places = {each.name: each.place for each in self.outputs if each.place} or None
            # A binding costs more to make than one run saves, but only it keeps a timing apart from other threads'.
            if not (self._reusable or self._measured):
                return model.run(self._values, outputs=places, timeout=timeout, loop_timeout=loop_timeout)
            binding = model.bind(self._values, outputs=places, loop_timeout=loop_timeout, measure=self._measured)
            self._binding = binding
        binding.run(timeout)
        return binding.outputs

    def _collect_arguments(self) -> None:
        try:
            inputs, outputs = (
                [self._given[side, index] for index in range(len(names))]
                for side, names in self.compilation.names.items()
            )
        except KeyError as error:
            raise InvalidArgument("{} {} has not been set".format(*error.args[0])) from None
        self._values = [each.as_input() for each in inputs]
        self._copied = [each for each in inputs if each.data is not None]
        self._buffers_read, self._buffers_written = (
            [each.memory for each in side if each.memory and isinstance(each.place, client.Buffer)]
            for side in (inputs, outputs)
        )
        self.outputs = outputs

    def _set_pointer(self, side: str, index: int, kind: Pointer, buffer: Pointer, length: int) -> None:
        argument = self._new_argument(side, index, kind, present=bool(buffer))
        argument.data = bytes_at(buffer, length)
        if buffer:
            argument.check_length(length, self._padded)
        self._given[side, index] = argument

    def _set_memory(self, side: str, index: int, kind: Pointer, memory: Memory, offset: int, length: int) -> None:
        argument = self._new_argument(side, index, kind, present=True)
        role = Role(self.compilation, side, index)
        argument.place, argument.operand = memory.place(role, argument.operand, offset, length)
        if length:
            argument.check_length(length, self._padded)
        argument.memory = self.use(memory)
        self._given[side, index] = argument

    def _new_argument(self, side: str, index: int, kind: Pointer, present: bool) -> Argument:
        self.require_preparing()
        operand = typed(self.compilation.operand(side, index), kind, needs_shape=present and side == "input")
        if (side, index) in self._given:
            raise BadState(f"{side} {index} has already been set")
        return Argument(self.compilation.names[side][index], operand)

    def _output_shape(self, index: int) -> tuple[int, ...]:
        self._require(self._state in (State.SUCCEEDED, State.INSUFFICIENT))
        require_index(index, len(self.outputs), "output")
        return self.outputs[index].shape or ()

    def _require(self, allowed: bool) -> None:
        if not allowed:
            raise BadState(f"the execution {self._state.value}")


def _require_room(outputs: list[Argument]) -> None:
    if short := [output.name for output in outputs if not output.sufficient]:
        raise OutputInsufficientSize(f"there is too little room for {', '.join(short)}")


class Burst(Object):
    """Every execution already travels over a burst channel, so this only keeps Android's rules."""

    def __init__(self, compilation: Compilation) -> None:
        super().__init__()
        compilation.require_finished()
        self._compilation_address, self._busy = compilation.address, threading.Lock()

    @staticmethod
    @export("Burst_create(Compilation* compilation, Burst** burst)")
    def create(compilation: Compilation) -> "Burst":
        """Make a burst, for a series of a finished compilation's executions."""
        return Burst(compilation)

    @export_free("Burst")
    def free(self) -> None:
        """Free a burst."""
        super().free()

    @staticmethod
    @export("Execution_burstCompute(Execution* execution, Burst* burst)")
    def compute(execution: Execution, burst: "Burst") -> None:
        """Like `compute`, and as fast. A burst takes one execution at a time."""
        if execution.compilation.address != burst._compilation_address:
            raise InvalidArgument("the execution and the burst belong to different compilations")
        if not burst._busy.acquire(blocking=False):
            raise BadState("the burst is running another execution")
        try:
            execution.compute()
        finally:
            burst._busy.release()
