"""The client for asyncio. No call holds a thread while it waits, or blocks the loop."""

import asyncio
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

from numpy.typing import ArrayLike

from nnservice.client import background
from nnservice.client.arguments import Conversions, Inputs, Outputs
from nnservice.client.binding import BaseFence, Binding, HasDescriptor
from nnservice.client.connection import Connection, Descriptor
from nnservice.client.core import Core, new_connection
from nnservice.client.handle import AsyncClosing
from nnservice.client.local import fill
from nnservice.client.misuse import translated
from nnservice.client.model import BaseModel
from nnservice.client.options import Result, deadline_of, run_options
from nnservice.client.pools import BaseBuffer, Pool
from nnservice.client.runner import Replaced
from nnservice.client.streams import AsyncStream, Initial
from nnservice.errors import InvalidArgument
from nnservice.memory import fences
from nnservice.numerics.elements import Array

P = ParamSpec("P")
T = TypeVar("T")


class AsyncFence(BaseFence):
    async def wait(self, timeout: float | None = None) -> None:
        """Return when the outputs are in place, or raise why they are not. A timeout here cancels nothing."""
        await background.within(deadline_of(timeout), self.ended())
        if error := self.conclude():
            raise error

    async def ended(self) -> None:
        if self._is_pending() and not fences.has_ended(self._file.fd, 0):
            with translated("wait"):
                own = Descriptor(os.dup(self._file.fd))  # other tasks may be waiting too
            await background.readable(own.fd)


class AsyncExecution(Binding[AsyncFence], AsyncClosing):
    async def validate(self) -> None:
        """Have the worker check and map the arguments. `bind` calls it."""
        self._turn = asyncio.Lock()
        if self._in_place:
            layout = await self._local.pipeline().with_memory(self._plan.take)
            fill(layout, self._values)
            await self._local.execute_async(self._plan, layout, self._validation)
            self._show(layout)
        else:
            await self._runner.run_async(self._request, self._validation)
            self._show(None)

    async def run(self, timeout: float | None = None) -> None:
        async with self._turn:
            if self._fence:
                await self._fence.ended()
            options = self._begin(timeout)
            if layout := self._layout:
                await self._local.execute_async(self._plan, layout, options)
                if layout.result is not self._published:
                    self._refresh(layout)
            else:
                self._keep(*await self._runner.run_async(self._copied_request(), options))

    async def start(self, after: Sequence[HasDescriptor | int] = (), timeout: float | None = None) -> AsyncFence:
        with translated("start"):
            awaited = self._fences(after)
            async with self._turn:
                if self._fence:
                    await self._fence.ended()
                options = self._begin(timeout, inputs_ready=not awaited)
                burst = self._local.take_burst() if self._layout else None
                while not (fence := self._try_start(AsyncFence, burst, awaited, options)):
                    assert burst is not None
                    opening = background.within(options.deadline, self._local.link.open_burst(0))
                    burst.attach(*await background.wait(opening))
                return fence

    async def close(self) -> None:
        """Cancel any run, and return once nothing can write its outputs."""
        await super().close()
        if self._owner is self.connection.owner:
            async with self._turn:
                if self._fence:
                    await self._fence.ended()
                self._retire_fence()


class AsyncModel(BaseModel, AsyncClosing):
    """`PreparedModel`, awaited. Cancelling a task cancels its execution."""

    async def run(
        self,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> dict[str, Any]:
        return await self._run_async(inputs, outputs, convert, run_options(timeout, loop_timeout, measure))

    async def bind(
        self,
        inputs: Inputs,
        *,
        outputs: Outputs = None,
        convert: Conversions = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> AsyncExecution:
        options = run_options(None, loop_timeout, measure)
        while True:
            runner = self.new_runner(durable=True)
            try:
                with translated("bind"):
                    execution = AsyncExecution(self, runner, inputs, outputs, convert, options)
                    await execution.validate()
                    return execution
            except BaseException as error:
                background.Operation(runner.close())
                if not isinstance(error, Replaced):
                    raise

    async def stream(self, initial: Initial = None) -> AsyncStream:
        self.check()
        return await background.wait(AsyncStream.open(self.ref, initial))

    async def execute(self, inputs: Inputs, outputs: Outputs, **options: Any) -> Result:
        """As `run` does it, since a gRPC call cannot be cancelled and then waited for."""
        shapes = {name: value.shape for name, value in (await self.run(inputs, outputs=outputs, **options)).items()}
        return Result(shapes, self.timing if options.get("measure") else None)


class AsyncBuffer(BaseBuffer):
    waits = False

    async def write(self, value: ArrayLike) -> None:
        await background.wait(self._copy_in(self._encode(value)))

    async def read(self) -> Array:
        return await background.wait(self._copy_out())


_Core = Core[AsyncModel, AsyncBuffer]


def _awaited(
    method: Callable[Concatenate[_Core, P], background.Work[T]],
) -> Callable[Concatenate["AsyncClient", P], background.Work[T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: P.args, **options: P.kwargs) -> T:
        with translated(method.__name__):
            result = await background.wait(method(self._core, *args, **options))
        if isinstance(result, Pool):
            result.waits = False
        return result

    return call


class AsyncClient:
    """`Client`, with the same arguments and every call awaited. It connects at the first."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._new_connection: Callable[[], Connection] = functools.partial(new_connection, *args, **options)

    @functools.cached_property
    def _core(self) -> _Core:
        return Core(self._new_connection(), AsyncModel, AsyncBuffer)

    connect = _awaited(_Core.connect)
    capabilities = _awaited(_Core.capabilities)
    status = _awaited(_Core.status)
    supported_operations = _awaited(_Core.supported_operations)
    inspect = _awaited(_Core.inspect)
    prepare = _awaited(_Core.prepare)
    prepare_from_cache = _awaited(_Core.prepare_from_cache)
    model = _awaited(_Core.model)
    create_pool = _awaited(_Core.create_pool)
    map_pool = _awaited(_Core.map_pool)
    allocate = _awaited(_Core.allocate)

    async def close(self) -> None:
        self._new_connection = _closed
        if "_core" in vars(self):
            await background.finish_async(self._core.close())

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _closed() -> NoReturn:
    raise InvalidArgument("the client is closed")
