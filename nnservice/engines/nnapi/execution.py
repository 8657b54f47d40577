"""Running a model stage by stage."""

import math
import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Run, Session, Slot, nowhere
from nnservice.engines.nnapi.plans import Arrays, Plan, Plans, values_of
from nnservice.engines.trace import trace_event
from nnservice.errors import Cancelled, InvalidArgument, MissedDeadline
from nnservice.numerics.elements import Array
from nnservice.ops import Program, Stage
from nnservice.ops.call import fits

_WORTH_COPYING = 1 << 16  # bytes, in and out together


class _Repeated(Run):
    """A small segment in a loop, bound once to arrays of its own: copying through them costs less than binding."""

    def __init__(self, plan: Plan, session: Session, inputs: Sequence[Array]) -> None:
        self.plan, self.inputs = plan, [np.empty_like(array, order="C") for array in inputs]
        self._run = session.bind(self.inputs, [partial(np.empty, dtype=spec.type.dtype) for spec in session.outputs])

    def __call__(self) -> Sequence[Array]:
        return [array.copy() for array in self._run()]

    def cancel(self) -> None:
        self._run.cancel()


class Execution(Run):
    """Also the `Runtime` of the kernels in it."""

    def __init__(self, plans: Plans, inputs: Sequence[Array | None], slots: Sequence[Slot], loop_timeout: float):
        self._plans, self._inputs, self._loop_timeout = plans, inputs, loop_timeout
        self._slots = dict(zip(plans.programs[0].graph.outputs, slots, strict=True))
        self._deadline = math.inf
        self._cancelled = False
        self._running: Run | None = None
        self._repeated: dict[Stage, _Repeated] = {}

    def __call__(self) -> Sequence[Array]:
        try:
            return self._run(self._plans.programs[0], self._inputs, self._slots)
        finally:
            self._running = None
            self._repeated.clear()

    def cancel(self) -> None:
        self._cancelled = True
        if running := self._running:
            running.cancel()

    def check(self) -> None:
        if self._cancelled:
            raise Cancelled("the execution was cancelled")
        if time.monotonic() > self._deadline:
            raise MissedDeadline(f"a WHILE loop ran past its timeout of {self._loop_timeout:g} s")

    @contextmanager
    def loop(self) -> Iterator[None]:
        outer = self._deadline
        self._deadline = min(outer, time.monotonic() + self._loop_timeout)
        try:
            yield
        finally:
            self._deadline = outer

    def call(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        program = self._plans.programs[subgraph]
        for position, (number, array) in enumerate(zip(program.graph.inputs, inputs, strict=True)):
            if not fits(operand := program.graph.operands[number], array.shape):
                where = f"subgraph {subgraph}, input {position} (operand {number})"
                raise InvalidArgument(f"{where}: is declared as {operand}, but is given shape {list(array.shape)}")
        return self._run(program, inputs, {})

    def _run(self, program: Program, inputs: Sequence[Array | None], slots: Mapping[int, Slot]) -> list[Array]:
        arrays = dict(zip(program.graph.inputs, inputs, strict=True))
        for stage in program.stages:
            self.check()
            if stage.is_kernel or stage.folds:
                arrays.update(self._kernel(program, stage, arrays))
            else:
                plan = self._plans.get(program, stage, arrays)
                arrays.update(plan.constants)
                arrays.update(zip(plan.outputs, self._segment(stage, plan, arrays, slots), strict=True))
            for number in stage.spent:
                del arrays[number]
        return [array for number in program.graph.outputs if (array := arrays[number]) is not None]

    def _kernel(self, program: Program, stage: Stage, arrays: Arrays) -> dict[int, Array]:
        (call,), values = stage.calls, values_of(program, stage, arrays)
        if stage.folds:
            return stage.lower(program.constants, values, InvalidArgument).constants
        with call.located(InvalidArgument):
            return call.evaluate(ChainMap(values, program.constants), self)

    def _segment(self, stage: Stage, plan: Plan, arrays: Arrays, slots: Mapping[int, Slot]) -> Sequence[Array]:
        in_loop = self._deadline < math.inf
        self._running = run = (in_loop and self._repeat(stage, plan, arrays)) or plan.bind(arrays, slots)
        self.check()  # a cancellation may have come too early to find this run
        return run() if run else ()

    def _repeat(self, stage: Stage, plan: Plan, arrays: Arrays) -> Run | None:
        inputs, run = plan.feed(arrays), self._repeated.get(stage)
        if run is None or run.plan is not plan:
            if plan.session is None:
                return None
            sizes = [spec.type.nbytes(spec.fixed_shape or ()) for spec in plan.session.outputs]
            if sum(sizes) + sum(array.nbytes for array in inputs) > _WORTH_COPYING:
                return None
            run = self._repeated[stage] = _Repeated(plan, plan.session, inputs)
        for own, array in zip(run.inputs, inputs, strict=True):
            own[...] = array
        return run


class Profile(Execution):
    """One execution in which each stage of the main graph is timed on the inputs that it really gets."""

    def __init__(self, plans: Plans, inputs: Sequence[Array | None], runs: int) -> None:
        super().__init__(plans, inputs, [nowhere] * len(plans.programs[0].graph.outputs), DEFAULT_LOOP_TIMEOUT)
        self._runs = runs
        self._events: list[dict[str, Any]] = []
        self._end = 0.0  # in microseconds
        self._nested = False

    def events(self) -> list[dict[str, Any]]:
        self()
        return self._events

    def _kernel(self, program: Program, stage: Stage, arrays: Arrays) -> dict[int, Array]:
        if self._nested:
            return super()._kernel(program, stage, arrays)
        self._nested, name = True, str(stage.calls[0].declaration.op)
        for _ in range(max(self._runs, 1)):
            start = time.perf_counter()
            results = super()._kernel(program, stage, arrays)
            duration = (time.perf_counter() - start) * 1e6
            self._append([trace_event(name, name, 0, duration)])
        self._nested = False
        return results

    def _segment(self, stage: Stage, plan: Plan, arrays: Arrays, slots: Mapping[int, Slot]) -> Sequence[Array]:
        if plan.session and not self._nested:
            self._append(plan.session.profile(plan.feed(arrays), self._runs))
        return super()._segment(stage, plan, arrays, slots)

    def _append(self, events: Sequence[dict[str, Any]]) -> None:
        """After those so far, whatever clock they were timed by."""
        shift = self._end - min((event["ts"] for event in events), default=0)
        self._events += [{**event, "ts": event["ts"] + shift} for event in events]
        self._end = max((event["ts"] + shift + event.get("dur", 0) for event in events), default=self._end)
