"""Limiting how many of one model's calls a client has in flight. The others wait here, in order, and cost nothing."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from nnservice.client import background


class Window:
    """For one event loop. A call always gets in if no other is in flight."""

    def __init__(self, size: int, has_room: Callable[[], bool] = lambda: True) -> None:
        self.size, self._has_room = size, has_room
        self.used = 0
        self._waiting = OrderedDict[asyncio.Future[None], int]()

    def try_enter(self, cost: int = 1) -> bool:
        if self.used and (self._waiting or not self._fits(cost)):
            return False
        self.used += cost
        return True

    async def wait_to_enter(self, deadline: float | None, cost: int = 1) -> None:
        self._waiting[turn := asyncio.get_running_loop().create_future()] = cost
        try:
            await background.within(deadline, turn)
        except BaseException:
            if self._waiting.pop(turn, None) is None and not turn.cancelled():
                self.leave(cost)
            raise

    def leave(self, cost: int = 1) -> None:
        self.used -= cost
        while self._waiting and (not self.used or self._fits(next(iter(self._waiting.values())))):
            turn, cost = self._waiting.popitem(last=False)
            if not turn.cancelled():
                self.used += cost
                turn.set_result(None)

    def _fits(self, cost: int) -> bool:
        return self.used + cost <= self.size and self._has_room()
