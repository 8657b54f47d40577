"""Shared memory for large state: ranges of a few sparse pools, so that a stream needs no descriptor of its own.

A range takes only the pages that are written. Those are discarded before it is used again, so it begins as zeros.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nnservice.memory.pool import Mapping

_FIRST_POOL, _LARGEST_POOL = 16 << 20, 16 << 30


class NeedsMemory(Exception):
    """Nothing has changed. Let the state have `allowance` bytes, add any pool of `pool_size`, and try again."""

    def __init__(self, allowance: int = 0, pool_size: int = 0) -> None:
        self.allowance, self.pool_size = allowance, pool_size


class Extent(NamedTuple):
    pool: int
    mapping: Mapping
    offset: int
    size: int


class Arena:
    """For the streams of one model. It is safe across threads, and leaves making and releasing pools to its owner."""

    def __init__(self, in_background: Callable[[Callable[[], None]], object]) -> None:
        """Discarding many pages takes a while, so that work is given to `in_background`."""
        self._in_background, self._lock = in_background, threading.Lock()
        self._free = defaultdict[int, list[Extent]](list)
        self._uncut: Extent | None = None
        self.pools: dict[int, Mapping] = {}

    def take(self, size: int) -> Extent:
        size = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        with self._lock:
            if free := self._free[size]:
                return free.pop()
            if not (uncut := self._uncut) or uncut.size < size:
                so_far = sum(len(mapping.memory) for mapping in self.pools.values())
                raise NeedsMemory(pool_size=max(size, min(max(_FIRST_POOL, 4 * size, 2 * so_far), _LARGEST_POOL)))
            self._uncut = uncut._replace(offset=uncut.offset + size, size=uncut.size - size)
            return uncut._replace(size=size)

    def give_back(self, extent: Extent) -> None:
        self._in_background(partial(self._clear, extent))

    def add(self, pool: int, mapping: Mapping) -> None:
        with self._lock:
            self.pools[pool], self._uncut = mapping, Extent(pool, mapping, 0, len(mapping.memory))

    def _clear(self, extent: Extent) -> None:
        extent.mapping.discard(extent.offset, extent.size)
        with self._lock:
            self._free[extent.size].append(extent)
