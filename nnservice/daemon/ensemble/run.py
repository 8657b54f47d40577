"""One request to an ensemble: start each step when its inputs are there, and answer when the last has ended."""

from dataclasses import dataclass
from time import monotonic

from nnservice.channel.wire import OMITTED, Argument, Rounding, pack_error, unpack_error
from nnservice.daemon.declared import fitted
from nnservice.daemon.ensemble.plan import EnsemblePlan, Step
from nnservice.daemon.request import Description, InferenceRequest, Place, SequenceStep, Tensor
from nnservice.errors import Cancelled, Error
from nnservice.v1 import execution_pb2 as pb


@dataclass(eq=False)
class _Written:
    """A tensor that a step wrote. The same object stands for it for as long as the step's result stays the same."""

    argument: Argument
    memory: memoryview | None
    """None if it lies in the caller's pool."""
    insufficient: bool


class EnsembleRun:
    def __init__(self, request: InferenceRequest, plan: EnsemblePlan) -> None:
        self.request, self.plan = request, plan
        self.arguments = dict(zip(plan.input_names, request.layout.input_arguments, strict=True))
        """Where each tensor lies that is there so far."""
        self._written: dict[str, _Written] = {}
        self._ended: dict[Step, int] = {}  # of the steps that each waits for
        self._open = 1  # the steps in progress, and `start`
        self._error: Exception | None = None
        self._shortage: pb.Error | None = None
        self._steps: list[InferenceRequest] = []

    def start(self) -> None:
        self.request.steps = self._steps
        if not self.plan.options.bind_only:
            for step in self.plan.first_steps:
                self._launch(step)
        self._close_one()

    def succeeded(self, request: "StepRequest") -> None:
        layout = request.layout
        if layout.response is None:
            layout.response = _outputs_of(request)
        longest = round((monotonic() - request.began) * 1e9)  # whatever its worker says
        self.request.queue_ns += min(request.queue_ns, longest)
        self.request.engine_ns += min(request.engine_ns, longest)
        for name, written in layout.response:
            self._written[name], self.arguments[name] = written, written.argument
        if layout.insufficient:  # the other branches go on, so that the caller learns their sizes too
            self._shortage = layout.result.error
        else:
            for follower in request.step.followers:
                ended = self._ended[follower] = self._ended.get(follower, 0) + 1
                if ended == follower.waits_for:
                    self._launch(follower)
        self._close_one()

    def failed(self, request: "StepRequest", error: Exception) -> None:
        self._steps.remove(request)
        if self._error is None:
            packed = pack_error(error)
            packed.message = f"step {request.step.model!r}: {packed.message}"
            self._error = unpack_error(packed)
            for other in self._steps.copy():
                other.cancel()
        self._close_one()

    def _launch(self, step: Step) -> None:
        if self.request.cancelled and self._error is None:
            self._error = Cancelled("the execution was cancelled")
        if self._error is None:
            self._open += 1
            self._steps.append(request := StepRequest(self, step))
            self.request.inference.start(request)

    def _close_one(self) -> None:
        """The request ends only when no worker can write its outputs any more."""
        self._open -= 1
        if not self._open:
            if self._error is None:
                self._show()
            self._steps = []  # they refer to this run, and a cycle would keep the request's message alive
            self.request.finished(self._error)

    def _show(self) -> None:
        """Give the request's layout a result, as a worker would."""
        plan, layout = self.plan, self.request.layout
        written = [self._written.get(name) for name in plan.wanted]
        if plan.shown.get(layout) == written and not plan.options.measure:
            return
        result, memories, arguments = pb.Result(error=self._shortage), list[memoryview | None](), list[Argument]()
        for spec in () if plan.options.bind_only else plan.signature.outputs:
            output = result.outputs.add()
            tensor = self._written.get(spec.name) if spec.name in plan.wanted else None
            if tensor:
                if tensor.argument.type != plan.wanted[spec.name].type:
                    self._error = Error(
                        f"output {spec.name!r} is {spec}, but its step now gives {tensor.argument.type}"
                    )
                    return
                output.shape.extend(fitted(spec, tensor.argument.shape))
                output.type, output.length = tensor.argument.type.value, tensor.argument.length  # type: ignore[assignment]
                output.insufficient = tensor.insufficient
            memories.append(tensor.memory if tensor else None)
            arguments.append(tensor.argument if tensor else Argument(spec.type, pool=OMITTED))
        if plan.options.measure:
            result.timing.driver_ns = round((monotonic() - self.request.began) * 1e9)
            result.timing.engine_ns, result.timing.queue_ns = self.request.engine_ns, self.request.queue_ns
        layout.expect(result)
        layout.outputs, layout.output_arguments = memories, arguments
        plan.shown[layout] = written


class StepRequest(InferenceRequest):
    """The places of its inputs are its key. They recur, because layouts do, and so its plan is usually cached."""

    data = ()
    weight = 0

    def __init__(self, run: EnsembleRun, step: Step) -> None:
        whole = run.request
        self._run, self.step, self.ensemble = run, step, run.plan.relay
        self.caller, self.id, self.deadline = whole.caller, whole.id, whole.options.deadline
        self.key = (step, *map(run.arguments.__getitem__, step.inputs.values()))
        if isinstance(whole.step_of, SequenceStep):
            self.step_of = whole.step_of._replace(model=step.model, version=step.version)

    def describe(self) -> Description:
        plan, step, inputs, outputs = self._run.plan, self.step, [], []
        for own, name in step.inputs.items():
            given = self._run.arguments[name]
            rounding = given.rounding or (Rounding() if name in plan.converted else None)
            inputs.append(_tensor(own, given._replace(rounding=rounding))._replace(omitted=given.pool == OMITTED))
        for own, name in step.outputs.items():
            tensor = _tensor(own, plan.wanted[name]) if name in plan.wanted else Tensor(own)
            outputs.append(tensor if name in plan.converted else tensor._replace(type=None))
        whole = plan.description
        nice = 0 if whole.level else plan.options.nice
        return Description(
            step.model,
            inputs,
            outputs,
            step.version,
            nice,
            loop_timeout=whole.loop_timeout,
            served=True,
            level=whole.level,
        )

    def header(self, name: bytes) -> bytes | None:
        return self._run.request.header(name)

    def respond(self) -> None:
        self._run.succeeded(self)

    def fail(self, error: Exception) -> None:
        self._run.failed(self, error)


def _tensor(name: str, argument: Argument) -> Tensor:
    place = Place(argument.pool, argument.offset) if argument.pool > OMITTED else None
    return Tensor(name, argument.type, argument.shape, argument.length, place, argument.rounding)


def _outputs_of(request: StepRequest) -> list[tuple[str, _Written]]:
    layout, declared, outputs = request.layout, request.plan.declared, []
    assert declared
    for (spec, _), name in zip(declared.wanted, request.step.outputs.values(), strict=True):
        result, placed = layout.result.outputs[spec.index], layout.output_arguments[spec.index]
        shape = tuple(result.shape) if layout.insufficient else spec.from_model(tuple(result.shape))
        argument = Argument(placed.type, shape, result.length, placed.pool, placed.offset)
        outputs.append((name, _Written(argument, layout.outputs[spec.index], result.insufficient)))
    return outputs
