"""The set of workers: start them within --max-workers, watch them, evict the idle, and account for the dead."""

import asyncio
import contextlib
import logging
import os
import sys
from collections import Counter
from time import monotonic

import numpy as np

from nnservice.channel import packets, worker_stats
from nnservice.daemon.background import in_thread, spawn
from nnservice.daemon.settings import Settings
from nnservice.daemon.workers.forkserver import ForkServer
from nnservice.daemon.workers.process import Identity, Listener, Worker
from nnservice.errors import Unavailable
from nnservice.memory.pool import Mapping, create_ashmem
from nnservice.numerics.elements import Array

log = logging.getLogger(__name__)

_TICK = 0.5
_IDLE_TICK = 3.0  # an idle daemon should cost nothing
_OVERLAPPING = 1.1  # engine time over real time, past which workers are running at once
_GRACE = 0.05  # a new worker is not evicted before the request that started it can have reached it
_PATIENCE = 1.0  # how long a waiter spares a busy worker, and counts on one that is stopping


class Supervisor:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings, self._listener = settings, listener
        self.forkserver = ForkServer()
        self.workers: set[Worker] = set()
        self.deaths = Counter[str]()
        self._starting = self._waiters = 0
        self._line = asyncio.Lock()  # which is fair: waiters get it in the order in which they came
        self._vacated = asyncio.Event()
        self._closed = False
        self._retired: dict[str, Array] = {"": np.zeros((2, worker_stats.BLOCK), np.int64)}
        self._watchdog = spawn(self._watch())

    def counters(self) -> dict[str, Array]:
        """Summed over all workers, dead and alive, by their model's label."""
        totals = dict(self._retired)
        for worker in self.workers:
            totals[worker.model.label] = totals.get(worker.model.label, 0) + worker.counters
        return totals

    async def start(self, model: Identity) -> Worker:
        """A new worker, waiting for its model."""
        self._waiters += 1
        try:
            async with self._line:
                await self._make_room()
        finally:
            self._waiters -= 1
        self._starting += 1
        try:
            return await self._fork(model)
        finally:
            self._starting -= 1

    def evict_idle(self) -> None:
        for worker in self.workers:
            if not worker.model.name and worker.idle_for > self._settings.idle_timeout:
                worker.stop()

    async def close(self, deadline: float) -> None:
        self._closed = True
        for worker in self.workers:
            worker.stop()
        if self.workers:
            await asyncio.wait([worker.death for worker in self.workers], timeout=max(0, deadline - monotonic()))
        self._watchdog.cancel()
        self.forkserver.close()

    async def _make_room(self) -> None:
        since = monotonic()
        while not self._closed:
            if len(self.workers) + self._starting < self._settings.max_workers:
                return
            while victim := self._choose_victim(spare_busy=monotonic() - since < _PATIENCE):
                victim.stop()
            self._vacated.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._vacated.wait(), _GRACE / 2)
        raise Unavailable("the daemon is shutting down")

    def _choose_victim(self, spare_busy: bool) -> Worker | None:
        """The least recently used, unless enough workers are already on their way out."""
        now = monotonic()
        leaving = sum(not each.usable and now - (each.stopping_since or now) < _PATIENCE for each in self.workers)
        if leaving >= (self._waiters if spare_busy else 1):
            return None
        candidates = [
            worker
            for worker in self.workers
            if worker.usable and worker.age > _GRACE and not (spare_busy and worker.busy)
            if now - worker.wanted_at > _PATIENCE or worker.words[worker_stats.LAST_USED]
        ]
        return max(
            candidates, key=lambda each: (each.idle_for, -each.words[worker_stats.FENCED], each.age), default=None
        )

    async def _fork(self, model: Identity) -> Worker:
        """It must not be cancelled, or the new process would have nobody to reap it."""
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as passed_on:
            stats_fd = create_ashmem(worker_stats.SIZE)
            passed_on.callback(os.close, stats_fd)
            words = np.frombuffer(Mapping(stats_fd, worker_stats.SIZE, order=sys.byteorder).memory, np.int64)
            control, theirs = packets.pair()
            undo.enter_context(control)
            passed_on.enter_context(theirs)
            pid = await in_thread(self.forkserver.fork, [theirs.fileno(), stats_fd])
            undo.pop_all()
        self.workers.add(worker := Worker(pid, control, words, model, self._listener))
        spawn(self._attend(worker))
        return worker

    async def _attend(self, worker: Worker) -> None:
        await worker.hung_up
        death = worker.explain(await in_thread(self.forkserver.reap, worker.pid))
        worker.words = worker.words.copy()  # which unmaps them now, whoever still refers to the worker
        self.deaths[death.cause] += 1
        if death.cause != "stop":
            log.warning("the worker of model %s (pid %d) %s", worker.model, worker.pid, death.reason)
        self.workers.remove(worker)
        if (counters := worker.counters).any():
            self._retired[worker.model.label] = self._retired.get(worker.model.label, 0) + counters
        self._listener.worker_died(worker, death)
        worker.death.set_result(death)
        self._vacated.set()

    async def _watch(self) -> None:
        tick = _TICK
        while True:
            await asyncio.sleep(tick)
            shares = {worker: worker.share_of_time(tick) for worker in self.workers}
            total = sum(shares.values())
            for worker, share in shares.items():
                # Models that one caller uses in turn never add up to more than the whole time.
                worker.examine(self._settings, crowded=total > _OVERLAPPING and total - share > _OVERLAPPING - 1)
            active = any(worker.idle_for < _IDLE_TICK or not worker.usable for worker in self.workers)
            tick = min(_TICK, max(self._settings.hang_timeout / 4, 0.01)) if active else _IDLE_TICK
