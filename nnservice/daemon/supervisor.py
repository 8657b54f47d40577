"""The set of workers: start them within the cap, watch them, evict the idle, and account for the dead."""

import contextlib
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from time import monotonic

import numpy as np

from nnservice.channel import packets, worker_stats
from nnservice.channel.old_burst import time_left
from nnservice.daemon.forkserver import ForkServer
from nnservice.daemon.process import Death, Listener, Worker, read_page
from nnservice.daemon.settings import Settings
from nnservice.errors import ResourceExhausted, Unavailable
from nnservice.memory.pool import create_ashmem
from nnservice.numerics.elements import Array

log = logging.getLogger(__name__)

_TICK = 0.5
_IDLE_TICK = 3.0  # an idle daemon should cost nothing
_SEAT_PATIENCE = 5.0
_TENURE = 0.05  # a new worker is not evicted before the request that started it has reached it


class Supervisor:
    def __init__(self, settings: Settings, listener: Listener, on_death: Callable[[Worker, Death], None]) -> None:
        self._settings, self._listener, self._on_death = settings, listener, on_death
        self.forkserver = ForkServer()
        self._budget_fd = create_ashmem(8 * settings.max_workers)
        self._budget = read_page(self._budget_fd)
        self._changed = threading.Condition()
        self._seats: dict[int, Worker | None] = {}
        self._wanting = 0
        self._closed = threading.Event()
        self._retired: dict[str, Array] = {"": np.zeros((2, worker_stats.BLOCK), np.int64)}
        self.deaths = Counter[str]()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def workers(self) -> list[Worker]:
        with self._changed:
            return [worker for worker in self._seats.values() if worker]

    def counters(self) -> dict[str, Array]:
        """Summed over all workers, dead and alive, by the name that their model has in --models."""
        with self._changed:
            totals = dict(self._retired)
            for worker in self.workers():
                totals[worker.name] = totals.get(worker.name, 0) + worker.counters
            return totals

    def start(self, model: str, name: str, deadline: float | None) -> Worker:
        """A new worker, waiting for its model."""
        seat = self._take_seat(deadline)
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as passed_on:
            undo.callback(self._vacate, seat)
            page_fd = create_ashmem(worker_stats.SIZE)
            passed_on.callback(os.close, page_fd)
            words = read_page(page_fd)
            control, theirs = packets.pair()
            undo.enter_context(control)
            passed_on.enter_context(theirs)
            pid = self.forkserver.fork([theirs.fileno(), page_fd, self._budget_fd])
            undo.pop_all()
        self._seats[seat] = worker = Worker(pid, control, words, seat, model, name)
        threading.Thread(target=self._attend, args=[worker], name=f"worker-{pid}", daemon=True).start()
        return worker

    def evict_idle(self) -> None:
        for worker in self.workers():
            if not worker.name and worker.idle_for > self._settings.idle_timeout:
                worker.stop()

    def close(self, deadline: float) -> None:
        with self._changed:
            self._closed.set()
        for worker in self.workers():
            worker.stop()
        with self._changed:
            while self._seats and monotonic() < deadline:
                self._changed.wait(_TICK)
                self._examine_all()
        self.forkserver.close()

    def _take_seat(self, deadline: float | None) -> int:
        give_up = monotonic() + _SEAT_PATIENCE
        with self._changed:
            self._wanting += 1
        try:
            while True:
                with self._changed:
                    if self._closed.is_set():
                        raise Unavailable("the daemon is shutting down")
                    if len(self._seats) < self._settings.max_workers:
                        seat = min(set(range(self._settings.max_workers)) - self._seats.keys())
                        self._seats[seat] = None
                        return seat
                    if monotonic() > give_up:
                        raise ResourceExhausted(f"all {len(self._seats)} workers are busy (--max-workers)")
                    victim = self._choose_victim()
                    if victim is None:
                        self._changed.wait(min(_TENURE, time_left(deadline) or _TENURE))
                if victim:
                    victim.stop()
        finally:
            with self._changed:
                self._wanting -= 1

    def _choose_victim(self) -> Worker | None:
        workers = self.workers()
        if sum(worker.leaving for worker in workers) >= self._wanting:
            return None
        settled = [worker for worker in workers if worker.usable and worker.age > _TENURE]
        return max(
            settled, key=lambda worker: (worker.idle_for, -worker.words[worker_stats.FENCED], worker.age), default=None
        )

    def _vacate(self, seat: int) -> None:
        with self._changed:
            if (worker := self._seats.pop(seat)) and worker.counters.any():
                self._retired[worker.name] = self._retired.get(worker.name, 0) + worker.counters
            self._budget[seat] = 0
            self._changed.notify_all()

    def _attend(self, worker: Worker) -> None:
        death = worker.listen(self._listener, self.forkserver.reap)
        self.deaths[death.cause] += 1
        if death.cause != "stop":
            log.warning("the worker of model %s (pid %d) %s", worker.model[:12], worker.pid, death.reason)
        self._on_death(worker, death)
        self._vacate(worker.seat)
        worker.death.set_result(death)

    def _watch(self) -> None:
        tick = _TICK
        while not self._closed.wait(tick):
            self._examine_all()
            active = any(worker.idle_for < _IDLE_TICK or not worker.usable for worker in self.workers())
            tick = min(_TICK, max(self._settings.hang_timeout / 4, 0.01)) if active else _IDLE_TICK

    def _examine_all(self) -> None:
        for worker in self.workers():
            worker.examine(self._settings)
