"""What blocking and asyncio executions share: arguments that are validated and mapped once, and run many times."""

import asyncio
import contextlib
import os
import select
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from nnservice.channel import packets
from nnservice.channel.burst import BurstClient
from nnservice.channel.layout import Layout
from nnservice.channel.options import RunOptions, time_left
from nnservice.client import background
from nnservice.client.arguments import Conversions, Inputs, Outputs, Place, Request, own_copies
from nnservice.client.casting import cast, check_narrowing
from nnservice.client.connection import Descriptor
from nnservice.client.handle import Handle
from nnservice.client.local import LocalRunner
from nnservice.client.options import Timing, deadline_of
from nnservice.client.pools import Region
from nnservice.client.runner import Runner
from nnservice.errors import Cancelled, Error, InvalidArgument, OutputInsufficientSize, WorkerLost
from nnservice.memory import fences
from nnservice.memory.pool import storage_error
from nnservice.numerics.elements import Array, ElementType
from nnservice.v1 import execution_pb2 as pb


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class BoundInputs(Mapping[str, Array]):
    """The arrays that an execution reads. Assigning to a name copies into its array."""

    def __init__(self, owner: Handle, arrays: dict[str, Array]) -> None:
        self._connection, self._process, self._arrays = owner.connection, owner.connection.owner, arrays

    def __getitem__(self, name: str) -> Array:
        if self._process is not self._connection.owner:  # or a forked child could write into its parent's request
            self._connection.check()
            raise InvalidArgument("these inputs were inherited through fork(); a child process must bind its own")
        return self._arrays[name]

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        if name not in self._arrays:
            raise InvalidArgument(f"the execution has no input {name!r}; its inputs are {', '.join(map(repr, self))}")
        bound = self[name]
        array = cast(value, ElementType.of(bound.dtype), f"input {name!r}")
        if array.shape != bound.shape:
            raise InvalidArgument(f"input {name!r} has shape {list(array.shape)}, but was bound as {list(bound.shape)}")
        bound[...] = array

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class BaseFence:
    """A descriptor that polls readable once the outputs are in place, and hangs up without that if they never are.

    It stays open until its execution runs again or is closed.
    """

    def __init__(self, file: Descriptor, owner: Handle, cancel: Callable[[], None], finish: Callable[[], None]) -> None:
        self._file, self._execution, self._cancel = file, owner, cancel
        self._finish: Callable[[], None] | None = finish
        self._error: Error | None = None
        self._lock = threading.RLock()

    def fileno(self) -> int:
        if not self._file.close.alive:
            raise InvalidArgument("the fence is closed: its execution has run again, or is closed")
        return self._file.fd

    def cancel(self) -> None:
        if self._is_pending():
            self._cancel()

    def conclude(self) -> Error | None:
        """Block until the execution has ended, and return its error."""
        with self._lock:
            if self._finish:
                try:
                    self._finish()
                except Error as error:
                    self._error = error
                self._finish = None
            return self._error

    def retire(self) -> None:
        self.conclude()
        self._file.close()

    def _is_pending(self) -> bool:
        if self._finish and not self._execution.closed:
            self._execution.check()
        return bool(self._finish)


F = TypeVar("F", bound=BaseFence)


