"""Staging memory: the pools in which a caller puts one model's tensors for its worker to read and write.

This module only does the bookkeeping. Its owner makes a pool when `take` raises `NeedsPool`, and drops the pools that
`sweep` names, so the same code serves blocking and asyncio callers.
"""

import dataclasses
import threading
from collections import defaultdict
from typing import NamedTuple

from nnservice.memory.pool import ALIGNMENT

_LARGEST_SHARED_BLOCK = 256 << 10  # a larger block is a pool of its own
_FIRST_POOL, _LARGEST_SHARED_POOL = 32 << 10, 8 << 20
_MAX_WASTE = 4  # a large block serves no request smaller than a quarter of it


class NeedsPool(Exception):
    """Give `Staging.add` a pool of `size` bytes, and try again."""

    def __init__(self, size: int, shared: bool, for_outputs: bool = False) -> None:
        self.size, self.shared, self.for_outputs = size, shared, for_outputs


@dataclasses.dataclass(eq=False)
class _Pool:
    id: int
    memory: memoryview
    blocks_in_use: int = 0
    used_since_sweep: bool = True


class Block(NamedTuple):
    pool: _Pool
    offset: int
    memory: memoryview
    for_outputs: bool = False
    """It never changes. Inputs are not cleared, so an output that an engine left unwritten must not lie on them."""


class Staging:
    """Safe across threads. Small blocks are cut from shared pools in powers of two, and reused by size."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._pools: list[_Pool] = []
        self._small = defaultdict[tuple[int, bool], list[Block]](list)
        self._large: list[Block] = []
        self._uncut: Block | None = None  # what is left of the newest shared pool

    def take(self, size: int, for_outputs: bool = False) -> Block:
        with self._lock:
            block = (self._take_small if size <= _LARGEST_SHARED_BLOCK else self._take_large)(size, for_outputs)
            block.pool.blocks_in_use += 1
            block.pool.used_since_sweep = True
            return block

    def give_back(self, block: Block) -> None:
        with self._lock:
            block.pool.blocks_in_use -= 1
            size = len(block.memory)
            (self._small[size, block.for_outputs] if size <= _LARGEST_SHARED_BLOCK else self._large).append(block)

    def give_up(self, block: Block) -> None:
        """Never use a large block again. The next sweep names its pool."""
        with self._lock:
            block.pool.blocks_in_use, block.pool.used_since_sweep = 0, False

    def add(self, need: NeedsPool, pool: int, memory: memoryview) -> None:
        with self._lock:
            self._pools.append(added := _Pool(pool, memory))
            if need.shared:
                self._uncut = Block(added, 0, memory)
            else:
                self._large.append(Block(added, 0, memory, need.for_outputs))

    def sweep(self, everything: bool = False) -> list[int]:
        """Forget the pools that nobody has used since the last sweep, or all that are free now. Returns their ids."""
        with self._lock:
            gone = {
                pool
                for pool in self._pools
                if not pool.blocks_in_use
                and (everything or (not pool.used_since_sweep and len(pool.memory) > _FIRST_POOL))
            }
            self._pools = [pool for pool in self._pools if pool not in gone]
            for pool in self._pools:
                pool.used_since_sweep = False
            if gone:
                for blocks in (self._large, *self._small.values()):
                    blocks[:] = [block for block in blocks if block.pool not in gone]
                if self._uncut and self._uncut.pool in gone:
                    self._uncut = None
            return [pool.id for pool in gone]

    @property
    def size(self) -> int:
        return sum(len(pool.memory) for pool in self._pools)

    def _take_small(self, size: int, for_outputs: bool) -> Block:
        size = max(ALIGNMENT, 1 << (size - 1).bit_length())
        if free := self._small[size, for_outputs]:
            return free.pop()
        if not self._uncut or len(self._uncut.memory) < size:
            last = len(self._uncut.pool.memory) if self._uncut else 0
            raise NeedsPool(min(max(_FIRST_POOL, 2 * size, 4 * last), _LARGEST_SHARED_POOL), shared=True)
        pool, offset, memory, _ = self._uncut
        self._uncut = Block(pool, offset + size, memory[size:])
        return Block(pool, offset, memory[:size], for_outputs)

    def _take_large(self, size: int, for_outputs: bool) -> Block:
        for index in reversed(range(len(self._large))):  # the last one given back is the warmest
            block = self._large[index]
            if block.for_outputs == for_outputs and size <= len(block.memory) <= _MAX_WASTE * size:
                return self._large.pop(index)
        # A little more than was asked, since the next request is often a little larger.
        raise NeedsPool(size + min(size // 8, 16 << 20), shared=False, for_outputs=for_outputs)
