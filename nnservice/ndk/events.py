"""ANeuralNetworksEvent, and the executions that run in the background."""

import os
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from nnservice.errors import InvalidArgument, MissedDeadline
from nnservice.memory import fences
from nnservice.ndk.codes import UnexpectedNull
from nnservice.ndk.execution import Execution
from nnservice.ndk.exports import Pointer, export, export_free, items
from nnservice.ndk.handles import Object


class Event(Object):
    """Its descriptor is a fence: it polls readable after success, and hangs up without that after a failure."""

    def __init__(self, fd: int, exportable: bool = True) -> None:
        super().__init__()
        self.fd, self._exportable = fd, exportable
        self._outcome: Future[None] | None = None  # only an execution's event has one
        # Not in `close`, since a thread may still be polling it. Each such thread keeps a reference to the event.
        weakref.finalize(self, os.close, fd).atexit = False

    @staticmethod
    @export("Event_createFromSyncFenceFd(int sync_fence_fd, Event** event)")
    def create_from_fd(fd: int) -> "Event":
        """An event that is signalled when a descriptor polls readable, such as an eventfd. `fd` may then be closed."""
        try:
            if fd > 0:
                return Event(os.dup(fd))
        except OSError as error:
            raise InvalidArgument(f"cannot use descriptor {fd}: {error.strerror}") from None
        raise InvalidArgument(f"the descriptor is {fd}, but must be above 0")

    @staticmethod
    @export("Event_getSyncFenceFd(const Event*? event, int* sync_fence_fd)")
    def get_fd(event: "Event | None", fd: Pointer) -> None:
        """A new descriptor for the caller to poll and close, but not to read. An event from startCompute has none."""
        fd[0] = -1
        if event is None:
            raise UnexpectedNull("`event` is NULL")
        if not event._exportable:
            raise InvalidArgument("the event has no fence; use startComputeWithDependencies for one")
        fd[0] = os.dup(event.fd)

    @export("Event_wait(Event* event)")
    def wait(self) -> None:
        """Wait for an event, and return its execution's result. Any number of threads may wait."""
        if self._outcome:
            self._outcome.result()
        else:
            fences.wait_for([self.fd])

    @export_free("Event")
    def free(self) -> None:
        """Wait for an event, then free it."""
        if self._outcome:
            self._outcome.exception()
        else:
            fences.has_ended(self.fd, None)
        super().free()

    @staticmethod
    def start(execution: Execution, after: Sequence["Event"], limit: float | None, exportable: bool) -> "Event":
        """Run an execution that has begun. A thread does it, since it must copy the caller's buffers at the time."""
        started = time.monotonic()
        readable, writable = os.pipe()
        event = Event(readable, exportable)
        event._outcome = outcome = Future[None]()

        def work(_: Event) -> None:
            """Its argument keeps the pipe's reading end open, since C programs do not ignore SIGPIPE."""
            try:
                try:
                    _run_after(execution, after, started, limit)
                    fences.signal(writable)
                finally:
                    os.close(writable)
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        threading.Thread(target=work, args=[event], name="nnservice-ndk", daemon=True).start()
        return event


def _run_after(execution: Execution, after: Sequence[Event], started: float, limit: float | None) -> None:
    """The execution's own timeout counts from `started`, and `limit` from the end of the wait."""

    def time_left() -> float | None:
        return execution.timeout and max(started + execution.timeout - time.monotonic(), 0.0)

    try:
        if not all(fences.wait_for([event.fd], timeout=time_left()) for event in after):
            raise MissedDeadline("the timeout passed while the execution waited for its dependencies")
    except BaseException:
        execution.fail()
        raise
    if after:
        execution.fence_wait = time.monotonic() - started
    execution.run(min((seconds for seconds in (time_left(), limit) if seconds is not None), default=None))


@export("Execution_startCompute(Execution* execution, Event** event)")
def start_compute(execution: Execution) -> Event:
    """Run it in the background. The outputs are in place once the event has been waited for."""
    execution.begin()
    try:
        return Event.start(execution, (), None, exportable=False)
    except BaseException:
        execution.fail()
        raise


@export(
    "Execution_startComputeWithDependencies(Execution* execution, const Event* const* dependencies[num_dependencies],"
    " uint32_t num_dependencies, uint64_t duration, Event** event)"
)
def start_compute_after(execution: Execution, dependencies: Pointer, count: int, duration: int) -> Event:
    """Run it in the background once the events are signalled, for at most `duration` nanoseconds if that is not 0."""
    after = [Event.at(address) for address in (items(dependencies, count) if count else ())]
    execution.begin()
    try:
        if duration:
            execution.compilation.require_one_device()
        for output in execution.outputs:
            if not output.omitted and output.operand.fixed_shape is None:
                raise InvalidArgument(f"{output.name} is {output.operand}, but here needs all of its dimensions")
        fences.wait_for([event.fd for event in after], timeout=0)  # raises if one has already failed
        return Event.start(execution, after, duration / 1e9 or None, exportable=True)
    except BaseException:
        execution.fail()
        raise
