"""Checking the descriptors that clients send, and opening the paths that they name. Both can block on a disk."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnservice.channel.wire import unpack_order
from nnservice.errors import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted
from nnservice.memory.pool import ASHMEM, MMAP_FD, SHORTAGES
from nnservice.memory.sealed import seals
from nnservice.v1 import service_pb2 as pb

KINDS = (ASHMEM, MMAP_FD)
_F_SEAL_FUTURE_WRITE = 0x10


def check_descriptor(spec: pb.Pool, fd: int, max_size: int) -> None:
    if spec.kind not in KINDS:
        raise InvalidArgument(f"pools of kind {spec.kind!r} are not supported; the kinds are {' and '.join(KINDS)}")
    unpack_order(spec.byte_order)
    if spec.size > max_size:
        raise ResourceExhausted(f"a pool of {spec.size} bytes is past the limit of {max_size} (--max-pool-size)")
    if not spec.size or spec.offset + spec.size >= 1 << 63:
        raise InvalidArgument(f"a pool cannot have {spec.size} bytes at offset {spec.offset}")
    status, sealed, flags = os.fstat(fd), seals(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
    if stat.S_IFMT(status.st_mode) in (stat.S_IFSOCK, stat.S_IFIFO, stat.S_IFDIR, stat.S_IFLNK) or flags & os.O_PATH:
        raise InvalidArgument("the pool's descriptor is not of a kind that can be mapped")
    if spec.kind == ASHMEM and not sealed & fcntl.F_SEAL_SHRINK:
        raise InvalidArgument("an ashmem pool must be a memfd with F_SEAL_SHRINK; any other file is an mmap_fd pool")
    if stat.S_ISREG(status.st_mode) and spec.offset + spec.size > status.st_size:
        raise InvalidArgument(f"the pool ends at byte {spec.offset + spec.size}, but its file has {status.st_size}")
    access = flags & os.O_ACCMODE
    if access == os.O_WRONLY:
        raise InvalidArgument("the pool's descriptor is not open for reading")
    if not spec.read_only and (access != os.O_RDWR or sealed & (fcntl.F_SEAL_WRITE | _F_SEAL_FUTURE_WRITE)):
        raise InvalidArgument("the pool's descriptor cannot be written; register it as read-only")


@contextmanager
def open_beneath(root: Path | None, path: str, access: int) -> Iterator[int]:
    """Open a regular file inside `root`, following no symbolic link below it."""
    if root is None:
        raise PermissionDenied("pools by path need a daemon that was started with --pool-root")
    target = root.absolute() / path
    base = next((base for base in (root.absolute(), root.resolve()) if target.is_relative_to(base)), None)
    if base is None or ".." in (parts := target.relative_to(base).parts) or "\0" in path:
        raise PermissionDenied(f"{path!r} is not beneath the daemon's --pool-root")
    fds = [os.open(root, os.O_PATH | os.O_DIRECTORY)]
    try:
        try:
            for part in parts:
                fds.append(os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=fds[-1]))
                if stat.S_ISLNK(os.fstat(fds[-1]).st_mode):
                    raise PermissionDenied(f"{path!r} leads through a symbolic link")
            if not stat.S_ISREG(os.fstat(fds[-1]).st_mode):
                raise InvalidArgument(f"{path!r} is not a regular file")
            fds.append(os.open(f"/proc/self/fd/{fds[-1]}", access))
        except OSError as error:
            if error.errno in SHORTAGES:
                raise
            kind = PermissionDenied if isinstance(error, PermissionError) else NotFound
            raise kind(f"cannot open {path!r}: {error.strerror}") from None
        yield fds[-1]
    finally:
        for fd in fds:
            os.close(fd)
