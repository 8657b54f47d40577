"""An inference request's way through the daemon: admit it, plan it, stage its inputs, run it, and count it.

A small request takes this way without a task or a future: `start` is called as its message is read, and `finish` as
the worker's reply is. Whatever has to wait goes through `_stage`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable
from time import monotonic

import numpy as np

from nnservice.channel.layout import Layout
from nnservice.channel.plans import PlanCache
from nnservice.channel.staging import NeedsPool
from nnservice.daemon.background import in_thread, spawn
from nnservice.daemon.plan import LARGEST_COPY, Plan, clear
from nnservice.daemon.quota import Limits
from nnservice.daemon.request import InferenceRequest
from nnservice.daemon.request_log import RequestLog
from nnservice.daemon.shortage import shortage_or
from nnservice.errors import (
    Cancelled,
    InvalidArgument,
    MissedDeadline,
    NotFound,
    ResourceExhausted,
    Unavailable,
    UnknownModel,
)
from nnservice.numerics.elements import Bytes

_LARGEST_SORT = 8 << 10  # bytes of scores that may be ranked on the event loop


class Inference:
    def __init__(
        self,
        make_plan: Callable[[InferenceRequest], Plan],
        free_memory: Callable[[], None],
        limits: Limits,
        request_log: RequestLog,
        route_step: Callable[[InferenceRequest], bool],
    ) -> None:
        self._make_plan, self._free_memory, self._route_step = make_plan, free_memory, route_step
        self._requests, self._memory, self._log = limits.requests, limits.memory, request_log
        self.plans = PlanCache[Plan]()
        self.running: set[InferenceRequest] = set()
        """Those that have a plan, and have not finished."""
        self.closing = False

    def start(self, request: InferenceRequest) -> None:
        request.inference = self
        if not (request.step_of and self._route_step(request)):
            self.admit(request)

    def admit(self, request: InferenceRequest) -> None:
        request.began = monotonic()
        try:
            if self.closing and request.weight:
                raise Unavailable("the daemon is shutting down")
            self._requests.take(request.weight, request.caller.user)
        except (Unavailable, ResourceExhausted) as error:
            self.report_failure(request, error)
        else:
            self._send(request)

    def cancel(self, request: InferenceRequest) -> None:
        if request in self.running:
            request.plan.pipeline.cancel(request)
            if request.staging:
                request.staging.cancel()

    def finish(self, request: InferenceRequest, error: Exception | None) -> None:
        """The worker has answered, or never will."""
        self.running.discard(request)
        plan = request.plan
        if plan.buffers:
            _unlock_buffers(plan)
        if error is None:
            if plan.classifies and not request.classified:
                spawn(self._classify(request))
                return
            statistics, now = plan.target.statistics, monotonic()
            elapsed = now - request.began
            try:
                request.respond()
            except Exception as refusal:
                error = refusal
            else:
                statistics.last_request = now
                statistics.successes += 1
                statistics.rows += plan.rows
                statistics.success_seconds += elapsed
                statistics.queue_ns += request.queue_ns
                statistics.engine_ns += request.engine_ns
                if elapsed > self._log.threshold:
                    self._log.note(request, elapsed, None)
                return
        block = request.layout.output_block
        _recycle(request, [block.memory] if block else [])
        self._retry_or_fail(request, error)

    def release(self, request: InferenceRequest) -> None:
        """The edge has sent the outputs."""
        self._requests.give_back(request.weight, request.caller.user)
        if request.attributed:
            self._attribute(request, 0)
        _recycle(request, request.layout.outputs)

    def _send(self, request: InferenceRequest) -> None:
        layout = None
        try:
            plan = self.plans.get(key := (request.caller, request.key))
            if plan is None or plan.target.retired:
                plan = self._make_plan(request)
                plan.parsed = request.parsed
                if plan.size <= request.largest_plan:
                    self.plans.add(key, plan, request.key_size)
            request.plan, request.target, deadline = plan, plan.target, request.deadline
            if plan.timeout:
                deadline = min(request.began + plan.timeout, deadline or float("inf"))
            request.options = plan.options if deadline is None else plan.options._replace(deadline=deadline)
            if plan.immediate and not request.streamed:
                request.layout = layout = plan.take()
                inputs = layout.inputs
                for index, data in zip(plan.destinations, request.data):  # noqa: B905 - planned for this many
                    inputs[index][:] = data  # type: ignore[index, assignment]
        except NeedsPool:
            pass
        except Exception as error:
            if layout:
                request.plan.give_back(layout)
            self._requests.give_back(request.weight, request.caller.user)
            self.report_failure(request, error)
            return
        self.running.add(request)
        if layout is None:
            spawn(self._stage(request))
        else:
            request.plan.pipeline.submit(request)

    async def _stage(self, request: InferenceRequest) -> None:
        plan, layout = request.plan, None
        try:
            async with _interruptible(request):
                request.layout = layout = await self._take_layout(request)
                for index, data in zip(plan.destinations, request.data, strict=True):
                    memory = layout.inputs[index]
                    assert memory is not None
                    await (_receive(memory, data) if isinstance(data, AsyncIterable) else _copy(memory, data))
                await _lock_buffers(plan)
        except Exception as error:
            self.running.discard(request)
            if layout:
                plan.give_back(layout)
            self._retry_or_fail(request, error)
        else:
            plan.pipeline.submit(request)

    async def _classify(self, request: InferenceRequest) -> None:
        try:
            small = sum(map(len, filter(None, request.layout.outputs))) <= _LARGEST_SORT
            request.classified = request.outputs() if small else await in_thread(request.outputs)
        except Exception as error:
            self.finish(request, error)
        else:
            self.finish(request, None)

    async def _take_layout(self, request: InferenceRequest, may_retry: bool = True) -> Layout:
        plan, layout = request.plan, None
        try:
            layout = await plan.pipeline.with_memory(plan.take)
            self._attribute(request, layout.size)
            return layout
        except ResourceExhausted:
            if layout:
                plan.give_back(layout)
            self._free_memory()
            if not may_retry:
                raise
        return await self._take_layout(request, may_retry=False)

    def _attribute(self, request: InferenceRequest, size: int) -> None:
        self._memory.attribute(size - request.attributed, request.caller.user)
        request.attributed = size

    def _retry_or_fail(self, request: InferenceRequest, error: Exception) -> None:
        """This is the one place where a request follows a model, or a region, that was replaced under it."""
        self._attribute(request, 0)
        if isinstance(error, NotFound) and request.plan.outdated:
            if not (request.streamed or request.cancelled):
                self._send(request)
                return
            # The error itself would speak of the relay's lease and pool ids, which the caller never saw.
            if request.plan.target.retired:
                error = UnknownModel("the model was released or replaced before the request could run")
            else:
                error = NotFound("a pool or buffer was released before the request that names it could run")
        self._requests.give_back(request.weight, request.caller.user)
        self.report_failure(request, error)

    def report_failure(self, request: InferenceRequest, error: Exception) -> None:
        elapsed, error = monotonic() - request.began, shortage_or(error)
        if request.target:
            statistics = request.target.statistics
            statistics.last_request = request.began + elapsed
            statistics.failures += 1
            statistics.failure_seconds += elapsed
        self._log.note(request, elapsed, error)
        request.fail(error)


def _recycle(request: InferenceRequest, written: list[memoryview | None]) -> None:
    """Clear the outputs, and give the layout back to its plan."""
    plan, layout, steps = request.plan, request.layout, request.steps
    if steps is not None:  # the outputs of an ensemble lie in the layouts of its steps
        request.steps = None
        for step in steps:
            step.release()
        plan.give_back(layout)
    elif layout.size > LARGEST_COPY and sum(map(len, filter(None, written))) > LARGEST_COPY:
        spawn(in_thread(clear, written)).add_done_callback(lambda _: plan.give_back(layout))
    else:
        clear(written)
        plan.give_back(layout)


@contextlib.asynccontextmanager
async def _interruptible(request: InferenceRequest) -> AsyncIterator[None]:
    """No worker has the request yet, so its deadline and its cancellation are ours to act on."""
    deadline, request.staging = request.options.deadline, asyncio.current_task()
    try:
        if request.cancelled:
            raise asyncio.CancelledError
        async with asyncio.timeout(None if deadline is None else deadline - monotonic()):
            yield
    except asyncio.CancelledError:
        raise Cancelled("the execution was cancelled") from None
    except TimeoutError:
        raise MissedDeadline("the deadline passed before the request was served") from None
    finally:
        request.staging = None


async def _copy(memory: memoryview, data: Bytes) -> None:
    if len(memory) <= LARGEST_COPY:
        memory[:] = data
    else:
        await in_thread(np.copyto, np.frombuffer(memory, np.uint8), np.frombuffer(data, np.uint8))


async def _receive(memory: memoryview, chunks: AsyncIterable[Bytes]) -> None:
    at = 0
    async for chunk in chunks:
        if at + len(chunk) > len(memory):
            raise InvalidArgument(f"more bytes were sent than the {len(memory)} that an input was said to have")
        await _copy(memory[at : at + len(chunk)], chunk)
        at += len(chunk)
    if at != len(memory):
        raise InvalidArgument(f"only {at} of an input's {len(memory)} bytes were sent")


async def _lock_buffers(plan: Plan) -> None:
    """Wait for whoever still writes the plan's buffers, and hold all those that it writes or none. In one order."""
    with contextlib.ExitStack() as undo:
        for entry, written in sorted(plan.buffers.items(), key=lambda pair: pair[0].spec.id):
            await (entry.writing.acquire() if written else entry.await_writer())
            if written:
                undo.callback(entry.writing.release)
        undo.pop_all()


def _unlock_buffers(plan: Plan) -> None:
    for entry, written in plan.buffers.items():
        if written:
            entry.writing.release()
