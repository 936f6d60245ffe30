"""Preempts work that needs no job to run, such as a loading worker's or an idle program's."""

from schedd.scheduler.events import EVERY_PARTITION, Action, SetPaused
from schedd.scheduler.executor import Executor
from schedd.scheduler.run_queue import RunQueue
from schedd.scheduler.workload import Workload


class UnscheduledWork:
    def __init__(self) -> None:
        self.partitions: dict[Executor, str] = {}
        self._paused: set[Executor] = set()

    def remove(self, executor: Executor) -> list[Action]:
        del self.partitions[executor]
        was_paused = executor in self._paused
        self._paused.discard(executor)
        return [SetPaused(executor, False)] if was_paused else []

    def make_way(
        self, chosen: list[Workload], reserved: set[str], queue: RunQueue
    ) -> tuple[list[Workload], list[Action]]:
        """Gives those of the chosen that may still run."""
        urgent = [each for each in chosen if each.critical or _is_on_trial(each)]
        if cleared := {*reserved, *queue.partitions_of(urgent)}:
            cleared.add(EVERY_PARTITION)
            # A program that green contexts cannot confine is in every partition's way.
            chosen = [each for each in chosen if each.reservation.confined or not each.pausable]
        before = self._paused
        self._paused = {each for each, name in self.partitions.items() if name in cleared}
        changed = (each for each in self.partitions if (each in before) != (each in self._paused))
        return chosen, [SetPaused(each, each in self._paused) for each in changed]


def _is_on_trial(workload: Workload) -> bool:
    job = workload.running or workload.waiting.head
    return job is not None and job.is_profiling
