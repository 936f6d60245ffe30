"""Times a loaded workload by sending it jobs, so that profiling yields to critical work."""

import asyncio
import itertools
import statistics
from collections.abc import Iterable, Sequence

from schedd.admission.profile import Times
from schedd.daemon.workers.supervisor import WorkloadError
from schedd.policies.base import Ticket
from schedd.protocol.messages import Failure, Options, Request, Timing
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.job import Job, Outcome
from schedd.scheduler.workload import Workload

IDLE_RUNS = {10: 12, 40: 6, 120: 3, 400: 2}  # by the gap in ms
_RUNS, _BRIEF_RUNS = 40, 5
_SERIES_MS = 500  # a slow model gets fewer runs


def times_of(series_ms: Iterable[float]) -> Times:
    """The slowest of few runs is as likely a hiccup of the host's, so it is the 90th percentile."""
    times = sorted(series_ms)
    return Times(statistics.median_low(times), times[(len(times) - 1) * 9 // 10])


class Profiler:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._numbers = itertools.count()

    async def back_to_back(self, workload: Workload) -> Times:
        return await self._series(workload, _RUNS, least=3)

    async def briefly(self, workload: Workload) -> Times:
        """Enough to tell whether it still runs as a saved profile says."""
        return await self._series(workload, _BRIEF_RUNS, least=3)

    async def after_idle(self, workload: Workload, gap_ms: int) -> Times:
        """Clocks drop and caches go cold."""
        return await self._series(workload, IDLE_RUNS[gap_ms], least=2, gap_ms=gap_ms)

    async def beside(self, workload: Workload, aggressors: Sequence[Workload]) -> Times:
        stop = asyncio.Event()

        async def keep_busy(aggressor: Workload) -> None:
            while not stop.is_set():
                await self._run(aggressor)

        loops = asyncio.gather(*map(keep_busy, [*aggressors, *aggressors]))  # one runs, one waits
        try:
            return await self._series(workload, _RUNS, least=3, gap_ms=5)
        finally:
            stop.set()
            await loops

    async def _series(self, workload: Workload, most: int, least: int, gap_ms: int = 0) -> Times:
        await self._run(workload)  # in which the worker may have to make its inputs
        runs: list[Timing] = []
        while len(runs) < least or (len(runs) < most and sum(r.run_ms for r in runs) < _SERIES_MS):
            await asyncio.sleep(gap_ms / 1e3)
            runs.append(await self._run(workload))
        undisturbed = [run for run in runs if not run.paused_ms]
        times = times_of(run.run_ms for run in (undisturbed if len(undisturbed) >= least else runs))
        return Times(times.typical_ms, times.high_ms + workload.model.new_size_ms)

    async def _run(self, workload: Workload) -> Timing:
        done: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        now = self._driver.clock.now_ns()
        job_id = JobId(workload.name, "+profiler", str(next(self._numbers)))  # no topic has a "+"
        job = Job(
            job_id,
            Ticket(now, now),
            Request(Options(), {}, variant=workload.model.slowest),
            done.set_result,
            is_profiling=True,
        )
        self._driver.post(events.Arrived(workload, job))
        outcome = await asyncio.shield(done)
        if isinstance(outcome, Failure):
            problem = f"workloads.{workload.name}: a trial run failed: {outcome.detail}"
            raise WorkloadError(workload.name, problem)
        return outcome.timing
