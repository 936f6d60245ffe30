"""Starts the workers, and replaces any that is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import msgspec

from schedd.daemon.assignments import Assignment
from schedd.daemon.dispatcher import Dispatcher
from schedd.daemon.metrics import Metrics
from schedd.daemon.report import summarize
from schedd.daemon.worker_process import WorkerProcess
from schedd.errors import ScheddError
from schedd.worker.runner import GatesUnusable

log = logging.getLogger(__name__)
_BACK_OFF_S = (0.1, 30.0)
_HEALTHY_AFTER_S = 60


class Supervisor:
    def __init__(
        self,
        assignments: Sequence[Assignment],
        dispatcher: Dispatcher,
        metrics: Metrics,
        on_change: Callable[[], None],
    ) -> None:
        self._assignments = assignments
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._on_change = on_change
        self._warming = asyncio.Lock()
        self._loading = len(assignments)
        self._all_loaded = asyncio.Event()

    async def run(self) -> None:
        """Until cancelled. Raises if a model cannot be loaded at the start."""
        try:
            async with asyncio.TaskGroup() as group:
                for assignment in self._assignments:
                    group.create_task(self._keep_running(assignment))
                await asyncio.Event().wait()
        except* ScheddError as errors:
            raise ScheddError("\n".join(map(str, errors.exceptions))) from None

    async def _keep_running(self, assignment: Assignment) -> None:
        workloads = [self._dispatcher.workloads[name] for name in assignment.loads]
        names = ", ".join(assignment.loads)
        has_served, delay_s = False, _BACK_OFF_S[0]
        while True:
            worker = WorkerProcess(assignment, self._dispatcher)
            try:
                await self._bring_up(worker, first_time=not has_served)
                has_served, since = True, time.monotonic()
                for workload in workloads:
                    log.info("%s", summarize(workload))
                self._on_change()
                await worker.watch()
                self._on_change()
                problem = await worker.stop()
                if time.monotonic() - since > _HEALTHY_AFTER_S:
                    delay_s = _BACK_OFF_S[0]
            except GatesUnusable as error:
                log.warning("%s: the gate self-test failed (%s); pausing on the host", names, error)
                assignment = _without_gates(assignment, f"the gate self-test failed: {error}")
                continue
            except ScheddError as error:
                if not has_served:
                    raise
                problem = str(error)
            finally:
                await worker.stop()
            log.error("%s: %s; starting another in %.1f s", names, problem, delay_s)
            for workload in workloads:
                workload.problem = problem
                self._metrics.of(workload).restarts.inc()
            self._on_change()
            await asyncio.sleep(delay_s)
            delay_s = min(delay_s * 2, _BACK_OFF_S[1])

    async def _bring_up(self, worker: WorkerProcess, *, first_time: bool) -> None:
        """Models load side by side, but each is timed with the device to itself."""
        await worker.load()
        if first_time:
            self._loading -= 1
            if not self._loading:
                self._all_loaded.set()
            await self._all_loaded.wait()
        async with self._warming:
            await worker.warm()


def _without_gates(assignment: Assignment, reason: str) -> Assignment:
    loads = {
        name: msgspec.structs.replace(load, without_gates=reason)
        for name, load in assignment.loads.items()
    }
    return assignment._replace(loads=loads)
