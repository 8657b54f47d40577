"""A stated limit, and how much of it is in use."""

import threading

from nnservice.errors import ResourceExhausted


class Quota:
    """As a context manager it takes one unit for the length of the block."""

    def __init__(self, limit: int, what: str, flag: str) -> None:
        self.limit, self.used = limit, 0
        self._what, self._flag = what, flag
        self._lock = threading.Lock()

    def take(self, amount: int = 1) -> None:
        with self._lock:
            if self.used + amount > self.limit:
                raise ResourceExhausted(
                    f"{self.used + amount} {self._what} would pass the limit of {self.limit} (--{self._flag})"
                )
            self.used += amount

    def give_back(self, amount: int = 1) -> None:
        with self._lock:
            self.used -= amount

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *_: object) -> None:
        self.give_back()


class Charge:
    """Amounts taken from several quotas, all or none, and given back together."""

    def __init__(self, *amounts: tuple[Quota, int]) -> None:
        self._taken: list[tuple[Quota, int]] = []
        try:
            for quota, amount in amounts:
                self.add(quota, amount)
        except ResourceExhausted:
            self.refund()
            raise

    def add(self, quota: Quota, amount: int) -> None:
        quota.take(amount)
        self._taken.append((quota, amount))

    def refund(self) -> None:
        while self._taken:
            quota, amount = self._taken.pop()
            quota.give_back(amount)
