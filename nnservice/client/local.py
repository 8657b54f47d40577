"""Executing through shared memory: on a burst channel for each blocking caller, and a pipeline for each event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nnservice.channel.burst import BurstClient
from nnservice.channel.layout import Layout
from nnservice.channel.options import RunOptions
from nnservice.channel.pipeline import Job, Pipeline
from nnservice.channel.plans import LARGEST_KEPT
from nnservice.channel.receiver import LONGEST_POLL
from nnservice.channel.staging import NeedsPool
from nnservice.client import background, loans
from nnservice.client.arguments import Plan, Request
from nnservice.client.link import PipelineLink, WorkerLink
from nnservice.client.reference import ModelRef
from nnservice.client.runner import Answer, Replaced, Runner
from nnservice.client.window import Window
from nnservice.errors import Error
from nnservice.numerics.elements import Array, ElementType, decode

_MAX_IDLE = 16
_QUICK_NS, _POLLS = 150_000, 3  # a lone run that was this quick is polled for, in this many turns of the loop
_MAX_IN_FLIGHT = 128
_COST_OF_ONE_CALL = 2 << 20  # a call with more staged bytes counts as several, so 256 MB are in flight at most


class _Job(Job):
    def __init__(self, plan: Plan, layout: Layout, options: RunOptions, ended: background.Pending) -> None:
        self.plan, self.layout, self.options, self.ended = plan, layout, options, ended
        self.error: Exception | None = None

    def finished(self, error: Exception | None) -> None:
        self.error, self.ended.stop = error, None
        self.ended.set_result(None)


class LoopPipeline(Pipeline):
    """One event loop's way to the worker."""

    def __init__(self, link: WorkerLink, window: Window) -> None:
        self._polling = PipelineLink(link)
        super().__init__(self._polling, link.staging)
        self.window, self._quick = window, False

    async def execute(self, plan: Plan, layout: Layout, options: RunOptions) -> None:
        job = _Job(plan, layout, options, ended := background.Pending())
        ended.stop = partial(self.cancel, job)
        self.submit(job)
        if self.window.used == 1 and self._quick:
            ended.get_loop().call_soon(self._poll_if_alone, ended, _POLLS)  # by then it has been sent
        await ended
        self._quick = job.engine_ns < _QUICK_NS and not layout.sleeps
        if job.error:
            try:
                raise job.error
            finally:
                job.error = None  # or the cycle through its traceback would keep the caller's handles alive

    def _poll_if_alone(self, ended: background.Pending, polls: int) -> None:
        if self.window.used == 1 and not ended.done() and not self._polling.poll() and polls > 1:
            ended.get_loop().call_soon(self._poll_if_alone, ended, polls - 1)


