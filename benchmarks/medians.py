"""Times calls through a daemon against direct ones, by the wall's clock or by CPU time."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from schedd.system.processes import cpu_clock_of
from schedd.trials.catalog import critical

# Critical, so that it runs on a busy CPU too, and never over its rate.
AT_ANY_RATE = critical(1e-3, 1e8, burst=10**5, group="all", profile={"run_ms": 0.001})


def cpu_clock(daemon):
    """The CPU time of this process, the daemon and all of its children."""
    pids = [daemon.process.pid, *(p.pid for p in psutil.Process(daemon.process.pid).children(True))]
    clocks = list(map(cpu_clock_of, pids))
    return lambda: time.process_time() + sum(map(time.clock_gettime, clocks))


def medians_ms(calls, seconds, clock):
    """Interleaved, so that a busy machine weighs on all alike."""
    times, end = [[] for _ in calls], time.monotonic() + seconds
    while len(times[0]) < 5 or time.monotonic() < end:
        for call, taken in zip(calls, times, strict=True):
            call()  # the one before may have left other caches warm
            start = clock()
            call()
            taken.append(clock() - start)
    return [statistics.median(taken) * 1e3 for taken in times]


def run(main, description):
    """Calls `main` with a scratch folder and the command's options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--seconds", type=float, default=2, help="for each row")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.seconds, options.cpu)
