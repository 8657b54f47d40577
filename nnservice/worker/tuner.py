"""How many threads an execution gets.

Every model starts on one thread. If its runs are long enough to gain from more, a second session is built with a
thread for each core. For each size of input the tuner keeps the recent time of both, and uses all cores while that is
clearly faster and no other execution wants them. It tries the slower choice again at growing intervals, because a
busy neighbour can come or go. Executions of low priority always get one thread.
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

_MAX_THREADS = 16
_LONG_RUNS = 3  # in a row before the parallel session is built; even a tiny model is sometimes kept from its core
_LONG_RUNS_TIME = 20_000_000  # ns, and their least total
_MARGIN = 0.92  # many threads must be this much faster to be worth their cores
_CLEAR_WIN = 0.7
_WAKING = 25_000  # ns that a parallel run adds outside the engine, since its client sleeps instead of polling
_SAMPLE = 4_000_000  # ns of runs that are averaged; the kernel takes about as long to give each thread a core
_TRIAL = 2  # samples of the slower choice; the first finds cold caches
_ESTABLISHED = 12  # parallel runs, over at least four samples, after which their lead was not luck
_LONGEST_INTERVAL = 64  # between trials, in lengths of a trial


def max_threads(load: pb.Load) -> int:
    """The threads of the parallel session; 1 if there is to be none."""
    tuned = not load.options.threads and load.options.preference <= service_pb2.PREFERENCE_FAST_SINGLE_ANSWER
    return min(load.cores, _MAX_THREADS) if tuned else 1


class Comparison:
    """One thread against many, for one size of input."""

    def __init__(self) -> None:
        self.parallel = True
        """How the next run should be made."""
        self._best = True
        self._times = [0.0, 0.0]  # indexed by `parallel`
        self._runs = self._spent = self._parallel_wins = 0
        self._interval, self._until_trial = 1, _TRIAL  # the second is negative during a trial

    def record(self, elapsed: int) -> None:
        self._runs += 1
        self._spent += elapsed
        if self._spent >= _SAMPLE:
            runs, spent, self._runs, self._spent = max(1, self._runs), self._spent, 0, 0
            mean = spent / runs
            if self.parallel and 0 < self._times[False] < mean < _SAMPLE:
                change_core()  # most likely, the kernel put one of the engine's threads on this core
            self._update_time(mean + _WAKING * self.parallel)
            self._choose(runs)

    def _update_time(self, mean: float) -> None:
        """A stall may be chance, so it counts for at most a doubling. A fast trial is believed at once."""
        old = self._times[self.parallel]
        believed = not old or (mean < old and self.parallel != self._best)
        self._times[self.parallel] = mean if believed else old + (min(mean, 2 * old) - old) / 4

    def _choose(self, runs: int) -> None:
        single, parallel = self._times
        best = parallel <= _MARGIN * single
        if best != self._best or self._until_trial == -_TRIAL:
            if not best and self._parallel_wins >= _ESTABLISHED:  # whatever slowed the threads may soon be gone
                self._interval = 1
            else:  # a clear win needs few trials: if it ends, its own times will show that
                growth = 8 if self._best and parallel < _CLEAR_WIN * single else 2
                self._interval = min(growth * self._interval, _LONGEST_INTERVAL)
            self._until_trial = self._interval * _TRIAL
        self._best, self._parallel_wins = best, self._parallel_wins + min(runs, _ESTABLISHED // 4) if best else 0
        self._until_trial -= 1
        self.parallel = best != (self._until_trial < 0)


class ThreadTuner:
    def __init__(self, session: Session, threads: int) -> None:
        self.parallel: Session | None = None
        self.threads = threads
        self.undecided = threads > 1
        self._session = session
        self._comparisons = defaultdict[int, Comparison](Comparison)
        self._long_runs = self._long_time = 0

    def comparison(self, size: int) -> Comparison:
        """For inputs of this many bytes. Sizes within an eighth of each other share one."""
        shift = (size >> 4).bit_length()
        return self._comparisons[size >> shift << shift]

    def consider(self, elapsed: int) -> None:
        """Note a run while undecided. Call it at normal priority, which the engine's threads will inherit."""
        if elapsed <= WORTH_WIDENING:
            self._long_runs = self._long_time = 0
            return
        self._long_runs += 1
        self._long_time += elapsed
        if self._long_runs >= _LONG_RUNS and self._long_time >= _LONG_RUNS_TIME:
            self.undecided = False
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._build, daemon=True).start()

    def _build(self) -> None:
        with contextlib.suppress(Error, MemoryError):  # the model still runs, on one thread
            self.parallel = self._session.with_threads(self.threads)
