"""Whether the daemon is ready, for health checks."""

from collections.abc import Callable


class Readiness:
    """The daemon is ready while there is no objection, such as "draining"."""

    def __init__(self) -> None:
        self.objections = {"starting"}
        self._listeners: list[Callable[[bool], None]] = []

    def __bool__(self) -> bool:
        return not self.objections

    def set(self, objection: str, holds: bool) -> None:
        self.objections = self.objections | {objection} if holds else self.objections - {objection}
        for listener in self._listeners:
            listener(bool(self))

    def subscribe(self, listener: Callable[[bool], None]) -> None:
        self._listeners.append(listener)
        listener(bool(self))
