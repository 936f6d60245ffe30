"""Keeps collections, page faults and other processes from stalling a critical job."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterable, Mapping

from schedd.admission.candidates import CPU
from schedd.scheduler.workload import Workload
from schedd.system.locked_memory import lock_libraries
from schedd.system.real_time import RealTime

_EVERY_S = 0.1
_SHORT_RUN_NS = 3e6  # no longer than an ordinary time slice


async def prevent_stalls(serving: Callable[[], Mapping[str, Workload]]) -> None:
    lock_libraries()
    real_time = RealTime()
    while True:
        await asyncio.sleep(_EVERY_S)
        # Python collects when more is made than freed. With a full journal that may be never, and
        # the young objects pile up for one collection of 10 ms.
        gc.collect(0)
        real_time.follow(urgent_pids(serving().values()))


def urgent_pids(workloads: Iterable[Workload]) -> list[int]:
    """A long run on the CPU would take every core from the clients."""
    critical = [workload for workload in workloads if workload.critical]
    workers = (
        pid
        for each in critical
        if each.executor and (pid := each.model.worker_pid) and (how := each.model.execution)
        if how.device != CPU or each.runs.typical_ns < _SHORT_RUN_NS
    )
    return list(dict.fromkeys([os.getpid(), *workers])) if critical else []
