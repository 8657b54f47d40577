"""How long a batch takes for each unit of work, as measured while the model serves.

A unit is one row, or one row of length 1 where lengths are padded.
"""

import bisect
import math
from collections import deque

import numpy as np

from nnservice.numerics.elements import Array

_STEPS = 4  # sizes in each doubling of the work
_SIZES = np.arange(40 * _STEPS)
_REMEMBERED = 5  # times for each size. The least counts, since a busy machine only ever adds time
_UNTRIED = 0.85  # a size far from those measured is assumed to beat the best by this much, so that it is tried
_AGING = 0.9998  # for each time that a size could have run instead, so that an unlucky measurement is repeated
_OLDEST = 20_000  # such times, after which a measurement loses no more weight
_STALE = 100  # such times, after which a size has probably run because of its age
_REFRESH = 32  # runs
_FIRST_RUN = 1.5  # times the expected, beyond which the first run of a shape is ignored
_MAX_SEEN = 4096
_BRIEF = 200_000  # ns
_LATENCY = 1.015 ** (_SIZES / _STEPS)  # a batch twice as large must gain this much to be worth the longer wait


class Costs:
    def __init__(self) -> None:
        self._times: dict[int, deque[float]] = {}
        self._last_run: dict[int, int] = {}  # in terms of `_spent`
        self._runs = self._spent = 0
        self._seen: set[int] = set()
        self._luck = 1.0  # the factor by which one size can look better than another by chance
        self._per_unit = np.full(len(_SIZES), math.inf)
        self._scores = 2.0 ** (-_SIZES / _STEPS / 2)  # until the first measurement, larger is better
        self._ranking: list[int] = _SIZES[::-1].tolist()  # the sizes, best score first
        self.brief_work = 0.0
        """The most work that is not worth a second core."""

    def record(self, work: int, elapsed: int) -> None:
        size = _size(work)
        if work not in self._seen:
            if len(self._seen) >= _MAX_SEEN:
                self._seen.clear()
            self._seen.add(work)
            if elapsed / work > _FIRST_RUN * self._per_unit[size]:
                return  # an engine may compile for each new shape, which says nothing about later runs
        times = self._times.setdefault(size, deque(maxlen=_REMEMBERED))
        times.append(max(1, elapsed) / work)
        is_news = len(times) < _REMEMBERED or self._spent - self._last_run[size] > _STALE * elapsed
        self._runs += 1
        self._spent = self._last_run[size] = self._spent + elapsed
        if is_news or self._runs % _REFRESH == 0:
            self._refresh()

    def scores(self, work: Array) -> Array:
        """The time for a unit in batches of these sizes, adjusted to favour small ones and those due for a trial."""
        scores: Array = self._scores[np.rint(np.log2(work) * _STEPS).astype(np.intp)]
        return scores

    def cheapest(self, rows: list[int], size: int) -> int:
        """Which of these rising numbers of rows, each of that size, scores best. In doubt, the last."""
        low, high = _size(rows[0] * size), _size(rows[-1] * size)
        for best in self._ranking:
            if low <= best <= high:
                if self._scores[best] * self._luck >= self._scores[high]:
                    break
                index = bisect.bisect(rows, 2 ** ((best + 0.5) / _STEPS) / size) - 1
                if _size(rows[index] * size) == best:
                    return index
        return len(rows) - 1

    def most_within(self, nanoseconds: float) -> float:
        """The most work that is known to take no longer."""
        sizes = 2 ** (_SIZES / _STEPS)
        return float(sizes[sizes * self._per_unit <= nanoseconds].max(initial=0))

    def _refresh(self) -> None:
        rows = [(size, min(t), sum(t), len(t), self._last_run[size]) for size, t in sorted(self._times.items())]
        sizes, least, sums, counts, last_runs = np.array(rows).T
        self._luck = math.sqrt(np.median(sums / counts / least))
        self._per_unit = np.interp(_SIZES, sizes, least)
        self.brief_work = self.most_within(_BRIEF)
        # A size that has few times is tried again sooner.
        ages = (self._spent - last_runs) / (least * 2 ** (sizes / _STEPS)) * (_REMEMBERED / counts) ** 3
        hoped = np.interp(_SIZES, sizes, least * _AGING ** np.minimum(ages, _OLDEST))
        untried = np.abs(_SIZES[:, None] - sizes).min(1) >= _STEPS
        best = sizes[(least * _LATENCY[sizes.astype(int)]).argmin()]
        hoped[untried & (best + 2 * _STEPS > _SIZES)] = least.min() * _UNTRIED  # growth stops where the gains do
        self._scores = hoped * _LATENCY
        self._ranking = self._scores.argsort().tolist()


def _size(work: int) -> int:
    return round(math.log2(work) * _STEPS)
