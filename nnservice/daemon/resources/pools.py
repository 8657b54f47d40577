"""The table of pools and buffers. The daemon checks and keeps their descriptors, and lends them to workers."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator

from nnservice.daemon.background import close_later, in_thread
from nnservice.daemon.quota import Charge, Limits
from nnservice.daemon.resources.files import check_descriptor, open_beneath
from nnservice.daemon.resources.leases import Lease
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.process import Worker
from nnservice.errors import InvalidArgument, NotFound, PermissionDenied
from nnservice.memory.pool import ASHMEM, MMAP_FD, create_ashmem
from nnservice.memory.sealed import seals
from nnservice.v1 import service_pb2 as pb
from nnservice.v1 import worker_pb2

_OWN_IDS = 1 << 63  # and above: ids that the daemon makes. They are random, so none means anything after a restart.
_QUICK = 1 << 20  # bytes that can be allocated without holding up the event loop


def _new_id() -> int:
    return _OWN_IDS + secrets.randbits(63)


@dataclasses.dataclass(eq=False)
class PoolEntry:
    fd: int
    spec: pb.Pool
    owner: Lease
    charge: Charge
    buffer: pb.BufferInfo | None = None
    roles: tuple[pb.AllocateRequest.Role, ...] = ()
    staging: bool = False
    file: tuple[int, int] | None = None
    """The device and inode of a file beneath --pool-root."""
    private: bool = False
    """Whether other users are kept from registering that file."""
    released: bool = False
    writing: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    """Held while an execution can write a buffer. Its call may end first, and its client go on."""
    shared_id: int = dataclasses.field(default_factory=_new_id)
    """Its id in the leases that it is shared with."""
    shared_with: set[Lease] = dataclasses.field(default_factory=set)
    attached: set[tuple[Worker, int, int]] = dataclasses.field(default_factory=set)
    """The workers that have it, each with the lease and the id by which it asked."""

    async def await_writer(self) -> None:
        async with self.writing:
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
    def __init__(self, settings: Settings, limits: Limits, on_release: Callable[[PoolEntry], None]) -> None:
        """`on_release` is told of each pool that had been shared."""
        self._settings, self._limits, self._on_release = settings, limits, on_release
        self._pools = defaultdict[Lease, dict[int, PoolEntry]](dict)

    async def register(self, lease: Lease, spec: pb.Pool, fd: int) -> PoolEntry:
        """Keep a copy of a client's descriptor."""
        if seals(fd):  # a memfd, which cannot block
            check_descriptor(spec, fd, self._settings.max_pool_size)
        else:
            await in_thread(check_descriptor, spec, fd, self._settings.max_pool_size)
        return self._register(lease, spec, fd)

    async def register_path(self, lease: Lease, spec: pb.Pool, path: str, private: bool = False) -> PoolEntry:
        spec.kind = spec.kind or MMAP_FD
        with contextlib.ExitStack() as stack:

            def examine() -> tuple[int, os.stat_result]:
                access = os.O_RDONLY if spec.read_only else os.O_RDWR
                fd = stack.enter_context(open_beneath(self._settings.pool_root, path, access))
                check_descriptor(spec, fd, self._settings.max_pool_size)
                return fd, os.fstat(fd)

            fd, status = await in_thread(examine)
            file = (status.st_dev, status.st_ino)
            for other in self.entries():
                if other.file == file and other.owner.user != lease.user and (private or other.private):
                    raise PermissionDenied(f"another user has registered {path!r}")
            entry = self._register(lease, spec, fd)
        entry.file, entry.private = file, private
        return entry

    async def allocate(self, lease: Lease, size: int, staging: bool = False, sparse: bool = False) -> PoolEntry:
        """Memory of the daemon's own, counted before it is allocated. Staging is not held against the lease.

        A `sparse` pool has no pages yet, and whoever fills it must count them.
        """
        own = [] if staging else [(lease.pools, 1), (lease.memory, size)]
        charge = Charge(lease.user, *own, (self._limits.pools, 1), (self._limits.memory, 0 if sparse else size))
        spec = pb.Pool(id=_new_id(), kind=ASHMEM, size=size, byte_order=pb.BYTE_ORDER_LITTLE)
        entry = PoolEntry(-1, spec, lease, charge, staging=staging)

        def create() -> None:
            entry.fd = create_ashmem(size, sparse)

        try:
            create() if size <= _QUICK or sparse else await in_thread(create)
            lease.check_open()
        except BaseException:
            self._dispose(entry)
            raise
        self._pools[lease][spec.id] = entry
        return entry

    def find(self, lease: Lease, pool: int) -> PoolEntry:
        if entry := self._pools.get(lease, {}).get(pool):
            return entry
        raise NotFound(f"this lease has no pool or buffer {pool}")

    def share(self, entry: PoolEntry, lease: Lease) -> int:
        """Let one of the daemon's own leases name the pool too, until either is released. Returns its id there."""
        lease.check_open()
        entry.shared_with.add(lease)
        self._pools[lease][entry.shared_id] = entry
        return entry.shared_id

    @contextlib.contextmanager
    def borrow(self, lease: Lease, pool: int) -> Iterator[tuple[PoolEntry, int]]:
        """An entry, with a descriptor that outlasts its release."""
        entry = self.find(lease, pool)
        fd = os.dup(entry.fd)
        try:
            yield entry, fd
        finally:
            close_later(fd)

    def lend(self, worker: Worker, lease: Lease | None, key: worker_pb2.PoolKey) -> None:
        """Answer a worker's request for a pool. `lease` is None unless it has a channel to that worker."""
        attachment, fds = worker_pb2.Attachment(key=key), []
        if lease and (entry := self._pools.get(lease, {}).get(key.pool)):
            attachment, fds = entry.attachment(key, worker.model.lineage), [entry.fd]
            entry.attached = {each for each in entry.attached if not each[0].death.done()}
            entry.attached.add((worker, key.lease, key.pool))
        worker.send(worker_pb2.Command(attach=attachment), fds)

    def release(self, lease: Lease, pool: int) -> None:
        if entry := self._pools.get(lease, {}).pop(pool, None):
            if entry.owner is lease:
                self._dispose(entry)
            else:
                entry.shared_with.discard(lease)

    def release_all(self, lease: Lease) -> None:
        for pool in list(self._pools.get(lease, ())):
            self.release(lease, pool)
        self._pools.pop(lease, None)

    def entries(self) -> list[PoolEntry]:
        """Those that clients registered or allocated."""
        return [
            entry
            for lease, pools in self._pools.items()
            for entry in pools.values()
            if entry.owner is lease and not entry.staging
        ]

    def _register(self, lease: Lease, spec: pb.Pool, fd: int) -> PoolEntry:
        lease.check_open()
        # A worker may not yet have heard that an id was released, so none is used twice.
        spec.id = spec.id or lease.last_pool + 1
        if not lease.last_pool < spec.id < _OWN_IDS:
            raise InvalidArgument(f"pool id {spec.id} must be above {lease.last_pool}, the last, and below 2^63")
        entry = PoolEntry(-1, spec, lease, Charge(lease.user, (self._limits.pools, 1), (lease.pools, 1)))
        try:
            entry.fd = os.dup(fd)
        except OSError:
            self._dispose(entry)
            raise
        self._pools[lease][spec.id] = entry
        lease.last_pool = spec.id
        return entry

    def _dispose(self, entry: PoolEntry) -> None:
        entry.released = True
        entry.charge.refund()
        if entry.fd >= 0:
            close_later(entry.fd)
        for worker, lease_key, pool in entry.attached:
            worker.send(worker_pb2.Command(detach=worker_pb2.PoolKey(lease=lease_key, pool=pool)))
        for lease in entry.shared_with:
            del self._pools[lease][entry.shared_id]
        if entry.shared_with:
            self._on_release(entry)
