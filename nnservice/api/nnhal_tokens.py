"""What each nn-hal driver's tokens stand for, and when that is given up."""

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from nnservice.api.nnhal_peers import UNNAMED, Connection
from nnservice.daemon.core import Daemon
from nnservice.daemon.leases import ANONYMOUS, Lease
from nnservice.daemon.prepared import Prepared
from nnservice.daemon.source import Source
from nnservice.errors import Cancelled, ResourceExhausted

Content = Source | Prepared | None
"""A model on its way in, one that is held, or nothing after a step that failed."""


@dataclasses.dataclass(eq=False)
class Slot:
    lease: Lease
    content: Content = None
    busy: bool = True
    last_used: float = 0


@dataclasses.dataclass
class _Driver:
    lease: Lease
    connection: Connection | None  # None on the unix socket
    slots: dict[int, Slot] = dataclasses.field(default_factory=dict)


class Tokens:
    """A driver is a connection, and has a lease while it has a token. The whole unix socket counts as one driver."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._lock = threading.Lock()
        self._drivers: dict[str, _Driver] = {}
        self._sweeping = False

    def model(self, peer: str, token: int) -> Prepared | None:
        with self._lock:
            driver = self._driver(peer)
            if driver and (slot := driver.slots.get(token)) and isinstance(slot.content, Prepared):
                slot.last_used = monotonic()
                return slot.content
        return None

    @contextmanager
    def step(self, peer: str, token: int, last: bool = False) -> Iterator[tuple[Slot, Slot | None]]:
        """A new slot for the token, and the one that it replaces. The block fills the first from the second.

        What is left in the old slot is given up. So is what the new one gets, if the block fails or the token has
        meanwhile been released or reused: a slow load must not put an old model under a restarted driver's token.
        A `last` step that fails frees the token too, since the driver releases only models that have loaded.
        """
        with self._lock:
            driver = self._driver(peer) or self._add_driver(peer)
            if token not in driver.slots and len(driver.slots) >= (limit := self._daemon.settings.max_client_models):
                raise ResourceExhausted(f"this driver already has {limit} tokens (--max-client-models)")
            before, slot = driver.slots.get(token), Slot(driver.lease)
            driver.slots[token] = slot
            if before and before.busy:  # its content is its own step's to give up
                before = Slot(driver.lease)
        succeeded = False
        try:
            yield slot, before
            succeeded = True
        finally:
            with self._lock:
                slot.busy, slot.last_used = False, monotonic()
                current = driver.slots.get(token) is slot
                self._empty(before)
                if not (succeeded and current):
                    self._empty(slot)
                if last and current and not succeeded:
                    self._remove(peer, driver, [token])
        if not current:
            raise Cancelled(f"token {token} was released or prepared again meanwhile")

    def forget(self, peer: str, token: int) -> None:
        with self._lock:
            if driver := self._driver(peer):
                self._remove(peer, driver, [token])

    def _driver(self, peer: str) -> _Driver | None:
        driver = self._drivers.get(peer)
        if driver and driver.connection and not driver.connection.is_open():
            self._remove(peer, driver, list(driver.slots))
            return None
        return driver

    def _add_driver(self, peer: str) -> _Driver:
        connection = None if peer == UNNAMED else Connection(peer)
        driver = self._drivers[peer] = _Driver(self._daemon.leases.open(ANONYMOUS), connection)
        if not self._sweeping:
            threading.Thread(target=self._sweep, name="nn-hal", daemon=True).start()
            self._sweeping = True
        return driver

    def _remove(self, peer: str, driver: _Driver, tokens: list[int]) -> None:
        for token in tokens:
            if (slot := driver.slots.pop(token, None)) and not slot.busy:
                self._empty(slot)
        if not driver.slots:
            del self._drivers[peer]
            self._daemon.close_lease(driver.lease)

    def _empty(self, slot: Slot | None) -> None:
        if slot:
            content, slot.content = slot.content, None
            if isinstance(content, Prepared):
                self._daemon.release_model(slot.lease, content.id)
            elif content:
                content.close()

    def _sweep(self) -> None:
        while not self._daemon.closing.wait(1):
            with self._lock:
                for peer in list(self._drivers):
                    if driver := self._driver(peer):
                        self._remove(peer, driver, self._idle_tokens(driver))
                if not self._drivers:
                    self._sweeping = False
                    return

    def _idle_tokens(self, driver: _Driver) -> list[int]:
        """A connection keeps its models however long it idles. The unix socket's can be read again from their files."""
        since = monotonic() - self._daemon.settings.idle_timeout
        return [
            token
            for token, slot in driver.slots.items()
            if not slot.busy and slot.last_used < since
            if not (driver.connection and isinstance(slot.content, Prepared))
        ]
