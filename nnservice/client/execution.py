"""Reusable executions: arguments that are validated and mapped once, and run many times."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from nnservice.channel import packets
from nnservice.channel.burst import RunOptions, time_left
from nnservice.client.arguments import Conversions, Place, Request
from nnservice.client.casting import cast
from nnservice.client.local import LocalRunner
from nnservice.client.misuse import guarded
from nnservice.client.pools import Handle, Region
from nnservice.client.remote import RemoteRunner
from nnservice.client.terms import Timing, deadline_of
from nnservice.errors import Cancelled, Error, InvalidArgument, OutputInsufficientSize, WorkerLost
from nnservice.memory import fences
from nnservice.numerics.elements import Array, ElementType
from nnservice.v1 import execution_pb2 as pb


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


class BoundInputs(Mapping[str, Array]):
    """The arrays that an execution reads. Assigning to a name copies into its array."""

    def __init__(self, owner: Handle, arrays: dict[str, Array]) -> None:
        self._connection, self._arrays = owner._connection, arrays

    def __getitem__(self, name: str) -> Array:
        if self._connection.ended:  # or a forked child could write into its parent's request
            self._connection.check()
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


class Fence:
    """A descriptor that polls readable once the outputs are in place, and hangs up without that if they never are.

    It stays open until its execution runs again or is closed.
    """

    def __init__(self, execution: "Execution", fd: int) -> None:
        self._execution, self._fd = execution, fd
        self._close = weakref.finalize(self, os.close, fd)
        self._outcome: Future[None] = Future()

    def fileno(self) -> int:
        if not self._close.alive:
            raise InvalidArgument("the fence is closed: its execution has run again, or is closed")
        return self._fd

    def wait(self, timeout: float | None = None) -> None:
        """Return when the outputs are in place, or raise why they are not. A timeout here cancels nothing."""
        if not self._outcome.done():
            self._execution._connection.check()
            deadline = deadline_of(timeout)
            patience: float | None = 0
            while not fences.has_ended(self._fd, patience):
                patience = time_left(deadline)
            self._execution._conclude(self)
        self._outcome.result()

    def cancel(self) -> None:
        if not self._outcome.done():
            self._execution._runner.cancel()


class Execution(Handle, ABC):
    """One run at a time. `outputs` has every output after a run, and before it those whose shapes are fixed."""

    inputs: BoundInputs
    outputs: dict[str, Any]

    def __init__(self, model: Handle, runner: LocalRunner | RemoteRunner, request: Request, terms: RunOptions) -> None:
        self._model, self._runner, self._request, self._terms = model, runner, request, terms
        self._lock = threading.RLock()
        self._fence: Fence | None = None
        self._places = [
            place.pool if isinstance(place, Region) else place
            for place in (*request.values, *request.places)
            if isinstance(place, Place)
        ]
        self.outputs = {}
        self.timing: Timing | None = None
        """Of the last run, if it was bound with `measure`."""
        super().__init__(model._connection, runner.close)

    def run(self, timeout: float | None = None) -> None:
        """Execute on what the inputs hold now."""
        if self._connection.ended:  # before the lock, which a fork may have copied while it was held
            self.check()
        with self._lock:
            self._run(self._begin(timeout))

    @guarded
    def start(self, after: Sequence[HasDescriptor | int] = (), timeout: float | None = None) -> Fence:
        """Have it run once every descriptor in `after` polls readable, and return at once."""
        self.check()
        with self._lock:
            awaited = [fence if isinstance(fence, int) else fence.fileno() for fence in after]
            if len(awaited) >= packets.MAX_DESCRIPTORS:
                raise InvalidArgument(
                    f"an execution can wait for {packets.MAX_DESCRIPTORS - 1} fences, not {len(awaited)}"
                )
            duplicates: list[int] = []
            try:
                duplicates.extend(map(os.dup, awaited))  # one may be this execution's last, which is about to close
                terms = self._begin(timeout)
                readable, signal = os.pipe()
                duplicates.insert(0, signal)
                try:
                    self._start(terms, duplicates)
                except BaseException:
                    os.close(readable)
                    raise
            except OSError as error:
                raise InvalidArgument(f"cannot wait for the fences {awaited}: {error.strerror}") from None
            finally:
                packets.close_all(duplicates)
            self._fence = Fence(self, readable)
            return self._fence

    def close(self) -> None:
        if self._connection.ended:
            super().close()
            return
        self._runner.cancel()
        with self._lock:
            self._retire_fence()
            super().close()

    def _begin(self, timeout: float | None) -> RunOptions:
        if self.closed or self._model.closed or self._places or self._fence:
            for handle in (self, self._model, *self._places):
                handle.check()
            self._retire_fence()
        return self._terms if timeout is None else self._terms._replace(deadline=deadline_of(timeout))

    def _retire_fence(self) -> None:
        if fence := self._fence:
            self._conclude(fence)
            fence._close()
            self._fence = None

    def _conclude(self, fence: Fence) -> None:
        with self._lock:
            if not fence._outcome.done():
                try:
                    self._finish()
                    fence._outcome.set_result(None)
                except Error as error:
                    fence._outcome.set_exception(error)
                finally:
                    self._runner.cancelled = False

    def _publish(self, result: pb.Result, staged: Sequence[Array | None]) -> None:
        self.outputs = self._runner.describer.name_outputs(self._request, result, staged)
        if self._terms.measure:
            self.timing = Timing.of(result)

    def _name_inputs(self, arrays: Sequence[Array | None]) -> None:
        specs, named = self._runner.describer.signature.inputs, {}
        for spec, array, value in zip(specs, arrays, self._request.values, strict=True):
            if array is not None or (isinstance(value, Region) and value.shape is not None):
                named[spec.name] = value.array if array is None else array
        self.inputs = BoundInputs(self, named)

    def _expected_result(self) -> pb.Result | None:
        """What a run will report, if the model fixes it."""
        expected = pb.Result()
        for spec, argument in zip(self._runner.describer.signature.outputs, self._request.outputs, strict=True):
            if spec.fixed_shape is None or argument.type is ElementType.STRING:
                return None
            length = argument.type.nbytes(spec.fixed_shape)
            if 0 < argument.length < length:
                return None
            expected.outputs.add(shape=spec.fixed_shape, type=argument.type.value, length=length)
        return expected

    @abstractmethod
    def _run(self, terms: RunOptions) -> None: ...

    @abstractmethod
    def _start(self, terms: RunOptions, descriptors: list[int]) -> None:
        """The first descriptor is to be signalled, the others waited for. The caller keeps them."""

    @abstractmethod
    def _finish(self) -> None:
        """Wait for what `_start` began."""


class SharedExecution(Execution):
    """Its arrays are views of the memory that the worker's engine is bound to."""

    _runner: LocalRunner

    def __init__(self, model: Handle, runner: LocalRunner, request: Request, terms: RunOptions) -> None:
        self._layout = layout = runner.stage(request)
        runner.execute(layout, terms._replace(bind_only=True, measure=False))
        super().__init__(model, runner, request, terms)
        self._name_inputs(layout.input_arrays)
        self._request = request._replace(values=[])  # the caller's arrays need not live as long as we do
        self._published: pb.Result | None = None
        if expected := self._expected_result():
            layout.accept(b"", expected)
            self._refresh()

    def _run(self, terms: RunOptions) -> None:
        layout = self._layout
        self._runner.execute(layout, terms)
        if layout.result is not self._published:
            self._refresh()

    def _refresh(self) -> None:
        result = self._layout.result
        self._publish(result, self._runner.collect(self._layout, copy=False))
        self._published = result

    def _start(self, terms: RunOptions, descriptors: list[int]) -> None:
        self._runner.send(self._layout, terms, fences=descriptors)

    def _finish(self) -> None:
        """Nothing is repeated here, since the fence has already told its waiters of the failure."""
        if not (reply := self._runner.receive()):
            if self._runner.cancelled:
                raise Cancelled("the execution was cancelled")
            raise WorkerLost("the worker died before the fenced execution finished")
        if not self._runner.settle(self._layout, reply):
            raise OutputInsufficientSize("an output outgrew its memory, which has now been enlarged; start it again")
        self._refresh()