class Binding(Handle, Generic[F]):
    """One run at a time. `outputs` has every output after a run, and before it those whose shapes are fixed.

    With a `_layout`, its arrays are the memory that the worker's engine is bound to. Over gRPC and for strings they
    are the client's own, and each run copies them.
    """

    inputs: BoundInputs
    _local: LocalRunner

    def __init__(
        self, model: Handle, runner: Runner, inputs: Inputs, outputs: Outputs, convert: Conversions, options: RunOptions
    ) -> None:
        super().__init__(model.connection, runner.close)
        self._model, self._runner, self._options, self._choices = model, runner, options, (outputs, convert)
        self._request = plan, values, places = runner.describer.describe(inputs, outputs, convert)
        self._plan, self._validation = plan, options._replace(bind_only=True, measure=False)
        self._layout: Layout | None = None
        self._in_place = False
        if isinstance(runner, LocalRunner):
            self._local = runner
            self._in_place = all(each.type is not ElementType.STRING for each in (*plan.inputs, *plan.outputs))
        self._values = values if self._in_place else own_copies(runner.describer.in_order(inputs), values)
        given = [*values, *(places or ())]
        self._places = [each.pool if isinstance(each, Region) else each for each in given if isinstance(each, Place)]
        self._published: pb.Result | None = None
        self._fence: F | None = None
        self.outputs: dict[str, Any] = {}
        self.timing: Timing | None = None
        """Of the last run, if it was bound with `measure`."""

    def _show(self, layout: Layout | None) -> None:
        """Set `inputs` and `outputs`, once the worker has accepted the arguments."""
        describer, self._layout = self._runner.describer, layout
        arrays: dict[str, Array] = {}
        for spec, value, staged in zip_longest(
            describer.signature.inputs, self._values, layout.input_arrays if layout else ()
        ):
            if isinstance(value, np.ndarray):
                arrays[spec.name] = value if staged is None else staged
            elif isinstance(value, Region) and value.shape is not None:
                arrays[spec.name] = value.array
        self.inputs = BoundInputs(self, arrays)
        narrowed = describer.narrowed(self._plan, self._choices[1]) if layout else ()
        self._narrowed = [(spec, arrays[spec.name]) for spec in narrowed if spec.name in arrays]
        self._request = self._request._replace(values=[])  # the caller's arrays need not live as long as we do
        if layout:
            self._values = []
        if (expected := self._expected_result()) and layout:
            layout.expect(expected)
            self._refresh(layout)
        elif expected:
            blank = [np.zeros(tuple(output.shape), ElementType(output.type).dtype) for output in expected.outputs]
            self.outputs = describer.name_outputs(self._request, expected, blank)

    def _expected_result(self) -> pb.Result | None:
        """What a run will report, if the model fixes it."""
        expected = pb.Result()
        for spec, argument in zip(self._runner.describer.signature.outputs, self._plan.outputs, strict=True):
            if spec.fixed_shape is None or argument.type is ElementType.STRING:
                return None
            length = argument.type.nbytes(spec.fixed_shape)
            if 0 < argument.length < length:
                return None
            expected.outputs.add(shape=spec.fixed_shape, type=argument.type.value, length=length)
        return expected

    def _begin(self, timeout: float | None, inputs_ready: bool = True) -> RunOptions:
        if self.closed or self._model.closed or self._places or self._fence or self._owner is not self.connection.owner:
            for handle in (self, self._model, *self._places):
                handle.check()
            self._retire_fence()
        if self._narrowed and inputs_ready:
            for spec, array in self._narrowed:
                check_narrowing(array, spec.type, f"input {spec.name!r}")
        return self._options if timeout is None else self._options._replace(deadline=deadline_of(timeout))

    def _retire_fence(self) -> None:
        if self._fence:
            self._fence.retire()
            self._fence = None

    def _refresh(self, layout: Layout) -> None:
        self.outputs = self._local.collect(self._request, layout, in_place=True)
        self._note(layout.result)

    def _copied_request(self) -> Request:
        return self._runner.describer.describe(self._values, *self._choices)

    def _keep(self, outputs: dict[str, Any], result: pb.Result) -> None:
        """Into the same arrays where they fit, so that a caller who kept one sees new values, as with shared memory."""
        for (name, new), place in zip_longest(list(outputs.items()), self._request.places or ()):
            if place is None and (old := self.outputs.get(name)) is not None and old.shape == new.shape:
                old[...], outputs[name] = new, old
        self.outputs = outputs
        self._note(result)

    def _note(self, result: pb.Result) -> None:
        self._published = result
        if self._options.measure:
            self.timing = Timing.of(result)

    def _fences(self, after: Sequence[HasDescriptor | int]) -> list[Descriptor]:
        """Copies, because one may be this execution's last fence, which is about to close."""
        awaited = [fence if isinstance(fence, int) else fence.fileno() for fence in after]
        if len(awaited) >= packets.MAX_DESCRIPTORS:
            raise InvalidArgument(f"an execution can wait for {packets.MAX_DESCRIPTORS - 1} fences, not {len(awaited)}")
        try:
            return [Descriptor(os.dup(fd)) for fd in awaited]
        except OSError as error:
            raise storage_error(f"wait for the fences {awaited}", error) from None

    def _try_start(
        self, kind: type[F], burst: BurstClient | None, awaited: list[Descriptor], options: RunOptions
    ) -> F | None:
        """It never blocks. None means that `burst` needs a channel first."""
        readable, signal = map(Descriptor, os.pipe())
        if burst and (layout := self._layout):
            if not burst.send(layout, options, fences=[each.fd for each in (signal, *awaited)]):
                return None
            self._fence = kind(readable, self, burst.cancel, partial(self._finish_fenced, burst, layout))
        else:
            ended = threading.Event()

            def end(_: object) -> None:
                ended.set()
                signal.close()

            operation = background.Operation(self._run_after(awaited, signal, options), end)
            self._fence = kind(readable, self, operation.cancel, lambda: operation.result() if ended.wait() else None)
        return self._fence

    def _finish_fenced(self, burst: BurstClient, layout: Layout) -> None:
        """Nothing is repeated here, since the fence has already told its waiters of the failure."""
        reply, cancelled = burst.receive(), burst.cancelled
        if cancelled:
            burst.close()
        else:
            self._local.give_back(burst)
        if not reply and (cancelled or self.closed):
            raise Cancelled("the execution was cancelled")
        if not reply:
            raise WorkerLost("the worker died before the fenced execution finished")
        if not layout.accept(reply):
            self._local.link.with_memory(partial(self._plan.grow, layout), None)
            raise OutputInsufficientSize("an output outgrew its memory, which has now been enlarged; start it again")
        self._refresh(layout)

    async def _run_after(self, awaited: list[Descriptor], signal: Descriptor, options: RunOptions) -> None:
        """Do on the background loop what a worker does for a fenced execution in shared memory."""
        fds = [each.fd for each in awaited]
        with select.epoll() as changes:
            for fd in fds:
                changes.register(fd, select.EPOLLIN | select.EPOLLONESHOT)
            while not fences.wait_for(fds, timeout=0):
                self._runner.check()
                with contextlib.suppress(TimeoutError):
                    patience = min(0.25, time_left(options.deadline) or 1)
                    await asyncio.wait_for(background.readable(changes.fileno()), patience)
                changes.poll(0)
        self._keep(*await self._runner.run_async(self._copied_request(), options))
        fences.signal(signal.fd)
