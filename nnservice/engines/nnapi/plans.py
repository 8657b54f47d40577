"""Stages compiled for an engine, each for one set of shapes and shape-deciding values."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx

from nnservice.engines.interface import Options, Run, Session, Slot, nowhere
from nnservice.engines.limits import return_free_memory
from nnservice.errors import Cancelled, InvalidArgument, InvalidModel
from nnservice.numerics.elements import Array, Shape
from nnservice.ops import Program, Stage
from nnservice.ops.call import Values
from nnservice.ops.value import Value

OpenOnnx: TypeAlias = Callable[[onnx.ModelProto, Options], Session]
Arrays: TypeAlias = Mapping[int, Array | None]
"""By operand number. None is omitted."""

MAX_SPECIALIZED = 32
"""Plans that one model keeps for shapes and values that came with requests, beyond one for each stage."""
_SPECIALIZED_BYTES = 256 << 20  # each has its own copy of the weights, so a large model keeps fewer


@dataclass(frozen=True)
class Plan:
    session: Session | None
    inputs: Sequence[int | Array]
    outputs: Sequence[int]
    constants: Mapping[int, Array]
    borrowers: "weakref.WeakSet[BorrowedRun]" = field(default_factory=weakref.WeakSet, compare=False)

    def feed(self, arrays: Arrays) -> list[Array]:
        given = (arrays[source] if isinstance(source, int) else source for source in self.inputs)
        return [array.view(np.uint8) if array.dtype == np.bool_ else array for array in given if array is not None]

    def bind(self, arrays: Arrays, slots: Mapping[int, Slot]) -> Run | None:
        wanted = [slots.get(number, nowhere) for number in self.outputs]
        return self.session.bind(self.feed(arrays), wanted) if self.session else None


class Key(NamedTuple):
    stage: Stage
    shapes: tuple[Shape | None, ...]
    values: tuple[bytes | None, ...] = ()

    @staticmethod
    def of(stage: Stage, arrays: Arrays) -> "Key":
        shapes = tuple(None if (array := arrays[number]) is None else array.shape for number in stage.inputs)
        return Key(stage, shapes, tuple(None if (a := arrays[n]) is None else a.tobytes() for n in stage.static))


class Plans:
    """Those that the model itself decides are made at once and kept; the rest come and go with requests."""

    def __init__(self, programs: Sequence[Program], options: Options, open_onnx: OpenOnnx) -> None:
        self.programs, self._options, self._open_onnx = programs, options, open_onnx
        self.foreseen: dict[Key, Plan] = {}
        self._specialized: OrderedDict[Key, Plan] = OrderedDict()
        self._lock = threading.Lock()
        weights = sum(value.array.nbytes for each in programs for value in each.constants.values() if value)
        # One request may need a plan for every stage, and must not push out its own.
        stages = sum(len(each.stages) for each in programs)
        self._capacity = stages + max(1, min(MAX_SPECIALIZED, _SPECIALIZED_BYTES // max(weights, 1)))

    def prepare(self) -> None:
        for program in self.programs:
            for stage in program.stages:
                if stage.foreseen and not stage.is_kernel:
                    inputs = {number: program.shaped[number] for number in stage.inputs}
                    key = Key(stage, tuple(value.shape for value in inputs.values()))
                    self.foreseen[key] = self._compile(program, stage, inputs, InvalidModel)

    def with_threads(self, threads: int) -> "Plans | None":
        other = Plans(self.programs, replace(self._options, threads=threads), self._open_onnx)
        for key, plan in self.foreseen.items():
            session = plan.session and plan.session.with_threads(threads)
            if plan.session and not session:
                return None
            other.foreseen[key] = replace(plan, session=session)
        return other

    def sessions(self) -> list[Session]:
        with self._lock:
            return [plan.session for plan in (*self.foreseen.values(), *self._specialized.values()) if plan.session]

    def get(self, program: Program, stage: Stage, arrays: Arrays) -> Plan:
        if stage.static:
            # The client can write its pool at any time, and a plan must be the one that its key describes.
            arrays = {n: a.copy() if (a := arrays[n]) is not None and n in stage.static else a for n in stage.inputs}
        key = Key.of(stage, arrays)
        if plan := self.foreseen.get(key):
            return plan
        with self._lock:
            if plan := self._specialized.get(key):
                self._specialized.move_to_end(key)
                return plan
        plan = self._compile(program, stage, values_of(program, stage, arrays), InvalidArgument)
        with self._lock:
            self._specialized[key] = plan
            if full := len(self._specialized) > self._capacity:
                for borrower in self._specialized.popitem(last=False)[1].borrowers:
                    borrower.run = None
        if full:
            return_free_memory()  # each thread has a heap of its own, and the next plan may be made in another
        return plan

    def lend(self, plan: Plan, borrower: "BorrowedRun", run: Run | None) -> None:
        """Let the borrower keep a run of the plan for as long as the plan is kept here."""
        with self._lock:
            if any(plan is kept for kept in self._specialized.values()):
                plan.borrowers.add(borrower)
                borrower.run = run

    def _compile(self, program: Program, stage: Stage, inputs: Values, error: type[InvalidArgument]) -> Plan:
        lowered = stage.lower(program.constants, inputs, error)
        session = self._open_onnx(lowered.model, self._options) if lowered.model else None
        return Plan(session, lowered.inputs, lowered.outputs, lowered.constants)


class BorrowedRun(Run):
    """Runs a plan that was made for a request's shapes, without keeping it alive. Once it is evicted, binds anew."""

    def __init__(self, plans: Plans, stage: Stage, arrays: Arrays, slots: Mapping[int, Slot]) -> None:
        self._plans, self._stage, self._arrays, self._slots = plans, stage, arrays, slots
        self.run: Run | None = None
        self._running: Run | None = None
        self._cancelled = False

    def __call__(self) -> Sequence[Array]:
        self._running = run = self.run or self._bind()
        try:
            if self._cancelled:  # perhaps too early to find this run
                raise Cancelled("the execution was cancelled")
            return run() if run else ()
        finally:
            self._running = None

    def cancel(self) -> None:
        self._cancelled = True
        if running := self._running:
            running.cancel()

    def _bind(self) -> Run | None:
        plan = self._plans.get(self._plans.programs[0], self._stage, self._arrays)
        run = plan.bind(self._arrays, self._slots)
        self._plans.lend(plan, self, run)
        return run


def values_of(program: Program, stage: Stage, arrays: Arrays) -> dict[int, Value | None]:
    """The stage's inputs, with the data that a kernel needs or that a lowering may depend on."""
    values = dict[int, Value | None]()
    for number in stage.inputs:
        array = arrays[number]
        data = array if stage.is_kernel or stage.folds or number in stage.static else None
        values[number] = None if array is None else Value.of(program.graph.operands[number], number, array.shape, data)
    return values
