"""Models that break or stall at a chosen point of their start."""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from schedd.worker.jobs import JobLoop
from tests.models import Forward

_last_run = [float("inf")]


def _in_a_job():
    return any(f.f_code is JobLoop._run.__code__ for f, _ in traceback.walk_stack(None))


def breaking(how, when):
    def reach(now):
        if now == when:
            if how == "crash":
                os._exit(9)
            if how == "hang":
                time.sleep(3600)
            if how == "exit":
                sys.exit("no checkpoint")
            raise RuntimeError(f"broken\n\tat {when}")

    reach("load")
    return Forward(lambda _, x: reach("trial" if _in_a_job() else "warm-up") or x)


def with_exit_handlers():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    return lambda x: x * (1 + (signal.getsignal(signal.SIGTERM) != signal.SIG_IGN))


def stalling(stalls, idle_s):
    """Each run after idling that long takes a byte from the file `stalls`, and then stalls."""

    def run(_, x):
        left = Path(stalls).stat().st_size
        if left and _in_a_job() and time.monotonic() - _last_run[0] > idle_s:
            os.truncate(stalls, left - 1)
            time.sleep(0.6)
        _last_run[0] = time.monotonic()
        return x * 2

    return Forward(run)


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b
