"""The objects behind C's opaque pointers. A pointer is a number that is never used twice, so a stale one is noticed."""

import itertools
import threading
from typing import Any, ClassVar, Self, TypeVar

from nnservice.errors import InvalidArgument
from nnservice.ndk.codes import BadState, UnexpectedNull

T = TypeVar("T", bound="Object")

_addresses = itertools.count(0x1000, 0x10)
_counting = threading.Lock()


class Object:
    """Counts its users: the program is one, and so is each object built on it. So C may free them in any order."""

    live: ClassVar[dict[int, Any]]
    """The objects of this class that the program has not freed, by address."""

    def __init_subclass__(cls) -> None:
        cls.live = {}

    def __init__(self) -> None:
        self.address = next(_addresses)
        self._users = 1
        self._used: list[Object] = []

    @classmethod
    def at(cls, address: int) -> Self:
        found: Self | None = cls.live.get(address)
        if found is not None:
            return found
        if not address:
            raise UnexpectedNull(f"the ANeuralNetworks{cls.__name__} is NULL")
        raise InvalidArgument(f"{address:#x} is not an ANeuralNetworks{cls.__name__}, or it has been freed")

    def publish(self) -> int:
        """Hand it to the program."""
        self.live[self.address] = self
        return self.address

    def use(self, other: T) -> T:
        """Keep another object's resources for as long as this one's."""
        with _counting:
            other._users += 1
        self._used.append(other)
        return other

    def free(self) -> None:
        del self.live[self.address]
        self._release()

    def close(self) -> None:
        """Give up what it holds in the daemon. Called once, when its last user has gone."""

    def _release(self) -> None:
        with _counting:
            self._users -= 1
            if self._users:
                return
        self.close()
        for other in self._used:
            other._release()


class Finishable(Object):
    """An object that is set up, then finished, and only then used."""

    sealed = False
    """Its `finish` has been called, whatever came of it."""
    finished = False

    def require_unsealed(self) -> None:
        if self.sealed:
            raise BadState(f"ANeuralNetworks{type(self).__name__}_finish has already been called")

    def require_finished(self) -> None:
        if not self.finished:
            outcome = "failed" if self.sealed else "has not been called"
            raise BadState(f"ANeuralNetworks{type(self).__name__}_finish {outcome}")
