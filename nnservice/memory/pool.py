"""Mapped pools: the memory that a client and a worker share."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import stat
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnservice.errors import Error, InvalidArgument, ResourceExhausted
from nnservice.memory.sealed import seals
from nnservice.numerics.elements import ByteOrder

ASHMEM = "ashmem"
MMAP_FD = "mmap_fd"

ALIGNMENT = 64
BUFFER_HEADER = ALIGNMENT
"""A driver-held buffer's data follows a header whose first byte is 1 while the data is whole."""

SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EFBIG)

_MS_SYNC, _MAP_FIXED = 4, 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.msync.argtypes = _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def storage_error(doing: str, error: OSError) -> Error:
    return (ResourceExhausted if error.errno in SHORTAGES else InvalidArgument)(f"cannot {doing}: {error.strerror}")


@contextlib.contextmanager
def new_ashmem(size: int) -> Iterator[int]:
    fd = create_ashmem(size)
    try:
        yield fd
    finally:
        os.close(fd)


def create_ashmem(size: int, sparse: bool = False) -> int:
    """A new memfd for the caller to close. Unless `sparse`, its pages are allocated now and charged to this process."""
    if not sparse and size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        raise ResourceExhausted(f"a pool of {size} bytes is larger than this machine's memory")
    fd = -1
    try:
        fd = os.memfd_create("nnservice-pool", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, size) if sparse else os.posix_fallocate(fd, 0, size)
        # A peer that shrank the file would turn our next read into SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_SEAL)
    except OSError as error:
        if fd >= 0:
            os.close(fd)
        raise storage_error(f"allocate a pool of {size} bytes", error) from None
    return fd


class Mapping:
    """A range of a file, mapped until this and the last view of `memory` are dropped. The caller keeps `fd`.

    It calls the C library, because Python's `mmap` keeps a descriptor for each mapping before version 3.13.
    """

    def __init__(
        self, fd: int, size: int, offset: int = 0, *, writable: bool = True, order: ByteOrder, shared: bool = True
    ) -> None:
        status, skipped = os.fstat(fd), offset % mmap.PAGESIZE
        regular = stat.S_ISREG(status.st_mode)
        if min(size, offset) < 0 or offset + size > (status.st_size if regular else sys.maxsize):
            raise InvalidArgument(f"the pool's file is shorter than its {size} bytes at offset {offset}")
        protection, length = mmap.PROT_READ | mmap.PROT_WRITE * writable, skipped + size
        start = _libc.mmap(
            None, length, protection, mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE, fd, offset - skipped
        )
        if start == -1:
            raise storage_error("map the pool", _last_error())
        self._address = start + skipped
        pages = (ctypes.c_ubyte * size).from_address(self._address)
        weakref.finalize(pages, _libc.munmap, start, length).atexit = False
        self.memory = memoryview(pages).cast("B") if writable else memoryview(pages).cast("B").toreadonly()
        self.offset, self.writable, self.order = offset, writable, order
        self.native = order == sys.byteorder
        self.file = (status.st_dev, status.st_ino)
        self.fragile = regular and not seals(fd) & fcntl.F_SEAL_SHRINK
        """Whether it is a file that can be cut short, or whose disk can fill. Only then is a descriptor kept."""
        if self.fragile:
            try:
                self._fd = os.dup(fd)
            except OSError as error:
                raise storage_error("map the pool", error) from None
            weakref.finalize(self, os.close, self._fd)

    def unshare(self, fd: int) -> None:
        """Keep the address and the content of a writable pool at offset 0, but make later writes this process's own."""
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if _libc.mmap(self._address, len(self.memory), protection, flags, fd, 0) == -1:
            raise storage_error("map the pool", _last_error())

    def discard(self, offset: int, length: int) -> None:
        """Free whole pages of a memfd. Every process then reads them as zeros."""
        if _libc.madvise(self._address + offset, length, mmap.MADV_REMOVE):
            raise storage_error("free the pool's pages", _last_error())

    def check_size(self) -> None:
        if self.fragile and (size := os.fstat(self._fd).st_size) < self.offset + len(self.memory):
            raise InvalidArgument(f"the pool's file was truncated to {size} bytes")

    def reserve(self, offset: int, length: int) -> None:
        """Give a range its disk blocks: writing to a hole on a full disk is SIGBUS, not an error."""
        if self.fragile and length:
            self.check_size()
            try:
                os.posix_fallocate(self._fd, self.offset + offset, length)
            except OSError as error:
                raise storage_error("reserve space in the pool's file", error) from None

    def sync(self, offset: int, length: int) -> None:
        if self.fragile and length:
            lead = (self._address + offset) % mmap.PAGESIZE
            if _libc.msync(self._address + offset - lead, lead + length, _MS_SYNC):
                raise storage_error("sync the pool's file", _last_error())


class Span(NamedTuple):
    """The bytes of one argument."""

    role: str  # "input" or "output"
    name: str
    mapping: Mapping
    offset: int
    length: int


def check_spans(spans: Iterable[Span]) -> None:
    """Outputs must be writable, and theirs alone. It goes by file and not by pool, since two may map one file."""
    furthest: dict[str, tuple[tuple[tuple[int, int], int], Span]] = {}
    starts = [((span.mapping.file, span.mapping.offset + span.offset), span) for span in spans if span.length]
    for start, span in sorted(starts, key=lambda pair: pair[0]):
        if span.role == "output" and not span.mapping.writable:
            raise InvalidArgument(f"output {span.name!r} lies in a pool that is read-only")
        for role, (reach, other) in furthest.items():
            if start < reach and "output" in (role, span.role):
                raise InvalidArgument(f"{span.role} {span.name!r} overlaps {role} {other.name!r}")
        end = (start[0], start[1] + span.length)
        if span.role not in furthest or end > furthest[span.role][0]:
            furthest[span.role] = (end, span)
