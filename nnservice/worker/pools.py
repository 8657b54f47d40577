"""The pools that this worker has mapped. It asks the daemon for each when a request first names it."""

import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from nnservice.channel import packets
from nnservice.channel.wire import unpack_order
from nnservice.errors import Error, NotFound
from nnservice.memory.pool import Mapping
from nnservice.v1 import worker_pb2 as pb


@dataclass(eq=False)
class Attached:
    mapping: Mapping
    buffer: pb.Attachment.Buffer | None
    released: bool = False


class Pools:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._lock = threading.Lock()
        self._pools: dict[tuple[int, int], Future[Attached]] = {}

    def find(self, lease: int, pool: int) -> Attached:
        with self._lock:
            asked = (lease, pool) in self._pools
            answer = self._pools.setdefault((lease, pool), Future())
        if not asked:
            packets.send(self._control, pb.Report(need_pool=pb.PoolKey(lease=lease, pool=pool)))
        return answer.result()

    def attach(self, attachment: pb.Attachment, fds: list[int]) -> None:
        key, pool = (attachment.key.lease, attachment.key.pool), attachment.pool
        try:
            if not fds:
                raise NotFound(f"this lease has no pool or buffer {attachment.key.pool}")
            order = unpack_order(pool.byte_order)
            mapping = Mapping(fds[0], pool.size, pool.offset, writable=not pool.read_only, order=order)
            self._pools[key].set_result(Attached(mapping, attachment.buffer if attachment.HasField("buffer") else None))
        except Error as error:
            self._pools.pop(key).set_exception(error)
        finally:
            packets.close_all(fds)

    def detach(self, key: pb.PoolKey) -> None:
        """It is unmapped when the last execution that uses it lets go."""
        answer = self._pools.get((key.lease, key.pool))
        if answer and answer.done():
            del self._pools[key.lease, key.pool]
            answer.result().released = True
