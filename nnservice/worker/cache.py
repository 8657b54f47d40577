"""What a worker remembers between executions: bindings, and results that did not fit their outputs."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnservice.numerics.elements import Array
from nnservice.worker.binding import Binding
from nnservice.worker.pools import Pool

MAX_BINDINGS = 8192
MAX_WEIGHT = 256 << 20
_HEAVY = 1 << 20
_MAX_KEPT = 4096
_MAX_KEPT_BYTES = 1 << 30

Key = tuple[int, bytes]  # a lease, and a serialised Execution


class BindingCache:
    """The oldest goes first, unless it has been used since it was last spared. The newest stays, whatever it weighs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bindings = OrderedDict[Key, Binding]()
        self._heavy: dict[Key, Binding] = {}
        self._weight = 0
        self.peek = self._bindings.get

    def get(self, key: Key) -> Binding | None:
        """A binding that cannot be shared leaves the cache, and the caller puts it back."""
        if (binding := self._bindings.get(key)) is None:
            return None
        if binding.shareable:
            binding.reused = True
            return binding
        with self._lock:
            return self._remove(key)

    def put(self, key: Key, binding: Binding) -> None:
        with self._lock:
            self._remove(key)
            if any(pool.released for pool in binding.pools):
                return
            while self._bindings and (
                len(self._bindings) >= MAX_BINDINGS or self._weight + binding.weight > MAX_WEIGHT
            ):
                oldest = next(iter(self._bindings))
                if self._bindings[oldest].reused:
                    self._bindings[oldest].reused = False
                    self._bindings.move_to_end(oldest)
                else:
                    self._remove(oldest)
            self._bindings[key] = binding
            self._weight += binding.weight
            if binding.weight > _HEAVY:
                self._heavy[key] = binding
            for pool in binding.pools:
                pool.cached.add(key)

    def drop_users(self, pool: Pool) -> None:
        with self._lock:
            for key in list(pool.cached):
                self._remove(key)

    def drop_heavy(self, unused_since: int) -> None:
        with self._lock:
            for key in [key for key, binding in self._heavy.items() if binding.last_used < unused_since]:
                self._remove(key)

    def _remove(self, key: Key) -> Binding | None:
        if binding := self._bindings.pop(key, None):
            self._weight -= binding.weight
            self._heavy.pop(key, None)
            for pool in binding.pools:
                pool.cached.discard(key)
        return binding


class _Kept(NamedTuple):
    results: Sequence[Array]
    size: int
    since: int


class KeptResults:
    """By channel and execution id. The oldest go first; a caller that comes too late has the model run again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.entries: dict[tuple[int, int], _Kept] = {}

    def keep(self, channel: int, id_: int, results: Sequence[Array], now: int) -> None:
        # They are copied, because some lie in the caller's pools and others in arrays that the engine will reuse.
        kept = _Kept([np.array(result) for result in results], sum(result.nbytes for result in results), now)
        with self._lock:
            size = kept.size + sum(other.size for other in self.entries.values())
            while self.entries and (len(self.entries) >= _MAX_KEPT or size > _MAX_KEPT_BYTES):
                size -= self.entries.pop(next(iter(self.entries))).size
            self.entries[channel, id_] = kept

    def take(self, channel: int, id_: int) -> Sequence[Array] | None:
        with self._lock:
            kept = self.entries.pop((channel, id_), None)
        return kept.results if kept else None

    def drop(self, channel: int = -1, older_than: int = 0) -> None:
        with self._lock:
            for key, kept in list(self.entries.items()):
                if key[0] == channel or kept.since < older_than:
                    del self.entries[key]