class LocalRunner(Runner):
    longest_poll = LONGEST_POLL

    def __init__(self, ref: ModelRef, durable: bool = False) -> None:
        super().__init__(ref, durable)
        self.link = WorkerLink(self)
        self._idle: list[BurstClient] = []
        self._pipelines: dict[asyncio.AbstractEventLoop, LoopPipeline] = {}

    def run(self, request: Request, options: RunOptions) -> Answer:
        plan, self.used = request.plan, True
        if loans.outstanding:
            loans.reclaim()
        try:
            layout = plan.take()
        except NeedsPool:
            layout = self.link.with_memory(plan.take, options.deadline)
        burst = self.take_burst()
        try:
            fill(layout, request.values)
            burst.execute(plan, layout, options)
            return self.collect(request, layout) if not options.bind_only else {}, layout.result
        finally:
            if not burst.pending:
                plan.give_back(layout)
            self.give_back(burst)

    def execute(self, plan: Plan, layout: Layout, options: RunOptions) -> None:
        """On a layout that the caller keeps."""
        burst = self.take_burst()
        try:
            burst.execute(plan, layout, options)
        finally:
            self.give_back(burst)

    async def execute_async(self, plan: Plan, layout: Layout, options: RunOptions) -> None:
        pipeline = self.pipeline()
        pipeline.window.used += 1  # so that the pipeline is not taken for idle
        try:
            await pipeline.execute(plan, layout, options)
        finally:
            pipeline.window.leave()

    async def run_async(self, request: Request, options: RunOptions) -> Answer:
        plan, self.used = request.plan, True
        pipeline = self.pipeline()
        window, cost = pipeline.window, 1 + plan.size // _COST_OF_ONE_CALL
        if not window.try_enter(cost):
            await window.wait_to_enter(options.deadline, cost)
        try:
            if loans.outstanding:
                loans.reclaim()
            try:
                layout = plan.take()
            except NeedsPool:
                layout = await background.within(options.deadline, pipeline.with_memory(plan.take))
            try:
                if layout.size > LARGEST_KEPT:  # copying it would hold up the loop
                    await background.in_thread(partial(fill, layout, request.values))
                else:
                    fill(layout, request.values)
                await pipeline.execute(plan, layout, options)
                if options.bind_only:
                    return {}, layout.result
                if layout.size > LARGEST_KEPT:
                    return await background.in_thread(partial(self.collect, request, layout)), layout.result
                return self.collect(request, layout), layout.result
            finally:
                plan.give_back(layout)
        finally:
            window.leave(cost)

    def collect(self, request: Request, layout: Layout, in_place: bool = False) -> dict[str, Any]:
        """The outputs by name: the caller's own, or views of the layout."""
        if layout.insufficient:
            self.describer.check_sufficient(layout.result)
        arrays: list[Array | None]
        if in_place:
            arrays = layout.output_arrays
        elif (
            layout.size > LARGEST_KEPT
            and (block := layout.output_block)
            and (pool := self.link.pools.get(block.pool.id))
        ):
            arrays = loans.lend(self.link.staging, layout, *pool)
        else:
            arrays = [None if array is None else array.copy() for array in layout.output_arrays]
        for index in request.plan.strings:
            arrays[index] = decode(layout.outputs[index] or b"", ElementType.STRING, layout.result.outputs[index].shape)
        return self.describer.name_outputs(request, layout.result, arrays)

    def take_burst(self) -> BurstClient:
        try:
            return self._idle.pop()
        except IndexError:
            return BurstClient(self.link, self.link.polls, self.longest_poll)

    def give_back(self, burst: BurstClient) -> None:
        self._idle.append(burst)
        if self.ended or len(self._idle) > _MAX_IDLE:  # checked last, since another thread may be ending it
            self._close_bursts(keep=0 if self.ended else _MAX_IDLE)

    def pipeline(self) -> LoopPipeline:
        """That of the running event loop."""
        loop = asyncio.get_running_loop()
        if (known := self._pipelines.get(loop)) is None:
            if self.ended:
                raise self.ended()
            window = Window(max(1, min(_MAX_IN_FLIGHT, self.connection.max_queue // 2)))
            self._pipelines[loop] = known = LoopPipeline(self.link, window)
        return known

    def retire(self, reason: Callable[[], Error] = Replaced) -> None:
        super().retire(reason)
        self._close_bursts(keep=0)
        self._close_pipelines(idle_only=False)

    async def close(self) -> None:
        self.link.cancel_all()
        await super().close()
        await asyncio.gather(*self.link.drop_pools(list(self.link.pools)))

    def close_idle_channels(self) -> None:
        self._close_bursts(keep=0)
        self._close_pipelines(idle_only=True)

    def sweep(self) -> None:
        if self.ended or not self.used:
            self._close_bursts(keep=0 if self.ended else 1)
        if self.ended or any(loop.is_closed() for loop in list(self._pipelines)):
            self._close_pipelines(idle_only=not self.ended)
        self.link.drop_pools(self.link.staging.sweep(everything=bool(self.ended)))
        super().sweep()

    def _is_empty(self) -> bool:
        return not self.link.pools

    def _close_bursts(self, keep: int) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > keep:
                self._idle.pop(0).close()

    def _close_pipelines(self, idle_only: bool) -> None:
        def close(loop: asyncio.AbstractEventLoop) -> None:
            if (pipeline := self._pipelines.get(loop)) and not (idle_only and pipeline.window.used):
                del self._pipelines[loop]
                pipeline.close((self.ended or Replaced)())

        for loop in list(self._pipelines):
            try:
                loop.call_soon_threadsafe(close, loop)
            except RuntimeError:  # the loop has closed
                with contextlib.suppress(RuntimeError):
                    self._pipelines.pop(loop).close(Replaced())


def fill(layout: Layout, values: Sequence[Any]) -> None:
    for array, memory, value in zip(layout.input_arrays, layout.inputs, values, strict=False):
        if array is not None:
            array[...] = value
        elif memory is not None:
            memory[:] = value
