"""When jobs are due, in seconds from a round's start, and the settings that admit them. Pure."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

_ROOM = 1.5  # the rate admitted, over the mean
_SPARE_JOBS = 2  # for jobs that bunch up on their way


def periodic(rate_hz: float, count: int, phase_s: float = 0) -> list[float]:
    return [phase_s + number / rate_hz for number in range(count)]


def poisson(rate_hz: float, count: int, seed: int | Sequence[int]) -> list[float]:
    gaps = np.random.default_rng(seed).exponential(1 / rate_hz, count)
    return [float(time) for time in gaps.cumsum()]


def admitting(rounds: Iterable[Sequence[float]], mean_hz: float) -> dict[str, float]:
    """The `rate_hz` and `burst` for irregular arrivals."""
    rate_hz = _ROOM * mean_hz
    return {"rate_hz": rate_hz, "burst": _SPARE_JOBS + burst_for(rounds, rate_hz)}


def burst_for(rounds: Iterable[Sequence[float]], rate_hz: float) -> int:
    """A `burst` under which no job is over that rate, even with no pause between the rounds."""
    owed = most = 0.0
    for times in rounds:
        for before, time in zip([0, *times], times, strict=False):
            owed = max(0, owed - (time - before) * rate_hz) + 1
            most = max(most, owed)
    return max(1, math.ceil(most - 1e-6))
