"""Dynamic batching: requests that wait for the same model run as one, joined along their first axis."""

import itertools
from collections.abc import Sequence
from time import monotonic_ns

import numpy as np

from nnservice.engines.interface import nowhere
from nnservice.errors import Error
from nnservice.numerics.elements import Array
from nnservice.worker.binding import Binding
from nnservice.worker.gate import Gate, Turn
from nnservice.worker.widths import Widths

_PATIENCE = 0.2  # of the last batch's time


class Batcher:
    """Only the turn that holds the model's one slot calls it."""

    def __init__(self, gate: Gate, widths: Widths, max_rows: int) -> None:
        self._gate, self._widths, self._max_rows = gate, widths, max_rows
        self._callers = 1  # how many were served or waiting when the last run ended
        self._wait_until = 0

    def run(self, leader: Turn, binding: Binding) -> bytes | None:
        """Serve the leader with all who can join it. None means that each must run by itself."""
        followers = self._gather(binding)
        if not followers:
            return None
        start = monotonic_ns()
        try:
            bindings = [binding, *(turn.joinable for turn in followers if turn.joinable)]
            own, *others = self._run_joined([leader, *followers], bindings)
            for turn, reply in zip(followers, others, strict=True):
                turn.reply = reply
        except (Error, MemoryError):
            return None  # one bad request must not fail the others
        finally:
            self.note_run(1 + len(followers), monotonic_ns() - start)
            for turn in followers:
                turn.wake.release()
        return own

    def note_run(self, served: int, elapsed: int) -> None:
        self._callers = served + self._gate.queued
        self._wait_until = monotonic_ns() + int(elapsed * _PATIENCE)

    def _gather(self, leader: Binding) -> list[Turn]:
        """Callers who were just answered are likely on their way back. An idle model expects none, and never waits."""
        room = self._max_rows - leader.rows

        def fits(turn: Turn) -> bool:
            nonlocal room
            other = turn.joinable
            if other is None or other.row_shapes != leader.row_shapes or other.rows > room:
                return False
            room -= other.rows
            return True

        expected = min(self._callers - 1, room // leader.rows)
        return self._gate.take(fits, expected, max(0, self._wait_until - monotonic_ns()) / 1e9)

    def _run_joined(self, turns: Sequence[Turn], bindings: Sequence[Binding]) -> list[bytes]:
        for binding in bindings:
            binding.load()
        columns = zip(*(binding.inputs for binding in bindings), strict=True)
        inputs = [None if column[0] is None else np.concatenate(column) for column in columns]
        results = self._run(turns, inputs, sum(binding.size for binding in bindings))
        ends = list(itertools.accumulate(binding.rows for binding in bindings))
        if any(result.shape[:1] != (ends[-1],) for result in results):
            raise Error("an output does not have a row for each row of the inputs")
        return [
            binding.finish([result[end - binding.rows : end] for result in results])
            for binding, end in zip(bindings, ends, strict=True)
        ]

    def _run(self, turns: Sequence[Turn], inputs: Sequence[Array | None], size: int) -> Sequence[Array]:
        widths, leader, start = self._widths, turns[0], monotonic_ns()
        race = widths.choose(leader, size) if widths.wide else None
        session = widths.wide if widths.wide and leader.extra_threads else widths.narrow
        run = session.bind(inputs, [nowhere] * len(session.outputs))
        for turn in turns:  # any of them may cancel it; the others then run by themselves
            turn.running = run
            if turn.interruption:
                raise turn.interruption
        results = run()
        widths.record(leader, race, monotonic_ns() - start)
        return results
