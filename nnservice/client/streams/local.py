"""A stream that sends its steps straight to the worker. The daemon holds its model, and counts it and its state."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from nnservice.channel.options import RunOptions
from nnservice.channel.wire import STAGED, pack_order
from nnservice.client import background
from nnservice.client.arguments import Plan, Request, plans
from nnservice.client.connection import Descriptor
from nnservice.client.local import LocalRunner
from nnservice.client.reference import ModelRef
from nnservice.client.runner import Answer
from nnservice.client.streams.host import Backend, Host, PinnedRef, Values, Wait, state_lost
from nnservice.errors import Error
from nnservice.memory.pool import ASHMEM, Mapping, create_ashmem
from nnservice.numerics.elements import Array, ElementType, decode, encode
from nnservice.state.arena import Arena, NeedsMemory
from nnservice.state.holder import LARGEST_COPIED, Data, State, size_of
from nnservice.state.pairs import ABSENT, Form
from nnservice.v1 import execution_pb2
from nnservice.v1 import service_pb2 as pb

T = TypeVar("T")


class _StepRunner(LocalRunner):
    """It ends with the lease under which its streams were opened."""

    longest_poll = 60_000  # ns. Streams run for hours, and polling through a longer step would double its cost.

    def __init__(self, ref: ModelRef) -> None:
        super().__init__(ref)
        self._token = self.connection.token

    def check(self) -> None:
        if self._token != self.connection.token and not self.ended:
            self.retire()
        super().check()

    def retire(self, reason: Callable[[], Error] = state_lost) -> None:
        super().retire(reason)


class LocalHost(Host):
    def __init__(self, ref: ModelRef, info: pb.ModelInfo) -> None:
        super().__init__(ref, info)
        pairs = self.pairs
        self.runner = _StepRunner(PinnedRef(ref, info, pairs.signature))
        self.arena = Arena(lambda work: background.Operation(background.in_thread(work)))
        given = [index for index in range(len(pairs.signature.inputs)) if index not in pairs.inputs] + pairs.inputs
        self.order = [given.index(index) for index in range(len(given))]
        """For each of the model's inputs, its place in a list of a step's inputs and then the state."""
        self.strings = [position for position, spec in enumerate(pairs.specs) if spec.type is ElementType.STRING]

    def new_stream(self, id_: str) -> "LocalStream":
        return LocalStream(self, id_)

    def plan(self, step: Plan, state: State) -> Plan:
        """That of a step with its state. It returns each staged state tensor under the position of its pair."""
        pairs, outputs, returned = self.pairs, list(step.outputs), dict[Any, int](step.returned)
        shapes = {spec.name: each.shape for spec, each in zip(pairs.step_inputs, step.inputs, strict=True)}
        inputs = [*step.inputs, *pairs.fitted(state.inputs(), shapes)]
        for position, (index, argument) in enumerate(zip(pairs.outputs, state.outputs(), strict=True)):
            outputs[index], returned[position] = argument, index
        in_order = tuple(inputs[index] for index in self.order)
        return Plan(self.runner.describer.staging, pairs.signature, in_order, tuple(outputs), returned)

    async def add_pool(self, size: int) -> None:
        """Unless another stream has added one meanwhile."""
        known = len(self.arena.pools)
        async with self.connection.lock(self):
            if len(self.arena.pools) == known:
                file = Descriptor(create_ashmem(size, sparse=True))

                async def attempt() -> int:
                    self.runner.check()
                    spec = pb.Pool(kind=ASHMEM, size=size, byte_order=pack_order(sys.byteorder))
                    return await self.connection.register_pool(spec, file, durable=False)

                mapping = Mapping(file.fd, size, order=sys.byteorder)
                self.arena.add(await self.connection.retrying(attempt), mapping)

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*map(self.connection.release_pool, self.arena.pools))


class LocalStream(Backend):
    host: LocalHost

    def __init__(self, host: LocalHost, id_: str) -> None:
        super().__init__(host, id_)
        self._state = State(host.pairs, host.arena)

    def run(self, request: Request, options: RunOptions, wait: Wait) -> Answer:
        try:
            whole = self._with_state(request)
        except NeedsMemory:
            whole = wait(background.within(options.deadline, self._with_memory(partial(self._with_state, request))))
        answer = self.host.runner.run(whole, options)
        if rest := self._commit(request, *answer):
            with self._undone_on_failure():
                wait(rest)
        return answer

    async def run_async(self, request: Request, options: RunOptions) -> Answer:
        try:
            whole = self._with_state(request)
        except NeedsMemory:
            work = self._with_memory(partial(self._with_state, request))
            whole = await background.wait(background.within(options.deadline, work))
        answer = await self.host.runner.run_async(whole, options)
        if rest := self._commit(request, *answer):
            with self._undone_on_failure():
                await background.wait(rest)
        return answer

    async def load(self, values: Values) -> None:
        pairs = self.host.pairs
        arrays = [values[at] if at in values else pairs.default(at) for at in range(len(pairs.specs))]
        data = self._encoded([b"" if array is None else array for array in arrays])
        form = tuple(ABSENT if a is None else (a.shape, each.nbytes) for a, each in zip(arrays, data, strict=True))
        await self._store(self._state.load, form, data)

    async def read(self) -> dict[str, Array]:
        def copy() -> dict[str, Array]:
            return {self.host.pairs.specs[position].name: array.copy() for position, array in self._views().items()}

        return await background.in_thread(copy) if self._state.now.half else copy()

    async def fork(self) -> Self:
        host = self.host
        async with host.calls:
            info = await host.connection.retrying(
                partial(self._call, "ForkStream", pb.StreamId(id=self.id), pb.StreamInfo)
            )
        child = type(self)(host, info.id)
        try:
            child._state.steady = self._state.steady
            await child.load(self._views())
        except BaseException:
            background.Operation(child.close())
            raise
        return child

    async def close(self) -> None:
        self._state.free()
        await super().close()

    def _with_state(self, request: Request) -> Request:
        """Raises NeedsMemory."""
        host, state, step = self.host, self._state, request.plan
        staged = state.now.half is not None and any(step.outputs[index].pool == STAGED for index in host.pairs.outputs)
        if (plan := plans.get(key := (step, state.begin(staged)))) is None:
            plan = host.plan(step, state)
            if plan.size <= state.largest_plan:
                plans.add(key, plan)
        values = [*request.values, *(state.now.data or [b""] * len(host.pairs.specs))]
        return Request(plan, [values[index] for index in host.order], None)

    def _commit(
        self, request: Request, named: dict[Any, Any], result: execution_pb2.Result
    ) -> background.Work[None] | None:
        """Move the new state out of `named`. If that cannot be done at once, returns the work that does it."""
        pairs = self.host.pairs
        form, data = pairs.form_of(result), [named.pop(position) for position in range(len(pairs.specs))]
        if data[0] is None:
            self._state.commit(form, None)
            return None
        for name, index in request.plan.returned.items():
            if index in pairs.outputs:
                named[name] = named[name].copy()  # or the caller could change the state through it
        data = self._encoded(data) if self.host.strings else data
        if size_of(form) <= LARGEST_COPIED:
            try:
                self._state.commit(form, data)
                return None
            except NeedsMemory:
                pass
        return self._store(self._state.commit, form, data)

    def _encoded(self, arrays: Sequence[Any]) -> list[Any]:
        return [encode(each) if position in self.host.strings else each for position, each in enumerate(arrays)]

    def _views(self) -> Values:
        tensors = zip(self.host.pairs.specs, self._state.now.form, self._state.read(), strict=True)
        return {
            position: data if isinstance(data, np.ndarray) else decode(data, spec.type, form[0], sys.byteorder)
            for position, (spec, form, data) in enumerate(tensors)
            if form != ABSENT
        }

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """A caller that is interrupted does not get the step's outputs, so the step must not count."""
        before = self._state.now
        try:
            yield
        except BaseException:
            if self._state.now is not before:
                self._state.undo()
            raise

    async def _store(self, change: Callable[[Form, Data], None], form: Form, data: Data) -> None:
        await self._with_memory(partial(change, form, data), in_thread=size_of(form) > LARGEST_COPIED)

    async def _with_memory(self, change: Callable[[], T], in_thread: bool = False) -> T:
        state = self._state
        while True:
            try:
                result = await background.in_thread(change) if in_thread else change()
                break
            except NeedsMemory as need:
                await (self.host.add_pool(need.pool_size) if need.pool_size else self._reserve(need.allowance))
        if state.size < state.allowance:
            with contextlib.suppress(Error):
                await self._reserve(state.size)
        return result

    async def _reserve(self, size: int) -> None:
        request = pb.ReserveStateRequest(stream=self.id, size=size)
        self._state.allowance = min(self._state.allowance, size)
        async with self.host.calls:
            await self.host.connection.retrying(partial(self._call, "ReserveState", request, pb.Empty))
        self._state.allowance = size

    async def _call(self, method: str, request: Any, reply: Any) -> Any:
        self.host.runner.check()
        return await self.host.connection.attempt(method, request, reply)
