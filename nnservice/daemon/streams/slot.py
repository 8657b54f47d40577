"""A stream's place in the table. Whatever uses the stream takes its turn here, in the order of arrival."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable
from time import monotonic

from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.streams.stream import Stream
from nnservice.errors import InvalidArgument, NotFound


class Slot:
    def __init__(self, key: Hashable, user: str, on_empty: Callable[["Slot"], None]) -> None:
        """`on_empty` is called when it has no stream, and nothing waits."""
        self.key, self.user, self._on_empty = key, user, on_empty
        self.stream: Stream | None = None
        self.lease: Lease | None = None
        """With one, the stream lasts as long as that. Without, it ends after `idle_seconds` of no use."""
        self.idle_seconds, self.last_used = 0.0, monotonic()
        self.busy = self.closing = False
        self._waiting: deque[Callable[[], None]] | None = None
        self._highest = self._applied = self._before = 0

    def expired(self, now: float) -> bool:
        return not self.busy and not self.lease and 0 < self.idle_seconds < now - self.last_used

    def wait(self, go_on: Callable[[], None]) -> None:
        """While it is `busy`. `go_on` is called with the turn, and must lead to a call of `leave`."""
        self._waiting = self._waiting or deque()
        self._waiting.append(go_on)

    def withdraw(self, go_on: Callable[[], None]) -> bool:
        """Whether it was still waiting."""
        if waiting := bool(self._waiting and go_on in self._waiting):
            self._waiting.remove(go_on)  # type: ignore[union-attr]
        return waiting

    def leave(self) -> None:
        self.last_used = monotonic()
        if self.closing:
            self.replace(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._waiting.popleft())
        else:
            self.busy = False
            if self.stream is None:
                self._on_empty(self)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[Stream]:
        if self.busy:
            mine = asyncio.get_running_loop().create_future()
            self.wait(lambda: self.leave() if mine.cancelled() else mine.set_result(None))
            try:
                await mine
            except asyncio.CancelledError:
                if not mine.cancelled():
                    self.leave()
                raise
        self.busy = True
        try:
            yield self.require()
        finally:
            self.leave()

    def require(self) -> Stream:
        if self.stream is None:
            raise NotFound("the stream was closed")
        return self.stream

    def replace(self, stream: Stream | None) -> None:
        old, self.stream = self.stream, stream
        if old:
            old.close()

    def close(self) -> None:
        """A step that is running ends first."""
        self.closing = True
        if not self.busy:
            self.leave()

    def admit(self, number: int) -> None:
        """An attempt that was held up on its way must not overtake those that replaced it."""
        if number <= self._highest:
            raise InvalidArgument(f"step {number} comes after step {self._highest}; each attempt needs a higher number")
        self._highest = number

    def go_back_to(self, after: int) -> None:
        """If the client never learnt that the last step succeeded, that step is taken back."""
        if after != self._applied:
            if after != self._before or not self.require().state.undo():
                raise InvalidArgument(f"the stream's state is that of step {self._applied}, not of step {after}")
            self._applied = after

    def applied(self, number: int) -> None:
        self._before, self._applied = self._applied, number
