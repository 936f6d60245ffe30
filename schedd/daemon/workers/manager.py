"""All the crews. Asked for a set of assignments, it starts only those that it lacks."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence

from schedd.config.schema import SupervisionConfig
from schedd.daemon.workers.draining import DRAIN_S, drain_jobs
from schedd.daemon.workers.specs import WorkerSpec
from schedd.daemon.workers.supervisor import WorkerSupervisor, WorkloadError
from schedd.errors import ScheddError
from schedd.scheduler.driver import Driver
from schedd.scheduler.workload import Workload


class WorkerManager:
    def __init__(self, driver: Driver, on_change: Callable[[], None] = lambda: None) -> None:
        self._driver, self._on_change = driver, on_change
        self._crews: list[WorkerSupervisor] = []

    def is_taken_out(self, workload: Workload) -> bool:
        return any(workload in crew.taken_out for crew in self._crews)

    def restarts(self, workload: Workload) -> int:
        return sum(
            c.restarts[workload.name] for c in self._crews if workload in c.workloads.values()
        )

    async def ensure(
        self,
        assignments: Sequence[WorkerSpec],
        rules: SupervisionConfig,
        serving: Collection[Workload] = (),
        optional: Collection[str] = (),
    ) -> tuple[dict[str, Workload], list[WorkloadError]]:
        """Other crews are stopped first, for their memory, unless they are serving.

        A crew with a model that is down does not count, so that model gets a fresh start beside it.
        Nor does one whose models' files have changed.
        Models load side by side, but warm one at a time, since that times their kernels.
        An `optional` model's failure is returned, and costs only its own crew. Others are raised.
        """
        whole = [crew for crew in self._crews if all(w.executor for w in crew.workloads.values())]
        wanted = [crew for crew in whole if any(map(crew.assignment.is_like, assignments))]
        kept = [crew for crew in wanted if not await crew.changed_files(crew.workloads)]
        await self.keep_only([*serving, *_workloads_of(kept).values()])
        known = [crew.assignment for crew in kept]
        new = [
            WorkerSupervisor(self._driver, self._on_change, a, rules)
            for a in assignments
            if a not in known
        ]
        self._crews += new
        failures = []

        async def attempt(crew: WorkerSupervisor, step: Callable[[], Awaitable[object]]) -> bool:
            try:
                await step()
            except WorkloadError as error:
                if error.name not in optional:
                    raise
                failures.append(error)
                await crew.stop()
                return False
            return True

        try:
            async with asyncio.TaskGroup() as group:
                loaded = {crew: group.create_task(attempt(crew, crew.load)) for crew in new}
        except* (ScheddError, OSError) as errors:
            raise ScheddError("\n".join(map(str, errors.exceptions))) from None
        for crew in new:
            if loaded[crew].result() and await attempt(crew, crew.warm):
                crew.keep(rules)
                kept.append(crew)
        return _workloads_of(kept), failures

    def supervise(self, rules: SupervisionConfig) -> None:
        """By these rules, and the terms that the workloads now have."""
        for crew in self._crews:
            crew.keep(rules)

    async def keep_only(self, workloads: Collection[Workload], drain_s: float = DRAIN_S) -> None:
        """Stops every other crew, once it has answered the jobs that it holds."""
        spare = [crew for crew in self._crews if set(workloads).isdisjoint(crew.workloads.values())]

        async def retire(crew: WorkerSupervisor) -> None:
            await drain_jobs(crew.workloads.values(), drain_s)
            await crew.stop()
            self._crews.remove(crew)

        await asyncio.gather(*map(retire, spare))

    async def vacate(self, partitions: Collection[str], why: str) -> None:
        """Takes the workers off these partitions, once they have answered their jobs."""
        await asyncio.gather(*(c.park(why) for c in self._crews if _home(c) in partitions))

    def move_back(self, environments: Mapping[str, Mapping[str, str]]) -> None:
        """Starts the workers again that `vacate` stopped, each with its partition's environment."""
        for crew in self._crews:
            if crew.parked:
                crew.resume(environments[_home(crew)])


def _home(crew: WorkerSupervisor) -> str:
    return next(iter(crew.assignment.loads.values())).partition


def _workloads_of(crews: Sequence[WorkerSupervisor]) -> dict[str, Workload]:
    return {name: workload for crew in crews for name, workload in crew.workloads.items()}
