"""An NNAPI model as a session."""

from collections.abc import Iterator, Sequence
from typing import Any

from nnservice.engines.interface import DEFAULT_LOOP_TIMEOUT, Node, Options, Run, Session, Slot, Support
from nnservice.engines.nnapi.execution import Execution, Profile
from nnservice.engines.nnapi.plans import BorrowedRun, OpenOnnx, Plan, Plans
from nnservice.model import Model
from nnservice.model.validation import validate
from nnservice.numerics.elements import Array
from nnservice.ops import Program, Stage


def _programs(model: Model, options: Options) -> list[Program]:
    validate(model, options.max_tensor_bytes)
    return [Program(model, index, options.max_tensor_bytes) for index in range(len(model.subgraphs))]


def open_nnapi(model: Model, options: Options, open_onnx: OpenOnnx) -> Session:
    plans = Plans(_programs(model, options), options, open_onnx)
    plans.prepare()
    return NnapiSession(model, plans, options.engine or "onnxruntime")


def supported_nnapi(model: Model, options: Options) -> list[Support]:
    """Every valid operation is supported, and an invalid one is an error."""
    _programs(model, options)
    return [Support(str(operation.type), True) for operation in model.main.operations]


class NnapiSession(Session):
    def __init__(self, model: Model, plans: Plans, engine: str) -> None:
        self._model, self._plans, self._main = model, plans, plans.programs[0]
        self.inputs, self.outputs = model.inputs, model.outputs
        segments = plans.sessions()
        telling = next((session for session in segments if session.reason), segments[0] if segments else None)
        self.engine, self.reason = (telling.engine, telling.reason) if telling else (engine, "")
        self.warnings = tuple(dict.fromkeys(warning for session in segments for warning in session.warnings))

    def bind(
        self, inputs: Sequence[Array | None], outputs: Sequence[Slot], loop_timeout: float = DEFAULT_LOOP_TIMEOUT
    ) -> Run:
        graph, (stage, *others) = self._main.graph, self._main.stages
        if not (others or stage.is_kernel or stage.static):
            arrays = dict(zip(graph.inputs, inputs, strict=True))
            plan = self._plans.get(self._main, stage, arrays)
            if plan.session and not plan.constants:
                slots = dict(zip(graph.outputs, outputs, strict=True))
                kept = any(plan is each for each in self._plans.foreseen.values())
                return (kept and plan.bind(arrays, slots)) or BorrowedRun(self._plans, stage, arrays, slots)
        return Execution(self._plans, inputs, outputs, loop_timeout)

    def with_threads(self, threads: int) -> Session | None:
        plans = self._plans.with_threads(threads)
        return NnapiSession(self._model, plans, self.engine) if plans else None

    def trim(self) -> None:
        for session in self._plans.sessions():
            session.trim()

    def optimized(self) -> list[Node]:
        """A stage that waits for a request's shapes or values is shown as its NNAPI operations, as kernels are."""
        plans = {key.stage: plan for key, plan in self._plans.foreseen.items()}
        stages = (stage for program in self._plans.programs for stage in program.stages)
        return [node for stage in stages for node in _nodes(stage, plans.get(stage))]

    def profile(self, inputs: Sequence[Array | None], runs: int) -> list[dict[str, Any]]:
        return Profile(self._plans, inputs, runs).events()


def _nodes(stage: Stage, plan: Plan | None) -> Iterator[Node]:
    if plan is None:
        for call in stage.calls:
            inputs, outputs = (tuple(f"operand{slot.number}" for slot in side) for side in (call.inputs, call.outputs))
            yield Node(str(call.declaration.op), inputs, outputs)
    elif plan.session:
        yield from plan.session.optimized()
