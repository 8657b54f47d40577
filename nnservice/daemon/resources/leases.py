"""Leases: who holds what, so that all of it can be released when the client goes."""

import asyncio
import itertools
import secrets
from time import monotonic

from nnservice.daemon.caller import Caller
from nnservice.daemon.quota import NOBODY, Quota
from nnservice.daemon.settings import Settings
from nnservice.errors import InvalidArgument, LeaseLost
from nnservice.v1 import service_pb2 as pb

NICE_PER_PRIORITY = 8

_keys = itertools.count(1)


def check_priority(priority: int) -> int:
    if priority not in pb.Priority.values():
        raise InvalidArgument(f"{priority} is not a priority")
    return priority or pb.PRIORITY_MEDIUM


def nice_of(lease: "Lease | None", priority: int) -> int:
    """No client can raise itself above the others; it can only lower its less urgent models."""
    top = pb.PRIORITY_HIGH if lease and lease.urgent else pb.PRIORITY_MEDIUM
    return NICE_PER_PRIORITY * max(0, top - check_priority(priority))


class Lease:
    """The daemon also makes leases that no client knows, to hold things of its own."""

    def __init__(self, settings: Settings, user: str = NOBODY, idle_seconds: float = 0) -> None:
        self.key = next(_keys)
        """How workers and tables know it. Unlike the token, it is no secret."""
        self.token = secrets.token_hex(16)
        self.user, self.idle_seconds = user, idle_seconds
        self.last_used = monotonic()
        self.closed = asyncio.Event()
        self.last_pool = 0
        self.urgent: set[str] = set()
        """The ids of the models that it uses at high priority."""
        self.pools = Quota(settings.max_client_pools, "pools and buffers of one client", "max-client-pools")
        self.bursts = Quota(settings.max_client_bursts, "bursts of one client", "max-client-bursts")
        self.models = Quota(settings.max_client_models, "models of one client", "max-client-models")
        self.streams = Quota(settings.max_client_streams, "streams of one client", "max-client-streams")
        self.memory = Quota(settings.max_client_memory, "bytes in one client's buffers and state", "max-client-memory")

    def check_open(self) -> None:
        """Call it before adding to a table, if the lease was looked up before an `await`."""
        if self.closed.is_set():
            raise LeaseLost("the lease has ended")

    def pack(self) -> pb.Lease:
        return pb.Lease(token=self.token, idle_seconds=self.idle_seconds)


class Leases:
    def __init__(self, settings: Settings, quota: Quota) -> None:
        self._settings, self._quota = settings, quota
        self._leases: dict[str, Lease] = {}

    def open(self, user: str, idle_seconds: float = 0) -> Lease:
        self._quota.take(1, user)
        lease = Lease(self._settings, user, idle_seconds)
        self._leases[lease.token] = lease
        return lease

    def find(self, caller: Caller) -> Lease | None:
        """A token that is unknown here counts as none, since it may be another replica's."""
        if lease := self._leases.get(caller.lease):
            lease.last_used = monotonic()
        return lease

    def require(self, caller: Caller) -> Lease:
        if lease := self.find(caller):
            return lease
        raise LeaseLost(
            "this daemon knows no such lease: none was sent, it has ended, the daemon has restarted, "
            "or its pools and buffers are in another replica"
        )

    def remove(self, lease: Lease) -> None:
        lease.closed.set()
        if self._leases.pop(lease.token, None):
            self._quota.give_back(1, lease.user)

    def all(self) -> list[Lease]:
        return list(self._leases.values())

    def expired(self) -> list[Lease]:
        return [lease for lease in self.all() if 0 < lease.idle_seconds < monotonic() - lease.last_used]
