"""Waiting for open jobs, for a bounded time."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

from schedd.scheduler.workload import Workload
from schedd.system import watchdog

DRAIN_S = 10


async def drain(has_jobs: Callable[[], bool], most_s: float = DRAIN_S) -> None:
    with contextlib.suppress(TimeoutError):
        async with watchdog.timeout(most_s):
            while has_jobs():
                await asyncio.sleep(0.01)


async def drain_jobs(workloads: Collection[Workload], most_s: float = DRAIN_S) -> None:
    await drain(lambda: any(w.running or w.waiting for w in workloads), most_s)
