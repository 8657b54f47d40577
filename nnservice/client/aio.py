"""The client for asyncio. An execution on an open burst channel waits in the event loop; all else, in a thread."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Self, TypeVar

from numpy.typing import ArrayLike

from nnservice.channel.burst import RunOptions
from nnservice.channel.cancellation import Cancellation
from nnservice.channel.old_layout import Layout
from nnservice.client.arguments import Conversions, Inputs, Outputs
from nnservice.client.client import Client
from nnservice.client.connection import MAX_AT_ONCE, Connection
from nnservice.client.execution import Execution, Fence, HasDescriptor, SharedExecution
from nnservice.client.local import LocalRunner
from nnservice.client.misuse import FOREIGN, reraise
from nnservice.client.model import PreparedModel, Result
from nnservice.client.pools import Buffer, Handle, Pool
from nnservice.client.subject import Replaced
from nnservice.client.terms import Timing, terms_of
from nnservice.numerics.elements import Array
from nnservice.v1 import service_pb2 as pb

T = TypeVar("T")
H = TypeVar("H", bound=Handle)

_LARGEST_COPY = 1 << 20  # bytes that may be copied in the event loop


async def _in_thread(connection: Connection, work: Callable[[], T], cancel: Callable[[], None] | None = None) -> T:
    """A task that is cancelled stops the work, and waits until nothing can write its outputs."""
    connection.check()
    future = asyncio.wrap_future(connection.background.submit(work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        future.add_done_callback(lambda done: done.exception())
        if cancel:
            cancel()
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
        raise


async def _readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def _exchange(connection: Connection, runner: LocalRunner, layout: Layout, terms: RunOptions) -> None:
    reply = None
    try:
        if runner.try_send(layout, terms):
            assert runner.channel is not None
            try:
                await asyncio.sleep(0)  # other tasks run while the worker does
                if not runner.receiver.poll(briefly=True) and not runner.receiver.ready(0):
                    await _readable(runner.channel.fileno())
            except asyncio.CancelledError:
                await _in_thread(connection, runner.abort, runner.cancel)
                raise
            reply = runner.receive()
        if not reply or reply != layout.reply:
            await _in_thread(connection, partial(runner.execute, layout, terms, reply), runner.cancel)
    finally:
        runner.cancelled = False


class _Awaited(Generic[H]):
    """The awaited form of a handle. What does not wait is the handle's own."""

    def __init__(self, handle: H) -> None:
        self.sync, self._connection = handle, handle._connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sync, name)

    async def close(self) -> None:
        await asyncio.to_thread(self.sync.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncFence:
    def __init__(self, fence: Fence, connection: Connection) -> None:
        self._fence, self._connection = fence, connection
        self.fileno, self.cancel = fence.fileno, fence.cancel

    async def wait(self, timeout: float | None = None) -> None:
        await _in_thread(self._connection, partial(self._fence.wait, timeout))


class AsyncExecution(_Awaited[Execution]):
    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._turn = asyncio.Lock()

    async def run(self, timeout: float | None = None) -> None:
        execution = self.sync
        async with self._turn:
            if isinstance(execution, SharedExecution) and not execution._fence:
                self._connection.check()
                await _exchange(self._connection, execution._runner, execution._layout, execution._begin(timeout))
                execution._refresh()
                return
            try:
                await _in_thread(self._connection, partial(execution.run, timeout), execution._runner.cancel)
            finally:
                execution._runner.cancelled = False

    async def close(self) -> None:
        self.sync._runner.cancel()
        async with self._turn:
            await super().close()

    async def start(self, after: Sequence[HasDescriptor | int] = (), timeout: float | None = None) -> AsyncFence:
        async with self._turn:
            fence = await _in_thread(self._connection, partial(self.sync.start, after, timeout))
        return AsyncFence(fence, self._connection)


class AsyncModel(_Awaited[PreparedModel]):
    def __init__(self, model: PreparedModel, room: asyncio.Semaphore) -> None:
        super().__init__(model)
        self._room = room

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
        terms = terms_of(timeout, loop_timeout, measure)
        async with self._room:
            return await self._run(inputs, outputs, convert, terms)

    async def _run(self, inputs: Inputs, outputs: Outputs, convert: Conversions, terms: RunOptions) -> dict[str, Any]:
        model = self.sync
        runner = model._take_runner()
        try:
            if isinstance(runner, LocalRunner):
                request = runner.describer.describe(inputs, outputs, convert)
                known = runner.known_layout(request.inputs, request.outputs)
                if known and known.staged_bytes <= _LARGEST_COPY:
                    await _exchange(self._connection, runner, runner.stage(request), terms)
                    if terms.measure:
                        model.timing = Timing.of(known.result)
                    return runner.describer.name_outputs(request, known.result, runner.collect(known))
        except Replaced:
            pass
        except FOREIGN as error:
            reraise("AsyncModel.run", error)
        finally:
            model._give_back(runner)
        cancellation = Cancellation()
        work = partial(model._run, inputs, outputs, convert, terms, cancellation)
        return await _in_thread(self._connection, work, cancellation.cancel)

    async def bind(self, inputs: Inputs, **options: Any) -> AsyncExecution:
        return AsyncExecution(await _in_thread(self._connection, partial(self.sync.bind, inputs, **options)))

    async def execute(self, inputs: Inputs, outputs: Outputs, **options: Any) -> Result:
        """As `run` does it, since a plain gRPC call cannot be cancelled and then waited for."""
        shapes = {name: value.shape for name, value in (await self.run(inputs, outputs=outputs, **options)).items()}
        return Result(shapes, self.sync.timing if options.get("measure") else None)


class AsyncBuffer(Buffer):
    """Made by `AsyncClient.allocate`; it serves as an argument wherever a `Buffer` does."""

    async def write(self, value: ArrayLike) -> None:  # type: ignore[override]
        await _in_thread(self._connection, partial(Buffer.write, self, value))

    async def read(self) -> Array:  # type: ignore[override]
        return await _in_thread(self._connection, partial(Buffer.read, self))


class AsyncClient:
    """`Client`, with the same arguments and every call awaited. It connects at the first."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._connect = partial(Client, *args, **options)
        self._client: Client | None = None
        self._connecting = asyncio.Lock()
        self._room = asyncio.Semaphore(MAX_AT_ONCE)

    async def capabilities(self) -> pb.Capabilities:
        return await self._call(Client.capabilities)

    async def status(self) -> pb.Status:
        return await self._call(Client.status)

    async def supported_operations(self, *args: Any, **options: Any) -> list[pb.SupportedOperations.Answer]:
        return await self._call(Client.supported_operations, *args, **options)

    async def prepare(self, *args: Any, **options: Any) -> AsyncModel:
        return AsyncModel(await self._call(Client.prepare, *args, **options), self._room)

    async def prepare_from_cache(self, *args: Any, **options: Any) -> AsyncModel:
        return AsyncModel(await self._call(Client.prepare_from_cache, *args, **options), self._room)

    async def model(self, *args: Any, **options: Any) -> AsyncModel:
        return AsyncModel(await self._call(Client.model, *args, **options), self._room)

    async def create_pool(self, *args: Any, **options: Any) -> Pool:
        return await self._call(Client.create_pool, *args, **options)

    async def map_pool(self, *args: Any, **options: Any) -> Pool:
        return await self._call(Client.map_pool, *args, **options)

    async def allocate(self, **options: Any) -> AsyncBuffer:
        return await self._call(Client._allocate, AsyncBuffer, **options)

    async def close(self) -> None:
        await asyncio.to_thread((await self._connected()).close)

    async def __aenter__(self) -> Self:
        await self._connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _connected(self) -> Client:
        async with self._connecting:
            self._client = self._client or await asyncio.to_thread(self._connect)
            return self._client

    async def _call(self, method: Callable[..., T], *args: Any, **options: Any) -> T:
        client = await self._connected()
        return await _in_thread(client._connection, partial(method, client, *args, **options))
