"""What the dispatcher asks of whatever runs a workload's jobs."""

# ruff: noqa: B027
from abc import ABC, abstractmethod

from schedd.scheduler.job import Job


class Executor(ABC):
    """Runs one job at a time, with its riders, and tells the dispatcher when it has finished."""

    can_pause = False

    @abstractmethod
    def start(self, job: Job) -> None: ...

    def set_paused(self, paused: bool) -> None:
        """Does nothing unless it can pause."""

    def cancel(self) -> None:
        """Asks the running stream to end early."""

    def look_ahead(self, job: Job) -> None:
        """A hint: this job will probably be the next."""

    def stand_by(self, spin_at_ns: float | None, until_ns: float) -> None:
        """A hint: a job is about to come, and from `spin_at_ns` the device is free for it."""

    def stand_down(self) -> None:
        """Takes that back."""
