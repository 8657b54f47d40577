"""Memory for requests that arrive in many reads, and the inflating of compressed ones."""

import asyncio
import contextlib
import mmap
import weakref
import zlib

import numpy as np

from nnservice.daemon.quota import Quota
from nnservice.edges.transport.link import Bytes
from nnservice.edges.transport.status import TooLarge
from nnservice.errors import InvalidArgument, ResourceExhausted

ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
"""zlib's `wbits` for each compression that requests may have."""

MIN_MAPPED = 32 << 10
"""A request gets a mapping once this much of it has arrived. A process may have only 65,530 mappings."""

_MAX_MAPPED = 8192
_MAX_SPARE = 256 << 20
_SPARE_SECONDS = 2.0
_HUGE_PAGE = 2 << 20
_CHARGE_STEP = 256 << 10
_INFLATE_STEP = 128 << 10
_MAP_NORESERVE = 0x4000


class Bodies:
    """Lends anonymous mappings, which take memory only as they are written.

    Faulting fresh pages in costs more than receiving into them, so mappings are kept for a moment and used again.
    """

    def __init__(self, quota: Quota, limit: int) -> None:
        self.quota, self.limit = quota, limit
        self._loop = asyncio.get_running_loop()
        self._lent = 0
        self._spare: list[mmap.mmap] = []
        self._sweep: asyncio.TimerHandle | None = None

    def check(self, length: int) -> None:
        if length > self.limit:
            raise TooLarge(f"a request of {length} bytes is over the limit of {self.limit} (--max-inline-size)")

    def allocate(self, capacity: int, user: str) -> "Body":
        if self._lent >= _MAX_MAPPED:
            raise ResourceExhausted(f"{_MAX_MAPPED} large requests are in progress already")
        body = Body(self, self._mapping(1 << (max(capacity, mmap.PAGESIZE) - 1).bit_length()), capacity, user)
        self._lent += 1
        return body

    async def inflate(self, data: Bytes, encoding: bytes, user: str) -> memoryview:
        """In steps, between which the loop serves others."""
        body, inflater, rest = (
            self.allocate(self.limit, user),
            zlib.decompressobj(ENCODINGS[encoding]),
            memoryview(data),
        )
        try:
            while rest or not inflater.eof:
                if inflater.eof:  # gzip files may be concatenated
                    inflater = zlib.decompressobj(ENCODINGS[encoding])
                step = rest[: _INFLATE_STEP // 4]
                piece = inflater.decompress(step, _INFLATE_STEP)
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                rest = rest[len(step) - len(left) :]
                if not (step or piece or inflater.eof):
                    raise zlib.error("it is cut short")
                if len(piece) > body.missing:
                    raise TooLarge(f"the request inflates to more than {self.limit} bytes (--max-inline-size)")
                body.append(piece)
                await asyncio.sleep(0)
            return body.view()
        except zlib.error as error:
            raise InvalidArgument(f"the request is not valid {encoding.decode()} data: {error}") from None
        finally:
            del body  # a traceback would keep its memory

    def release(self, mapping: mmap.mmap, charged: list[int], user: str) -> None:
        """Called on whichever thread dropped the last view of a body."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._keep, mapping, charged[0], user)

    def _mapping(self, size: int) -> mmap.mmap:
        for index in reversed(range(len(self._spare))):
            if len(self._spare[index]) == size:
                return self._spare.pop(index)
        try:
            mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except OSError as error:
            raise MemoryError(error.strerror) from None
        if size > _HUGE_PAGE:  # not at its start, or a request's first bytes would cost a whole huge page
            with contextlib.suppress(OSError):  # a kernel without them
                mapping.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE)
        return mapping

    def _keep(self, mapping: mmap.mmap, charged: int, user: str) -> None:
        self._lent -= 1
        self.quota.give_back(charged, user)
        if len(mapping) + sum(map(len, self._spare)) <= min(_MAX_SPARE, self.quota.limit // 4):
            self._spare.append(mapping)
            self._sweep = self._sweep or self._loop.call_later(_SPARE_SECONDS, self._drop_spare)
        elif charged > _HUGE_PAGE:
            self._loop.run_in_executor(None, _unmap, [mapping])

    def _drop_spare(self) -> None:
        self._loop.run_in_executor(None, _unmap, self._spare)
        self._spare, self._sweep = [], None


class Body:
    """Charged to its user as it arrives, until the last view of it is dropped."""

    def __init__(self, bodies: Bodies, mapping: mmap.mmap, capacity: int, user: str) -> None:
        self.size, self.missing = 0, capacity
        self._quota, self._charged, self._user = bodies.quota, [0], user
        owner = np.frombuffer(mapping, np.uint8)  # every view keeps this alive
        self._view = owner.data
        weakref.finalize(owner, bodies.release, mapping, self._charged, user).atexit = False

    def append(self, data: Bytes) -> None:
        start = self.size
        end = start + len(data)
        if end > self._charged[0]:  # a little ahead, since charging for each frame would cost as much as copying it
            due = min(end + min(start, _CHARGE_STEP), start + self.missing) - self._charged[0]
            self._quota.take(due, self._user)
            self._charged[0] += due
        self._view[start:end] = data
        self.size = end
        self.missing -= end - start

    def room(self) -> memoryview:
        """Bytes that are read straight into this are in place when they are appended, and are not copied."""
        return self._view[self.size : self.size + self.missing]

    def view(self) -> memoryview:
        return self._view[: self.size]


def _unmap(mappings: list[mmap.mmap]) -> None:
    """Unmapping a gigabyte takes tens of milliseconds. In steps, it does not hold up the loop's page faults."""
    for mapping in mappings:
        for start in range(0, len(mapping), 4 * _HUGE_PAGE):
            mapping.madvise(mmap.MADV_DONTNEED, start, 4 * _HUGE_PAGE)
