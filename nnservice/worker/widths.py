"""How many threads an execution gets: one or many, whichever has been faster lately for inputs of its size.

More threads slow small models down, and slow any model down beside a busy neighbour. Neither can be known at
prepare, so the worker keeps timing both.
"""

import contextlib
import threading
from collections import defaultdict

from nnservice.channel.cores import change_core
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
_CLEAR = 0.7  # a lead that is not luck
_WAKING = 25_000  # ns that a wide run adds outside the engine, since its client sleeps instead of polling
_LAP = 4_000_000  # ns; the scheduler takes about as long to give each of an engine's threads a core
_TRIAL = 2  # laps; the first finds cold caches
_ESTABLISHED = 12  # runs in the lead, over at least four laps
_LONGEST_INTERVAL = 64  # in trials


def widest(load: pb.Load) -> int:
    """The threads of the wide session; 1 if there is to be none."""
    may_widen = not load.options.threads and load.options.preference <= service_pb2.PREFERENCE_FAST_SINGLE_ANSWER
    return min(load.cores, _MAX_WIDTH) if may_widen else 1


class Race:
    """The recent times of one size of input, narrow and wide. It judges laps, since short runs settle slowly."""

    def __init__(self) -> None:
        self.wide = True
        """How the present lap is run."""
        self._leader = True
        self._times = [0.0, 0.0]
        self._runs = self._spent = self._wide_lead = 0
        self._interval, self._countdown = 1, _TRIAL

    def record(self, elapsed: int) -> None:
        self._runs += 1
        self._spent += elapsed
        if self._spent >= _LAP:
            runs, spent, self._runs, self._spent = max(1, self._runs), self._spent, 0, 0
            mean = spent / runs
            if self.wide and 0 < self._times[False] < mean < _LAP:
                change_core()  # most likely, one of the engine's threads was woken on this one
            self._judge(mean + _WAKING * self.wide, runs)

    def _judge(self, mean: float, runs: int) -> None:
        times, wide = self._times, self.wide
        # A stall may be chance, so it counts for at most a doubling; a fast lap of the loser is believed at once.
        if not times[wide] or (mean < times[wide] and wide != self._leader):
            times[wide] = mean
        else:
            times[wide] += (min(mean, 2 * times[wide]) - times[wide]) / 4
        leader = times[True] <= _MARGIN * times[False]
        if leader != self._leader or self._countdown == -_TRIAL:
            if not leader and self._wide_lead >= _ESTABLISHED:  # a short lead ends as luck does; a long one may return
                self._interval = 1
            else:  # only a slower wide lap could undo a clear lead, and that shows without a trial
                growth = 8 if self._leader and times[True] < _CLEAR * times[False] else 2
                self._interval = min(growth * self._interval, _LONGEST_INTERVAL)
            self._countdown = self._interval * _TRIAL
        self._leader, self._wide_lead = leader, self._wide_lead + min(runs, _ESTABLISHED // 4) if leader else 0
        self._countdown -= 1
        self.wide = leader != (self._countdown < 0)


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
        shift = (size >> 4).bit_length()  # sizes within an eighth of each other race together
        race = self._races[size >> shift << shift]
        return race if not turn.nice and self._gate.make_room(turn, self._width, race.wide) else None

    def record(self, turn: Turn, race: Race | None, elapsed: int) -> None:
        if race:
            if race.wide == (turn.extra_threads > 0):  # or another burst has ended the lap meanwhile
                race.record(elapsed)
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
