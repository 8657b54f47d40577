"""How many threads an execution gets: one or many, whichever has been faster lately for inputs of its size.

More threads slow small models down, and slow any model down beside a busy neighbour. Neither can be known at
prepare, so the worker keeps timing both.
"""

import contextlib
import threading
from collections import defaultdict

from nnservice.engines import Session
from nnservice.engines.interface import WORTH_WIDENING
from nnservice.errors import Error
from nnservice.v1 import service_pb2
from nnservice.v1 import worker_pb2 as pb
from nnservice.worker.gate import Gate, Turn

_MAX_WIDTH = 16
_EVIDENCE = 3  # runs worth widening before the wide session is built, and 20 ms of them
_EVIDENCE_TIME = 20_000_000
_MARGIN = 0.92  # many threads must be clearly faster to be worth their cores
_WAKING = 30_000  # ns that a wide run adds outside the engine, since its client sleeps instead of polling
_SHORTEST_TRIAL = 2  # runs; the first finds cold caches
_TRIAL_TIME = 2_000_000  # ns; short runs need several before an engine's threads are all awake
_LONGEST_INTERVAL = 64  # in trials


def widest(load: pb.Load) -> int:
    """The threads of the wide session; 1 if there is to be none."""
    may_widen = not load.options.threads and load.options.preference <= service_pb2.PREFERENCE_FAST_SINGLE_ANSWER
    return min(load.cores, _MAX_WIDTH) if may_widen else 1


class Race:
    """The recent times of one size of input, narrow and wide."""

    def __init__(self) -> None:
        self._times = [0.0, 0.0]
        self._interval = 1
        self._trial = self._countdown = _SHORTEST_TRIAL

    def _wide_leads(self) -> bool:
        return self._times[True] <= _MARGIN * self._times[False]

    def next_is_wide(self) -> bool:
        if self._countdown == -self._trial:
            self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
            self._trial = max(_SHORTEST_TRIAL, int(_TRIAL_TIME / max(*self._times, WORTH_WIDENING)))
            self._countdown = self._interval * self._trial
        self._countdown -= 1
        return self._wide_leads() != (self._countdown < 0)

    def record(self, wide: bool, elapsed: int) -> None:
        known, elapsed = self._times[wide], elapsed + _WAKING * wide
        # A stall may be chance, so it counts for at most a doubling; a fast run of the loser is believed at once.
        if not known or (elapsed < known and wide != self._wide_leads()):
            self._times[wide] = elapsed
        else:
            self._times[wide] += (min(elapsed, 2 * known) - known) / 4


class Widths:
    def __init__(self, session: Session, gate: Gate, width: int) -> None:
        self.narrow = session
        self.wide: Session | None = None
        self._gate, self._width = gate, width
        self._races = defaultdict[int, Race](Race)
        self._slow_runs = self._slow_time = 0
        self._undecided = width > 1

    def choose(self, turn: Turn, size: int) -> Race | None:
        """Take more threads for this turn if that pays. The race, if any, is to be told how long the run took."""
        if turn.nice or not self._gate.has_room(self._width):
            return None
        shift = max(0, size.bit_length() - 4)  # sizes within an eighth of each other race together
        race = self._races[size >> shift << shift]
        if race.next_is_wide():
            self._gate.widen(turn, self._width)
        return race

    def record(self, turn: Turn, race: Race | None, elapsed: int) -> None:
        if race:
            race.record(turn.extra_threads > 0, elapsed)
        elif self._undecided and not turn.nice:  # the engine's threads would inherit its niceness
            # Runs in a row, because even the smallest model is sometimes kept from its core for that long.
            slow = elapsed > WORTH_WIDENING
            self._slow_runs, self._slow_time = (self._slow_runs + 1, self._slow_time + elapsed) if slow else (0, 0)
            if self._slow_runs >= _EVIDENCE and self._slow_time >= _EVIDENCE_TIME:
                self._undecided = False
                threading.Thread(target=self._build_wide, daemon=True).start()

    def _build_wide(self) -> None:
        with contextlib.suppress(Error, MemoryError):  # the model still runs, on one thread
            self.wide = self.narrow.with_threads(self._width)
