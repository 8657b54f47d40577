"""Dynamic batching: requests that wait for the same model run as one, joined along their first axis."""

import itertools
from collections.abc import Callable, Sequence
from time import monotonic_ns

import numpy as np

from nnservice.engines import Session
from nnservice.errors import Error, InvalidArgument
from nnservice.memory.sealed import Files
from nnservice.numerics.elements import Array
from nnservice.v1 import service_pb2
from nnservice.worker.job import Job

_PATIENCE = 0.2  # of the last batch's time


class Batcher:
    concurrency = 1

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._served = self._wait_until = 0

    def rows(self, job: Job) -> int:
        """The extent of the first axis that all inputs share, or 0."""
        first_axes = {array.shape[:1] for array in job.binding.inputs if array is not None}
        return sum(first_axes.pop()) if len(first_axes) == 1 else 0

    def pick(self, waiting: Sequence[Job], now: int) -> list[Job] | int:
        """The jobs to run together, or a time until which to wait for callers who were just answered."""
        picked, room = [waiting[0]], self._max_rows - self.rows(waiting[0])
        if room == self._max_rows:
            return picked
        for job in waiting[1:]:
            if 0 < self.rows(job) <= room and _row_shapes(job) == _row_shapes(picked[0]):
                picked.append(job)
                room -= self.rows(job)
        return self._wait_until if room > 0 and len(waiting) < self._served and now < self._wait_until else picked

    def run(
        self, jobs: Sequence[Job], execute: Callable[[Sequence[Array | None]], Sequence[Array]]
    ) -> Sequence[Sequence[Array]]:
        columns = zip(*(job.binding.inputs for job in jobs), strict=True)
        results = execute([None if column[0] is None else np.concatenate(column) for column in columns])
        ends = list(itertools.accumulate(map(self.rows, jobs), initial=0))
        if any(result.shape[:1] != (ends[-1],) for result in results):
            raise Error("an output does not have a row for each row of the inputs")
        return [[result[start:end] for result in results] for start, end in itertools.pairwise(ends)]

    def record(self, jobs: Sequence[Job], elapsed: int) -> None:
        self._served, self._wait_until = len(jobs), monotonic_ns() + int(elapsed * _PATIENCE)


def _row_shapes(job: Job) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape[1:] for array in job.binding.inputs]


def create_batcher(
    session: Session, options: service_pb2.ModelOptions, files: Files
) -> tuple[Batcher | None, list[str]]:
    if options.max_batch <= 1:
        return None, []
    for spec in session.inputs:
        if spec.shape is not None and not (spec.shape and isinstance(spec.shape[0], str)):
            raise InvalidArgument(f"max_batch needs a free first axis, but input {spec.name!r} is {spec}")
    return Batcher(options.max_batch), []
