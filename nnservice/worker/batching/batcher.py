"""Choosing which waiting requests run together, and running them."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Lock, get_ident
from typing import Any

import numpy as np

from nnservice.engines.trial import Inputs
from nnservice.errors import Error
from nnservice.numerics.elements import Array
from nnservice.worker.batching.costs import Costs
from nnservice.worker.batching.layout import BatchLayout, Extents
from nnservice.worker.job import Job

_LOOK_AHEAD = 4  # full batches' worth of waiting requests are considered
_MOST_CONSIDERED = 1024
_MAX_SHARED_BYTES = 1 << 20  # a larger shared input costs more to compare than a batch saves
_MAX_GROUPS = 1024
_PADDING_WEIGHT = 2
# What queueing, joining and splitting cost, in ns. A run that takes less than its share of them cannot gain.
_PER_BATCH, _PER_REQUEST, _PER_BYTE = 150_000, 20_000, 0.4
_FORGETTING = 0.99  # for each batch, so that now and then a request runs alone and is timed
_DEADLINE_MARGIN = 1.5  # times the least time measured


class Batcher:
    def __init__(self, layout: BatchLayout, max_rows: int, delay: int, cores: int) -> None:
        self.concurrency = cores
        self._layout, self._max_rows, self._delay = layout, max_rows, delay
        self._shared = [index for index, tensor in enumerate(layout.inputs) if tensor and tensor.axis is None]
        self._has_masks = any(tensor and tensor.is_mask for tensor in layout.inputs)
        self._look_ahead = min(_LOOK_AHEAD * max_rows, _MOST_CONSIDERED)
        self._costs_of = functools.lru_cache(_MAX_GROUPS)(lambda others: Costs())
        self._running: dict[int, tuple[Costs, int, int, int]] = {}  # by thread: its batch's rows, work and start
        self._recording = Lock()
        self._most_saved = 1e6  # ns for each request, if the engine ran a batch for nothing

    def pays(self, waiting: int) -> bool:
        """Whether so many requests should go through `pick`, rather than run at once and in place."""
        return self._delay > 0 or (waiting > 1 and self._most_saved > _PER_REQUEST + _PER_BATCH / waiting)

    def pick(self, waiting: Sequence[Job], now: int) -> list[Job] | int:
        """The most urgent job and those that are best run with it, or a time until which to wait for more."""
        head = waiting[0]
        if not self.pays(len(waiting)):
            return [head]
        self._running.pop(get_ident(), None)
        first = head.binding.batch_info or self._measure(head)
        if first.others is None:
            return [head]
        jobs, costs, size = self._joinable(waiting, first), self._costs_of(first.others), first.size
        members = [job.binding.batch_info for job in jobs]
        totals = list(itertools.accumulate([member.rows for member in members]))
        rows = totals[-1]
        deadline = min([job.deadline for job in jobs if job.deadline], default=0)
        most_work = costs.most_within((deadline - now) / _DEADLINE_MARGIN) if deadline else math.inf
        if self._delay:
            # Waiting uses at most half of the time that a request has, so that the other half is left to run it.
            until = head.arrived + min(self._delay, (deadline - head.arrived) // 2 if deadline else self._delay)
            if rows < self._max_rows and now < until:
                return until
            most_rows = self._max_rows
        else:
            # Leave the other cores their share, or they would idle while this one runs everything.
            elsewhere = sum(taken for _, taken, _, _ in tuple(self._running.values()))
            most_rows = min(
                self._max_rows, math.ceil(max((rows + elsewhere) / self.concurrency, costs.brief_work / size))
            )

        if first.lengths and len({member.lengths for member in members}) > 1:
            chosen, rows, work = _best_window(members, costs, most_rows, most_work)
            jobs = [jobs[index] for index in chosen]
        else:
            count = max(1, bisect.bisect(totals, min(most_rows, most_work / size)))
            if not self._delay:
                count = costs.cheapest(totals[:count], size) + 1
            jobs, rows, work = jobs[:count], totals[count - 1], totals[count - 1] * size
        self._running[get_ident()] = costs, rows, work, now
        return jobs

    def run(self, jobs: Sequence[Job], execute: Callable[[Inputs], Sequence[Array]]) -> Sequence[Sequence[Array]]:
        extents = [job.binding.batch_info for job in jobs]
        inputs = self._layout.join([job.binding.inputs for job in jobs], extents)
        for index in self._shared:
            # These lie in one client's memory, so that client could change them under the others.
            inputs[index] = own = np.array(inputs[index])
            read = _reader(own)
            if [read(job.binding.inputs[index]) for job in jobs].count(read(own)) < len(jobs):
                raise Error("a shared input changed while its request was waiting")
        return self._layout.split(execute(inputs), extents)

    def record(self, jobs: Sequence[Job], now: int) -> None:
        """The time since `pick` counts, with all copying. A lone request's does not: it may have had every core."""
        if len(jobs) > 1:
            self._most_saved *= _FORGETTING
        else:  # it falls at once, and rises by doubling, to ignore stalls
            saved = jobs[0].engine_ns - _PER_BYTE * jobs[0].binding.size
            self._most_saved = min(saved, max(2 * self._most_saved, _PER_REQUEST))
        if self._running and (picked := self._running.pop(get_ident(), None)):
            costs, rows, work, began = picked
            if len(jobs) > 1 or rows == self.rows(jobs[0]):  # or it is the repeat of one member of a failed batch
                with self._recording:
                    costs.record(work, now - began)

    def rows(self, job: Job) -> int:
        extents: Extents = job.binding.batch_info or self._measure(job)
        return extents.rows

    def _measure(self, job: Job) -> Extents:
        """It is kept with the job's binding, since it follows from the shapes."""
        inputs = job.binding.inputs
        extents = self._layout.measure(inputs) or Extents(1, (), None)
        shared_bytes = sum(np.asarray(inputs[index]).nbytes for index in self._shared)
        if extents.rows >= self._max_rows or shared_bytes > _MAX_SHARED_BYTES:
            extents = replace(extents, others=None)
        job.binding.batch_info = extents
        return extents

    def _joinable(self, waiting: Sequence[Job], first: Extents) -> list[Job]:
        """The waiting jobs that may share a batch with the first, most urgent first."""
        head = waiting[0].binding.inputs
        jobs = [
            job
            for job in waiting[1 : self._look_ahead]
            if (job.binding.batch_info or self._measure(job)).others == first.others
        ]
        for index in self._shared:
            read = _reader(head[index])
            contents = read(head[index])
            jobs = [job for job in jobs if read(job.binding.inputs[index]) == contents]
        if self._has_masks and self._layout.may_pad(head):
            jobs = [job for job in jobs if self._layout.may_pad(job.binding.inputs)]
        elif self._has_masks:
            jobs = [job for job in jobs if job.binding.batch_info.lengths == first.lengths]
        return [waiting[0], *jobs]


