"""What the driver asks of whatever runs a workload's jobs."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from schedd.scheduler.job import Job
from schedd.scheduler.sequences import State


class Launch(Struct):
    batch: Sequence[Job]
    variant: int
    busy_poll: bool
    read_state: int | None
    write_state: int | None


class Permit(Struct):
    """How a client's next job would be started, if it came now."""

    due_ns: float  # it may not start before
    pausable: bool
    busy_poll: bool
    state: State | None
    steps: int  # that the state has taken


class Executor:
    """Runs one batch at a time, and posts `Finished`. This one does nothing, which suits holds."""

    def start(self, launch: Launch) -> None:
        pass

    def arm(self, permits: Mapping[object, Permit]) -> None:
        """One job, by one of these doorbells, may start unasked. None may after a `start`."""

    def set_paused(self, paused: bool) -> None:
        pass

    def stop_stream(self) -> None:
        """The running stream ends after its next part."""

    def chain(self, job: Job | None, until_ns: float) -> None:
        """It may start this job if the running one ends by then, and says so in `Finished`."""

    def prefetch(self, job: Job) -> None:
        """A hint: this job will probably be the next."""

    def prewake(self, spin_at_ns: float | None, until_ns: float) -> None:
        """A hint: a job is about to come, and from `spin_at_ns` the device is free for it."""

    def cancel_prewake(self) -> None:
        pass
