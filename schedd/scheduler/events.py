"""What the scheduler is told, and what it asks for in return."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.protocol.messages import Failure
from schedd.protocol.topics import JobId
from schedd.scheduler.clock import Mode
from schedd.scheduler.executor import Executor, Launch, Permit
from schedd.scheduler.job import Job, Outcome
from schedd.scheduler.reservation import Reservation
from schedd.scheduler.workload import ModelInfo, Workload
from schedd.tensors import Arrays

EVERY_PARTITION = "*"


class Event(Struct):
    pass


class Configured(Event):
    config: Config
    supply: Supply
    reservations: Mapping[Workload, Reservation] = {}
    replaced: Mapping[Workload, Workload] = {}  # for a new one, the one whose place it takes


class Switched(Event):
    """Begins the changeover to another mode. Neither this nor `Configured` may come in one."""

    config: Config
    supply: Supply
    reservations: Mapping[Workload, Reservation]  # of all, in the mode or not
    in_force: Callable[[], None]  # the driver's to call


class Unscheduled(Event):
    """Work that needs no job to run, such as a loading worker's or a program's.

    It takes no turn, but it is preempted for critical work and for trials.
    """

    executor: Executor
    partition: str | None  # or EVERY_PARTITION; None once that work is over


class Attached(Event):
    workload: Workload
    model: ModelInfo
    executor: Executor


class Draining(Event):
    """Its open jobs go on, and new ones are refused, until this comes with no reason."""

    workload: Workload
    reason: str | None


class Detached(Event):
    """All its jobs get this answer, and new ones are refused until it is attached again."""

    workload: Workload
    failure: Failure


class HeaderSeen(Event):
    """A critical job is being read. This lasts until it arrives or is dropped, or for a few ms."""

    workload: Workload


class HeaderDropped(Event):
    workload: Workload


class Arrived(Event):
    workload: Workload
    job: Job


class Cancelled(Event):
    """Ends a waiting job, a stream, a step of a state, or a hold. Any other job is left to end."""

    workload: Workload
    job: JobId


class Launched(Event):
    """A program has given the device this much more work."""

    workload: Workload
    work_ns: int


class Idled(Event):
    """Ends the job that has stood for a program while it was busy. It has no outcome."""

    workload: Workload


class PartMade(Event):
    workload: Workload
    payload: bytes


class Chained(Struct):
    """A worker has gone on to this job by itself."""

    job: Job
    began_ns: int


class Finished(Event):
    workload: Workload
    results: Sequence[Arrays | Failure]  # for each job of its running batch
    steps_ns: Mapping[str, int] = {}  # how long each of a pipeline's steps took, in order
    chained: Chained | None = None


class Claimed(Event):
    """Its client had the result from the worker in time, whatever the scheduler made of it."""

    workload: Workload
    job: JobId
    permit: Permit


class StepSettled(Event):
    """A step's result has been sent, which commits it, or could not be."""

    workload: Workload
    job: Job
    sent: bool


class Disconnected(Event):
    workload: Workload
    connection: object


# The scheduler sends the following to itself, through `SetTimer` or `Post`.


class Replan(Event):
    pass


class Queued(Event):
    """What can wait until a critical job has been started."""

    workload: Workload
    job: Job


class Answered(Event):
    """What can wait until the finished jobs have had their replies."""

    workload: Workload
    run_ns: int | None  # if it tells how long such jobs take
    chained: Chained | None


class Expired(Event):
    workload: Workload
    job: Job


class Overran(Event):
    workload: Workload


class Action(Struct):
    pass


class Start(Action):
    executor: Executor
    launch: Launch


class Arm(Action):
    executor: Executor
    permits: Mapping[object, Permit]  # by doorbell; none disarms


class SetPaused(Action):
    executor: Executor
    paused: bool


class StopStream(Action):
    executor: Executor


class Chain(Action):
    executor: Executor
    job: Job | None
    until_ns: float


class Prefetch(Action):
    executor: Executor
    job: Job


class Prewake(Action):
    executor: Executor
    spin_at_ns: float | None
    until_ns: float


class CancelPrewake(Action):
    executor: Executor


class WarmCaches(Action):
    pass


class WarmBroker(Action):
    pass


class Reply(Action):
    workload: Workload
    job: Job
    outcome: Outcome


class SendPart(Action):
    job: Job
    payload: bytes


class RecordPreemption(Action):
    workload: Workload
    lost_s: float  # by a critical job, to the work that it preempted


class EndSwitch(Action):
    switch: Switched


class SetTimer(Action):
    """Replaces any timer with this key, which is kept until it is replaced or cancelled."""

    key: object
    at_ns: float
    event: Event
    mode: Mode = "coarse"


class CancelTimer(Action):
    key: object


class BusyPoll(Action):
    """The loop does not sleep until then, and leaves background messages unread while quiet."""

    until_ns: float
    quiet_from_ns: float
    quiet_until_ns: float


class Post(Action):
    """The event comes next, once the actions before this one have been performed."""

    event: Event
