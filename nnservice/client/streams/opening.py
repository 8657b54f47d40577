"""Opening a stream on the version of a model that is current, and on the replica that has the client's lease."""

import contextlib
import weakref

from nnservice.client.connection import Connection
from nnservice.client.leases import HeldLease
from nnservice.client.reference import ModelRef
from nnservice.client.runner import runners
from nnservice.client.streams.host import Backend, Host
from nnservice.client.streams.local import LocalHost
from nnservice.client.streams.remote import RemoteHost
from nnservice.errors import UnknownModel
from nnservice.v1 import service_pb2 as pb

_MAX_DOUBLINGS = 6

_hosts = weakref.WeakValueDictionary[tuple[object, ...], Host]()


async def open_stream(ref: ModelRef) -> Backend:
    """It has no state yet."""
    connection = ref.connection
    async with connection.lock(open_stream):  # one at a time, so that thousands of tasks can ask at once
        opened = await _open(ref)
        if opened.model.id != ref.info.id:  # its name has moved on
            ref.adopt(opened.model)
            for runner in runners():
                if runner.ref is ref and not runner.durable:
                    runner.retire()
        key = (connection.owner, connection.token, opened.model.id, ref.head.priority)
        if not (host := _hosts.get(key)) or not host.streams:
            _hosts[key] = host = (LocalHost if connection.local else RemoteHost)(ref, opened.model)
        return host.new_stream(opened.id)


async def end_streams(connection: Connection) -> None:
    """Before a connection over TCP closes. Otherwise the daemon keeps its streams a while, as after a network fault."""
    if isinstance(connection.lease, HeldLease) and any(each.connection is connection for each in _hosts.values()):
        await connection.release("CloseLease", pb.Empty())


async def _open(ref: ModelRef) -> pb.StreamInfo:
    async def attempt() -> pb.StreamInfo:
        return await ref.connection.request("OpenStream", ref.served or pb.ModelId(id=ref.info.id), pb.StreamInfo)

    for doublings in range(_MAX_DOUBLINGS):
        with contextlib.suppress(UnknownModel):
            return await attempt()
        # Behind a balancer it may take several tries to prepare a model on the replica that has our lease.
        for _ in range(2**doublings):
            await ref.renew(ref.info)
    return await attempt()
