"""The table of pools and buffers. The daemon checks and keeps their descriptors, and lends them to workers."""

import dataclasses
import fcntl
import os
import secrets
import stat
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnservice.channel.wire import unpack_order
from nnservice.daemon.leases import Lease
from nnservice.daemon.process import Worker
from nnservice.daemon.quota import Charge, Quota
from nnservice.daemon.settings import Settings
from nnservice.errors import InvalidArgument, NotFound, PermissionDenied, ResourceExhausted
from nnservice.memory.pool import ASHMEM, MMAP_FD, new_ashmem
from nnservice.memory.sealed import seals
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

KINDS = (ASHMEM, MMAP_FD)
_OWN_IDS = 1 << 63  # and above: the daemon's own memory. They are random, so none means anything after a restart.
_F_SEAL_FUTURE_WRITE = 0x10


@dataclasses.dataclass(eq=False)
class PoolEntry:
    fd: int
    spec: pb.Pool
    charge: Charge
    buffer: pb.BufferInfo | None = None
    roles: tuple[pb.AllocateRequest.Role, ...] = ()
    staging: bool = False
    writing: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    """Held while a relayed execution can write a buffer. Its gRPC call may end first, and its client go on."""
    workers: set[Worker] = dataclasses.field(default_factory=set)

    def await_writer(self) -> None:
        with self.writing:
            pass

    def attachment(self, key: worker_pb2.PoolKey, model: str) -> worker_pb2.Attachment:
        attachment = worker_pb2.Attachment(key=key, pool=self.spec)
        if self.buffer:
            attachment.buffer.type = self.buffer.type
            attachment.buffer.shape.extend(self.buffer.shape)
            for role in self.roles:
                if role.model == model:
                    (attachment.buffer.outputs if role.output else attachment.buffer.inputs).append(role.name)
        return attachment


class PoolTable:
    def __init__(self, settings: Settings, memory: Quota) -> None:
        self._settings, self._memory = settings, memory
        self._count = Quota(settings.max_pools, "pools and buffers", "max-pools")
        self._lock = threading.Lock()
        self._pools = defaultdict[int, dict[int, PoolEntry]](dict)  # by lease, then by id

    def register(self, lease: Lease, spec: pb.Pool, fd: int) -> int:
        """Keep a copy of a client's descriptor."""
        _check_descriptor(spec, fd, self._settings.max_pool_size)
        with self._lock:
            # A worker may not yet have heard that an id was released, so none is used twice.
            spec.id = spec.id or lease.last_pool + 1
            if not lease.last_pool < spec.id < _OWN_IDS:
                raise InvalidArgument(f"pool id {spec.id} must be above {lease.last_pool}, the last, and below 2^63")
            self._insert(lease, PoolEntry(fd, spec, Charge((self._count, 1), (lease.pools, 1))))
            lease.last_pool = spec.id
        return spec.id

    def register_path(self, lease: Lease, spec: pb.Pool, path: str) -> int:
        spec.kind = spec.kind or MMAP_FD
        with open_beneath(self._settings.pool_root, path, os.O_RDONLY if spec.read_only else os.O_RDWR) as fd:
            return self.register(lease, spec, fd)

    @contextmanager
    def allocate(self, lease: Lease, size: int, staging: bool) -> Iterator[PoolEntry]:
        """Memory of the daemon's own, counted before it is allocated. The block completes the entry."""
        owners = [] if staging else [(lease.pools, 1), (lease.memory, size)]
        charge = Charge(*owners, (self._count, 1), (self._memory, size))
        spec = pb.Pool(id=_OWN_IDS + secrets.randbits(63), kind=ASHMEM, size=size, byte_order=pb.BYTE_ORDER_LITTLE)
        try:
            with new_ashmem(size) as fd:
                yield (entry := PoolEntry(fd, spec, charge, staging=staging))
                with self._lock:
                    self._insert(lease, entry)
        except BaseException:
            charge.refund()
            raise

    def find(self, lease: Lease, pool: int) -> PoolEntry:
        entry = self._pools.get(lease.key, {}).get(pool)
        if entry is None or entry.staging:
            raise NotFound(f"this lease has no pool or buffer {pool}")
        return entry

    @contextmanager
    def borrow(self, lease: Lease, pool: int) -> Iterator[tuple[PoolEntry, int]]:
        """An entry, with a descriptor that outlasts its release."""
        with self._lock:
            entry = self.find(lease, pool)
            fd = os.dup(entry.fd)
        try:
            yield entry, fd
        finally:
            os.close(fd)

    def lend(self, worker: Worker, key: worker_pb2.PoolKey) -> None:
        attachment, fds = worker_pb2.Attachment(key=key), []
        with worker.order:
            with self._lock:
                if entry := self._pools.get(key.lease, {}).get(key.pool):
                    attachment, fds = entry.attachment(key, worker.model), [os.dup(entry.fd)]
                    entry.workers = {other for other in entry.workers if not other.death.done()} | {worker}
            worker.send(worker_pb2.Command(attach=attachment), fds)
            if fds:
                os.close(fds[0])

    def release(self, lease: Lease, pool: int) -> None:
        with self._lock:
            entry = self._pools.get(lease.key, {}).pop(pool, None)
        if entry:
            _dispose(lease, entry)

    def release_all(self, lease: Lease) -> None:
        with self._lock:
            entries = self._pools.pop(lease.key, {})
        for entry in entries.values():
            _dispose(lease, entry)

    def entries(self) -> list[PoolEntry]:
        """Those that clients registered or allocated."""
        with self._lock:
            return [entry for pools in self._pools.values() for entry in pools.values() if not entry.staging]

    def _insert(self, lease: Lease, entry: PoolEntry) -> None:
        try:
            lease.check_open()
            entry.fd = os.dup(entry.fd)
        except BaseException:
            entry.charge.refund()
            raise
        self._pools[lease.key][entry.spec.id] = entry


def _dispose(lease: Lease, entry: PoolEntry) -> None:
    os.close(entry.fd)
    entry.charge.refund()
    for worker in entry.workers:
        with worker.order:
            worker.send(worker_pb2.Command(detach=worker_pb2.PoolKey(lease=lease.key, pool=entry.spec.id)))


def _check_descriptor(spec: pb.Pool, fd: int, max_size: int) -> None:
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
            kind = PermissionDenied if isinstance(error, PermissionError) else NotFound
            raise kind(f"cannot open {path!r}: {error.strerror}") from None
        yield fds[-1]
    finally:
        for fd in fds:
            os.close(fd)
