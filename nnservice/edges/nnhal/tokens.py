"""What each nn-hal driver's tokens stand for, and when that is given up."""

import asyncio
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from nnservice.daemon.caller import Caller
from nnservice.daemon.models.prepared import Prepared
from nnservice.daemon.models.source import Source
from nnservice.daemon.service import InferenceService
from nnservice.edges.transport.call import Call
from nnservice.edges.transport.link import Peer
from nnservice.errors import Cancelled, ResourceExhausted


@dataclasses.dataclass(eq=False)
class Slot:
    """One token of one driver."""

    caller: Caller
    content: Source | Prepared | None = None
    """A model on its way in, one that is held, or nothing after a step that failed."""
    busy: bool = True
    last_used: float = 0


@dataclasses.dataclass
class _Driver:
    caller: Caller  # with the driver's lease
    slots: dict[int, Slot] = dataclasses.field(default_factory=dict)


def driver_of(call: Call) -> Peer | None:
    """A driver is a connection. The whole unix socket counts as one driver, None, which may reconnect."""
    return None if call.peer.kind == "unix" else call.peer


class Tokens:
    """A driver has a lease while it has a token."""

    def __init__(self, service: InferenceService) -> None:
        self._service = service
        self._drivers: dict[Peer | None, _Driver] = {}
        self._watched: set[Peer] = set()
        self._sweeping = False

    def model(self, call: Call, token: int) -> Prepared | None:
        driver = self._drivers.get(driver_of(call))
        if driver and (slot := driver.slots.get(token)) and isinstance(slot.content, Prepared):
            slot.last_used = monotonic()
            return slot.content
        return None

    @contextmanager
    def step(self, call: Call, token: int, last: bool = False) -> Iterator[tuple[Slot, Slot | None]]:
        """A new slot for the token, and the one that it replaces. The block fills the first from the second.

        What is left in the old slot is given up. So is what the new one gets, if the block fails or the token has
        meanwhile been released or reused: a slow load must not put an old model under a restarted driver's token.
        A `last` step that fails frees the token too, since the driver releases only models that have loaded.
        """
        peer = driver_of(call)
        driver = self._drivers.get(peer) or self._add_driver(peer, call.caller)
        if token not in driver.slots and len(driver.slots) >= (limit := self._service.settings.max_client_models):
            raise ResourceExhausted(f"this driver already has {limit} tokens (--max-client-models)")
        before, slot = driver.slots.get(token), Slot(driver.caller)
        driver.slots[token] = slot
        if before and before.busy:  # the step that is filling it will give up its content
            before = Slot(driver.caller)
        succeeded = False
        try:
            yield slot, before
            succeeded = True
        finally:
            slot.busy, slot.last_used = False, monotonic()
            current = driver.slots.get(token) is slot
            self._empty(before)
            if not (succeeded and current):
                self._empty(slot)
            if last and current and not succeeded:
                self.forget(peer, [token])
        if not current:
            raise Cancelled(f"token {token} was released or prepared again meanwhile")

    def forget(self, peer: Peer | None, tokens: list[int]) -> None:
        if driver := self._drivers.get(peer):
            for token in tokens:
                if (slot := driver.slots.pop(token, None)) and not slot.busy:
                    self._empty(slot)
            if not driver.slots:
                del self._drivers[peer]
                self._service.close_lease(driver.caller)

    def _add_driver(self, peer: Peer | None, caller: Caller) -> _Driver:
        driver = self._drivers[peer] = _Driver(caller._replace(lease=self._service.open_lease(caller).token))
        if peer and peer not in self._watched:
            self._watched.add(peer)
            peer.on_close(lambda: self._disconnected(peer))
        if not self._sweeping:
            self._sweep()
        return driver

    def _disconnected(self, peer: Peer) -> None:
        self._watched.remove(peer)
        if driver := self._drivers.get(peer):
            self.forget(peer, list(driver.slots))

    def _empty(self, slot: Slot | None) -> None:
        if slot:
            content, slot.content = slot.content, None
            if isinstance(content, Prepared):
                self._service.release_model(slot.caller, content.id)
            elif content:
                content.close()

    def _sweep(self) -> None:
        """A connection keeps its models however long it idles. The unix socket's can be read again from their files."""
        since = monotonic() - self._service.settings.idle_timeout
        for peer, driver in list(self._drivers.items()):
            idle = [
                token
                for token, slot in driver.slots.items()
                if not slot.busy and slot.last_used < since and not (peer and isinstance(slot.content, Prepared))
            ]
            if idle:
                self.forget(peer, idle)
        self._sweeping = bool(self._drivers)
        if self._sweeping:
            asyncio.get_running_loop().call_later(1, self._sweep)
