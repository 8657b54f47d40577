"""The blocking and the asyncio handle of a stream."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from nnservice.channel.options import time_left
from nnservice.client import background
from nnservice.client.arguments import Conversions, Inputs, Request
from nnservice.client.handle import AsyncClosing, Closing, Handle
from nnservice.client.misuse import FOREIGN, as_our_error
from nnservice.client.options import Timing, run_options
from nnservice.client.reference import ModelRef
from nnservice.client.streams.host import Backend, Values
from nnservice.client.streams.opening import open_stream
from nnservice.errors import InvalidArgument, MissedDeadline
from nnservice.numerics.elements import Array

T = TypeVar("T")
Initial = Mapping[str, ArrayLike] | None


class BaseStream(Handle):
    timing: Timing | None = None
    """Of the last step that asked to be measured."""

    def __init__(self, backend: Backend, initial: Values) -> None:
        super().__init__(backend.host.connection, backend.close)
        self._backend, self._initial = backend, initial

    @classmethod
    async def open(cls, ref: ModelRef, initial: Initial) -> Self:
        """On the background loop."""
        backend = await open_stream(ref)
        try:
            values = backend.host.checked(initial)
            await backend.load(values)
        except BaseException:
            await background.finish_async(backend.close())
            raise
        return cls(backend, values)

    @property
    def model_id(self) -> str:
        """The version of the model that it stays on."""
        return self._backend.host.info.id

    def _describe(self, inputs: Inputs, outputs: Sequence[str] | None, convert: Conversions) -> Request:
        self.check()
        host = self._backend.host
        try:
            request = host.describer.describe(inputs, outputs, convert)
        except InvalidArgument:
            for name in inputs if isinstance(inputs, Mapping) else ():
                host.pairs.check_not_state(name)
            raise
        if request.places:
            raise InvalidArgument("`outputs` of a step is a list of names; they cannot go to pools or buffers")
        for name in convert or ():
            if host.pairs.fed_by(name) is not None:
                raise InvalidArgument(f"output {name!r} is state, which cannot be converted")
        return request

    async def _reset(self, initial: Initial) -> None:
        await self._backend.load(self._initial if initial is None else self._backend.host.checked(initial))

    async def _fork(self) -> Self:
        return type(self)(await self._backend.fork(), self._initial)


class Stream(BaseStream, Closing):
    """Steps from several threads take turns."""

    def __init__(self, backend: Backend, initial: Values) -> None:
        super().__init__(backend, initial)
        self._lock = threading.RLock()

    def run(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> dict[str, Any]:
        """One step, as the model's `run`, but without the state. If it raises, the state is as it was."""
        options = run_options(timeout, loop_timeout, measure)
        if self._owner is not self.connection.owner:  # before the lock, which a fork may have copied while it was held
            self.check()
        if not self._lock.acquire(timeout=time_left(options.deadline) or -1):
            raise MissedDeadline("the deadline passed while the step waited for the one before it")
        try:
            named, result = self._backend.run(self._describe(inputs, outputs, convert), options, self._wait)
        except FOREIGN as error:
            raise as_our_error("run", error)  # noqa: B904
        finally:
            self._lock.release()
        if measure:
            self.timing = Timing.of(result)
        return named

    def state(self) -> dict[str, Array]:
        """A copy of the state, by input name. It can be the `initial` of another stream, on any daemon."""
        with self._turn():
            return self._wait(self._backend.read())

    def reset(self, initial: Initial = None) -> None:
        """Go back to the state that it was opened with, or to this one."""
        with self._turn():
            self._wait(self._reset(initial))

    def fork(self) -> Self:
        """A new stream that goes on from a copy of this one's state."""
        with self._turn():
            return self._wait(self._fork())

    def close(self) -> None:
        """A step that is under way ends first."""
        with self._lock if self._owner is self.connection.owner else contextlib.nullcontext():
            super().close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        self.check()
        with self._lock:
            self.check()
            yield

    def _wait(self, work: background.Work[T]) -> T:
        """After a KeyboardInterrupt too, it returns only once the work has stopped changing the state."""

        async def alone(work: background.Work[Any]) -> Any:
            async with self.connection.lock(self._backend):
                return await work

        try:
            result: T = background.run(alone(work))
        except KeyboardInterrupt:
            background.run(alone(asyncio.sleep(0)))
            raise
        return result


class AsyncStream(BaseStream, AsyncClosing):
    """`Stream`, awaited. Steps apply in the order of their calls; a cancelled one changes nothing."""

    def __init__(self, backend: Backend, initial: Values) -> None:
        super().__init__(backend, initial)
        self._lock = asyncio.Lock()

    async def run(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        convert: Conversions = None,
        timeout: float | None = None,
        loop_timeout: float | None = None,
        measure: bool = False,
    ) -> dict[str, Any]:
        options, lock = run_options(timeout, loop_timeout, measure), self._lock
        await (lock.acquire() if timeout is None else background.within(options.deadline, lock.acquire()))
        try:
            named, result = await self._backend.run_async(self._describe(inputs, outputs, convert), options)
        except FOREIGN as error:
            raise as_our_error("run", error)  # noqa: B904
        finally:
            lock.release()
        if measure:
            self.timing = Timing.of(result)
        return named

    async def state(self) -> dict[str, Array]:
        async with self._turn():
            return await background.wait(self._backend.read())

    async def reset(self, initial: Initial = None) -> None:
        async with self._turn():
            await background.wait(self._reset(initial))

    async def fork(self) -> Self:
        async with self._turn():
            return await background.wait(self._fork())

    async def close(self) -> None:
        async with self._lock if self._owner is self.connection.owner else contextlib.nullcontext():
            await super().close()

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        async with self._lock:
            self.check()
            yield
