"""Leases: who holds what, so that all of it can be released when the client goes."""

import itertools
import secrets
import threading
from time import monotonic

from nnservice.daemon.quota import Quota
from nnservice.daemon.settings import Settings
from nnservice.errors import InvalidArgument, LeaseLost
from nnservice.v1 import service_pb2 as pb

ANONYMOUS = "anonymous"

_NICE_PER_PRIORITY = 8
_keys = itertools.count(1)


def check_priority(priority: int) -> int:
    if priority not in pb.Priority.values():
        raise InvalidArgument(f"{priority} is not a priority")
    return priority or pb.PRIORITY_MEDIUM


class Lease:
    def __init__(self, settings: Settings, user: str = ANONYMOUS, idle_seconds: float = 0) -> None:
        self.key = next(_keys)
        """How workers and tables know it. Unlike the token, it is no secret."""
        self.token = secrets.token_hex(16)
        self.user, self.idle_seconds = user, idle_seconds
        self.last_used = monotonic()
        self.closed = threading.Event()
        self.last_pool = 0
        self.top_priority: int = pb.PRIORITY_MEDIUM
        self.urgent: set[str] = set()
        """The ids of the models that it uses at high priority."""
        self.pools = Quota(settings.max_client_pools, "pools and buffers of one client", "max-client-pools")
        self.bursts = Quota(settings.max_client_bursts, "bursts of one client", "max-client-bursts")
        self.models = Quota(settings.max_client_models, "models of one client", "max-client-models")
        self.memory = Quota(settings.max_client_memory, "bytes in one client's buffers", "max-client-memory")

    def check_open(self) -> None:
        """Call it under the lock of the table that is being added to: each table is swept after `closed` is set."""
        if self.closed.is_set():
            raise LeaseLost("the lease has ended")

    def nice(self, priority: int) -> int:
        """No client can raise itself above the others; it can only lower its less urgent models."""
        return _NICE_PER_PRIORITY * max(0, self.top_priority - check_priority(priority))

    def pack(self) -> pb.Lease:
        return pb.Lease(token=self.token, idle_seconds=self.idle_seconds)


class Leases:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._quota = Quota(settings.max_clients, "clients", "max-clients")
        self._leases: dict[str, Lease] = {}

    def open(self, user: str, idle_seconds: float = 0) -> Lease:
        self._quota.take()
        lease = Lease(self._settings, user, idle_seconds)
        self._leases[lease.token] = lease
        return lease

    def find(self, token: str) -> Lease | None:
        if lease := self._leases.get(token):
            lease.last_used = monotonic()
        return lease

    def remove(self, lease: Lease) -> None:
        lease.closed.set()
        if self._leases.pop(lease.token, None):
            self._quota.give_back()

    def all(self) -> list[Lease]:
        return list(self._leases.values())

    def expired(self) -> list[Lease]:
        return [lease for lease in self.all() if 0 < lease.idle_seconds < monotonic() - lease.last_used]
