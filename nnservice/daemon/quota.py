"""A stated limit, and how much of it is in use."""

import threading
from collections import defaultdict

from nnservice.daemon.caller import ANONYMOUS
from nnservice.daemon.settings import Settings
from nnservice.errors import ResourceExhausted

NOBODY = ""
"""The user of what the daemon takes for itself."""


class Quota:
    """Once a daemon has several users, each may take three quarters of what the others leave."""

    def __init__(self, limit: int, what: str, flag: str, users: set[str] | None = None) -> None:
        """`users` are the authenticated users that the daemon knows of. Its quotas share the set, and add to it."""
        self.limit, self.used = limit, 0
        self._what, self._flag = what, f" (--{flag})" if flag else ""
        self._users = set[str]() if users is None else users
        self._by_user = defaultdict[str, int](int)

    def take(self, amount: int = 1, user: str = NOBODY) -> None:
        if self.used + amount > self.limit:
            raise ResourceExhausted(
                f"{self.used + amount} {self._what} would pass the limit of {self.limit}{self._flag}"
            )
        if user and user != ANONYMOUS:
            self._check_share(amount, user, self.limit - self.used)
        self.used += amount
        self._by_user[user] += amount

    def give_back(self, amount: int = 1, user: str = NOBODY) -> None:
        self.used -= amount
        self._by_user[user] -= amount

    def _check_share(self, amount: int, user: str, free: int) -> None:
        self._users.add(user)
        if len(self._users) == 1 or amount <= 0:
            return
        held = self._by_user[user]
        share = max(1, (free + held) * 3 // 4)
        if held + amount > share:
            raise ResourceExhausted(
                f"{held + amount} {self._what} would pass this user's share, which is now {share} "
                f"of the limit of {self.limit}{self._flag}"
            )


class MemoryQuota(Quota):
    """The one quota that threads use too, as they read models and drop requests' bytes."""

    _lock = threading.RLock()  # a finaliser may give back in the middle of a `take`

    def take(self, amount: int = 1, user: str = NOBODY) -> None:
        with self._lock:
            super().take(amount, user)

    def give_back(self, amount: int = 1, user: str = NOBODY) -> None:
        with self._lock:
            super().give_back(amount, user)

    def attribute(self, amount: int, user: str) -> None:
        """Count against a user's share what the daemon has taken in its own name. A negative amount undoes that."""
        with self._lock:
            if user and user != ANONYMOUS:
                self._check_share(amount, user, self.limit - self.used + amount)
            self._by_user[user] += amount


class Charge:
    """Amounts that one user has taken from several quotas, all or none, and that are given back together."""

    def __init__(self, user: str, *amounts: tuple[Quota, int]) -> None:
        self._user = user
        self._taken: list[tuple[Quota, int]] = []
        try:
            for quota, amount in amounts:
                self.add(quota, amount)
        except ResourceExhausted:
            self.refund()
            raise

    def add(self, quota: Quota, amount: int) -> None:
        quota.take(amount, self._user)
        self._taken.append((quota, amount))

    def refund(self) -> None:
        while self._taken:
            quota, amount = self._taken.pop()
            quota.give_back(amount, self._user)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.refund()


class Limits:
    """The quotas that all callers share."""

    def __init__(self, settings: Settings) -> None:
        self.users = users = set[str]()
        self.requests = Quota(settings.max_requests, "requests in progress", "max-requests", users)
        self.memory = MemoryQuota(
            settings.max_memory, "bytes of models, buffers, state and tensors", "max-memory", users
        )
        self.leases = Quota(settings.max_clients, "clients", "max-clients", users)
        self.call_streams = Quota(settings.max_clients, "execution streams", "max-clients", users)
        self.models = Quota(settings.max_models, "prepared models", "max-models", users)
        self.streams = Quota(settings.max_streams, "streams and sequences", "max-streams", users)
        self.pools = Quota(settings.max_pools, "pools and buffers", "max-pools", users)
