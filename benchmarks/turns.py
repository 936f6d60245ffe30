"""Times calls against each other. It also runs in ROS 2's Python."""

import statistics
import time

import numpy as np

BURST = 10


def medians_ms(calls, expected, jobs, rate_hz=0):
    """In turns, so that each sees the same machine. With a rate, each has its share of a period."""
    times, start = [[] for _ in calls], time.perf_counter()
    for call in calls:
        np.testing.assert_array_equal(call(), expected)
    for _ in range(jobs if rate_hz else jobs // BURST):
        for turn, (call, taken) in enumerate(zip(calls, times, strict=True)):
            if rate_hz:
                time.sleep(
                    (start + turn / len(calls) / rate_hz - time.perf_counter()) % (1 / rate_hz)
                )
            for _ in range(1 if rate_hz else BURST):
                began = time.perf_counter()
                answer = call()
                taken.append(time.perf_counter() - began)
            assert np.array_equal(answer, expected)
    return [statistics.median(taken) * 1e3 for taken in times]
