"""Who runs next: a bounded queue in front of a worker's share of the thread budget."""

import bisect
import threading
from collections.abc import Callable
from time import monotonic_ns

from nnservice.channel import worker_stats
from nnservice.engines import Run
from nnservice.errors import Error, ResourceExhausted
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.binding import Binding

_NS_PER_NICE = 20_000_000  # a low priority queues as if it had come later, so it is delayed but never starved


class Turn:
    """One burst's place in the queue; it is used again for each execution."""

    def __init__(self, burst: int, nice: int) -> None:
        self.burst, self.nice = burst, nice
        self.alone = False
        self.joinable: Binding | None = None  # set while another's batch may take this execution in
        self.interruption: Error | None = None
        self.running: Run | None = None  # its own, or its batch's
        self.reply: bytes | None = None  # from such a batch
        self.admitted = False
        self.order = 0
        self.extra_threads = 0
        self.wake = threading.Lock()
        self.wake.acquire()


class Gate:
    def __init__(self, slots: int, threads: int, load: pb.Load, words: memoryview, budget: memoryview) -> None:
        self._slots, self._threads = slots, threads
        self._cores, self._seat, self._max_queue = load.cores, load.seat, load.max_queue
        self._words, self._budget = words, budget
        self._lock = threading.Lock()
        self._arrival = threading.Condition(self._lock)
        self._waiting: list[Turn] = []
        self._taken = 0

    def enter(self, turn: Turn) -> bool:
        """Wait for a slot. False means that the turn was interrupted, or taken by a batch, and holds none."""
        with self._lock:
            if self._taken < self._slots and not self._waiting and not turn.alone:
                self._taken = self._words[worker_stats.RUNNING] = self._taken + 1
                self._budget[self._seat] += self._threads
                return True
            if turn.interruption:
                return False
            if len(self._waiting) >= self._max_queue:
                raise ResourceExhausted(f"{self._max_queue} executions already wait for this model (--max-queue)")
            turn.admitted = False
            turn.order = 0 if turn.alone else monotonic_ns() + turn.nice * _NS_PER_NICE
            bisect.insort(self._waiting, turn, key=lambda waiting: waiting.order)
            self._admit()
            self._arrival.notify()
        turn.wake.acquire()
        return turn.admitted

    def leave(self, turn: Turn) -> None:
        with self._lock:
            self._taken = self._words[worker_stats.RUNNING] = 0 if turn.alone else self._taken - 1
            self._budget[self._seat] -= self._threads + turn.extra_threads
            turn.extra_threads = self._words[worker_stats.ALONE] = 0
            if self._waiting:
                self._admit()

    def withdraw(self, turn: Turn) -> None:
        with self._lock:
            if turn in self._waiting:
                self._waiting.remove(turn)
                turn.wake.release()
                self._admit()

    def make_room(self, turn: Turn, threads: int, take: bool) -> bool:
        """Whether the running turn could use this many threads without taking a core from another execution."""
        if sum(self._budget) - self._threads + threads > self._cores or (self._waiting and self._slots > 1):
            return False
        if take:
            with self._lock:
                self._budget[self._seat] += threads - 1 - turn.extra_threads
                turn.extra_threads = threads - 1
        return True

    def take(self, wanted: Callable[[Turn], bool], expected: int, patience: float) -> list[Turn]:
        """Remove waiting turns for a batch, having waited a little for `expected` of them. The caller wakes them."""
        with self._lock:
            self._arrival.wait_for(lambda: len(self._waiting) >= expected, patience)
            taken = [turn for turn in self._waiting if wanted(turn)]
            self._waiting = [turn for turn in self._waiting if turn not in taken]
            self._words[worker_stats.QUEUED] = len(self._waiting)
            return taken

    @property
    def queued(self) -> int:
        return len(self._waiting)

    def _admit(self) -> None:
        while self._waiting and self._taken < (1 if self._waiting[0].alone else self._slots):
            turn = self._waiting.pop(0)
            self._words[worker_stats.RUNNING] = self._taken + 1
            self._taken = self._slots if turn.alone else self._taken + 1
            self._budget[self._seat] += self._threads
            if turn.alone:
                self._words[worker_stats.ALONE] = turn.burst
            turn.admitted = True
            turn.wake.release()
        self._words[worker_stats.QUEUED] = len(self._waiting)