class CopiedExecution(Execution):
    """For TCP and for strings, where the arrays are the client's own and each run copies them."""

    def __init__(
        self,
        model: Handle,
        runner: LocalRunner | RemoteRunner,
        request: Request,
        terms: RunOptions,
        given: list[Any],
        convert: Conversions,
    ) -> None:
        runner.run(request, terms._replace(bind_only=True, measure=False))
        super().__init__(model, runner, request, terms)
        self._values = [
            np.array(original, object) if isinstance(value, memoryview) else _own(value)
            for value, original in zip(request.values, given, strict=True)
        ]
        self._convert = convert
        self._name_inputs([value if isinstance(value, np.ndarray) else None for value in self._values])
        if expected := self._expected_result():
            blank = [np.zeros(tuple(output.shape), ElementType(output.type).dtype) for output in expected.outputs]
            self._publish(expected, blank)

    def _run(self, terms: RunOptions) -> None:
        request = self._runner.describer.describe(self._values, self._request.places, self._convert)
        result, staged = self._runner.run(request, terms)
        # Into the same arrays where they fit, so that a caller who kept one sees new values, as with shared memory.
        for index, (name, new) in enumerate(zip(self._runner.describer.output_names, staged, strict=True)):
            old = self.outputs.get(name)
            if request.places[index] is None and old is not None and new is not None and old.shape == new.shape:
                old[...], staged[index] = new, old
        self._publish(result, staged)

    def _start(self, terms: RunOptions, descriptors: list[int]) -> None:
        signal, *awaited = own = [os.dup(fd) for fd in descriptors]

        def work() -> None:
            try:
                while not fences.wait_for(awaited, timeout=0.05) and not self._runner.cancelled:
                    time_left(terms.deadline)
                    self._connection.check()
                self._run(terms)
                fences.signal(signal)
                working.set_result(None)
            except Exception as error:
                working.set_exception(error)
            finally:
                packets.close_all(own)

        # Not an executor's thread, for which the interpreter would wait at exit.
        self._working = working = Future[None]()
        threading.Thread(target=work, name="nnservice-fence", daemon=True).start()

    def _finish(self) -> None:
        self._working.result()


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
