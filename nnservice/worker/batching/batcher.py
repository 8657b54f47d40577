"""Choosing which waiting requests run together, and running them."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from threading import Lock, get_ident
from typing import NamedTuple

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
_DEADLINE_MARGIN = 1.5  # times the least time measured


class _Member(NamedTuple):
    """What follows from a request's shapes. It is kept with the request's binding."""

    extents: Extents
    costs: Costs | None
    """Shared by all requests that may be joined with this one. None if it must run alone."""
    size: int
    """The work in each of its rows: the product of its lengths."""


class Batcher:
    def __init__(self, layout: BatchLayout, max_rows: int, delay: int, cores: int) -> None:
        self.concurrency, self.waits = cores, delay > 0
        self._layout, self._max_rows, self._delay = layout, max_rows, delay
        self._shared = [index for index, tensor in enumerate(layout.inputs) if tensor and tensor.axis is None]
        self._has_masks = any(tensor and tensor.is_mask for tensor in layout.inputs)
        self._costs_of = functools.lru_cache(_MAX_GROUPS)(lambda others: Costs())
        self._running: dict[int, tuple[Costs, int, int, int]] = {}  # by thread: its batch's rows, work and start
        self._recording = Lock()

    def pick(self, waiting: Sequence[Job], now: int) -> list[Job] | int:
        """The most urgent job and those that are best run with it, or a time until which to wait for more."""
        head = waiting[0]
        if len(waiting) == 1 and not self._delay:
            return [head]
        self._running.pop(get_ident(), None)
        costs = self._member(head).costs
        if costs is None:
            return [head]
        jobs, members, rows = self._joinable(waiting, costs)
        size = members[0].size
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

        if len({member.extents.lengths for member in members}) > 1:
            chosen, rows, work = _best_window(members, costs, most_rows, most_work)
            jobs = [jobs[index] for index in chosen]
        else:
            count, rows = _best_prefix(members, None if self._delay else costs, min(most_rows, most_work / size))
            jobs, work = jobs[:count], rows * size
        self._running[get_ident()] = costs, rows, work, now
        return jobs

    def run(self, jobs: Sequence[Job], execute: Callable[[Inputs], Sequence[Array]]) -> Sequence[Sequence[Array]]:
        extents = [job.binding.batch_info.extents for job in jobs]
        inputs = self._layout.join([job.binding.inputs for job in jobs], extents)
        for index in self._shared:
            # These lie in one client's memory, so that client could change them under the others.
            inputs[index] = own = np.array(inputs[index])
            if {_contents(job.binding.inputs[index]) for job in jobs} != {_contents(own)}:
                raise Error("a shared input changed while its request was waiting")
        return self._layout.split(execute(inputs), extents)

    def record(self, jobs: Sequence[Job], now: int) -> None:
        """The time since `pick` counts, with all copying. A lone request's does not: it may have had every core."""
        if picked := self._running.pop(get_ident(), None):
            costs, rows, work, began = picked
            if len(jobs) > 1 or rows == self.rows(jobs[0]):  # or it is the repeat of one member of a failed batch
                with self._recording:
                    costs.record(work, now - began)

    def rows(self, job: Job) -> int:
        member: _Member = job.binding.batch_info or self._member(job)
        return member.extents.rows

    def _member(self, job: Job) -> _Member:
        binding = job.binding
        if binding.batch_info is None:
            extents = self._layout.measure(binding.inputs)
            shared_bytes = sum(np.asarray(binding.inputs[index]).nbytes for index in self._shared)
            joinable = extents and extents.rows < self._max_rows and shared_bytes <= _MAX_SHARED_BYTES
            extents = extents or Extents(1, (), ())
            costs = self._costs_of(extents.others) if joinable else None
            binding.batch_info = _Member(extents, costs, math.prod(extents.lengths))
        member: _Member = binding.batch_info
        return member

    def _joinable(self, waiting: Sequence[Job], costs: Costs) -> tuple[list[Job], list[_Member], int]:
        """The waiting jobs that may share a batch with the first, most urgent first, and their rows in all."""
        head = waiting[0]
        first = self._member(head).extents
        jobs = [
            job
            for job in waiting[: min(_LOOK_AHEAD * self._max_rows, _MOST_CONSIDERED)]
            if (member := job.binding.batch_info or self._member(job)).costs and member.extents.others == first.others
        ]
        for index in self._shared:
            contents = _contents(head.binding.inputs[index])
            jobs[1:] = [job for job in jobs[1:] if _contents(job.binding.inputs[index]) == contents]
        if self._has_masks and self._layout.may_pad(head.binding.inputs):
            jobs[1:] = [job for job in jobs[1:] if self._layout.may_pad(job.binding.inputs)]
        elif self._has_masks:
            jobs = [job for job in jobs if job.binding.batch_info.extents.lengths == first.lengths]
        members = [job.binding.batch_info for job in jobs]
        return jobs, members, sum([member.extents.rows for member in members])


def _contents(array: Array | None) -> Hashable:
    assert array is not None
    return tuple(array.flat) if array.dtype.hasobject else array.tobytes()


def _best_prefix(members: Sequence[_Member], costs: Costs | None, most_rows: float) -> tuple[int, int]:
    """How many of these members of equal length to take, and their rows. Without `costs`, as many as fit."""
    totals = list(itertools.accumulate([member.extents.rows for member in members]))
    count = max(1, bisect.bisect(totals, most_rows))
    if costs and count > 1:
        work = np.array(totals[:count]) * members[0].size
        count -= int(costs.scores(work)[::-1].argmin())  # of equally good ones, the largest
    return count, totals[count - 1]


def _best_window(
    members: Sequence[_Member], costs: Costs, most_rows: int, most_work: float
) -> tuple[list[int], int, int]:
    """Of the runs of neighbours by length that hold member 0, the one that does the most useful work for its time.

    Returns their indices, their rows, and their work with the padding. Member 0 by itself is always a choice.
    """
    order = sorted(range(len(members)), key=lambda index: members[index].size)
    at = order.index(0)
    sides = order[at::-1][:most_rows], order[at:][:most_rows]  # outwards from member 0, which begins both
    totals, longest = [], []
    for side in sides:
        table = np.array(
            [(m.extents.rows, m.extents.rows * m.size, *m.extents.lengths) for m in map(members.__getitem__, side)]
        )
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
