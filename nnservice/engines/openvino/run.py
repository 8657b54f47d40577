"""Executions on OpenVINO."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nnservice.engines.interface import Run, Slot
from nnservice.engines.limits import BAD_INPUTS, run_failure
from nnservice.engines.openvino.library import TYPE_NAMES, message, ov
from nnservice.engines.openvino.workarounds import strings
from nnservice.engines.openvino.workarounds.integers import INT32, NARROWED
from nnservice.errors import Cancelled, Error, InvalidArgument, Unsupported
from nnservice.model.signature import TensorSpec
from nnservice.numerics.elements import Array, ElementType

_infer = ov._pyopenvino.InferRequest.infer  # the Python class over it spends 10 µs on inputs that we do not pass


class Traits(NamedTuple):
    """What running a compiled model needs to know of its graph. It is stored as JSON."""

    in_place: bool  # each output is a node's result, appears once, and has a fixed shape
    serial: bool  # executions take turns on one stream
    refusals: Sequence[tuple[str, bool]]  # `guards.Refusal`s; with any, the last output says which applies
    finite: Sequence[tuple[int, bool, str]]  # `nan.InputCheck`s
    variables: Sequence[tuple[str, int, Sequence[int | str] | None]]  # the name, type and shape of each
    hidden_state: str


class Request:
    """An infer request. It runs one execution at a time, and still points to the arrays of the last."""

    def __init__(self, compiled: Any) -> None:
        self.handle = compiled.create_infer_request()
        self.states = {state.name: state for state in self.handle.query_state()}
        self.bound: object = None  # what stands for those arrays


class Program:
    """A compiled model, and the requests that are free to run it. Runs borrow those, so that they hold no memory."""

    def __init__(
        self,
        compiled: Any,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec],
        traits: Traits,
        backing: object,
    ) -> None:
        self.compiled, self.inputs, self.outputs, self.traits = compiled, inputs, outputs, traits
        self.backing = backing  # the compiled model points into it
        self.last = len(compiled.outputs) - 1
        self.variables = tuple(
            TensorSpec(name, ElementType(element), None if shape is None else tuple(shape), optional=True)
            for name, element, shape in traits.variables
        )
        self.idle: list[Request] = []  # grows to the number of executions that overlap

    def blame(self, error: Exception) -> Error:
        return run_failure(error, "OpenVINO", any(spec.can_be_wrong for spec in self.inputs), message(error))


class OpenVinoRun(Run):
    def __init__(self, program: Program, given: Sequence[Array | None], slots: Sequence[Slot]) -> None:
        inputs = [array for array in given[: len(program.inputs)] if array is not None]
        self._program, self._inputs, self._slots = program, inputs, slots
        self._carried = list(zip(program.variables, given[len(inputs) :], strict=False))
        self._request: Request | None = None  # while it runs
        self._cancelled, self._lock = False, threading.Lock()
        pairs = [*zip(program.inputs, inputs, strict=True), *self._carried]
        self._narrowed = [
            (spec, x) for spec, x in pairs if TYPE_NAMES[spec.type] in NARROWED and x is not None and x.size
        ]
        self._placed: list[Array] = []
        if program.traits.in_place:
            places = [slot(spec.fixed_shape or ()) for slot, spec in zip(slots, program.outputs, strict=False)]
            self._placed = [] if any(place is None for place in places) else places  # type: ignore[assignment]
        # OpenVINO shares only memory that it may write, so other inputs are copied for each execution.
        shared = all(x.flags.writeable and x.dtype != object for x in inputs)
        self._token = object() if shared and (self._placed or not program.traits.in_place) else None

    def __call__(self) -> Sequence[Array]:
        program = self._program
        self._check_inputs()
        try:
            try:
                request = program.idle.pop()
            except IndexError:
                request = Request(program.compiled)
            results = self._execute(request)
            refusal = int(request.handle.get_output_tensor(program.last).data[0]) if program.traits.refusals else 0
        except Exception as error:  # the request is dropped
            if self._cancelled:
                raise Cancelled("the execution was cancelled") from None
            raise program.blame(error) from None
        with self._lock:  # so that a late cancellation cannot reach the request's next execution
            self._request = None
        if not self._cancelled:
            program.idle.append(request)
        if refusal:
            text, invalid = program.traits.refusals[refusal - 1]
            raise InvalidArgument(f"{BAD_INPUTS}: {text}") if invalid else Unsupported(text)
        return results

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if self._request is not None:
                self._request.handle.cancel()

    def _check_inputs(self) -> None:
        for spec, array in self._narrowed:
            if array.max() > INT32.high or array.min() < INT32.low:
                raise Unsupported(
                    f"input {spec.name!r} has values beyond int32, in which OpenVINO computes, or near its ends"
                )
        for position, infinite, operation in self._program.traits.finite:
            array = self._inputs[position]
            if not np.isfinite(array).all() and (infinite or np.isnan(array).any()):
                name, what = self._program.inputs[position].name, "NaN" if np.isnan(array).any() else "an infinity"
                raise Unsupported(f"input {name!r} holds {what}, and OpenVINO's {operation} turns NaN into a number")

    def _execute(self, request: Request) -> Sequence[Array]:
        program, handle, placed = self._program, request.handle, self._placed
        if self._token is None or request.bound is not self._token:
            feeds = [part for x in self._inputs for part in _feed(x)]  # they must outlive the execution
            for index, array in enumerate(feeds):
                handle.set_input_tensor(index, _tensor(array))
            if program.traits.in_place:
                placed = placed or [np.empty(spec.fixed_shape or (), spec.type.dtype) for spec in program.outputs]
                for index, array in enumerate(placed):
                    handle.set_output_tensor(index, _tensor(array))
            request.bound = self._token
        for state in request.states.values():
            state.reset()
        for spec, value in self._carried:
            if value is not None:
                request.states[spec.name].state = ov.Tensor(value)  # a copy, which OpenVINO may keep
        self._request = request
        if self._cancelled:
            raise InterruptedError
        _infer(handle, {}, True, False)
        results = placed or self._collect(handle)
        if self._carried:
            return [*results, *(request.states[s.name].state.data.astype(s.type.dtype) for s, _ in self._carried)]
        return results

    def _collect(self, handle: Any) -> list[Array]:
        """Copies, since another run may have the request next."""
        parts, results = (handle.get_output_tensor(index).data for index in itertools.count()), []
        for index, spec in enumerate(self._program.outputs):
            if spec.type is ElementType.STRING:
                results.append(strings.join([next(parts) for _ in range(3)]))
                continue
            found = next(parts).view(spec.type.dtype)
            place = self._slots[index](found.shape) if self._slots else None
            results.append(np.empty_like(found) if place is None else place)
            results[-1][...] = found
        return results


def _feed(array: Array) -> list[Array]:
    return strings.split(array) if array.dtype == object else [array if array.flags.writeable else array.copy()]


def _tensor(array: Array) -> Any:
    element, shape = getattr(ov.Type, TYPE_NAMES[ElementType.of(array.dtype)]), ov.Shape(array.shape)
    return ov.Tensor(array.reshape(-1).view(np.uint8), shape, element) if array.size else ov.Tensor(element, shape)
