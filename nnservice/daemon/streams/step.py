"""One step of a stream or a sequence: an ordinary request, with the state added to its inputs and outputs."""

from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from nnservice.channel.wire import OMITTED, Argument
from nnservice.daemon.background import spawn
from nnservice.daemon.quota import Charge
from nnservice.daemon.repository.served import Served
from nnservice.daemon.request import Description, InferenceRequest, NumberedStep, Place, SequenceStep, Tensor
from nnservice.daemon.streams.slot import Slot
from nnservice.daemon.streams.stream import Stream
from nnservice.errors import Cancelled, InvalidArgument, Unsupported
from nnservice.state.arena import NeedsMemory
from nnservice.state.holder import LARGEST_COPIED, size_of
from nnservice.state.pairs import ABSENT, Form

if TYPE_CHECKING:
    from nnservice.daemon.streams.table import StreamTable


class Step(InferenceRequest):
    """It runs in the place of an edge's request when that has its turn, and passes the outcome on."""

    stream: Stream | None = None
    """None for a request to an ensemble, which only keeps its order here. Its steps have the state."""
    _controls: Sequence[tuple[Tensor, bytes]] = ()
    _queued: Charge | None = None

    def __init__(self, table: "StreamTable", slot: Slot, request: InferenceRequest) -> None:
        self._table, self._slot, self._request, self.inference = table, slot, request, request.inference
        self.caller, self.deadline, self.id = request.caller, request.deadline, request.id
        self.step_of = request.step_of
        if request.streamed or request.ensemble:
            self.streamed, self.ensemble, self.weight = request.streamed, request.ensemble, request.weight
        request.proxy = self

    def enter(self) -> None:
        if self._slot.busy:
            try:
                self._queued = Charge(self.caller.user, (self._table.resources.limits.requests, self.weight))
            except Exception as error:
                self._end().fail(error)
            else:
                self._slot.wait(self._take_turn)
        else:
            self._slot.busy = True
            self._take_turn()

    def cancel(self) -> None:
        self.cancelled = True
        if self._queued and self._slot.withdraw(self._take_turn):
            self._queued.refund()
            self._end().fail(Cancelled("the execution was cancelled"))
        else:
            super().cancel()

    def describe(self) -> Description:
        return self._request.describe()

    def header(self, name: bytes) -> bytes | None:
        return self._request.header(name)

    def complete(self, description: Description) -> Description:
        if not self.stream:
            return description
        pairs, state = self.stream.host.pairs, self.stream.state
        inputs = _named(description.inputs, [spec.name for spec in pairs.step_inputs], "input")
        outputs = _named(description.outputs, [spec.name for spec in pairs.step_outputs], "output")
        if not outputs and not description.served:
            outputs = [Tensor(spec.name) for spec in pairs.step_outputs]
        for tensor in inputs:
            pairs.check_not_state(tensor.name)
        returned = {pairs.fed_by(tensor.name): tensor for tensor in outputs}
        for position, tensor in returned.items():
            if position is not None and (
                tensor.place or tensor.rounding or tensor.type not in (None, pairs.specs[position].type)
            ):
                raise Unsupported(f"output {tensor.name!r} is state, so it can only be returned inline, as it is")
        fed = pairs.fitted(state.inputs(), {tensor.name: tensor.shape for tensor in inputs})
        inputs += [self._tensor(spec.name, each) for spec, each in zip(pairs.specs, fed, strict=True)]
        inputs += [tensor for tensor, _ in self._controls]
        hidden = [
            self._tensor(pairs.signature.outputs[index].name, each)._replace(hidden=True)
            for position, (index, each) in enumerate(zip(pairs.outputs, state.outputs(), strict=True))
            if position not in returned
        ]
        return description._replace(inputs=inputs, outputs=[*outputs, *hidden], signature=pairs.signature)

    def respond(self) -> None:
        layout, stream = self.layout, self.stream
        if not stream or layout.insufficient or not layout.outputs:  # it has no outputs if it was only bound
            self._answer(committed=False)
            return
        form, written = stream.host.form_of(layout), [layout.outputs[index] for index in stream.host.pairs.outputs]
        if written and written[0] is None:
            stream.state.commit(form, None)
        elif size_of(form) <= LARGEST_COPIED:
            stream.at_once(stream.state.commit, form, [bytes(each or b"") for each in written])
        else:
            spawn(self._commit_large(stream, form, written))
            return
        self._answer(committed=True)

    def fail(self, error: Exception) -> None:
        if self.stream and self.stream is not self._slot.stream:  # so a start that fails leaves the old sequence
            self.stream.close()
        request = self._end()
        request.target = self.target
        self._slot.leave()
        request.fail(error)

    def _take_turn(self) -> None:
        if self._queued:
            self._queued.refund()
        try:
            step_of, slot = self.step_of, self._slot
            if type(step_of) is NumberedStep:
                self.stream = slot.require()
                if step_of.number:
                    slot.admit(step_of.number)
                    slot.go_back_to(step_of.after)
            elif type(step_of) is SequenceStep:
                self.stream = slot.stream if slot.stream and not step_of.start else self._table.start(self, step_of)
                if self.stream and (sequences := self.stream.host.sequences) and sequences.controls:
                    self._controls = sequences.control_inputs(step_of.id, step_of.start, step_of.end)
            self._prepare()
        except NeedsMemory:
            spawn(self._prepare_large())
        except Exception as error:
            self._refuse(error)
        else:
            self.inference.admit(self)

    def _prepare(self) -> None:
        """Add the state to the key and the data. Raises NeedsMemory if that takes more than a small copy."""
        request, stream = self._request, self.stream
        if self.cancelled:
            raise Cancelled("the execution was cancelled")
        self.key, self.key_size, self.data = request.key, request.key_size, request.data
        if stream:
            host, state = stream.host, stream.state
            if not stream.started:
                form, data = stream.initial()
                if size_of(form) > LARGEST_COPIED:
                    raise NeedsMemory
                stream.at_once(state.load, form, data)
            key = state.begin(state.now.half is not None and self._returns_state(stream))
            added: Sequence[Any] = state.now.data
            if added and ABSENT in state.now.form:
                added = [value for each, value in zip(state.now.form, added, strict=True) if each != ABSENT]
            if self._controls:
                added = [*added, *[value for _, value in self._controls]]
                key = key, *[len(value) for _, value in self._controls]
            self.key, self.data = (request.key, host, key), [*request.data, *added]
            self.pinned, self.largest_plan = host.target, state.largest_plan

    async def _prepare_large(self) -> None:
        stream = self.stream
        assert stream
        state = stream.state
        try:
            if not stream.started:
                await stream.in_time(state.load, *stream.initial())
            await stream.in_time(state.begin, self._returns_state(stream))
            self._prepare()
        except Exception as error:
            self._refuse(error)
        else:
            self.inference.admit(self)

    async def _commit_large(self, stream: Stream, form: Form, written: Sequence[memoryview | None]) -> None:
        try:
            await stream.in_time(stream.state.commit, form, written)
            self._answer(committed=True)
        except Exception as error:
            self.release()
            self.fail(error)

    def _answer(self, committed: bool) -> None:
        """If the edge cannot send the outputs, the step is taken back."""
        request, stream, slot, step_of = self._request, self.stream, self._slot, self.step_of
        request.plan, request.layout, request.target = self.plan, self.layout, self.target
        request.classified = self.classified
        request.began, request.queue_ns, request.engine_ns = self.began, self.queue_ns, self.engine_ns
        try:
            if self.cancelled:
                raise Cancelled("the execution was cancelled")
            request.respond()
        except Exception:
            if stream and committed:
                stream.state.undo()
            raise
        del self._request
        if stream and committed:
            if not stream.state.steady:
                stream.trim()
            if type(step_of) is NumberedStep:
                slot.applied(step_of.number)
            elif type(step_of) is SequenceStep:
                if stream is not slot.stream:
                    slot.replace(stream)
                    slot.idle_seconds = self._table.idle_seconds(stream)
                if step_of.end:
                    slot.replace(None)
        slot.leave()

    def _refuse(self, error: Exception) -> None:
        self.began = monotonic()
        self.inference.report_failure(self, error)

    def _end(self) -> InferenceRequest:
        request = self._request
        del self._request  # or the cycle would keep its message alive
        return request

    def _returns_state(self, stream: Stream) -> bool:
        target, wanted = stream.host.target, self.describe().outputs
        offered = target.interface.outputs if isinstance(target, Served) and type(self.step_of) is SequenceStep else ()
        return any(stream.host.pairs.fed_by(tensor.name) is not None for tensor in wanted or offered)

    def _tensor(self, name: str, argument: Argument) -> Tensor:
        assert self.stream
        place = Place(self.stream.host.find_pool(argument.pool), argument.offset) if argument.pool > OMITTED else None
        omitted = argument.pool == OMITTED
        return Tensor(name, None, argument.shape, argument.length, place, omitted=omitted, spills=argument.spills)


def _named(tensors: Sequence[Tensor], names: Sequence[str], role: str) -> list[Tensor]:
    """Without names, a step's tensors are the model's in their order, but for the state."""
    if not tensors or any(tensor.name for tensor in tensors):
        return list(tensors)
    if len(tensors) != len(names):
        raise InvalidArgument(f"the step has {len(tensors)} {role}s, but the model has {len(names)} besides its state")
    return [tensor._replace(name=name) for tensor, name in zip(tensors, names, strict=True)]
