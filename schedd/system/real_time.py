"""Real-time priority, for as long as it can starve nobody.

A process that polls, is flooded or hangs would keep its core from every ordinary one, and the
kernel would then stop it for 50 ms of each second. So it has the priority only while it mostly
sleeps, which is also when waking promptly matters.
"""

import contextlib
import logging
import math
import os
import resource
import time
from collections.abc import Collection
from pathlib import Path

from schedd.system.processes import cpu_clock_of

log = logging.getLogger(__name__)
OWN_PRIORITY, _WORKERS_PRIORITY = 2, 1  # below any that a robot's own threads are likely to have
_MOST_LOAD = 0.5  # of a core for each process, and of all cores for them together
_FIFO = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK
_ORDINARY = os.SCHED_OTHER | os.SCHED_RESET_ON_FORK  # only root may clear that flag


def is_granted() -> bool:
    """By the limit, and not by being root: it is the operator's to give."""
    limit, _ = resource.getrlimit(resource.RLIMIT_RTPRIO)
    return limit == resource.RLIM_INFINITY or limit >= OWN_PRIORITY


class RealTime:
    def __init__(self) -> None:
        self._allowed = is_granted()
        self._used_s: dict[int, tuple[float, float]] = {}  # by pid: its CPU time, and as of when
        self._raised: dict[int, list[int]] = {}  # by pid: its threads

    def follow(self, pids: Collection[int]) -> None:
        """Called often, with those that should have it. In this process, the main thread does."""
        loads = self._loads(pids) if self._allowed else {}
        left, wanted = _MOST_LOAD * len(os.sched_getaffinity(0)), set()
        for pid, load in loads.items():
            if load <= min(left, _MOST_LOAD):
                left -= load
                wanted.add(pid)
        for pid in self._raised.keys() - wanted:
            for thread in self._raised.pop(pid):
                with contextlib.suppress(OSError):  # it has ended
                    os.sched_setscheduler(thread, _ORDINARY, os.sched_param(0))
        try:
            for pid in wanted - self._raised.keys():
                self._raise(pid)
        except OSError as error:
            self._allowed = False
            log.warning("real-time priority is granted, but the kernel refuses it: %s", error)

    def _loads(self, pids: Collection[int]) -> dict[int, float]:
        before, self._used_s, loads = self._used_s, {}, {}
        for pid in pids:
            with contextlib.suppress(OSError):
                used_s, now = time.clock_gettime(cpu_clock_of(pid)), time.monotonic()
                self._used_s[pid], (earlier_s, then) = (used_s, now), before.get(pid, (0, 0))
                loads[pid] = (used_s - earlier_s) / (now - then) if then else math.inf
        return loads

    def _raise(self, pid: int) -> None:
        """A thread that is idle class, or that somebody else has raised, stays as it is."""
        own, raised = pid == os.getpid(), self._raised.setdefault(pid, [])
        priority = os.sched_param(OWN_PRIORITY if own else _WORKERS_PRIORITY)
        for thread in [pid] if own else _threads_of(pid):
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) in (os.SCHED_OTHER, _ORDINARY):
                    os.sched_setscheduler(thread, _FIFO, priority)
                    raised.append(thread)


def _threads_of(pid: int) -> list[int]:
    try:
        return [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:  # it has ended
        return []
