"""Ending one execution from another thread, and no later one that reuses its lane."""

import threading
from typing import Protocol


class Cancellable(Protocol):
    cancelled: bool

    def cancel(self) -> None: ...


class Cancellation:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._target: Cancellable | None = None
        self._cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            if self._target:
                self._target.cancel()

    def aim(self, target: Cancellable | None) -> None:
        """Call it with what is about to execute, and with None when that is over."""
        with self._lock:
            if self._target:
                self._target.cancelled = False
            self._target = target
            if target:
                target.cancelled = self._cancelled
