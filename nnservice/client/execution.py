"""The blocking form of a bound execution."""

import threading
from collections.abc import Sequence

from nnservice.channel.options import RunOptions, time_left
from nnservice.client.binding import BaseFence, Binding, HasDescriptor
from nnservice.client.handle import Closing
from nnservice.client.local import fill
from nnservice.client.misuse import guarded
from nnservice.client.options import deadline_of
from nnservice.memory import fences


class Fence(BaseFence):
    def wait(self, timeout: float | None = None) -> None:
        """Return when the outputs are in place, or raise why they are not. A timeout here cancels nothing."""
        deadline = deadline_of(timeout)
        patience: float | None = 0
        while self._is_pending() and not fences.has_ended(self._file.fd, patience):
            patience = time_left(deadline)
        if error := self.conclude():
            raise error


class Execution(Binding[Fence], Closing):
    def validate(self) -> None:
        """Have the worker check and map the arguments. `bind` calls it."""
        self._lock = threading.RLock()
        if self._in_place:
            layout = self._local.link.with_memory(self._plan.take, None)
            fill(layout, self._values)
            self._local.execute(self._plan, layout, self._validation)
            self._show(layout)
        else:
            self._runner.run(self._request, self._validation)
            self._show(None)

    def run(self, timeout: float | None = None) -> None:
        """Execute on what the inputs hold now."""
        if self._owner is not self.connection.owner:  # before the lock, which a fork may have copied while it was held
            self.check()
        with self._lock:
            options: RunOptions = self._begin(timeout)
            if layout := self._layout:
                self._local.execute(self._plan, layout, options)
                if layout.result is not self._published:
                    self._refresh(layout)
            else:
                self._keep(*self._runner.run(self._copied_request(), options))

    @guarded
    def start(self, after: Sequence[HasDescriptor | int] = (), timeout: float | None = None) -> Fence:
        """Have it run once every descriptor in `after` polls readable, and return at once."""
        self.check()
        with self._lock:
            awaited = self._fences(after)
            options = self._begin(timeout, inputs_ready=not awaited)
            burst = self._local.take_burst() if self._layout else None
            while not (fence := self._try_start(Fence, burst, awaited, options)):
                assert burst is not None
                burst.attach(*self._local.link.connect(0, options.deadline))
            return fence

    def close(self) -> None:
        """Cancel any run, and return once nothing can write its outputs."""
        super().close()
        if self._owner is self.connection.owner:
            with self._lock:
                self._retire_fence()
