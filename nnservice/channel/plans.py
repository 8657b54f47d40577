"""Request plans: what has been checked and laid out for one set of names, types and shapes, and the cache of them."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from nnservice.channel.layout import Arguments, Layout
from nnservice.channel.staging import Staging
from nnservice.channel.wire import STAGED

SWEEP_SECONDS = 3.0
"""How often a process sweeps its plans and then its staging. What it stops using is gone after three sweeps."""

LARGEST_KEPT = 4 << 20  # a larger layout is made anew each time, so that other shapes can use its memory
_BUDGET = 128 << 20
_OBJECTS = 8 << 10  # what a plan or a layout weighs in Python objects


class RequestPlan:
    """Its layouts wait here between requests, so that the worker sees messages that it already knows."""

    def __init__(self, staging: Staging, inputs: Arguments, outputs: Arguments, output_sizes: Sequence[int]) -> None:
        self.staging, self.inputs, self.outputs, self._output_sizes = staging, inputs, outputs, output_sizes
        self._idle: list[Layout] = []
        self._cache: PlanCache[Any] | None = None
        self._weight = 0
        self._used = True

    @functools.cached_property
    def size(self) -> int:
        """About how much staging memory a layout takes, before any output has grown."""
        sizes = zip(
            (*self.inputs, *self.outputs), (*(each.length for each in self.inputs), *self._output_sizes), strict=True
        )
        return sum(size for argument, size in sizes if argument.pool == STAGED)

    def take(self) -> Layout:
        """A layout of the caller's own until `give_back`. Raises NeedsPool."""
        self._used = True
        try:
            return self._idle.pop()
        except IndexError:
            layout = Layout(self.staging, self.inputs, self.outputs, self._output_sizes)
        if (cache := self._cache) is not None and layout.size <= LARGEST_KEPT:
            cache._weigh(self, _OBJECTS + layout.size)
        return layout

    def give_back(self, layout: Layout) -> None:
        """Call it only when the worker can no longer write the layout's outputs."""
        if layout.size <= LARGEST_KEPT:
            self._idle.append(layout)
            if self._cache is None:  # checked last, since another thread may be evicting this plan
                self._free_idle()
        else:
            if layout.result.outputs and sum(layout.output_sizes()) < sum(self._output_sizes):
                self._output_sizes = layout.output_sizes()
            layout.free()

    def grow(self, layout: Layout) -> None:
        """After `layout.accept` has returned False. Raises NeedsPool."""
        sizes, before = layout.output_sizes(), layout.size
        layout.grow()
        self._output_sizes = sizes  # only now, or an output too large for memory would fail later requests too
        if (cache := self._cache) is not None and layout.size <= LARGEST_KEPT:
            cache._weigh(self, layout.size - before)

    def _free_idle(self) -> None:
        try:
            while True:
                self._idle.pop().free()
        except IndexError:
            pass


P = TypeVar("P", bound=RequestPlan)


class PlanCache(Generic[P]):
    """One for each process, safe across threads. It is bounded by weight, and the oldest plan makes way."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget everything without touching it, as a forked child must."""
        self._lock = threading.RLock()
        self._plans: dict[Hashable, P] = {}
        self.get = self._plans.get
        self.weight = 0
        self.misses = 0

    def __len__(self) -> int:
        return len(self._plans)

    def add(self, key: Hashable, plan: P, key_size: int = 0) -> P:
        with self._lock:
            self.misses += 1
            if key in self._plans:
                self._evict(key)
            self._plans[key], plan._cache = plan, self
            self._weigh(plan, _OBJECTS + key_size)
        return plan

    def discard(self, unwanted: Callable[[P], bool]) -> None:
        with self._lock:
            for key in [key for key, plan in self._plans.items() if unwanted(plan)]:
                self._evict(key)

    def sweep(self) -> None:
        """Evict the plans that have not been used since the last sweep."""
        with self._lock:
            self.discard(lambda plan: not plan._used)
            for plan in self._plans.values():
                plan._used = False

    def _weigh(self, plan: RequestPlan, more: int) -> None:
        with self._lock:
            if plan._cache is self:
                plan._weight += more
                self.weight += more
                while self.weight > _BUDGET:
                    self._evict(next(iter(self._plans)))

    def _evict(self, key: Hashable) -> None:
        plan = self._plans.pop(key)
        self.weight -= plan._weight
        plan._cache, plan._weight = None, 0
        plan._free_idle()
