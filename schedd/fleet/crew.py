"""The workloads of one assignment, and the worker that runs them, replaced whenever it is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

import msgspec

from schedd.errors import ScheddError
from schedd.fleet.assignments import Assignment
from schedd.fleet.worker_process import WorkerProcess
from schedd.partitions.layout import Partition
from schedd.scheduling.dispatcher import Dispatcher
from schedd.scheduling.workload import Workload
from schedd.worker.runner import GatesUnusable

log = logging.getLogger(__name__)
_BACK_OFF_S = (0.1, 30.0)
_HEALTHY_AFTER_S = 60


class Crew:
    def __init__(
        self,
        partitions: Mapping[str, Partition],
        dispatcher: Dispatcher,
        on_change: Callable[[], None],
        assignment: Assignment,
    ) -> None:
        self.assignment = assignment
        self.workloads = {
            name: Workload(name, partitions[load.partition])
            for name, load in assignment.loads.items()
        }
        self._running_as = assignment
        self._dispatcher = dispatcher
        self._on_change = on_change
        self._worker: WorkerProcess | None = None
        self._keeper: asyncio.Task[None] | None = None

    async def load(self) -> None:
        self._worker = WorkerProcess(self._running_as, self.workloads, self._dispatcher)
        try:
            await self._worker.load()
        except GatesUnusable as error:
            reason = f"the gate self-test failed: {error}"
            log.warning("%s: %s; pausing from the host", ", ".join(self.workloads), reason)
            loads = {
                name: msgspec.structs.replace(load, without_gates=reason)
                for name, load in self.assignment.loads.items()
            }
            self._running_as = self.assignment._replace(loads=loads)
            await self._worker.stop()
            await self.load()

    async def warm(self) -> None:
        assert self._worker is not None
        await self._worker.warm()
        self._keeper = self._keeper or asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if self._worker:
            await self._worker.stop()

    async def _keep_running(self) -> None:
        delay_s, problem = _BACK_OFF_S[0], None
        while self._worker:
            if problem is None:
                since = time.monotonic()
                await self._worker.watch()
                self._on_change()
                if time.monotonic() - since > _HEALTHY_AFTER_S:
                    delay_s = _BACK_OFF_S[0]
            ending = await self._worker.stop()
            problem = problem or ending
            names = ", ".join(self.workloads)
            log.error("%s: %s; starting another in %.1f s", names, problem, delay_s)
            for workload in self.workloads.values():
                workload.problem = problem
                workload.restarts += 1
            self._on_change()
            await asyncio.sleep(delay_s)
            delay_s, problem = min(delay_s * 2, _BACK_OFF_S[1]), None
            try:
                await self.load()
                await self.warm()
                self._on_change()
            except (ScheddError, OSError) as error:
                problem = str(error)
