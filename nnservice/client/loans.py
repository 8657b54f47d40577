"""Handing large outputs to the caller without a copy, as arrays that own their pages.

The pool that holds them is not used again until the last array that views it is dropped. If that takes long, or the
process forks, the pool becomes private memory of the caller's and is never used again.
"""

import dataclasses
import os
import threading
import weakref

import numpy as np

from nnservice.channel.layout import Layout
from nnservice.channel.staging import Block, Staging
from nnservice.client.connection import Descriptor
from nnservice.memory.pool import Mapping
from nnservice.numerics.elements import Array

SMALLEST = 1 << 20
_MAX_LOANS = 8  # a caller that keeps more is collecting them, and a copy is cheaper than a new pool for each
_MAX_WASTE = 8


@dataclasses.dataclass(eq=False)
class _Loan:
    pages: weakref.ref[Array]
    staging: Staging
    block: Block
    mapping: Mapping
    file: Descriptor
    old: bool = False


_lock = threading.RLock()
outstanding: list[_Loan] = []


def lend(staging: Staging, layout: Layout, mapping: Mapping, file: Descriptor) -> list[Array | None]:
    """The layout's staged outputs, as the caller's own: the large ones where they lie, and copies of the others."""
    arrays = layout.output_arrays
    smallest = max(SMALLEST, len(mapping.memory) // _MAX_WASTE)
    lent: dict[int, Array] = {}
    with _lock:
        large = {index: array for index, array in enumerate(arrays) if array is not None and array.nbytes >= smallest}
        if large and len(outstanding) < _MAX_LOANS:
            block, offsets = layout.take_outputs()
            pages = np.frombuffer(block.memory, np.uint8)  # every view that is made from these has this as its base
            outstanding.append(_Loan(weakref.ref(pages), staging, block, mapping, file))
            lent = {index: np.ndarray(a.shape, a.dtype, pages, offsets[index]) for index, a in large.items()}
    return [lent[index] if index in lent else None if a is None else a.copy() for index, a in enumerate(arrays)]


def reclaim() -> None:
    """Take back the pools whose arrays have been dropped."""
    with _lock:
        for loan in [loan for loan in outstanding if loan.pages() is None]:
            outstanding.remove(loan)
            loan.staging.give_back(loan.block)


def sweep(everything: bool = False) -> None:
    """Give the caller for good what it already had at the last sweep."""
    with _lock:
        reclaim()
        for loan in outstanding.copy():
            if loan.old or everything:
                loan.mapping.unshare(loan.file.fd)
                outstanding.remove(loan)
                loan.staging.give_up(loan.block)
            loan.old = True


def _before_fork() -> None:
    _lock.acquire()
    sweep(everything=True)


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child)
