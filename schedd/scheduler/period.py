"""Learns when a source's next job will come, from when its last ones came. Pure.

Delays on the way only ever make a job later, so the earliest arrivals mark the phase, and medians
keep one slow job from moving it.
"""

from collections import deque
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

_REMEMBERED = 24
_ENOUGH_FOR_A_PERIOD = 6  # with fewer, the last period that held is used
_ENOUGH_FOR_A_PHASE = 3
_LONGEST_GAP = 8  # periods, across which periods can still be counted
_MOST_SPREAD = 0.12  # of the period, from the earliest arrivals to the median
_LONGEST_WINDOW = 0.3  # of the period
_LATE_NS = 1_500_000  # waiting costs nothing unless no job comes, and late jobs are the tail


class Window(NamedTuple):
    first_ns: float
    last_ns: float


class PeriodEstimator:
    def __init__(self, period_ns: float) -> None:
        """No shorter period than this one is followed."""
        self._shortest_ns = period_ns * 0.9
        self.period_ns = period_ns
        self._times: deque[int] = deque(maxlen=_REMEMBERED)
        self._window: Window | None = None  # as it would have been for the latest arrival
        self._last_steady: Window | None = None
        self._strays = 0

    def window(self, periods: int = 1) -> Window | None:
        """When to expect a job that many periods after the latest, if the source is periodic."""
        if self._window is None:
            return None
        ahead_ns = periods * self.period_ns
        return Window(self._window.first_ns + ahead_ns, self._window.last_ns + ahead_ns)

    def observe(self, arrived_ns: int) -> None:
        times = self._times
        if times and arrived_ns - times[-1] > _LONGEST_GAP * self._usual_gap_ns():
            times.clear()
        self._strays = self._strays + 1 if self._is_stray(arrived_ns) else 0
        times.append(arrived_ns)
        if self._strays == _ENOUGH_FOR_A_PHASE:  # it has restarted, or changed its rate
            while len(times) > _ENOUGH_FOR_A_PHASE:
                times.popleft()
            self._last_steady = None
        self._window = self._fit() if len(times) >= _ENOUGH_FOR_A_PHASE else None
        self._last_steady = self._window or self._last_steady

    def _usual_gap_ns(self) -> float:
        times = self._times
        if len(times) < 2:
            return float("inf")
        return max(self.period_ns, (times[-1] - times[0]) / (len(times) - 1))

    def _is_stray(self, arrived_ns: int) -> bool:
        if self._last_steady is None:
            return False
        first_ns, last_ns = self._last_steady
        grace_ns = (last_ns - first_ns) / 2
        return (arrived_ns - first_ns + grace_ns) % self.period_ns > 2 * grace_ns

    def _fit(self) -> Window | None:
        times = list(self._times)
        gaps = [later - earlier for earlier, later in pairwise(times)]
        learning = len(times) >= _ENOUGH_FOR_A_PERIOD
        period_ns = median(gaps) if learning else self.period_ns
        if period_ns < self._shortest_ns:
            return None
        periods = list(accumulate((round(gap / period_ns) for gap in gaps), initial=0))
        if periods[-1] > 1.5 * len(times):  # mostly silent, or slower than was thought
            return None
        if learning:
            half = len(times) // 2
            period_ns = median(
                (times[i + half] - times[i]) / max(1, periods[i + half] - periods[i])
                for i in range(len(times) - half)
            )
        phases = sorted(
            t + (periods[-1] - n) * period_ns for t, n in zip(times, periods, strict=True)
        )
        first_ns = phases[len(phases) // 16]
        spread_ns = phases[len(phases) // 2] - first_ns
        most_ns = _LONGEST_WINDOW * period_ns
        if (
            spread_ns > _MOST_SPREAD * period_ns
            or phases[len(phases) * 3 // 4] > first_ns + most_ns
        ):
            return None
        self.period_ns = period_ns
        return Window(first_ns, first_ns + min(most_ns, 3 * spread_ns + _LATE_NS))
