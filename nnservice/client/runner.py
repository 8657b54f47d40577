"""What the two ways of executing a model share, and the sweep that gives back whatever has stopped being used."""

import asyncio
import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from nnservice.channel.options import RunOptions
from nnservice.channel.plans import SWEEP_SECONDS
from nnservice.client import background, loans
from nnservice.client.arguments import Describer, Request, plans
from nnservice.client.reference import ModelRef
from nnservice.errors import Cancelled, Error, NotFound
from nnservice.v1 import execution_pb2 as pb
from nnservice.v1 import service_pb2

Answer: TypeAlias = tuple[dict[str, Any], pb.Result]

_runners: set["Runner"] = set()
_sweeping_loop: asyncio.AbstractEventLoop | None = None


class Replaced(NotFound):
    """A runner is out of date. A model takes a new one and repeats its call; a bound execution cannot."""

    def __init__(self) -> None:
        super().__init__("the model was replaced by a version with other inputs or outputs; bind it again")


class Runner(ABC):
    """Executes one model, for any number of threads and event loops at once.

    That of a model is retired when the model has a new version or the daemon restarts. A `durable` one, which a bound
    execution has, keeps its memory through both.
    """

    def __init__(self, ref: ModelRef, durable: bool = False) -> None:
        self.ref, self.connection, self.durable = ref, ref.connection, durable
        self.info = ref.info
        self.describer = Describer(ref.connection, ref.signature)
        self.ended: Callable[[], Error] | None = None
        """What a new call on it raises."""
        self.used = False
        """Since the last sweep."""
        _runners.add(self)
        background.loop().call_soon_threadsafe(_start_sweeping)

    @abstractmethod
    def run(self, request: Request, options: RunOptions) -> Answer: ...

    @abstractmethod
    async def run_async(self, request: Request, options: RunOptions) -> Answer:
        """On any event loop."""

    def check(self) -> None:
        self.connection.check()
        if (info := self.ref.info) is not self.info and not self.ended:
            alike = self.ref.signature == self.describer.signature and has_worker(info) == has_worker(self.info)
            if alike and (self.durable or info.id == self.info.id):
                self.info = info
            else:
                self.retire()
        if self.ended:
            raise self.ended()

    def retire(self, reason: Callable[[], Error] = Replaced) -> None:
        """Take no more calls, but let those under way finish."""
        self.ended = reason

    async def close(self) -> None:
        """On the background loop: cancel the calls under way, and release everything."""
        self.retire(lambda: Cancelled("the execution was cancelled, because its model or binding was closed"))
        self._forget()

    def close_idle_channels(self) -> None:  # noqa: B027
        """The process is out of descriptors."""

    def sweep(self) -> None:
        used, self.used = self.used, False
        if self.ended and self._is_empty():
            self._forget()
        elif used and not self.durable and self.ref.served and not self.ref.served.version:
            background.Operation(self._follow_name())

    @abstractmethod
    def _is_empty(self) -> bool: ...

    def _forget(self) -> None:
        plans.discard(lambda plan: plan.staging is self.describer.staging)
        _runners.discard(self)

    async def _follow_name(self) -> None:
        """An older version that stays loaded gives no sign that its name has moved on."""
        with contextlib.suppress(Error):
            await self.ref.renew(self.info)
            self.check()


def has_worker(info: service_pb2.ModelInfo) -> bool:
    return info.engine != "ensemble"


def runners() -> list[Runner]:
    return list(_runners)


async def close_runners(chosen: Callable[[Runner], bool]) -> list[Runner]:
    closing = list(filter(chosen, runners()))
    for runner in closing:
        await runner.close()
    return closing


def _start_sweeping() -> None:
    global _sweeping_loop
    if not _sweeping_loop:
        _sweeping_loop = asyncio.get_running_loop()
        _sweeping_loop.call_later(SWEEP_SECONDS, _sweep)


def _sweep() -> None:
    background.loop().call_later(SWEEP_SECONDS, _sweep)
    plans.sweep()
    loans.sweep()
    for runner in runners():
        runner.sweep()


def _leave_parent() -> None:
    global _sweeping_loop
    for runner in _runners:
        runner.ended = Replaced
    _runners.clear()
    _sweeping_loop = None


os.register_at_fork(after_in_child=_leave_parent)
