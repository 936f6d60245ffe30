"""The workers that have been woken for a job that has yet to come."""

from collections.abc import Iterable

from schedd.scheduler.events import Action, CancelPrewake, Prewake
from schedd.scheduler.executor import Executor
from schedd.scheduler.predictor import Source
from schedd.scheduler.workload import Workload


class Prewakes:
    def __init__(self) -> None:
        self._awake: dict[Executor, None] = {}

    def wake(
        self, source: Source, spin_ns: float | None, active: Iterable[Workload]
    ) -> list[Action]:
        if not (executor := source.workload.executor) or source.workload.running:
            return []
        # A spinning context would take the device from one that has real work.
        in_use = any(each.running and not each.running.paused for each in active)
        self._awake[executor] = None
        return [Prewake(executor, None if in_use else spin_ns, source.until_ns)]

    def cancel(self, executor: Executor | None) -> list[Action]:
        if executor is None or executor not in self._awake:
            return []
        del self._awake[executor]
        return [CancelPrewake(executor)]

    def cancel_all(self, but: Executor | None = None) -> list[Action]:
        awake, self._awake = self._awake, {}
        return [CancelPrewake(each) for each in awake if each is not but]
