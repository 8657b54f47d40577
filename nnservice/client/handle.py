"""What every handle shares: it is checked before use, and released by `close` or when it is dropped."""

import weakref
from collections.abc import Callable
from typing import Self

from nnservice.client import background
from nnservice.client.connection import Connection
from nnservice.errors import InvalidArgument

Release = Callable[[], background.Work[None]]


class Handle:
    survives_fork = False
    """Memory and state belong to the process that made them."""

    def __init__(self, connection: Connection, release: Release) -> None:
        self.connection, self._release, self._owner = connection, release, connection.owner
        self._finalizer = weakref.finalize(self, _release_dropped, connection, self._owner, self.survives_fork, release)
        self._finalizer.atexit = False
        self.closed = False

    def check(self) -> None:
        self.connection.check()
        if self._owner is not self.connection.owner and not self.survives_fork:
            raise InvalidArgument(
                f"this {type(self).__name__} was inherited through fork(); a child process needs one of its own"
            )
        if self.closed:
            raise InvalidArgument(f"this {type(self).__name__} is closed")

    def _begin_closing(self) -> background.Work[None] | None:
        """The work of releasing it, if any is left."""
        self.closed = True
        ours = self.survives_fork or self._owner is self.connection.owner
        return self._release() if self._finalizer.detach() and ours else None


class Closing(Handle):
    """A handle whose `close` is not awaited."""

    waits = True
    """An asyncio client's pools and buffers are released in the background, so as not to hold up its loop."""

    def close(self) -> None:
        if work := self._begin_closing():
            (background.finish if self.waits else background.Operation)(work)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClosing(Handle):
    async def close(self) -> None:
        if work := self._begin_closing():
            await background.finish_async(work)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _release_dropped(connection: Connection, owner: object, survives_fork: bool, release: Release) -> None:
    if connection.lease and (survives_fork or owner is connection.owner):
        background.Operation(release())
