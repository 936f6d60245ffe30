"""All the crews. Asked for a set of assignments, it starts only those that it lacks."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

from schedd.errors import ScheddError
from schedd.fleet.assignments import Assignment
from schedd.fleet.crew import Crew
from schedd.partitions.layout import Partition
from schedd.scheduling.dispatcher import Dispatcher
from schedd.scheduling.workload import Workload

DRAIN_S = 10


async def drain(has_jobs: Callable[[], bool], most_s: float = DRAIN_S) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(most_s):
            while has_jobs():
                await asyncio.sleep(0.01)


class Fleet:
    def __init__(
        self,
        partitions: Mapping[str, Partition],
        dispatcher: Dispatcher,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._new_crew = functools.partial(Crew, partitions, dispatcher, on_change)
        self._crews: list[Crew] = []

    async def ensure(
        self, assignments: Sequence[Assignment], serving: Collection[Workload] = ()
    ) -> dict[str, Workload]:
        """Other crews are stopped first, for their memory, unless they are serving.

        Models load side by side, but warm one at a time, since that times their kernels.
        """
        await self.keep_only([*serving, *self._workloads_of(assignments).values()])
        known = [crew.assignment for crew in self._crews]
        new = [self._new_crew(assignment) for assignment in assignments if assignment not in known]
        self._crews += new
        try:
            async with asyncio.TaskGroup() as group:
                for crew in new:
                    group.create_task(crew.load())
        except* ScheddError as errors:
            raise ScheddError("\n".join(map(str, errors.exceptions))) from None
        for crew in new:
            await crew.warm()
        return self._workloads_of(assignments)

    def _workloads_of(self, assignments: Sequence[Assignment]) -> dict[str, Workload]:
        wanted = (crew for crew in self._crews if crew.assignment in assignments)
        return {name: workload for crew in wanted for name, workload in crew.workloads.items()}

    async def keep_only(self, workloads: Collection[Workload], drain_s: float = DRAIN_S) -> None:
        """Stops every other crew, once it has answered the jobs that it holds."""
        spare = [crew for crew in self._crews if set(workloads).isdisjoint(crew.workloads.values())]

        async def retire(crew: Crew) -> None:
            lanes = crew.workloads.values()
            await drain(lambda: any(w.running or w.waiting for w in lanes), drain_s)
            await crew.stop()
            self._crews.remove(crew)

        await asyncio.gather(*map(retire, spare))