def _reader(array: Any) -> Callable[[Any], object]:
    """What gives the contents of such arrays, in a form that can be compared."""
    return operator.methodcaller("tolist" if array.dtype.hasobject else "tobytes")


def _best_window(
    members: Sequence[Extents], costs: Costs, most_rows: int, most_work: float
) -> tuple[list[int], int, int]:
    """Of the runs of neighbours by length that hold member 0, the one that does the most useful work for its time.

    Returns their indices, their rows, and their work with the padding. Member 0 by itself is always a choice.
    """
    order = sorted(range(len(members)), key=lambda index: members[index].size)
    at = order.index(0)
    sides = order[at::-1][:most_rows], order[at:][:most_rows]  # outwards from member 0, which begins both
    totals, longest = [], []
    for side in sides:
        table = np.array([(m.rows, m.rows * m.size, *m.lengths) for m in map(members.__getitem__, side)])
        totals.append(table[:, :2].cumsum(0))
        longest.append(np.maximum.accumulate(table[:, 2:]))
    # Element [i, j] is the window with i shorter members and j longer ones.
    rows, useful = np.moveaxis(totals[0][:, None] + totals[1] - totals[0][0], -1, 0)
    work = rows * np.maximum(longest[0][:, None], longest[1]).prod(-1)
    allowed = (rows <= most_rows) & (work <= most_work)
    # Padding is a sure loss while the costs are only estimates, so it counts for more than its time.
    worth = allowed * (useful / work) ** _PADDING_WEIGHT / costs.scores(work)
    shorter, longer = np.unravel_index(worth.argmax(), work.shape)
    chosen = sorted({*sides[0][: shorter + 1], *sides[1][: longer + 1]})
    return chosen, int(rows[shorter, longer]), int(work[shorter, longer])
