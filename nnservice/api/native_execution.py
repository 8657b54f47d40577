"""Execute and ExecuteStream: from a request to the relay, and from its layout to a reply."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from time import monotonic
from typing import NamedTuple

from nnservice.api.native_plan import Plan
from nnservice.channel import outline
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.old_burst import DEFAULT_OPTIONS, RunOptions, until
from nnservice.channel.old_layout import Layout
from nnservice.channel.outline import Outline, Outlines
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import Lease
from nnservice.daemon.prepared import Prepared
from nnservice.errors import InvalidArgument, LeaseLost, ResourceExhausted, UnknownModel
from nnservice.memory.sealed import CHUNK
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2

_MAX_MESSAGE = (2 << 30) - (1 << 20)

Steps = Iterator[service_pb2.StreamRequest]


def require(lease: Lease | None) -> Lease:
    if lease is None:
        raise LeaseLost(
            "this daemon knows no such lease: none was sent, it has ended, the daemon has restarted, "
            "or its pools and buffers are in another replica"
        )
    return lease


class _Habit(NamedTuple):
    """A small request that has come on a stream, and its reply for as long as the worker's stays the same."""

    plan: Plan
    worker_reply: bytes
    reply: Outline


class Executions:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._nobody = Lease(daemon.settings)
        self._habits = Outlines[_Habit]()

    def answer(
        self, request: service_pb2.ExecuteRequest, lease: Lease | None, deadline: float | None, cancel: Cancellation
    ) -> pb.Result:
        if any(argument.HasField("streamed") for argument in request.inputs):
            raise InvalidArgument("streamed inputs need ExecuteStream")
        with ExitStack() as stack:
            plan, layout = self._enter(stack, request, iter(()), lease, deadline, cancel)
            result, outputs = plan.result(layout), plan.data(layout)
            if sum(map(len, outputs)) > _MAX_MESSAGE:
                raise ResourceExhausted("the outputs do not fit in one message; use ExecuteStream")
            for output, memory in zip(result.outputs, outputs, strict=True):
                output.data = bytes(memory)
            return result

    def stream(
        self,
        request: service_pb2.ExecuteRequest,
        steps: Steps,
        lease: Lease | None,
        deadline: float | None,
        cancel: Cancellation,
    ) -> Iterator[service_pb2.StreamReply]:
        with ExitStack() as stack:
            plan, layout = self._enter(stack, request, steps, lease, deadline, cancel)
            if not request.HasField("control") and not any(given.streamed for given in request.inputs):
                self._remember(request, plan, layout)
            yield from _replies(plan, layout)

    def repeat(
        self, step: bytes, lease: Lease | None, deadline: float | None, cancel: Cancellation
    ) -> Sequence[bytes | service_pb2.StreamReply]:
        """The replies to a step that differs from an earlier one only in its data, and none to any other."""
        if known := self._habits.recognise(step):
            (plan, worker_reply, reply), tensors = known
            with self._daemon.admit():
                try:
                    if (model := self._daemon.models.find(plan.model)).signature is plan.signature:
                        with self._run(model, plan, list(zip(tensors)), lease, until(deadline), cancel) as layout:
                            if layout.reply == worker_reply:
                                return [reply.fill(plan.data(layout))]
                            return list(_replies(plan, layout))
                except UnknownModel:
                    pass  # its name may have a new version
        return ()

    def _remember(self, request: service_pb2.ExecuteRequest, plan: Plan, layout: Layout) -> None:
        if layout.staged_bytes <= outline.LARGEST and request.ByteSize() <= outline.LARGEST:
            lengths = list(map(len, plan.data(layout)))
            habit = _Habit(plan, layout.reply, outline.of_result(plan.result(layout), lengths))
            self._habits.remember(outline.of_request(request), habit)

    def _enter(
        self,
        stack: ExitStack,
        request: service_pb2.ExecuteRequest,
        steps: Steps,
        lease: Lease | None,
        deadline: float | None,
        cancel: Cancellation,
    ) -> tuple[Plan, Layout]:
        """A request by name follows its model to a new version, unless its streamed inputs have been used up."""
        stack.enter_context(self._daemon.admit())
        data = [_chunks(steps, given.streamed) if given.streamed else [given.data] for given in request.inputs]
        while True:
            try:
                model = self._daemon.models.find(request.model)
                plan, terms = Plan(request, model.signature), _terms(request.control, deadline)
                return plan, stack.enter_context(self._run(model, plan, data, lease, terms, cancel))
            except UnknownModel:
                if request.model not in self._daemon.models.names or any(given.streamed for given in request.inputs):
                    raise

    def _run(
        self,
        model: Prepared,
        plan: Plan,
        data: Sequence[Iterable[bytes]],
        lease: Lease | None,
        terms: RunOptions,
        cancel: Cancellation,
    ) -> AbstractContextManager[Layout]:
        return self._daemon.relay.execute(
            model,
            plan.inputs,
            plan.outputs,
            [None if source is None else data[source] for source in plan.sources],
            lease=require(lease) if plan.names_pools else lease,
            terms=terms,
            nice=(lease or self._nobody).nice(plan.priority),
            cancellation=cancel,
        )


def _replies(plan: Plan, layout: Layout) -> Iterator[service_pb2.StreamReply]:
    result, large = plan.result(layout), []
    for output, memory in zip(result.outputs, plan.data(layout), strict=True):
        if len(memory) <= outline.LARGEST:
            output.data = bytes(memory)
        else:
            large.append(memory)
    yield service_pb2.StreamReply(result=result)
    for memory in large:
        for at in range(0, len(memory), CHUNK):
            yield service_pb2.StreamReply(data=bytes(memory[at : at + CHUNK]))


def _chunks(steps: Steps, length: int) -> Iterator[bytes]:
    while length > 0 and (step := next(steps, None)) and step.HasField("data"):
        data = step.data
        length -= len(data)
        yield data


def _terms(control: pb.Control, deadline: float | None) -> RunOptions:
    if control.alone or control.fenced:
        raise InvalidArgument("`alone` and `fenced` are for burst channels only")
    if control.timeout_ns:
        deadline = min(monotonic() + control.timeout_ns / 1e9, deadline or float("inf"))
    terms = RunOptions(deadline, control.loop_timeout_ns / 1e9 or None, control.measure, control.bind_only)
    return DEFAULT_OPTIONS if terms == DEFAULT_OPTIONS else terms
